"""Prints a rank's output, or that of a host's agent, with each line's time.

examples: slurmft logs runs/demo --rank 3 --follow
          slurmft logs 12345 --host node17
"""

import argparse
import sys
import time
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from slurmft.cli.status import QUEUE_SECONDS, add_run_argument
from slurmft.errors import InputError
from slurmft.history.rundir import RunDir
from slurmft.report import logs
from slurmft.report.locate import find, find_run
from slurmft.report.status import UNFINISHED_STATES, observe
from slurmft.report.text import clock, printable, some
from slurmft.system import files
from slurmft.system.output import older_part

POLL_SECONDS = 0.5
RUNNING_LOOKS = 10  # By then every rank of a run that has started has written its first line.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_argument(parser)
    whose = parser.add_mutually_exclusive_group()
    whose.add_argument("--rank", type=int, default=0, metavar="N", help="default: 0")
    whose.add_argument("--host", metavar="H", help="show this host's agent instead")
    parser.add_argument("--follow", "-f", action="store_true", help="go on until the run ends")


def run(args: argparse.Namespace) -> int:
    looks, patience = _looks(args.run) if args.follow else iter(()), RUNNING_LOOKS
    for state in looks:  # A job that is queued or starting has no logs yet.
        directory, patience = find(args.run).run, patience - (state == "running")
        if not patience or (directory and _name(args) in _logs(directory, args)):
            break
    log = _choose(find_run(args.run), args)
    older = logs.follow(older_part(log), 0, lambda: True)
    for at, text in logs.timed(chain(older, logs.follow(log, 0, lambda: not next(looks, None)))):
        print(printable(text if at is None else f"{clock(at, '%d %b %H:%M:%S')}  {text}"))
    return 0


def _looks(name: str) -> Iterator[str]:
    """Yields the run's state at once, and then after each pause, while it may write more."""
    while True:
        record, lease = observe(find(name))
        if record.state not in UNFINISHED_STATES and not lease:
            return
        yield record.state
        sys.stdout.flush()
        time.sleep(POLL_SECONDS if lease else QUEUE_SECONDS)


def _name(args: argparse.Namespace) -> str:
    return f"rank {args.rank}" if args.host is None else str(args.host)


def _logs(run: RunDir, args: argparse.Namespace) -> dict[str, Path]:
    """The logs of the kind that is asked for, by their owners' names."""
    found = {}
    for log in sorted(files.list_folder(run.logs, ".log")):
        kind, _, owner = log.stem.partition("-")
        if args.host is None and kind == "rank" and owner.isdecimal():
            found[f"rank {int(owner)}"] = log
        elif args.host is not None and kind == "agent":
            found[owner] = log
    return found


def _choose(run: RunDir, args: argparse.Namespace) -> Path:
    found = _logs(run, args)
    if (log := found.get(_name(args))) is None:
        others = f"; there are logs of {some(list(found), 8)}" * bool(found)
        raise InputError(f"{_name(args)} has no log in {run.logs}{others}")
    try:
        files.open_file(log).close()
    except OSError as error:
        raise InputError(f"cannot read {log}: {error.strerror}") from None
    return log
