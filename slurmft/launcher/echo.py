"""Shows what a script's first rank prints, as it would be seen under torchrun."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from slurmft.launcher.signals import signals_blocked
from slurmft.report.logs import follow
from slurmft.report.text import printable
from slurmft.system import files
from slurmft.system.output import STAMP

POLL_SECONDS = 0.5
_CLOSING_SECONDS = 5.0  # a full pipe or a hung file system must not hold up a requeue


@contextmanager
def echoing(log: Path, stdout: int) -> Iterator[None]:
    over = threading.Event()
    offset = files.status_of(log).st_size if files.exists(log) else 0
    output = files.ForgivingFile(os.dup(stdout), "w")
    thread = threading.Thread(target=_follow, args=(log, offset, over, output), daemon=True)
    with signals_blocked():
        thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join(_CLOSING_SECONDS)


def _follow(log: Path, offset: int, over: threading.Event, stdout: files.ForgivingFile) -> None:
    """Echoes the log without tracebacks. The incident has the culprit's, which is seldom rank 0."""
    shown = True
    for line in follow(log, offset, lambda: over.wait(POLL_SECONDS)):
        if line.startswith((b"slurmft: generation ", b"slurmft: rank 0 raised")):
            shown = b"raised" not in line
        elif shown and not STAMP.match(line):
            text = line.decode(errors="replace").rstrip().rpartition("\r")[2]
            # Bypass sys.stdout and its relay, so that a slow reader holds up only this thread.
            stdout.write(f"{printable(text)}\n".encode())
    with suppress(OSError):
        stdout.close()
