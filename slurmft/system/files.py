"""Files that several hosts share, as on NFS or Lustre. Internal.

A shared file system differs from a disk in four ways, and this module deals with the first three:

- A host remembers for up to a minute that a name was missing. So "no such file" is believed only
  once a listing of the folder agrees.
- A host caches sizes and times, and refreshes them when the file is opened. So readers open a file
  and never ask `stat` about it.
- Any call may fail for a while: with EIO until an evicted client has reconnected, and with ESTALE
  when another host replaces the file. So calls are repeated, for up to MAX_OUTAGE_SECONDS.
- A file's time comes from another machine's clock. Compare it only with another file's time.
"""

import errno
import functools
import io
import logging
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO, ParamSpec, TypeVar

from slurmft.errors import StoreError

MAX_OUTAGE_SECONDS = 300.0
MAX_UNSYNCED_BYTES = 1 << 20
TRANSIENT = (errno.EIO, errno.ESTALE, errno.ESHUTDOWN, errno.ENOTCONN, errno.ETIMEDOUT)
REFUSALS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)  # Somebody must mend these.
P = ParamSpec("P")
T = TypeVar("T")
_may_wait = ContextVar("may_wait", default=True)
log = logging.getLogger(__name__)


class Unavailable(StoreError, OSError):
    """The file system is in an outage, and the caller could not wait for it any longer."""


def retrying(call: Callable[P, T]) -> Callable[P, T]:
    """Repeats a call until an outage of the file system is over. It must be safe to repeat."""

    @functools.wraps(call)
    def repeat(*args: P.args, **kwargs: P.kwargs) -> T:
        if not _may_wait.get():
            return call(*args, **kwargs)
        deadline, pause_seconds = time.monotonic() + MAX_OUTAGE_SECONDS, 1 / 128
        while True:
            try:
                with no_retry():  # The outermost retrying call does all of the waiting.
                    return call(*args, **kwargs)
            except OSError as error:
                if error.errno not in TRANSIENT:
                    raise
                if time.monotonic() > deadline:
                    raise_if_transient(error)
                if pause_seconds == 1 / 2:
                    log.warning("waiting for the file system: %s", error)
            time.sleep(pause_seconds)
            pause_seconds = min(2 * pause_seconds, 1)

    return repeat


def raise_if_transient(error: Exception) -> None:
    """Keeps an outage from being reported as bad input or as a damaged file."""
    if isinstance(error, OSError) and error.errno in TRANSIENT:
        raise Unavailable(error.errno, error.strerror, error.filename) from error


def when_writable(call: Callable[[], T]) -> T:
    """Like `retrying`, and also waits while the file system is full or read-only."""
    deadline, warned = time.monotonic() + MAX_OUTAGE_SECONDS, False
    while True:
        try:
            return retrying(call)()
        except OSError as error:
            if error.errno not in REFUSALS or time.monotonic() > deadline:
                raise
            if not warned:
                log.warning("waiting up to %g s to write: %s", MAX_OUTAGE_SECONDS, error)
            warned = True
        time.sleep(0.5)


@contextmanager
def no_retry() -> Iterator[None]:
    """Makes retrying calls fail at once, for a caller that must not block and will try again."""
    token = _may_wait.set(False)
    try:
        yield
    finally:
        _may_wait.reset(token)


@retrying
def exists(path: Path) -> bool:
    """Sees a file that another host has just made, and leaves it ready to be opened."""
    if path.exists():
        return True
    try:
        if not exists(path.parent) or path.name not in os.listdir(path.parent):
            return False
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return False
    # The listing has made NFS forget that the name was missing. A FUSE client forgets when asked
    # to create the name. This link cannot really create it, since a folder cannot be linked.
    with suppress(OSError):
        os.link(path.parent, path)
    if not os.path.lexists(path):
        raise OSError(errno.ESTALE, "it is listed, but cannot be opened yet", str(path))
    return path.exists()


def afresh(call: Callable[[Path], T], path: Path) -> T:
    """Calls `call(path)`, which raises FileNotFoundError only if the file is really missing."""
    try:
        return call(path)
    except FileNotFoundError:
        if not exists(path):
            raise
        return call(path)


def open_file(path: Path) -> BinaryIO:
    """Opens a file for reading. Reads may fail too, so the whole caller should be `retrying`."""
    return afresh(lambda found: found.open("rb"), path)


@retrying
def read_file(path: Path, max_bytes: int = 256 << 20) -> bytes:
    with open_file(path) as file:
        if os.fstat(file.fileno()).st_size > max_bytes:
            raise OSError(errno.EFBIG, f"it is larger than {max_bytes >> 20} MiB")
        return file.read()


@retrying
def status_of(path: Path) -> os.stat_result:
    with open_file(path) as file:
        return os.fstat(file.fileno())


@retrying
def list_folder(folder: Path, suffix: str = "") -> list[Path]:
    """Lists the entries with that suffix, in order. A missing folder has none."""
    try:
        names = afresh(os.listdir, folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [folder / name for name in sorted(names) if name.endswith(suffix)]


@retrying
def make_folder(folder: Path, mode: int = 0o777, *, parents: bool = False) -> None:
    """Unlike `Path.mkdir`, this is not upset by a folder that another host has just made.

    A live run must not ask for `parents`: they may be missing because they were moved or unmounted.
    """
    if not exists(folder):
        if parents:
            make_folder(folder.parent, parents=True)
        with suppress(FileExistsError):  # Another process was quicker.
            folder.mkdir(mode)


@retrying
def remove_file(path: Path) -> None:
    with suppress(FileNotFoundError):
        afresh(os.unlink, path)


@retrying
def replace_file(
    path: Path,
    data: bytes,
    *,
    private: bool = False,
    sync: bool = True,
    only_if: Callable[[], bool] = lambda: True,
) -> None:
    """Readers see the old contents or the new, never a mixture.

    The file lands in the folder that `only_if` has looked at, even if another takes its place.
    """
    if not only_if():
        return
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
    fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666)
    try:
        with open(fd, "wb") as file:
            file.write(data)
            if sync:
                file.flush()
                os.fsync(fd)
        if only_if():
            os.replace(temporary, path)  # Only a closed file is sure to be whole for other hosts.
            return
    except Exception:
        with suppress(OSError):
            os.unlink(temporary)
        raise
    os.unlink(temporary)


class Appender:
    """The only writer of a file that grows. It owns the bytes that have not been synced yet.

    An evicted client drops the writes that it had accepted, and its descriptors stay broken. So
    after any error the file is opened again, and all unsynced bytes are written again in place.
    """

    def __init__(self, path: Path, truncate: bool = False) -> None:
        """Touches nothing until `flush`."""
        self._path = path
        self._fd: int | None = None
        self._truncate = truncate
        self._synced: int | None = None  # where in the file `_unsynced` begins
        self._unsynced = bytearray()
        self._written = 0  # how much of `_unsynced` the open descriptor has taken

    def add(self, data: bytes) -> None:
        self._unsynced += data

    @property
    def unsynced_bytes(self) -> int:
        return len(self._unsynced)

    def has_lost_bytes(self) -> bool:
        """Whether the file has been cut short, or an older copy has taken its place."""
        if not self._synced or self._path.stat().st_size >= self._synced:
            return False
        return status_of(self._path).st_size < self._synced

    def flush(self, sync: bool = False) -> int:
        """Writes what was added, and returns the offset of its end. After an error, call again."""
        try:
            if self._fd is None:
                make_folder(self._path.parent)
                flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC * self._truncate
                self._fd = os.open(self._path, flags, 0o666)
                self._written, self._truncate = 0, False
            if self._synced is None:
                self._synced = os.fstat(self._fd).st_size
            while rest := self._unsynced[self._written : self._written + MAX_UNSYNCED_BYTES]:
                self._written += os.pwrite(self._fd, rest, self._synced + self._written)
            if self._written > (0 if sync else MAX_UNSYNCED_BYTES):
                os.fsync(self._fd)
                self._synced, self._written = self._synced + self._written, 0
                self._unsynced.clear()
            return self._synced + self._written
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            with suppress(OSError):  # A caller that needs the bytes has synced them.
                os.close(fd)


class ForgivingFile(io.FileIO):
    """Drops what its file refuses."""

    def write(self, data: Any) -> int:
        with suppress(OSError):
            return super().write(data)
        with suppress(OSError):  # An eviction breaks a descriptor for good.
            if os.path.isfile(path := os.readlink(f"/proc/self/fd/{self.fileno()}")):
                with open(path, "ab") as again:
                    os.dup2(again.fileno(), self.fileno())
                return super().write(data)
        return memoryview(data).nbytes


def forgive_output() -> None:
    """From now on stdout and stderr drop what their file refuses, so that `print` never raises."""
    for name in ("stdout", "stderr"):
        if (old := getattr(sys, name)) and old is getattr(sys, f"__{name}__"):
            with suppress(OSError):
                raw = ForgivingFile(old.fileno(), "w", closefd=False)
                buffer = raw if old.write_through else io.BufferedWriter(raw)
                options = (old.encoding, old.errors, None, old.line_buffering, old.write_through)
                setattr(sys, name, new := io.TextIOWrapper(buffer, *options))
                for handler in logging.root.handlers:
                    if isinstance(handler, logging.StreamHandler) and handler.stream is old:
                        handler.setStream(new)
