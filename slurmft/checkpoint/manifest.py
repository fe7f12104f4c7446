"""What a checkpoint holds and where, in a size that survives 16,384 shards.

Listing each tensor of each shard would take millions of entries. But the layers of a model are cut
alike, so tensors that share a dtype, a shape and a list of pieces form one group, which names each
key once and each piece once. Shards are described as `Part`s, which merge up a tree.
"""

import itertools
import math
import operator
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

from slurmft.checkpoint import document, keys
from slurmft.checkpoint._copy import crc32c
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.shard import Count, Shape, Tail
from slurmft.errors import CorruptError

MAX_BYTES = 256 << 20
_MAX_DIMENSIONS = 63  # With one more for an item's bytes, numpy's limit.


class Kind(Struct, frozen=True, order=True, array_like=True):
    """A tensor's type and global shape, which no layout changes, and whether it was a DTensor."""

    dtype: str
    item_bytes: Count
    shape: Shape
    distributed: bool


_VALUE = Kind("", 0, (), False)  # A part lists plain values as tensors of this kind.


class Piece(Struct, frozen=True, array_like=True, gc=False):
    """A box of a tensor, and the ranks whose shards have a copy of it."""

    offset: Shape
    shape: Shape
    ranks: list[Count]


_box = operator.attrgetter("offset", "shape")


class TensorGroup(Struct, frozen=True):
    dtype: str
    item_bytes: Count
    shape: Shape
    distributed: bool
    keys: list[str]
    pieces: list[Piece]


class ValueGroup(Struct, frozen=True):
    keys: list[str]
    ranks: list[Count]


class ShardRecord(Struct, frozen=True, array_like=True, gc=False):
    uri: str  # Relative to the store, so that a copy of the folder opens.
    nbytes: Count
    checksum: Count


class Manifest(document.Document, frozen=True):
    id: SnapshotId
    created_at: float
    identity: dict[str, Any] | None
    data_state: dict[str, Any]  # Rank 0's.
    shards: Sequence[ShardRecord]  # By rank.
    tensors: list[TensorGroup]
    values: list[ValueGroup]
    differing: list[str]  # Keys whose copies are not the same on all ranks that have them.

    @property
    def world_size(self) -> int:
        return len(self.shards)


class _Dated(document.Document, frozen=True):
    created_at: Annotated[float, Meta(ge=0, lt=1e11)]


class _Bundle(Struct, frozen=True, array_like=True, gc=False):
    """Keys that have the same pieces on some ranks. `crcs` has a u32 a key for each piece."""

    kind: Kind
    keys: tuple[str, ...]
    pieces: list[Piece]
    crcs: list[bytes]


class _Written(Struct, frozen=True, order=True, array_like=True):
    rank: int
    id: SnapshotId
    world_size: int
    nbytes: int
    checksum: int


class Part(Struct, frozen=True):
    """What the manifest needs to know of some shards."""

    shards: list[_Written]
    bundles: list[_Bundle]
    differing: list[str]
    data_state: dict[str, Any] | None

    @property
    def ranks(self) -> list[int]:
        return [shard.rank for shard in self.shards]


def describe(shard: memoryview, tail: Tail) -> Part:
    found: dict[tuple[Kind, Shape, Shape], dict[str, int]] = defaultdict(dict)
    for key, entry in tail.entries.items():
        kind = Kind(entry.dtype, entry.item_bytes, entry.shape, entry.distributed)
        crc = tail.crc_of(shard, entry) if tail.world_size > 1 else 0  # Only to compare ranks.
        found[kind, entry.offset, entry.local_shape][key] = crc
    for key, encoded in tail.values.items():
        found[_VALUE, (), ()][key] = crc32c(encoded)
    bundles = []
    for (kind, offset, shape), crcs in found.items():
        names = tuple(sorted(crcs))
        packed = struct.pack(f"<{len(names)}I", *(crcs[name] for name in names))
        bundles.append(_Bundle(kind, names, [Piece(offset, shape, [tail.rank])], [packed]))
    written = _Written(tail.rank, tail.id, tail.world_size, len(shard), tail.checksum)
    return merge([Part([written], bundles, [], tail.data_state if tail.rank == 0 else None)])


def merge(parts: Iterable[Part]) -> Part:
    """The result does not depend on order or grouping, nor on a part given twice."""
    shards: set[_Written] = set()
    differing: set[str] = set()
    data_state = None
    alike: dict[tuple[Kind, tuple[str, ...]], list[_Bundle]] = defaultdict(list)
    for part in parts:
        shards.update(part.shards)
        differing.update(part.differing)
        if part.data_state is not None:
            data_state = part.data_state
        for bundle in part.bundles:
            alike[bundle.kind, bundle.keys].append(bundle)
    bundles = []
    for (kind, names), found in sorted(alike.items()):
        pieces = [piece for bundle in found for piece in bundle.pieces]
        crcs = [crc for bundle in found for crc in bundle.crcs]
        joined = _Bundle(kind, names, [], [])
        for piece, first, others in _join(pieces):
            least = crcs[first]
            for given in map(crcs.__getitem__, others):
                if given != least:
                    pairs = zip(names, _unpack(given), _unpack(least), strict=True)
                    differing.update(key for key, one, other in pairs if one != other)
                    least = min(given, least)
            joined.pieces.append(piece)
            joined.crcs.append(least)
        bundles.append(joined)
    return Part(sorted(shards), bundles, sorted(differing), data_state)


def _join(pieces: list[Piece]) -> Iterator[tuple[Piece, int, list[int]]]:
    """Yields one merged piece for each box, with the indexes of the pieces that went into it."""
    boxes = [piece.offset + piece.shape for piece in pieces]  # flat, as they compare faster
    places = sorted(range(len(boxes)), key=boxes.__getitem__)
    for _, (first, *others) in itertools.groupby(places, boxes.__getitem__):
        piece = pieces[first]
        if others:  # Most boxes have only one piece, which is reused.
            ranks = set(piece.ranks).union(*(pieces[place].ranks for place in others))
            piece = Piece(piece.offset, piece.shape, sorted(ranks))
        yield piece, first, others


def build(
    id: SnapshotId, part: Part, identity: dict[str, Any] | None, created_at: float
) -> Manifest:
    _check_complete(id, part)
    places: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for number, bundle in enumerate(part.bundles):
        for column, key in enumerate(bundle.keys):
            places[key].append((number, column))

    differing = set(part.differing)
    groups: dict[tuple[Kind, tuple[int, ...]], list[str]] = defaultdict(list)
    for key, found in sorted(places.items()):
        numbers: dict[Kind, list[int]] = defaultdict(list)
        for number, _ in found:
            numbers[part.bundles[number].kind].append(number)
        for kind in numbers:
            groups[kind, tuple(numbers[kind])].append(key)
        if len(numbers) > 1 or (len(found) > 1 and not _agree(part.bundles, found)):
            differing.add(key)

    tensors, values = [], []
    for (kind, members), names in groups.items():
        pieces = [piece for number in members for piece in part.bundles[number].pieces]
        if len(members) > 1:  # The merge has joined those of one bundle.
            pieces = [piece for piece, _, _ in _join(pieces)]
        if kind == _VALUE:
            values.append(ValueGroup(names, pieces[0].ranks))
        else:
            tensors.append(
                TensorGroup(
                    kind.dtype, kind.item_bytes, kind.shape, kind.distributed, names, pieces
                )
            )
    return Manifest(
        version=document.VERSION,
        id=id,
        created_at=created_at,
        identity=identity,
        data_state=part.data_state or {},
        shards=[ShardRecord(keys.shard(id, s.rank), s.nbytes, s.checksum) for s in part.shards],
        tensors=tensors,
        values=values,
        differing=sorted(differing),
    )


def check_size(nbytes: int, where: str) -> None:
    if nbytes > MAX_BYTES:
        raise CorruptError(f"{where} has {nbytes:,} bytes, and a manifest may have {MAX_BYTES:,}")


def decode(data: bytes, id: SnapshotId, where: str) -> Manifest:
    manifest = document.decode(data, Manifest, where)
    if manifest.id != id:
        raise CorruptError(f"{where} describes {manifest.id}, not {id}")
    holders = [group.ranks for group in manifest.values]
    holders += [piece.ranks for group in manifest.tensors for piece in group.pieces]
    if (
        not manifest.shards
        or not 0 <= manifest.created_at < 1e11
        or any(shard.uri != keys.shard(id, rank) for rank, shard in enumerate(manifest.shards))
        or any(shard.nbytes >> 63 for shard in manifest.shards)
        or any(not ranks or max(ranks) >= manifest.world_size for ranks in holders)
        or not all(map(is_possible, manifest.tensors))
    ):
        raise CorruptError(f"{where} names shards or pieces that cannot exist")
    return manifest


def created_at(data: bytes, where: str) -> float:
    """Decodes only the time, since a new controller needs that of every daily checkpoint."""
    return document.decode_part(data, Manifest, _Dated, where).created_at


def is_possible(group: TensorGroup) -> bool:
    return (
        0 < group.item_bytes <= 16
        and len(group.shape) <= _MAX_DIMENSIONS
        and math.prod(size or 1 for size in group.shape) < 1 << 58
        # Readers add up volumes, so a piece that is named twice would hide one that is missing.
        and len(set(map(_box, group.pieces))) == len(group.pieces)
        and all(
            len(piece.offset) == len(piece.shape) == len(group.shape)
            and all(map(operator.le, map(operator.add, piece.offset, piece.shape), group.shape))
            for piece in group.pieces
        )
    )


def _unpack(crcs: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(crcs) // 4}I", crcs)


def _agree(bundles: list[_Bundle], places: list[tuple[int, int]]) -> bool:
    seen: dict[tuple[Shape, Shape], bytes] = {}
    for number, column in places:
        for piece, crcs in zip(bundles[number].pieces, bundles[number].crcs, strict=True):
            crc = crcs[4 * column : 4 * column + 4]
            if seen.setdefault((piece.offset, piece.shape), crc) != crc:
                return False
    return True


def _check_complete(id: SnapshotId, part: Part) -> None:
    if not part.shards:
        raise CorruptError(f"cannot commit {id}: it has no shards")
    world_size = part.shards[0].world_size
    for shard in part.shards:
        if (shard.id, shard.world_size) != (id, world_size):
            raise CorruptError(
                f"cannot commit {id} with {world_size} ranks: rank {shard.rank}'s shard is of "
                f"{shard.id} with {shard.world_size}"
            )
    if missing := sorted(set(range(world_size)) - set(part.ranks)):
        raise CorruptError(
            f"cannot commit {id}: {len(missing)} of {world_size} shards are missing, "
            f"first rank {missing[0]}'s"
        )
    if len(part.shards) > world_size:
        raise CorruptError(f"cannot commit {id}: a rank wrote two different shards for it")
