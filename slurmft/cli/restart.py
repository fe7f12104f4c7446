"""Restarts a run's workers at the end of a step or, with --from-step, at once from a checkpoint.

With key=value, the run saves at the end of a step, and goes on from there with the new values.
A run that has ended is launched again as it was before: here, or as a new Slurm job.

examples: slurmft restart 81234 --from-step 12000
          slurmft restart 81234 train.lr=1e-4
"""

import argparse
import re

from slurmft.cli.config import OVERRIDES_HELP
from slurmft.cli.status import add_run_argument
from slurmft.launcher import operate
from slurmft.system.output import relayed_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_argument(parser)
    parser.add_argument(
        "overrides", metavar="key=value", nargs="*", default=[], help=OVERRIDES_HELP
    )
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
    outcome = operate.restart(args.run, args.from_step, tuple(args.skip), args.overrides)
    with relayed_output():  # The run may have filled a pipe that nobody reads.
        print(outcome)
    return 0
