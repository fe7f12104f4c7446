"""One rank's state as self-describing bytes, the same in a slot, on a peer and in a store.

    tensor bytes | chunk CRCs | index | values | RNG | data state | footer

Everything after the tensors is the tail. The footer's CRC covers the tail, and the tail's table
covers the tensors, so that one number vouches for every byte, yet any chunk can be checked alone.
docs/checkpoints.md specifies the format.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import msgspec

from slurmft.checkpoint._copy import checksums, crc32c, crc32c_combine
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.store import Blob, read_twice
from slurmft.errors import CorruptError, InputError

VERSION = 1
MAGIC = b"SLURMFTS"
CHUNK_BYTES = 256 << 10
ALIGN_BYTES = 64
MAX_TAIL_BYTES = 1 << 30

# Generation, step, rank, world size, chunk size, and the lengths of the data and the sections.
_FIELDS = struct.Struct("<QQIIIQQQQQ")
# Tail length, version, CRC, magic. These keep their places in all versions, so that a reader can
# tell a newer shard from a damaged one.
_END = struct.Struct("<QII8s")
_UNCHECKED_BYTES = 12  # The CRC itself, and the magic.

Count = Annotated[int, msgspec.Meta(ge=0)]
Shape = tuple[Count, ...]
Values = list[tuple[list[str], bytes]]
"""Encoded plain values, each with the keys that have it."""


class Entry(msgspec.Struct, frozen=True, array_like=True):
    """This rank's piece of a tensor, stored in row-major order at `position`."""

    key: str
    dtype: str
    item_bytes: Count
    shape: Shape
    distributed: bool
    offset: Shape
    local_shape: Shape
    position: Count

    @property
    def nbytes(self) -> int:
        return self.item_bytes * math.prod(self.local_shape)


class Sections(NamedTuple):
    entries: bytes
    values: bytes
    rng: bytes
    data_state: bytes


def chunk_count(nbytes: int, chunk_bytes: int = CHUNK_BYTES) -> int:
    return -(-nbytes // chunk_bytes)


def length(data_bytes: int, sections: Sections) -> int:
    footer_bytes = _FIELDS.size + _END.size
    return data_bytes + 4 * chunk_count(data_bytes) + sum(map(len, sections)) + footer_bytes


def seal(
    memory: memoryview,
    id: SnapshotId,
    rank: int,
    world_size: int,
    data_bytes: int,
    sections: Sections,
) -> int:
    """Completes a shard whose tensors and chunk CRCs are in `memory`, and returns its length."""
    fields = _FIELDS.pack(
        id.generation, id.step, rank, world_size, CHUNK_BYTES, data_bytes, *map(len, sections)
    )
    end = data_bytes + 4 * chunk_count(data_bytes)
    for part in (*sections, fields):
        memory[end : end + len(part)] = part
        end += len(part)
    end += _END.size
    _sign(memory[data_bytes:end])
    return end


def _sign(tail: memoryview) -> None:
    _END.pack_into(tail, len(tail) - _END.size, len(tail), VERSION, 0, MAGIC)
    struct.pack_into("<I", tail, len(tail) - _UNCHECKED_BYTES, crc32c(tail[:-_UNCHECKED_BYTES]))


def verify(shard: memoryview) -> None:
    """Checks every byte, or raises CorruptError."""
    tail = Tail.of(shard)
    tail.check(shard[: tail.data_bytes])


def newer_format(where: str, version: int, known: int) -> InputError:
    return InputError(
        f"{where} has format version {version}, and this slurmft reads up to {known}: "
        "upgrade slurmft"
    )


@dataclass(frozen=True)
class Tail:
    """A shard's verified tail. `where` names the shard in errors."""

    where: str
    id: SnapshotId
    rank: int
    world_size: int
    chunk_bytes: int
    data_bytes: int
    checksum: int
    crcs: bytes
    sections: Sections

    @staticmethod
    def of(shard: memoryview, where: str = "the snapshot") -> "Tail":
        tail_bytes = _tail_bytes(shard[-_END.size :], len(shard), where)
        return _parse(shard[-tail_bytes:], len(shard), where)

    @staticmethod
    def read(blob: Blob) -> "Tail":
        def last(nbytes: int) -> memoryview:
            out = memoryview(bytearray(nbytes))
            blob.read_into(blob.size - nbytes, out)
            return out

        def attempt() -> Tail:
            # Most tails fit the first read, which saves a round trip.
            end = last(min(blob.size, 64 << 10))
            tail_bytes = _tail_bytes(end[-_END.size :], blob.size, blob.uri)
            tail = end[-tail_bytes:] if tail_bytes <= len(end) else last(tail_bytes)
            return _parse(tail, blob.size, blob.uri)

        return read_twice(attempt)

    def expect(self, id: SnapshotId, rank: int) -> None:
        if (self.id, self.rank) != (id, rank):
            raise CorruptError(
                f"{self.where} holds rank {self.rank} at {self.id}, not rank {rank} at {id}"
            )

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """In order of position."""
        entries = self._decode(msgspec.msgpack, self.sections.entries, list[Entry])
        end = 0
        for entry in entries:
            same_rank = len(entry.shape) == len(entry.offset) == len(entry.local_shape)
            if not same_rank or not end <= entry.position <= self.data_bytes - entry.nbytes:
                raise CorruptError(f"{self.where} has an impossible index entry for {entry.key}")
            end = entry.position + entry.nbytes
        return {entry.key: entry for entry in entries}

    @cached_property
    def values(self) -> dict[str, bytes]:
        values = self._decode(msgspec.msgpack, self.sections.values, Values)
        return {key: encoded for keys, encoded in values for key in keys}

    @property
    def data_state(self) -> dict[str, Any]:
        return self._decode(msgspec.json, self.sections.data_state, dict[str, Any])

    def crcs_of(self, start: int, nbytes: int) -> bytes:
        """The CRCs of the chunks in a range that starts on a chunk's edge."""
        first = start // self.chunk_bytes
        return self.crcs[4 * first : 4 * (first + chunk_count(nbytes, self.chunk_bytes))]

    def check(self, data: memoryview, start: int = 0) -> None:
        """Checks whole chunks of tensor bytes, which lie at `start` in the shard."""
        found, expected = checksums(data, self.chunk_bytes), self.crcs_of(start, len(data))
        if found != expected:
            at = range(0, len(found), 4)
            first = start // self.chunk_bytes
            raise self.bad([first + i // 4 for i in at if found[i : i + 4] != expected[i : i + 4]])

    def bad(self, chunks: Sequence[int]) -> CorruptError:
        return CorruptError(
            f"{self.where} fails its checksum in {len(chunks)} of {len(self.crcs) // 4} chunks, "
            f"first in the one at byte {chunks[0] * self.chunk_bytes}"
        )

    def crc_of(self, shard: memoryview, entry: Entry) -> int:
        """A tensor's own CRC. Only its ends are read: the table has the chunks between."""
        size, start, end = self.chunk_bytes, entry.position, entry.position + entry.nbytes
        first, last = chunk_count(start, size), end // size
        if first >= last:
            return crc32c(shard[start:end])
        crc = crc32c(shard[start : first * size])
        for (chunk_crc,) in struct.iter_unpack("<I", self.crcs[4 * first : 4 * last]):
            crc = crc32c_combine(crc, chunk_crc, size)
        return crc32c(shard[last * size : end], crc)

    def _decode(self, protocol: Any, section: bytes, type: Any) -> Any:
        try:
            return protocol.decode(section, type=type)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise CorruptError(f"{self.where} has a malformed tail: {error}") from error


def _tail_bytes(end: memoryview, shard_bytes: int, where: str) -> int:
    if len(end) == _END.size:
        tail_bytes, _, _, magic = _END.unpack(end)
        if magic == MAGIC and _END.size <= tail_bytes <= min(shard_bytes, MAX_TAIL_BYTES):
            return tail_bytes
    raise CorruptError(f"{where} does not end in a shard's footer: it is cut short or damaged")


def _parse(tail: memoryview, shard_bytes: int, where: str) -> Tail:
    _, version, checksum, _ = _END.unpack(tail[-_END.size :])
    if crc32c(tail[:-_UNCHECKED_BYTES]) != checksum:
        raise CorruptError(f"{where} fails the checksum of its tail")
    if version > VERSION:
        raise newer_format(where, version, VERSION)
    body_bytes = len(tail) - _END.size - _FIELDS.size
    if body_bytes >= 0:
        fields = _FIELDS.unpack_from(tail, body_bytes)
        generation, step, rank, world_size, chunk_bytes, data_bytes, *sizes = fields
        if rank < world_size and chunk_bytes and data_bytes == shard_bytes - len(tail):
            parts, start = [], 0
            for size in (4 * chunk_count(data_bytes, chunk_bytes), *sizes):
                parts.append(bytes(tail[start : start + size]))
                start += size
            if start == body_bytes:
                id, sections = SnapshotId(generation, step), Sections(*parts[1:])
                return Tail(
                    where,
                    id,
                    rank,
                    world_size,
                    chunk_bytes,
                    data_bytes,
                    checksum,
                    parts[0],
                    sections,
                )
    raise CorruptError(f"{where} has a footer that does not fit its {shard_bytes} bytes")
