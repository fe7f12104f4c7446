"""Turns an exception in a worker into the report that the controller judges."""

import os
import sys
import time
import traceback
from contextlib import suppress

from slurmft.errors import InputError
from slurmft.health.blame import Failure, is_from_communication, is_transient

MAX_TRACEBACK_CHARACTERS = 16_000
_CALLERS = ("slurmft.worker.main", "slurmft.worker.reentry", "runpy")


def show(failure: Failure) -> None:
    with suppress(OSError, ValueError):
        heading = f"slurmft: rank {failure.rank} raised"
        print(heading, failure.evidence, sep="\n", file=sys.stderr, flush=True)
        sys.stdout.flush()


def describe(error: Exception) -> Failure:
    at = time.time()
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals["__name__"] in _CALLERS:
        frames = frames.tb_next
    text = printable("".join(traceback.format_exception(type(error), error, frames)).rstrip())
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)
    root = causes[-1]
    headline = printable(f"{type(root).__name__}: {root}").splitlines()[0]
    return Failure(
        rank=int(os.environ["RANK"]),
        at=at,
        summary=f"raised {headline[:400]}",
        evidence=text[-MAX_TRACEBACK_CHARACTERS:],
        communication=any(map(is_from_communication, causes)),
        fatal=any(isinstance(cause, InputError) for cause in causes),
        transient=any(map(is_transient, causes)),
    )


def printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
