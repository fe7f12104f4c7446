"""Restarts a run's workers at the end of a step or, with --from-step, at once from a checkpoint.

A run that has ended is launched again as it was before: here, or as a new Slurm job.

example: slurmft restart 81234 --from-step 12000
"""

import argparse
import re

from slurmft.cli.status import add_run_argument
from slurmft.launcher import operate
from slurmft.system.output import relayed_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_argument(parser)
    parser.add_argument("--from-step", type=int, metavar="N", help="abandon the steps after N")
    parser.add_argument(
        "--skip",
        type=_batches,
        action="append",
        default=[],
        metavar="FIRST-LAST",
        help="then leave out these batches; until some are skipped, step S has batch S - 1",
    )


def _batches(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,14})(?:-(\d{1,14}))?", text.strip())):
        raise argparse.ArgumentTypeError(f"write {text!r} as 120 or 120-140")
    return int(match[1]), int(match[2] or match[1]) - int(match[1]) + 1


def run(args: argparse.Namespace) -> int:
    outcome = operate.restart(args.run, args.from_step, tuple(args.skip))
    with relayed_output():  # The run may have filled a pipe that nobody reads.
        print(outcome)
    return 0
