"""What every store offers: small objects, and large blobs that are read by range."""

from __future__ import annotations

import builtins
import contextlib
import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Literal, NamedTuple

from slurmft.checkpoint import _copy
from slurmft.checkpoint.store import container
from slurmft.checkpoint.store.blob import MAX_BLOB_BYTES, Blob, Source
from slurmft.checkpoint.store.retry import check_cancelled as check_cancelled
from slurmft.errors import Error, InputError

if TYPE_CHECKING:
    from typing_extensions import Buffer

Compression = Literal["auto", "none", "zstd"]


class Entry(NamedTuple):
    key: str
    size: int
    modified: float  # Unix seconds, by the store's clock


class Store(ABC):
    """Thread-safe. Keys are relative and separated by "/".

    A missing key or an undecodable blob raises CorruptError; any other failure, StoreError.
    """

    remote = False  # Whether it is an object store.

    def __init__(self, uri: str, compress: bool) -> None:
        self.uri = uri
        self._compress = compress
        self.creates_itself = True  # If not, only `create` makes the folder of a directory store.

    def uri_of(self, key: str) -> str:
        return f"{self.uri.rstrip('/')}/{key}"

    def create(self) -> None:  # noqa: B027
        """Makes the store's own folder, if it is of a kind that has one."""

    def keep_one_connection(self) -> None:  # noqa: B027
        """Asks that others be closed after their request, for a process that seldom needs two."""

    @abstractmethod
    def put(self, key: str, data: bytes, exclusive: bool = False) -> bool:
        """Writes a small object, atomically and durably.

        An exclusive put returns False if other bytes are there already. Finding the same bytes
        is success, so that a put whose answer was lost can be repeated.
        """

    @abstractmethod
    def get(self, key: str) -> bytes: ...

    def write_blob(
        self,
        key: str,
        data: memoryview,
        crcs: Buffer,
        chunk_bytes: int,
        cancel: threading.Event | None = None,
    ) -> int:
        """Writes a shard, atomically and durably, and returns how many bytes it takes.

        `crcs` holds the little-endian CRC32Cs of the first whole chunks of `data`; if a chunk does
        not match, the result is CorruptError. Setting `cancel` ends the write with StoreError.
        Once this returns or raises, `data` is no longer being read.
        """
        action = f"write {self.uri_of(key)}"
        source = Source(action, data.cast("B"), memoryview(crcs).cast("B"), chunk_bytes)
        if data.nbytes > MAX_BLOB_BYTES:
            raise InputError(f"cannot {action}: it is over 1 TiB; use more ranks")
        # Bytes that only look like a container go inside one, so that readers never have to guess.
        lookalike = source.data[-len(container.MAGIC) :] == container.MAGIC
        compress = (self._compress or lookalike) and data.nbytes > 0
        return self._write(key, source, compress, cancel or threading.Event())

    def open_blob(self, key: str) -> Blob:
        """Blobs describe themselves, so this reads them however they were written."""
        stored = self._open(key)
        try:
            return container.unwrap(stored)
        except BaseException:
            stored.close()
            raise

    def probe(self, blob_bytes: int = 4096) -> None:
        """Does once, for real, all that a checkpoint needs of the store, and leaves nothing there.

        A store that answers but cannot keep checkpoints safely raises InputError.
        """
        folder, data = f"probe-{secrets.token_hex(8)}", secrets.token_bytes(blob_bytes)
        small, large = keys = f"{folder}/small", f"{folder}/large"
        self.list(folder)  # If this fails there is nothing to clean up, nor a way to.
        self.create()
        try:
            self.put(small, b"first", exclusive=True)
            if self.put(small, b"second", exclusive=True):
                raise InputError(
                    f"{self.uri} ignores conditional writes (If-None-Match), so one job could "
                    "replace another's checkpoint: upgrade the server or, for Google Cloud "
                    "Storage, use gs://bucket/prefix"
                )
            self.write_blob(large, memoryview(data), _copy.checksums(data, 4096), 4096)
            with self.open_blob(large) as blob:
                same = blob.read(0, blob.size) == data and self.get(small) == b"first"
            listed = {entry.key for entry in self.list(folder)}
        except Error:
            with contextlib.suppress(Error):  # The first error is the one that tells why.
                self.delete(entry.key for entry in self.list(folder))
            raise
        self.delete(keys)
        if not same or listed != set(keys):
            raise InputError(f"{self.uri} did not give back what was written: use another store")

    @abstractmethod
    def _write(self, key: str, source: Source, compress: bool, cancel: threading.Event) -> int: ...

    @abstractmethod
    def _open(self, key: str) -> Blob:
        """The bytes as they are stored."""

    @abstractmethod
    def list(self, prefix: str = "") -> builtins.list[Entry]:
        """Everything under a folder, in order of key, with what unfinished writes left."""

    @abstractmethod
    def delete(self, keys: Iterable[str]) -> None:
        """Missing keys are fine."""

    @abstractmethod
    def abort_uploads(self, abandoned: Callable[[str], bool]) -> None:
        """Frees the unfinished uploads, invisible to `list`, whose keys are `abandoned`."""
