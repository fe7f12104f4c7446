"""What each rank of the built-in trainer says of its shard, without building 16,384 of them.

Names and shapes come from the real model. The boxes follow tensor parallelism and then FSDP.
"""

import random
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec.structs import replace

from slurmft.checkpoint import keys, manifest
from slurmft.checkpoint.boxes import Box
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.index import Index
from slurmft.checkpoint.manifest import Kind, Part, Piece
from slurmft.checkpoint.repository import Repository
from slurmft.checkpoint.store import Blob
from slurmft.config import Config
from slurmft.config.ranks import node_count, ranks_on_node
from slurmft.train.layout import stage_layers
from slurmft.train.model import Llama

SHARD_BYTES = 300_000_000
BY_COLUMNS = ("o_proj", "down_proj")


class Cut(NamedTuple):
    kind: Kind
    tp_dimension: int | None

    def box(self, config: Config, rank: int) -> Box:
        tp, pp, dp = config.parallel.tp, config.parallel.pp, config.parallel.dp
        offset, shape = [0] * len(self.kind.shape), list(self.kind.shape)
        splits = [(self.tp_dimension, tp, rank % tp), (0, dp, rank // (tp * pp))]
        for dimension, count, index in splits:
            if shape and dimension is not None:
                size = -(-shape[dimension] // count)
                offset[dimension] += min(index * size, shape[dimension])
                shape[dimension] = max(0, min(size, shape[dimension] - index * size))
        return Box(tuple(offset), tuple(shape))


def stage_of(config: Config, rank: int) -> int:
    return rank // config.parallel.tp % config.parallel.pp


def stage_keys(config: Config, stage: int) -> dict[Cut, tuple[str, ...]]:
    """The keys of one pipeline rank, by how they are cut."""
    pp = config.parallel.pp
    layers = stage_layers(config.model.layers, pp * config.parallel.stages_per_rank)
    mine = [layer for block in layers[stage::pp] for layer in block]
    with torch.device("meta"):
        model = Llama(config.model, mine, stage == 0, stage == pp - 1)
    found = defaultdict(list)
    for name, parameter in model.named_parameters():
        dimension = None if parameter.ndim == 1 else int(name.split(".")[-2] in BY_COLUMNS)
        cut = Cut(Kind("float32", 4, tuple(parameter.shape), True), dimension)
        moments = f"optimizer/state/model/{name}"
        found[cut] += [f"model/{name}", f"{moments}/exp_avg", f"{moments}/exp_avg_sq"]
        found[Cut(Kind("float32", 4, (), False), None)].append(f"{moments}/step")
        found[Cut(manifest._VALUE, None)].append(f"optimizer/param_groups/model/{name}")
    return {cut: tuple(sorted(names)) for cut, names in found.items()}


class Counted(Blob):
    def __init__(self, blob: Blob) -> None:
        super().__init__(blob.uri, blob.size)
        self._blob, self.nbytes = blob, 0

    def _read_into(self, offset: int, out: memoryview) -> None:
        self.nbytes += out.nbytes
        self._blob.read_into(offset, out)


class Shards:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.stages = [stage_keys(config, stage) for stage in range(config.parallel.pp)]
        self._crcs: dict[tuple[int, Cut, Box], bytes] = {}
        self._bundles = [
            manifest.merge(map(self._describe, ranks_on_node(config, node_rank))).bundles
            for node_rank in range(node_count(config))
        ]

    def part(self, id: SnapshotId, ranks: list[int]) -> Part:
        """Of one host's ranks."""
        world_size = self._config.parallel.world_size
        written = [
            manifest._Written(rank, id, world_size, SHARD_BYTES, hash((id, rank)) % 2**32)
            for rank in ranks
        ]
        data_state = {"next_batch": id.step} if 0 in ranks else None
        return Part(written, self._bundles[ranks[0] // len(ranks)], [], data_state)

    def index_bytes(self, store: Path) -> int:
        """The most that any of a sample of ranks reads of the index, with one replica fewer."""
        parallel, repository = self._config.parallel, Repository(str(store))
        shrunk = replace(self._config, parallel=replace(parallel, dp=parallel.dp - 1))
        id, counts = repository.find()[-1], []
        for rank in random.Random(0).sample(range(shrunk.parallel.world_size), 32):
            with repository.store.open_blob(keys.index(id)) as blob:
                counted = Counted(blob)
                self._look_up(Index(counted, id, rank), shrunk, rank)
            counts.append(counted.nbytes)
        return max(counts)

    def _look_up(self, index: Index, config: Config, rank: int) -> None:
        """What IndexedReader asks in a restore."""
        tensors, values, donors = index.manifest.tensors, index.manifest.values, {0, rank}
        for cut, (key, *_) in self.stages[stage_of(config, rank)].items():
            groups = values if cut.kind == manifest._VALUE else tensors
            number = next(n for n, group in enumerate(groups) if key in group.keys)
            if groups is values:
                donors.add(index.value_rank(number))
                continue
            box = cut.box(config, rank)
            pieces = index.pieces(number, box)
            if sum(box.intersect(Box(p.offset, p.shape)).volume for p in pieces) != box.volume:
                raise RuntimeError(f"the index does not have all of {key}")
            donors.update(piece.ranks[0] for piece in pieces)
        for donor in donors:
            index.shard(donor)

    def _describe(self, rank: int) -> Part:
        stage, bundles = stage_of(self._config, rank), []
        for cut, names in self.stages[stage].items():
            box = cut.box(self._config, rank)
            crcs = self._crcs.setdefault((stage, cut, box), random.randbytes(4 * len(names)))
            bundles.append(manifest._Bundle(cut.kind, names, [Piece(*box, [rank])], [crcs]))
        return Part([], bundles, [], None)
