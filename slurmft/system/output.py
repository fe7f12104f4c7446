"""Output that can neither block nor fail the process that writes it. Internal.

The process writes to a pipe, and threads carry that on to a log or a terminal. So a full disk, a
hung file system or a reader that has stopped costs only text, whether Python, a C library or a
child process wrote it.
"""

import os
import re
import select
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Protocol

from slurmft.system import files

MAX_WAITING_BYTES = 1 << 20
RECENT_BYTES = 400 << 10
STALL_SECONDS = 1.0  # A write that takes longer no longer holds up the pipe.
RETRY_SECONDS = 0.5
CLOSING_SECONDS = 3.0
TIME_FORMAT = "%Y-%m-%d %H:%M:%S %z"
STAMP = re.compile(rb"slurmft: at (\d{4}-\d\d-\d\d \d\d:\d\d:\d\d [+-]\d{4})\n")


class Sink(Protocol):
    def write(self, data: bytes, /) -> int | None: ...
    def close(self) -> None: ...


class Stamper:
    """Owns the second that was last stamped. A stamp is a line, so that others stay as written."""

    def __init__(self) -> None:
        self._second = 0
        self._is_in_line = False

    def stamp(self, data: bytes, now: float) -> bytes:
        """Puts the time before the first line that begins in each second."""
        start = data.find(b"\n") + 1 or len(data) if self._is_in_line else 0
        if data:
            self._is_in_line = not data.endswith(b"\n")
        if int(now) == self._second or start == len(data):
            return data
        self._second = int(now)
        stamp = f"slurmft: at {time.strftime(TIME_FORMAT, time.localtime(now))}\n"
        return data[:start] + stamp.encode() + data[start:]


class Relay:
    """Owns a pipe, the text that waits for the sink, and a thread for each side of that.

    While the sink fails or hangs, only the newest text is kept.
    """

    def __init__(self, sink: Sink, stamper: Stamper | None = None) -> None:
        self._stamper = stamper
        self._source, self.fd = os.pipe()
        os.set_blocking(self._source, False)
        self._sink = sink
        self._changed = threading.Condition()
        self._waiting = bytearray()
        self._recent = bytearray()
        self._dropped_bytes = 0
        self._writing_since: float | None = None
        self._at_end = False
        # The threads inherit this mask, and so leave every signal to the main thread.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        for side in (self._keep_reading, self._keep_writing):
            threading.Thread(target=side, daemon=True).start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def recent(self) -> str:
        """The end of all that has been written to the pipe so far."""
        with self._changed:
            self._take()
            return self._recent.decode(errors="replace")

    def drain(self, deadline: float) -> None:
        """Waits until all that is in the pipe has been written, or for `time.monotonic`."""
        with self._changed:
            self._take()
            self._changed.wait_for(
                lambda: not self._waiting and self._writing_since is None,
                deadline - time.monotonic(),
            )

    def close(self) -> None:
        """The threads end once every process has closed the pipe."""
        os.close(self.fd)
        self.drain(time.monotonic() + CLOSING_SECONDS)

    def _take(self) -> None:
        with suppress(BlockingIOError):
            data = b"" if self._at_end else os.read(self._source, MAX_WAITING_BYTES)
            self._at_end = not data
            self._recent += data
            del self._recent[:-RECENT_BYTES]
            self._waiting += self._stamper.stamp(data, time.time()) if self._stamper else data
            if len(self._waiting) > 2 * MAX_WAITING_BYTES:
                self._dropped_bytes += len(self._waiting) - MAX_WAITING_BYTES
                del self._waiting[:-MAX_WAITING_BYTES]
            self._changed.notify_all()

    def _keep_reading(self) -> None:
        pipe = select.poll()
        pipe.register(self._source, select.POLLIN)
        while not self._at_end:
            pipe.poll()
            with self._changed:
                while len(self._waiting) >= MAX_WAITING_BYTES and not self._is_stalled():
                    self._changed.wait(STALL_SECONDS / 4)
                self._take()
        os.close(self._source)

    def _is_stalled(self) -> bool:
        since = self._writing_since
        return since is not None and time.monotonic() - since > STALL_SECONDS

    def _keep_writing(self) -> None:
        while data := self._next():
            while data:
                count = 0
                with suppress(OSError):
                    count = self._sink.write(data) or 0  # A full non-blocking file gives None.
                data = data[count:]
                if not count:
                    time.sleep(RETRY_SECONDS)
        with suppress(OSError):
            self._sink.close()

    def _next(self) -> bytes:
        with self._changed:
            self._writing_since = None
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._waiting or self._at_end)
            data = bytes(self._waiting)
            if self._dropped_bytes:
                gap = f"\nslurmft: {self._dropped_bytes:,} bytes could not be written here\n"
                data = gap.encode() + data
            self._waiting, self._dropped_bytes = bytearray(), 0
            self._writing_since = time.monotonic() if data else None
            self._changed.notify_all()
            return data


def older_part(log: Path) -> Path:
    return log.with_name(f"{log.name}.1")


class LogFile:
    """Owns the descriptor of a log. A log that is full replaces its older part, NAME.1."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path = path
        self._max_bytes = max_bytes
        self._fd: int | None = None
        self._size = 0
        self.is_stale = False  # Set this if another host may have written to the log.

    def write(self, data: bytes) -> int:
        try:
            if self.is_stale:
                self.close()
            fd = self._open()
            if self._size >= self._max_bytes:
                self.close()
                os.replace(self._path, older_part(self._path))
                fd = self._open()
            if self._size + len(data) >= self._max_bytes:  # A part ends with a line, if it can.
                data = data[: data.find(b"\n", self._max_bytes - self._size - 1) + 1] or data
            self._size += (count := os.write(fd, data))
            return count
        except OSError:
            self.close()  # An eviction breaks a descriptor for good.
            raise

    def _open(self) -> int:
        if self._fd is None:
            self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            self._size = os.fstat(self._fd).st_size
        return self._fd

    def close(self) -> None:
        fd, self._fd, self.is_stale = self._fd, None, False
        if fd is not None:
            with suppress(OSError):
                os.close(fd)


def trim(log: Path, max_bytes: int) -> None:
    """Rotates a log that several processes hold open, by a copy. Never raises."""
    with suppress(OSError):
        if log.stat().st_size > max_bytes:
            try:
                shutil.copyfile(log, older_part(log))
            finally:
                os.truncate(log, 0)


@contextmanager
def relayed_output() -> Iterator[int]:
    """Relays stdout and stderr, also those of child processes. Gives the real stdout."""

    def flush() -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()

    with ExitStack() as undo:
        flush()
        real = {fd: files.ForgivingFile(os.dup(fd), "w") for fd in (1, 2)}
        for fd, file in real.items():
            undo.callback((relay := Relay(file)).close)
            undo.callback(os.dup2, file.fileno(), fd)
            os.dup2(relay.fd, fd)
        undo.callback(flush)
        yield real[1].fileno()
