"""Shows a run's state, hosts, checkpoints, incidents and goodput, during the run or after it.

example: slurmft status runs/demo --watch
"""

import argparse
import json
import os
import shutil
import sys
import time
from typing import Any

from slurmft.report.figures import read_figures
from slurmft.report.locate import find
from slurmft.report.status import UNFINISHED_STATES
from slurmft.report.text import render

WATCH_SECONDS = 1.0
QUEUE_SECONDS = 5.0  # While the job is queued, each refresh is a call to Slurm.
CLEAR_SCREEN = "\x1b[H\x1b[2J"


def add_run_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run directory, or a Slurm job id")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_argument(parser)
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    parser.add_argument("--watch", action="store_true", help="repeat until the run ends")


def run(args: argparse.Namespace) -> int:
    while True:
        status, rows = read_figures(find(args.run))
        again = args.watch and status["state"] in UNFINISHED_STATES
        print(json.dumps(status) if args.json else _screen(status, rows, args, again), flush=True)
        if not again:
            return 0
        time.sleep(WATCH_SECONDS if status["controller"] else QUEUE_SECONDS)


def _screen(
    status: dict[str, Any], rows: list[dict[str, Any]], args: argparse.Namespace, again: bool
) -> str:
    blocks = (sys.stdout.encoding or "utf").lower().startswith("utf")
    if not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
        return render(status, rows, blocks=blocks) + ("\n" if again else "")
    size = shutil.get_terminal_size()
    colour = not os.environ.get("NO_COLOR")
    screen = render(status, rows, columns=size.columns, colour=colour, blocks=blocks)
    if again:  # Cut it short, or the state would scroll off the top of a small terminal.
        screen = "\n".join(screen.split("\n")[: size.lines - 1])
    return CLEAR_SCREEN + screen if args.watch else screen
