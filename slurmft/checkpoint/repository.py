"""The checkpoints in a store: writing, finding and deleting them in a crash-safe order.

A checkpoint is written as its `started` marker, its shards, its index and then its manifest, and
is deleted in the reverse order. Wherever a process dies, a manifest therefore has all its shards,
and a shard has a marker that leads a later sweep to it.
"""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, TypeVar

import msgspec

from slurmft.checkpoint import document, index, keys, manifest, retention
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.manifest import Manifest, Part
from slurmft.checkpoint.shard import Tail
from slurmft.checkpoint.store import Compression, open_store, read_twice, retry
from slurmft.errors import CorruptError, InputError, StoreError

READER_EXPIRY_SECONDS = 3600.0
UPLOAD_SECONDS = 1800.0
_SHARD_ATTEMPTS = 3
_MARKER = b'{"version":1}\n'
T = TypeVar("T")


class CheckpointInfo(msgspec.Struct, frozen=True):
    id: SnapshotId
    uri: str
    created_at: float


class Repository:
    """Owns a store, and remembers when its checkpoints were made. Thread-safe."""

    def __init__(
        self, uri: str, compression: Compression = "auto", upload_seconds: float = UPLOAD_SECONDS
    ) -> None:
        self._upload_seconds = upload_seconds
        self.store = open_store(uri, compression)
        self.uri = self.store.uri
        self._times: dict[SnapshotId, float] = {}

    def write_shard(
        self, id: SnapshotId, rank: int, shard: memoryview, cancel: threading.Event | None = None
    ) -> Part:
        """Waits out throttling for up to `upload_seconds`."""
        tail = Tail.of(shard, f"rank {rank}'s snapshot")
        tail.expect(id, rank)
        whole_bytes = tail.data_bytes - tail.data_bytes % tail.chunk_bytes
        tail.check(shard[whole_bytes : tail.data_bytes], whole_bytes)  # The store checks the rest.
        part = manifest.describe(shard, tail)
        marker, crcs = keys.started(id, tail.world_size), tail.crcs_of(0, whole_bytes)
        cancel, deadline = cancel or threading.Event(), time.monotonic() + self._upload_seconds
        # One rank's failure would discard every other rank's work, so it starts again.
        attempts_left = _SHARD_ATTEMPTS if self.store.remote else 1
        with retry.uploading(deadline, cancel):
            while True:
                try:
                    self._mark_started(marker)
                    self.store.write_blob(
                        keys.shard(id, rank), shard, crcs, tail.chunk_bytes, cancel
                    )
                    return part
                except StoreError:
                    attempts_left -= 1
                    if not attempts_left or time.monotonic() >= deadline:
                        raise
                    if cancel.wait(retry.backoff_seconds(retry.MAX_ATTEMPTS)):
                        raise

    def _mark_started(self, marker: str) -> None:
        try:  # Reading first spares the store a write from every rank.
            self.store.get(marker)
        except CorruptError:
            self.store.put(marker, _MARKER)

    def commit(
        self, id: SnapshotId, parts: Iterable[Part], identity: dict[str, Any] | None = None
    ) -> CheckpointInfo:
        """Makes a checkpoint of shards that are all durable. Safe to repeat."""
        new = manifest.build(id, manifest.merge(parts), identity, time.time())
        key, encoded = keys.manifest(id), document.encode(new)
        manifest.check_size(len(encoded), f"the manifest of {id}")
        try:
            self.store.get(keys.started(id, new.world_size))
        except CorruptError:
            raise CorruptError(
                f"cannot commit {id}: its shards were swept from {self.uri}"
            ) from None
        if new.world_size > 1:
            self.store.put(keys.index(id), index.encode(new))
        if not self.store.put(key, encoded, exclusive=True):
            old = self.manifest(id)
            if old.shards != new.shards:
                raise StoreError(
                    f"{self.store.uri_of(key)} exists with other shards: "
                    "is a second job writing to the same place?"
                )
            new = old
        self._times[id] = new.created_at
        return CheckpointInfo(id, self.store.uri_of(key), new.created_at)

    def discard(self, id: SnapshotId, world_size: int) -> None:
        """Frees the shards of a save that nobody has tried to commit, or ever will."""
        self._delete_shards({id: world_size})

    def checkpoints(self) -> list[CheckpointInfo]:
        """The complete ones, oldest first. Times are the store's."""
        found = sorted(keys.find(self.store, "manifests/"), key=lambda file: file.id)
        return [
            CheckpointInfo(file.id, self.store.uri_of(file.key), file.modified)
            for file in found
            if not file.temporary
        ]

    def find(self, step: int | None = None) -> list[SnapshotId]:
        """The complete ones, oldest first. A step that was asked for must be among them."""
        ids = [checkpoint.id for checkpoint in self.checkpoints()]
        found = [id for id in ids if step in (None, id.step)]
        if step is not None and not found:
            steps = ", ".join(map(str, sorted({id.step for id in ids})[-20:])) or "none"
            raise InputError(f"{self.uri} has no checkpoint of step {step}. It has: {steps}")
        return found

    def manifest(self, id: SnapshotId) -> Manifest:
        return self._read_manifest(id, lambda data, where: manifest.decode(data, id, where))

    def newest_generation(self) -> int:
        """Of anything in the store, complete or not. 0 if there is nothing."""
        folders = ("manifests/", "started/")
        found = (file for folder in folders for file in keys.find(self.store, folder))
        return max((file.id.generation for file in found), default=0)

    @contextlib.contextmanager
    def reading(self, id: SnapshotId, linger: bool = False) -> Iterator[None]:
        """Keeps `prune`, in any process, off a checkpoint. One reader in a job is enough.

        With `linger` the marker is left to expire, for readers that may outlast this one.
        """
        key = keys.reader(id, secrets.token_bytes(8))
        finished = threading.Event()

        def mark() -> None:
            with contextlib.suppress(StoreError):  # The store may be read-only for us.
                self.store.put(key, _MARKER)

        def renew() -> None:
            while not finished.wait(READER_EXPIRY_SECONDS / 6):
                mark()

        mark()
        renewer = threading.Thread(target=renew, name="slurmft-reader", daemon=True)
        renewer.start()
        try:
            yield
        finally:
            finished.set()
            renewer.join()
            if not linger:
                with contextlib.suppress(StoreError):
                    self.store.delete([key])

    def prune(
        self,
        keep_last: int,
        keep_daily: bool,
        protect: Collection[SnapshotId] = (),
        unusable: Collection[SnapshotId] = (),
    ) -> list[SnapshotId]:
        """Deletes and returns what retention lets go, and sweeps what can never be completed."""
        manifests = list(keys.find(self.store, "manifests/"))
        complete = {file.id: file.modified for file in manifests if not file.temporary}
        if not complete:
            return []
        newest = max(complete)
        spared = {*protect, *self._being_read()}
        if keep_daily and len(complete) > keep_last:
            complete = {id: self._created_at(id, modified) for id, modified in complete.items()}
        expired = retention.expired(complete, keep_last, keep_daily, spared, unusable)
        leftovers = [file.key for file in manifests if file.temporary and file.id < newest]
        self.store.delete([*map(keys.manifest, expired), *leftovers])
        for id in expired:
            self._times.pop(id, None)
        if expired:  # A reader that came meanwhile may have the manifest already.
            spared |= self._being_read()

        kept = (complete.keys() - expired) | spared
        markers = [
            file
            for file in keys.find(self.store, "started/")
            if file.id < newest and (file.temporary or file.id not in kept)
        ]
        doomed = {id: keys.SHARD_PREFIXES for id in expired if id not in kept}
        doomed.update((file.id, file.world_size) for file in markers if file.id not in kept)
        self._delete_shards(doomed)
        if doomed.keys() - expired:
            self.store.abort_uploads(
                lambda key: (f := keys.parse(key)) is not None and f.id in doomed
            )
        self.store.delete([file.key for file in markers])
        return expired

    def _read_manifest(self, id: SnapshotId, decode: Callable[[bytes, str], T]) -> T:
        with self.store.open_blob(keys.manifest(id)) as blob:
            manifest.check_size(blob.size, blob.uri)
            return read_twice(lambda: decode(bytes(blob.read(0, blob.size)), blob.uri))

    def _created_at(self, id: SnapshotId, modified: float) -> float:
        """By its manifest, since a copy of the store has all its files from one day."""
        if id not in self._times:
            try:
                self._times[id] = self._read_manifest(id, manifest.created_at)
            except CorruptError:
                return modified
        return self._times[id]

    def _delete_shards(self, world_sizes: dict[SnapshotId, int]) -> None:
        if any(world_size > 1 for world_size in world_sizes.values()):
            indexes = keys.find(self.store, "indexes/")
            self.store.delete([file.key for file in indexes if file.id in world_sizes])
        for id, world_size in world_sizes.items():
            ranks = range(min(world_size, keys.SHARD_PREFIXES))
            folders = [keys.shard_folder(id, rank) for rank in ranks]
            self.store.delete([f.key for folder in folders for f in keys.find(self.store, folder)])

    def _being_read(self) -> set[SnapshotId]:
        readers = list(keys.find(self.store, "readers/"))
        oldest = time.time() - READER_EXPIRY_SECONDS
        self.store.delete([file.key for file in readers if file.modified < oldest])
        return {file.id for file in readers if file.modified >= oldest}
