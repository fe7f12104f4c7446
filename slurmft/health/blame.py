"""One failure makes every other rank fail too. This tells the culprit from its victims."""

import re
import signal
import traceback
from collections.abc import Sequence

from msgspec import Struct

from slurmft.errors import StoreError

LOG_LINES = 1000  # How much of a log `describe_exit` needs, since stack dumps are long.
EVIDENCE_LINES = 20

_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
_WRONG_PATHS = (
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
)
_COLLECTIVE_FILES = (
    "/torch/distributed/distributed_c10d.py",
    "/torch/distributed/_functional_collectives.py",
)
# Text is all there is of a process that a watchdog aborted, or of a failure in a script's `wait`.
_COMMUNICATION = re.compile(
    r"Dist(Network|Store|Backend)Error|gloo/transport|Gloo connectFullMesh"
    # Any error that torch's NCCL code logs, whatever its words: "[E1229 10:00:00.1 File.cpp:9]".
    r"|\[[EF]\d+ [\d:.]+ \w*NCCL\w*\.[ch]pp:\d+\]"
    r"|NCCL (error|Last Error|timeout|communicator was aborted|[\w ]{1,24} (failed|timed out))"
    r"|nccl hit async error|Watchdog caught collective|ProcessGroupNCCL.*(watchdog|timeout)"
)
# NCCL's watchdog is often the first to notice that the rank's own GPU has failed.
_OWN_GPU = re.compile(r"CUDA error: (?!.*peer)")


class Failure(Struct, frozen=True):
    """A worker that raised, or ended with a signal or a bad status."""

    rank: int
    at: float  # by its host's clock
    summary: str
    evidence: str  # the traceback, or else the end of its log
    communication: bool = False  # it only noticed that another rank was gone
    fatal: bool = False  # bad input, which no restart can mend
    signalled: bool = False
    crashed: bool = False  # the signal arose in the process, as SIGSEGV does
    transient: bool = False  # a store, a file system or a network failed it, and may come back

    @property
    def is_own(self) -> bool:
        """Whether the rank's own code failed, so that other ranks may fail in the same way."""
        return not self.communication and (self.crashed or not self.signalled)


def without_numbers(summary: str) -> str:
    """One error reads alike on every rank once its addresses and counts are gone."""
    return re.sub(r"0x\w+|[\d.]+", "", summary)


def is_transient(error: BaseException) -> bool:
    return isinstance(error, StoreError | OSError) and not isinstance(error, _WRONG_PATHS)


def is_communication_error(text: str) -> bool:
    return bool(_COMMUNICATION.search(text)) and not _OWN_GPU.search(text)


def is_from_communication(error: BaseException) -> bool:
    """gloo and nccl2 raise plain RuntimeErrors, so the place tells where the type does not.

    A full or faulty GPU raises a subclass, and a check of arguments has a `raise` statement.
    """
    if _OWN_GPU.search(repr(error)):
        return False
    if any(kind.__name__ == "DistError" for kind in type(error).__mro__):
        return True
    frames = traceback.extract_tb(error.__traceback__)
    frames[:] = [frame for frame in frames if not frame.filename.endswith("/torch/_ops.py")]
    in_collective = bool(frames) and frames[-1].filename.endswith(_COLLECTIVE_FILES)
    native = in_collective and not (frames[-1].line or "").startswith("raise ")
    return (native and type(error) is RuntimeError) or is_communication_error(repr(error))


def describe_exit(rank: int, status: int, at: float, log: str) -> Failure:
    """For a worker that ended without raising. `log` is the end of what it wrote.

    NCCL's watchdog, and gloo's threads, abort the process when another rank is gone. Python then
    dumps every thread's stack, so the reason is in the lines before that dump.
    """
    before, fatal, dump = log.partition("Fatal Python error")
    heading, *sections = (fatal + dump).split("\n\n")
    stacks = [section for section in sections if section.startswith(("Thread", "Current thread"))]
    # The main thread comes last. No thread is current if the signal arose in a native one.
    stack = ([each for each in stacks if each.startswith("Current")] or stacks or [""])[-1]
    lines = before.splitlines()[-2 * EVIDENCE_LINES :]  # A C++ backtrace may follow the reason.
    communication = status != -signal.SIGKILL and is_communication_error("\n".join(lines))
    shown = [*lines[-EVIDENCE_LINES:], *f"{heading}\n{stack}".strip().splitlines()[:EVIDENCE_LINES]]
    summary = f"exited with status {status}"
    if status < 0:
        summary = f"was ended by signal {-status} ({signal.strsignal(-status)})"
    evidence, crashed = "\n".join(shown)[-8192:], -status in _CRASHES
    return Failure(
        rank, at, summary, evidence, communication, signalled=status < 0, crashed=crashed
    )


def culprits(failures: Sequence[Failure]) -> list[Failure]:
    """The failures that were causes, the likeliest first. With only victims, the earliest.

    `failures` are in the order in which they were reported, since hosts' clocks may differ.
    """
    ordered = sorted(failures, key=lambda failure: not failure.signalled)
    return [failure for failure in ordered if not failure.communication] or ordered[:1]
