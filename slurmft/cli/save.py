"""Has a live run write a checkpoint of its next step, waits for it, and prints its URI.

Retention treats it like any other: `slurmft ckpt pin` keeps it.

example: slurmft save runs/demo
"""

import argparse

from slurmft.cli.status import add_run_argument as add_arguments  # noqa: F401
from slurmft.launcher import operate
from slurmft.report.text import printable


def run(args: argparse.Namespace) -> int:
    print(printable(operate.save(args.run)))
    return 0
