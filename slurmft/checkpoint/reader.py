"""Reads any box of any tensor from a checkpoint, whatever layout saved it.

Only the chunks that hold the box are read, a bounded window at a time, and each is verified. Where
several ranks saved the same piece, a bad copy is passed over for the next.
"""

import functools
import hashlib
import logging
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self, TypeVar

import msgspec
import numpy as np

from slurmft.checkpoint import boxes, index, keys
from slurmft.checkpoint.boxes import Box
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.manifest import TensorGroup
from slurmft.checkpoint.repository import Repository
from slurmft.checkpoint.shard import Tail, chunk_count
from slurmft.checkpoint.store import read_twice
from slurmft.errors import CorruptError

WINDOW_BYTES = 32 << 20
_OPEN_SHARDS = 64

log = logging.getLogger(__name__)
T = TypeVar("T")

Sink = Callable[[tuple[slice, ...], np.ndarray], None]
"""Takes part of a box: where it goes, and its bytes, with a last dimension for those of an item."""


class StoredShard:
    """Owns an open shard, whose tail has been verified."""

    def __init__(self, repository: Repository, id: SnapshotId, rank: int) -> None:
        self.blob = repository.store.open_blob(keys.shard(id, rank))
        try:
            self.tail = Tail.read(self.blob)
            self.tail.expect(id, rank)
        except BaseException:
            self.blob.close()
            raise

    def read_into(self, start: int, window: memoryview) -> None:
        """Reads whole chunks of tensor bytes, and verifies them."""

        def attempt() -> None:
            self.blob.read_into(start, window)
            self.tail.check(window, start)

        read_twice(attempt)

    def windows(self) -> Iterator[tuple[int, memoryview]]:
        """All the tensor bytes, verified, as (position, bytes) in one reused buffer."""
        size = chunk_count(WINDOW_BYTES, self.tail.chunk_bytes) * self.tail.chunk_bytes
        buffer = np.empty(min(size, self.tail.data_bytes), np.uint8).data
        for start in range(0, self.tail.data_bytes, size):
            window = buffer[: self.tail.data_bytes - start]
            self.read_into(start, window)
            yield start, window

    def verify(self) -> None:
        for _ in self.windows():
            pass

    def close(self) -> None:
        self.blob.close()


class _Read(NamedTuple):
    ranks: list[int]
    key: str
    stored: Box
    overlap: Box
    wanted: Box
    sink: Sink


class Reader:
    """Owns the open shards and one buffer. `rank` spreads readers over a piece's copies."""

    def __init__(self, repository: Repository, id: SnapshotId, rank: int = 0) -> None:
        self._repository = repository
        self._rank = rank
        self.where = repository.store.uri_of(keys.manifest(id))
        self.manifest = repository.manifest(id)
        self.groups: dict[str, list[TensorGroup]] = defaultdict(list)
        """A key has several groups only if ranks disagree about its shape or dtype."""
        for group in self.manifest.tensors:
            for key in group.keys:
                self.groups[key].append(group)
        self.value_ranks = {key: g.ranks for g in self.manifest.values for key in g.keys}
        self._open: OrderedDict[int, StoredShard] = OrderedDict()
        self._buffer = np.empty(0, np.uint8)
        self._buffered = (-1, 0, 0)  # Rank, start and end: small tensors share a chunk.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def shard(self, rank: int) -> StoredShard:
        if rank not in self._open:
            if len(self._open) == _OPEN_SHARDS:
                self._open.popitem(last=False)[1].close()
            shard = StoredShard(self._repository, self.manifest.id, rank)
            record = self.manifest.shards[rank]
            if (shard.blob.size, shard.tail.checksum) != (record.nbytes, record.checksum):
                shard.close()
                raise CorruptError(f"{shard.blob.uri} is not the shard that its manifest names")
            self._open[rank] = shard
        self._open.move_to_end(rank)
        return self._open[rank]

    def value(self, key: str) -> bytes:
        def read(rank: int) -> bytes:
            tail = self.shard(rank).tail
            if key not in tail.values:
                raise CorruptError(f"{tail.where} lacks {key}, which its manifest names")
            return tail.values[key]

        return self._from_any(self._in_turn(self.value_ranks[key]), read)

    def read(self, requests: Iterable[tuple[str, Box, Sink]]) -> None:
        """Feeds each sink its box. Reads go shard by shard, so that each is opened once."""
        reads = []
        for key, wanted, sink in requests:
            found = [
                _Read(self._in_turn(piece.ranks), key, stored, overlap, wanted, sink)
                for piece in self.groups[key][0].pieces
                if (overlap := wanted.intersect(stored := Box(piece.offset, piece.shape)))
            ]
            if sum(read.overlap.volume for read in found) < wanted.volume:
                raise CorruptError(f"{self.where} has only part of {key}: no rank saved the rest")
            reads += found
        for read in sorted(reads, key=lambda read: read.ranks[0]):
            self._from_any(read.ranks, functools.partial(self._read, read))

    def damage(self) -> Iterator[CorruptError]:
        """Checks every byte, and gives what is wrong with the index and each bad shard."""
        for rank in range(self.manifest.world_size):
            try:
                self.shard(rank).verify()
            except CorruptError as error:
                yield error
        store, key = self._repository.store, keys.index(self.manifest.id)
        if any(entry.key == key for entry in store.list("indexes/")):  # It need not have one.
            try:
                with store.open_blob(key) as blob:
                    read_twice(lambda: index.Index(blob, self.manifest.id, 0).verify(self.manifest))
            except CorruptError as error:
                yield error

    def digest(self) -> str:
        """A SHA-256 of every tensor's key, dtype, shape and elements."""
        differing = set(self.manifest.differing)
        total = hashlib.sha256()
        for key in sorted(self.groups):
            if key in differing:
                hashes = self._hash_copies(key)
            else:
                group = self.groups[key][0]
                hashes = [self._hash(key, group, Box.whole(group.shape))]
            total.update(b"".join(hashes))
        return total.hexdigest()

    def _hash_copies(self, key: str) -> list[bytes]:
        copies = sorted(
            (rank, number, Box(piece.offset, piece.shape))
            for number, group in enumerate(self.groups[key])
            for piece in group.pieces
            for rank in piece.ranks
        )
        return [self._hash(key, self.groups[key][n], box, rank) for rank, n, box in copies]

    def _hash(self, key: str, group: TensorGroup, box: Box, rank: int | None = None) -> bytes:
        hash = hashlib.sha256(msgspec.json.encode([key, group.dtype, group.shape]))
        for slab in box.slabs(WINDOW_BYTES // group.item_bytes) if box.volume else ():
            array = np.empty((*slab.shape, group.item_bytes), np.uint8)
            if rank is None:
                self.read([(key, slab, array.__setitem__)])
            else:
                self._read(_Read([rank], key, box, slab, slab, array.__setitem__), rank)
            hash.update(array.data)
        return hash.digest()

    def _in_turn(self, ranks: list[int]) -> list[int]:
        first = self._rank % len(ranks)
        return ranks[first:] + ranks[:first]

    @staticmethod
    def _from_any(ranks: list[int], read: Callable[[int], T]) -> T:
        for rank in ranks[:-1]:
            try:
                return read(rank)
            except CorruptError as error:
                log.warning("%s; reading another rank's copy", error)
        return read(ranks[-1])

    def _read(self, read: _Read, rank: int) -> None:
        tail = self.shard(rank).tail
        entry = tail.entries.get(read.key)
        sizes = {group.item_bytes for group in self.groups[read.key]}
        if (
            entry is None
            or Box(entry.offset, entry.local_shape) != read.stored
            or entry.item_bytes not in sizes
        ):
            raise CorruptError(
                f"{tail.where} lacks the piece of {read.key} that its manifest names"
            )
        item = entry.item_bytes
        strides = (*boxes.strides(entry.local_shape, item), 1)
        for part, start, length in boxes.spans(
            read.overlap, read.stored, item, WINDOW_BYTES, tail.chunk_bytes
        ):
            data = self._verified(rank, entry.position + start, length)
            array = np.ndarray((*part.shape, item), np.uint8, data, strides=strides)
            read.sink(part.slices(read.wanted), array)

    def _verified(self, rank: int, start: int, length: int) -> np.ndarray:
        buffered_rank, first, last = self._buffered
        if rank != buffered_rank or not first <= start <= last - length:
            shard = self.shard(rank)
            size = shard.tail.chunk_bytes
            first = start // size * size
            last = min(chunk_count(start + length, size) * size, shard.tail.data_bytes)
            if len(self._buffer) < last - first:
                self._buffer = np.empty(last - first, np.uint8)
            self._buffered = (-1, 0, 0)
            shard.read_into(first, self._buffer[: last - first].data)
            self._buffered = (rank, first, last)
        return self._buffer[start - first : start - first + length]
