"""A manifest's contents, laid out so that a rank reads only what concerns it.

A manifest lists every piece and every shard, and 16,384 ranks that all read it to reshard would
fetch 100 GB. Here each group's pieces are a tree of bounding boxes, and shards are a table. It is
only a shortcut: where it is missing or damaged, the manifest gives the same answers.
docs/checkpoints.md specifies the format.
"""

import operator
import struct
import zlib
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from slurmft.checkpoint import keys
from slurmft.checkpoint._copy import crc32c
from slurmft.checkpoint.boxes import Box
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.manifest import MAX_BYTES, Manifest, Piece, ShardRecord, is_possible
from slurmft.checkpoint.shard import Count, Shape
from slurmft.checkpoint.store import Blob
from slurmft.errors import CorruptError

MAGIC, VERSION = b"SLURMFTI", 1
PAGE_BYTES = 512
FAN_OUT = 32
INLINE_RANKS = 8
_HEADER = struct.Struct("<8sII")  # Magic, version, and the length of the outline.
_SHARD = struct.Struct("<QI")
_U32 = struct.Struct("<I")
T = TypeVar("T")
Span = tuple[Count, Count]  # Where in the body, and how many bytes.


class _Node(Struct, frozen=True, array_like=True, gc=False):
    """A piece and its `ranks`, or a box around the nodes at `children`."""

    offset: Shape
    shape: Shape
    ranks: list[Count]
    ranks_at: Span | None = None  # Where the ranks are, if there are too many to inline.
    children: Span | None = None


class _Outline(Struct, frozen=True):
    manifest: Manifest  # Without shards, pieces or ranks.
    world_size: Count
    tensors: list[Span]  # For each group, its top nodes.
    values: list[_Node]


def _lay_out(manifest: Manifest) -> tuple[_Outline, bytearray]:
    body = bytearray().join(_SHARD.pack(s.nbytes, s.checksum) for s in manifest.shards)

    def add(data: bytes) -> Span:
        body.extend(data)
        return len(body) - len(data), len(data)

    def leaf(offset: Shape, shape: Shape, ranks: list[int]) -> _Node:
        if len(ranks) <= INLINE_RANKS:
            return _Node(offset, shape, ranks)
        return _Node(offset, shape, [], add(struct.pack(f"<{len(ranks)}I", *ranks)))

    def around(nodes: list[_Node]) -> _Node:
        starts = tuple(map(min, zip(*(node.offset for node in nodes), strict=True)))
        ends = (map(operator.add, node.offset, node.shape) for node in nodes)
        shape = tuple(map(operator.sub, map(max, zip(*ends, strict=True)), starts))
        return _Node(starts, shape, [], None, add(msgspec.msgpack.encode(nodes)))

    def tree(pieces: list[Piece]) -> Span:
        nodes = [leaf(piece.offset, piece.shape, piece.ranks) for piece in pieces]
        while len(nodes) > FAN_OUT:  # Pieces are in order of offset, so neighbours lie together.
            nodes = [around(nodes[at : at + FAN_OUT]) for at in range(0, len(nodes), FAN_OUT)]
        return add(msgspec.msgpack.encode(nodes))

    bare = replace(
        manifest,
        created_at=0.0,
        identity=None,
        shards=[],
        tensors=[replace(group, pieces=[]) for group in manifest.tensors],
        values=[replace(group, ranks=[]) for group in manifest.values],
    )
    trees = [tree(group.pieces) for group in manifest.tensors]
    values = [leaf((), (), group.ranks) for group in manifest.values]
    return _Outline(bare, manifest.world_size, trees, values), body


def encode(manifest: Manifest) -> bytes:
    fields, body = _lay_out(manifest)
    outline = zlib.compress(msgspec.json.encode(fields))
    data = b"".join([_HEADER.pack(MAGIC, VERSION, len(outline)), outline, body])
    pages = (data[at : at + PAGE_BYTES] for at in range(0, len(data), PAGE_BYTES))
    return b"".join(page + _U32.pack(crc32c(page, number)) for number, page in enumerate(pages))


class Index:
    """Owns the verified pages that it has read. Any damage to the index raises CorruptError.

    `rank` chooses among a piece's copies.
    """

    def __init__(self, blob: Blob, id: SnapshotId, rank: int) -> None:
        self._blob = blob
        self._rank = rank
        self._pages: dict[int, bytes] = {}
        magic, version, outline_bytes = _HEADER.unpack(self._read(0, _HEADER.size))
        self._require((magic, version) == (MAGIC, VERSION))
        self._body = _HEADER.size + outline_bytes
        packed = self._read(_HEADER.size, outline_bytes)
        try:
            text = zlib.decompressobj().decompress(packed, MAX_BYTES)
        except zlib.error:
            text = b""
        self._outline = outline = self._decode(msgspec.json, text, _Outline)
        bare = outline.manifest
        self._require(bare.id == id and all(map(is_possible, bare.tensors)))
        self._require(len(bare.tensors) == len(outline.tensors))
        self._require(len(bare.values) == len(outline.values))
        self._require(0 < outline.world_size <= blob.size // _SHARD.size)
        self.manifest = replace(bare, shards=_Shards(self, outline.world_size))
        """The manifest without pieces or ranks, which `pieces` and `value_rank` look up."""

    def verify(self, manifest: Manifest) -> None:
        """Reads every page, and checks that it says what the manifest says."""
        outline, body = _lay_out(manifest)
        self._require(msgspec.json.encode(outline) == msgspec.json.encode(self._outline))
        self._require(self._read(self._body, len(body)) == body)

    def shard(self, rank: int) -> ShardRecord:
        row = self._read(self._body + rank * _SHARD.size, _SHARD.size)
        return ShardRecord(keys.shard(self.manifest.id, rank), *_SHARD.unpack(row))

    def value_rank(self, group: int) -> int:
        return self._copy(self._outline.values[group])

    def pieces(self, group: int, wanted: Box) -> list[Piece]:
        """The group's pieces that overlap the box."""
        found, spans, seen = [], [self._outline.tensors[group]], set()
        while spans:
            start, nbytes = spans.pop()
            self._require(start not in seen)
            seen.add(start)
            data = self._read(self._body + start, nbytes)
            for node in self._decode(msgspec.msgpack, data, list[_Node]):
                self._require(len(node.offset) == len(node.shape) == len(wanted.shape))
                if not wanted.intersect(Box(node.offset, node.shape)):
                    continue
                if node.children:
                    spans.append(node.children)
                else:
                    found.append(Piece(node.offset, node.shape, [self._copy(node)]))
        self._require(is_possible(replace(self.manifest.tensors[group], pieces=found)))
        return found

    def _copy(self, node: _Node) -> int:
        start, nbytes = node.ranks_at or (0, 0)
        count = len(node.ranks) or nbytes // _U32.size
        self._require(count > 0)
        if node.ranks:
            rank = node.ranks[self._rank % count]
        else:
            at = self._body + start + self._rank % count * _U32.size
            (rank,) = _U32.unpack(self._read(at, _U32.size))
        self._require(rank < self._outline.world_size)
        return rank

    def _read(self, start: int, nbytes: int) -> bytes:
        stored = PAGE_BYTES + _U32.size
        numbers = range(start // PAGE_BYTES, (start + nbytes - 1) // PAGE_BYTES + 1)
        self._require(
            0 < nbytes <= MAX_BYTES and numbers[-1] * stored + _U32.size < self._blob.size
        )
        if missing := [number for number in numbers if number not in self._pages]:
            first, end = missing[0] * stored, min((missing[-1] + 1) * stored, self._blob.size)
            data = bytes(self._blob.read(first, end - first))
            for number, at in enumerate(range(0, len(data), stored), missing[0]):
                page, crc = data[at : at + stored][:-4], data[at : at + stored][-4:]
                self._require(_U32.pack(crc32c(page, number)) == crc)
                self._pages[number] = page
        data = b"".join(self._pages[number] for number in numbers)[start % PAGE_BYTES :][:nbytes]
        self._require(len(data) == nbytes)
        return data

    def _decode(self, protocol: Any, data: bytes, type: type[T]) -> T:
        try:
            decoded: T = protocol.decode(data, type=type)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise CorruptError(f"{self._blob.uri} is damaged: {error}") from error
        return decoded

    def _require(self, condition: bool) -> None:
        if not condition:
            raise CorruptError(f"{self._blob.uri} is damaged, or of another version")


class _Shards(Sequence[ShardRecord]):
    def __init__(self, index: Index, count: int) -> None:
        self._index = index
        self._ranks = range(count)

    def __len__(self) -> int:
        return len(self._ranks)

    def __getitem__(self, rank: Any) -> Any:
        return self._index.shard(self._ranks[rank])
