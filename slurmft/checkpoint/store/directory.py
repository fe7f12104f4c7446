"""A store in a directory, local or shared.

A file is written under a temporary name, synced, and only then given its final name, so neither a
crash nor a full disk leaves a partial file there. Nothing takes a lock: those are unsafe on NFS
and Lustre. Each operation is safe to repeat, and waits out an outage of the file system.

Shards go from their slot to the device by direct I/O. Through the page cache, a save would cost a
core and the memory bandwidth that training needs, and as much memory again as the shard.
"""

from __future__ import annotations

import builtins
import contextlib
import errno
import fcntl
import mmap
import os
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from slurmft.checkpoint.store import container
from slurmft.checkpoint.store.base import Entry, Store, check_cancelled
from slurmft.checkpoint.store.blob import MAX_BLOB_BYTES, Blob, Source
from slurmft.errors import CorruptError, StoreError
from slurmft.system import files

_DIRECT_PIECE_BYTES = 32 << 20
_COMPRESSED_PIECE_BYTES = 4 << 20


@contextlib.contextmanager
def _errors(action: str, path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        files.raise_if_transient(error)
        if action == "read" and isinstance(error, FileNotFoundError):
            raise CorruptError(f"{path} is missing") from error
        raise StoreError(f"cannot {action} {path}: {error.strerror}") from error


def _write_all(fd: int, data: memoryview) -> None:
    while data:
        data = data[os.write(fd, data) :]


def _write_direct(fd: int, data: memoryview) -> None:
    """Writes whole pages past the cache if the kernel agrees, and the rest through it."""
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
        data = data[os.write(fd, data[: len(data) - len(data) % mmap.PAGESIZE]) :]
    except OSError as error:
        if error.errno != errno.EINVAL:  # The file system has no direct I/O, or data is unaligned.
            raise
    fcntl.fcntl(fd, fcntl.F_SETFL, 0)
    _write_all(fd, data)


def _create(root: Path, path: Path, attempts: int = 10) -> int:
    """Makes the folders inside `root`, but never `root` itself."""
    try:
        for folder in reversed(path.relative_to(root).parents[:-1]):
            files.make_folder(root / folder)
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    except FileNotFoundError:  # A delete removed the folder while it was still empty.
        if attempts == 1:
            raise
        return _create(root, path, attempts - 1)


def _sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


class _FileBlob(Blob):
    """Owns the descriptors of one file, and opens another when an eviction has broken the last."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._files: builtins.list[BinaryIO] = []  # Other threads may still use the older ones.
        self._is_broken = False
        with _errors("read", path):
            super().__init__(str(path), self._open())

    @files.retrying
    def _open(self) -> int:
        self._files.append(file := files.open_file(self._path))
        self._is_broken = False
        status = os.fstat(file.fileno())
        self._device = status.st_dev
        return status.st_size

    def _read_into(self, offset: int, out: memoryview) -> None:
        with _errors("read", self.uri):
            while out:
                if not (count := self._read_some(offset, out)):
                    raise CorruptError(f"{self.uri} was cut short while it was being read")
                offset, out = offset + count, out[count:]

    @files.retrying
    def _read_some(self, offset: int, out: memoryview) -> int:
        if self._is_broken:  # An eviction breaks a descriptor for good.
            self._open()
        try:
            return os.preadv(self._files[-1].fileno(), [out], offset)
        except OSError:
            self._is_broken = True
            raise

    def view(self) -> memoryview | None:
        """Maps only a local disk's files: on a mapping, a file server's outage is a SIGBUS."""
        if not self.size:
            return memoryview(b"")
        device = self._device
        if not os.path.exists(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}"):
            return None
        with _errors("read", self.uri):
            # The mapping goes when its last view does, which may be after the blob is closed.
            return memoryview(mmap.mmap(self._files[-1].fileno(), self.size, prot=mmap.PROT_READ))

    def close(self) -> None:
        for file in self._files:
            with contextlib.suppress(OSError):
                file.close()


class DirectoryStore(Store):
    def __init__(self, root: Path, compress: bool) -> None:
        self._root = root.expanduser().absolute()
        super().__init__(str(self._root), compress)

    def create(self) -> None:
        with _errors("write", self._root):
            self._make_root()

    def put(self, key: str, data: bytes, exclusive: bool = False) -> bool:
        with _errors("write", self._root / key):
            return self._put(self._root / key, data, exclusive)

    @files.retrying
    def _put(self, path: Path, data: bytes, exclusive: bool) -> bool:
        with self._new_file(path) as (fd, temporary):
            _write_all(fd, memoryview(data))
            os.fsync(fd)
            if not exclusive:
                temporary.replace(path)
                return True
            try:
                os.link(temporary, path)
            except FileExistsError:  # NFS also says this when it repeats a link that worked.
                return files.read_file(path, MAX_BLOB_BYTES) == data
            return True

    def get(self, key: str) -> bytes:
        with _errors("read", self._root / key):
            return files.read_file(self._root / key, MAX_BLOB_BYTES)

    def _write(self, key: str, source: Source, compress: bool, cancel: threading.Event) -> int:
        with _errors("write", self._root / key):
            return self._write_file(self._root / key, source, compress, cancel)

    @files.retrying
    def _write_file(
        self, path: Path, source: Source, compress: bool, cancel: threading.Event
    ) -> int:
        check_cancelled(cancel, source.action)
        with self._new_file(path) as (fd, temporary):
            if compress:
                for piece in container.compress(source, _COMPRESSED_PIECE_BYTES):
                    check_cancelled(cancel, source.action)
                    _write_all(fd, piece.data)
            else:
                for piece in source.pieces(_DIRECT_PIECE_BYTES):
                    check_cancelled(cancel, source.action)
                    _write_direct(fd, piece.data)
                    piece.verify(source.action)
            os.fsync(fd)
            temporary.replace(path)
            return os.fstat(fd).st_size

    def _open(self, key: str) -> Blob:
        return _FileBlob(self._root / key)

    def list(self, prefix: str = "") -> builtins.list[Entry]:
        with _errors("list", self._root / prefix):
            return files.retrying(lambda: sorted(self._walk(self._root / prefix)))()

    def delete(self, keys: Iterable[str]) -> None:
        folders: set[Path] = set()
        for key in keys:
            with _errors("delete", self._root / key):
                files.remove_file(self._root / key)
            folders.update(Path(key).parents[:-1])
        for folder in sorted(folders, reverse=True):
            with contextlib.suppress(OSError):  # Not empty, or gone already.
                (self._root / folder).rmdir()

    def abort_uploads(self, abandoned: Callable[[str], bool]) -> None:
        """There are none: an unfinished write leaves a temporary file, which `list` shows."""

    def _walk(self, folder: Path) -> Iterator[Entry]:
        # Others delete as we go. Any other error must surface: an unreadable store that looked
        # empty would restart the run from scratch.
        with contextlib.suppress(FileNotFoundError), files.afresh(os.scandir, folder) as children:
            for child in children:
                if child.is_dir():
                    yield from self._walk(Path(child))
                    continue
                with contextlib.suppress(FileNotFoundError):
                    status = files.afresh(os.stat, Path(child))
                    key = str(Path(child).relative_to(self._root))
                    yield Entry(key, status.st_size, status.st_mtime)

    @contextlib.contextmanager
    def _new_file(self, path: Path) -> Iterator[tuple[int, Path]]:
        """A temporary file beside `path`. On leaving, the name that it was given is durable."""
        temporary = path.with_name(f"{path.name}.{secrets.token_hex(6)}.tmp")
        if self.creates_itself:
            self._make_root()
        fd = _create(self._root, temporary)
        try:
            yield fd, temporary
        finally:
            try:
                os.close(fd)
            finally:
                temporary.unlink(missing_ok=True)
        # Folders inside the store may be as new as the file, whoever made them.
        for folder in path.relative_to(self._root).parents:
            _sync_folder(self._root / folder)

    @files.retrying
    def _make_root(self) -> None:
        new = [folder for folder in (self._root, *self._root.parents) if not files.exists(folder)]
        files.make_folder(self._root, parents=True)
        for folder in new:
            _sync_folder(folder.parent)
