"""The checkpoints in a store: writing, finding and deleting them in a crash-safe order.

A checkpoint is written as its `started` marker, its shards, its index and then its manifest, and
is deleted in the reverse order. Wherever a process dies, a manifest therefore has all its shards,
and a shard has a marker that leads a later sweep to it.

A writer checks its claim after its marker and before its shard, and a successor lists the markers
after it has claimed. One of the two sees the other, so no two writers use the same generation.
"""

import contextlib
import math
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import msgspec

from slurmft.checkpoint import claims, document, index, keys, manifest, marks, retention
from slurmft.checkpoint.ids import Branch, SnapshotId
from slurmft.checkpoint.manifest import Manifest, Part
from slurmft.checkpoint.marks import Marks
from slurmft.checkpoint.shard import Tail
from slurmft.checkpoint.store import Compression, open_store, read_twice, retry
from slurmft.errors import CorruptError, InputError, StoreError

READER_EXPIRY_SECONDS = 3600.0
UPLOAD_SECONDS = 1800.0
_SHARD_ATTEMPTS = 3
_DELETION_SECONDS = 30.0  # A deletion that has not begun by then is taken to have died.
_MARKER = b'{"version":1}\n'
T = TypeVar("T")


class CheckpointInfo(msgspec.Struct, frozen=True):
    id: SnapshotId
    uri: str
    created_at: float


class Repository:
    """Owns a store, and remembers when its checkpoints were made. Thread-safe.

    With a `token`, it changes the store only while that claim stands. It never makes the store's
    folder, so that one that was unmounted or moved does not come back empty.
    """

    def __init__(
        self,
        uri: str,
        compression: Compression = "auto",
        upload_seconds: float = UPLOAD_SECONDS,
        token: claims.Token | None = None,
    ) -> None:
        self.token = token
        self._upload_seconds = upload_seconds
        self.store = open_store(uri, compression)
        self.store.creates_itself = False
        self.uri = self.store.uri
        self._times: dict[SnapshotId, float] = {}

    def check_claim(self) -> None:
        if self.token:
            claims.check(self.store, self.token)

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
                    self.check_claim()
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
            self.check_claim()
            self.store.put(marker, _MARKER)

    def commit(
        self,
        id: SnapshotId,
        parts: Iterable[Part],
        identity: dict[str, Any] | None = None,
        kept_by: Mapping[str, str] | None = None,
    ) -> CheckpointInfo:
        """Makes a checkpoint of shards that are all durable. Safe to repeat.

        `kept_by` gives the pins and holds that it is never to be seen without, and whose they are.
        """
        new = manifest.build(id, manifest.merge(parts), identity, time.time())
        key, encoded = keys.manifest(id), document.encode(new)
        manifest.check_size(len(encoded), f"the manifest of {id}")
        self.check_claim()
        try:
            self.store.get(keys.started(id, new.world_size))
        except CorruptError:
            raise CorruptError(
                f"cannot commit {id}: its shards were swept from {self.uri}"
            ) from None
        if new.world_size > 1:
            self.store.put(keys.index(id), index.encode(new))
        for kind, by in (kept_by or {}).items():
            marks.add(self.store, id, kind, by)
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
        self.check_claim()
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

    def marks(self) -> Marks:
        return marks.read(self.store)

    def check_shard(self, id: SnapshotId, rank: int, checksum: int) -> None:
        """Refuses a sound shard that is not the one committed. The index keeps this cheap."""
        with contextlib.suppress(CorruptError), self.store.open_blob(keys.index(id)) as blob:
            listed = index.Index(blob, id, rank).manifest.shards
            if rank < len(listed) and listed[rank].checksum == checksum:
                return
        shards = self.manifest(id).shards
        if rank >= len(shards) or shards[rank].checksum != checksum:
            where = self.store.uri_of(keys.shard(id, rank))
            raise CorruptError(f"{where} is not the shard that its manifest names")

    def has_all_shards(self, id: SnapshotId) -> bool:
        """Lists them, and reads none."""
        try:
            shards = self.manifest(id).shards
        except CorruptError:
            return False
        folders = {keys.shard_folder(id, rank) for rank in range(len(shards))}
        found = {entry.key for folder in folders for entry in self.store.list(folder)}
        return all(shard.uri in found for shard in shards)

    def newest_generation(self) -> int:
        """Of anything in the store, complete or not. 0 if there is nothing."""
        folders = ("manifests/", "started/", "marks/")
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

    def keep(self, id: SnapshotId, kind: str, by: str = "") -> bool:
        """Pins or holds a checkpoint against retention in any process. False if it is too late.

        A deletion writes its mark and then reads this one, and here the order is the reverse.
        """
        marks.add(self.store, id, kind, by)
        deadline = time.monotonic() + _DELETION_SECONDS
        while True:
            made_at = self.marks().of(id)
            if id not in self.find():
                marks.remove(self.store, [id], kind)
                return False
            is_recent = made_at.get("deleted", -math.inf) > made_at.get(kind, 0) - _DELETION_SECONDS
            if not is_recent or time.monotonic() > deadline:
                return True
            time.sleep(0.1)

    def remove(self, id: SnapshotId) -> bool:
        """Deletes a checkpoint for a person. False if it is pinned or held."""
        if not self._withdraw([id], "pinned", "held"):
            return False
        if id not in self._being_read(self.marks().of(id).get("deleted", 0.0)):
            self._sweep({id}, id.__eq__)
        marks.add(self.store, id, "deleted")  # There is room for it by now.
        return True

    def reconcile(
        self,
        branches: Mapping[SnapshotId, Branch | None],
        known: Collection[SnapshotId],
        last: SnapshotId | None = None,
    ) -> tuple[list[SnapshotId], list[SnapshotId]]:
        """Records a run's `branches`, and looks for the checkpoints that are `known` to it.

        Returns those that were deleted on purpose, and those that are missing. The `last` one
        also counts as missing if a shard is.
        """
        self.check_claim()
        marks.set_branches(self.store, branches)
        found = set(self.find())
        if last and last in found and not self.has_all_shards(last):
            found.remove(last)
        deleted = self.marks().having("deleted") - found
        self.check_claim()  # An empty listing of a store that has just gone proves nothing.
        marks.remove(self.store, deleted.difference(known), "deleted")
        gone = set(known) - found
        return sorted(gone & deleted), sorted(gone - deleted)

    def prune(
        self,
        keep_last: int,
        keep_daily: bool,
        protect: Collection[SnapshotId] = (),
        unusable: Collection[SnapshotId] = (),
    ) -> list[SnapshotId]:
        """Deletes and returns what retention lets go, and sweeps what can never be completed.

        Their `deleted` marks stay until `reconcile` is told that the run has heard of them.
        """
        self.check_claim()
        manifests = list(keys.find(self.store, "manifests/"))
        complete = {file.id: file.modified for file in manifests if not file.temporary}
        if not complete:
            return []
        newest, marked = max(complete), self.marks()
        now = complete[newest]
        spared = {*protect, *self._being_read(now), *marked.kept.intersection(complete)}
        if keep_daily and len(complete) > keep_last:
            complete = {id: self._created_at(id, modified) for id, modified in complete.items()}
        unusable, left = {*unusable, *marked.abandoned}, marked.having("left", "tip")
        expired = retention.expired(complete, keep_last, keep_daily, spared, unusable, left)
        self.store.delete([file.key for file in manifests if file.temporary and file.id < newest])
        if expired := self._withdraw(expired, "pinned", "held", "tip"):
            spared |= self._being_read(now)  # A reader that came meanwhile may have the manifest.
        kept = (complete.keys() - expired) | spared
        self._sweep(expired, lambda id: id < newest and id not in kept)
        return expired

    def _withdraw(self, ids: list[SnapshotId], *unless: str) -> list[SnapshotId]:
        """Deletes the manifests of those that have none of the marks `unless`, and returns them."""
        if not ids:
            return []
        for id in ids:
            with contextlib.suppress(StoreError):  # A full disk must not keep us from freeing it.
                marks.add(self.store, id, "deleted")
        spared = self.marks().having(*unless).intersection(ids)
        marks.remove(self.store, spared, "deleted")
        withdrawn = [id for id in ids if id not in spared]
        self.store.delete([keys.manifest(id) for id in withdrawn])
        marks.remove(self.store, withdrawn, "tip")
        for id in withdrawn:
            self._times.pop(id, None)
        return withdrawn

    def _sweep(
        self, withdrawn: Collection[SnapshotId], is_dead: Callable[[SnapshotId], bool]
    ) -> None:
        """Deletes all that is left of the saves and checkpoints that have no manifest."""
        markers = [file for file in keys.find(self.store, "started/") if is_dead(file.id)]
        doomed = {id: keys.SHARD_PREFIXES for id in withdrawn if is_dead(id)}
        doomed.update((file.id, file.world_size) for file in markers)
        self._delete_shards(doomed)
        if doomed.keys() - withdrawn:
            self.store.abort_uploads(
                lambda key: (f := keys.parse(key)) is not None and f.id in doomed
            )
        found = keys.find(self.store, "marks/")
        stale = [f for f in found if is_dead(f.id) and (f.temporary or f.kind != "deleted")]
        self.store.delete([file.key for file in (*stale, *markers)])

    def _read_manifest(self, id: SnapshotId, decode: Callable[[bytes, str], T]) -> T:
        with self.store.open_blob(keys.manifest(id)) as blob:
            manifest.check_size(blob.size, blob.uri)
            return read_twice(lambda: decode(bytes(blob.read(0, blob.size)), blob.uri))

    def _created_at(self, id: SnapshotId, modified: float) -> float:
        """Reads the time from the manifest, since copying a store resets its files' times."""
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

    def _being_read(self, now: float) -> set[SnapshotId]:
        """`now` is the time of a recent file, since the store's clock may differ from ours."""
        readers = list(keys.find(self.store, "readers/"))
        oldest = now - READER_EXPIRY_SECONDS
        self.store.delete([file.key for file in readers if file.modified < oldest])
        return {file.id for file in readers if file.modified >= oldest}
