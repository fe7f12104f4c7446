"""Prints one JSON line for each step of the run's surviving history.

example: slurmft metrics runs/demo --csv > loss.csv
"""

import argparse
import csv
import json
import math
import sys

from slurmft.cli.status import add_run_argument
from slurmft.history.branches import surviving_rows
from slurmft.report.locate import find_run
from slurmft.report.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_argument(parser)
    parser.add_argument("--csv", action="store_true", help="print CSV instead")


def _strict(value: object) -> object:
    """JSON has no NaN or infinity, so they are the strings that `float` reads."""
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def run(args: argparse.Namespace) -> int:
    directory = find_run(args.run)
    if not args.csv:
        for row in surviving_rows(directory):
            print(json.dumps({name: _strict(value) for name, value in row.items()}))
        return 0
    names = dict.fromkeys(["step", "loss", "grad_norm"])
    for row in surviving_rows(directory):
        names |= dict.fromkeys(row)
    writer = csv.DictWriter(sys.stdout, names, extrasaction="ignore", lineterminator="\n")
    # A spreadsheet would run a name such as "=cmd" as a formula.
    writer.writerow({name: "'" * (name[:1] in "=+-@\t\r") + printable(name) for name in names})
    writer.writerows(surviving_rows(directory))
    return 0
