"""A sharded state dict of Megatron's restores into any layout, from real ranks."""

import functools
import io
import itertools
import shutil
from pathlib import Path

import pytest
import torch
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject
from megatron.core.transformer.mlp import apply_swiglu_sharded_factory

import slurmft
from slurmft.errors import MismatchError
from tests.checkpoint.support import run_ranks

LAYERS = 4


def whole(name, layer, shape):
    generator = torch.Generator().manual_seed(100 * layer + len(name))
    return torch.rand(shape, generator=generator)


def sharded(rank, tp, pp, filled):
    """What a rank of a model with tied embeddings and gated MLPs gives. Others are zeros."""
    stage, part = divmod(rank, tp)
    stage %= pp
    tree = {"iteration": 7 * filled, "cache": LocalNonpersistentObject("mine")}
    embedding = whole("embedding", 0, (8, 4)).chunk(tp)[part] * filled
    for name in ["embedding"] * (stage == 0) + ["output"] * (stage == pp - 1):
        tree[name] = ShardedTensor.from_rank_offsets("embedding", embedding.clone(), (0, part, tp))
    for place, layer in enumerate(range(stage * LAYERS // pp, (stage + 1) * LAYERS // pp)):
        leading = (0, layer, LAYERS)
        make = functools.partial(ShardedTensor.from_rank_offsets, prepend_axis_num=1)
        halves = [half.chunk(tp)[part] for half in whole("up", layer, (16, 4)).chunk(2)]
        up = make("layers.up", torch.cat(halves) * filled, leading, (1, part, tp))
        down = whole("down", layer, (4, 8)).chunk(tp, 1)[part] * filled
        extra = io.BytesIO(bytes([layer] * filled))
        tree[f"layers.{place}"] = {
            "up": apply_swiglu_sharded_factory(up, (leading,)),
            "down": make("layers.down", down, leading, (2, part, tp)),
            "extra": ShardedObject("layers.extra", extra, (LAYERS,), (layer,)),
        }
    return tree


def plain(tree):
    if isinstance(tree, dict):
        return {name: plain(item) for name, item in tree.items()}
    value = tree.unwrap() if isinstance(tree, LocalNonpersistentObject) else tree
    value = value if torch.is_tensor(value) else getattr(value, "data", value)
    if isinstance(value, io.BytesIO):
        return value.getvalue()
    return value.tolist() if torch.is_tensor(value) else value


class Owner:
    """Makes its dict anew for each save, as an optimizer does."""

    def __init__(self, make):
        self.state_dict = make

    def load_state_dict(self, state):
        self.loaded = state


def save(rank, uri, tp, pp):
    make = functools.partial(sharded, rank, tp, pp, True)
    with slurmft.Checkpointer(uri, {"model": make(), "optimizer": Owner(make)}) as checkpointer:
        checkpointer.save(1)


def restore(rank, uri, tp, pp):
    make = functools.partial(sharded, rank, tp, pp, False)
    state = {"model": make(), "optimizer": Owner(make)}
    with slurmft.Checkpointer(uri, state) as checkpointer:
        assert checkpointer.restore() == 1
    expected = plain(sharded(rank, tp, pp, True))
    assert plain(state["model"]) == plain(state["optimizer"].loaded) == expected != plain(make())


def through_layouts(rank, folder):
    save(rank, folder / "four", 2, 2)
    for tp, pp in ((2, 2), (4, 1), (1, 4), (1, 2)):
        restore(rank, folder / "four", tp, pp)
    restore(rank, folder / "one", 2, 2)


def test_it_restores_into_other_layouts(tmp_path):
    save(0, tmp_path / "one", 1, 1)
    run_ranks(4, through_layouts, tmp_path)
    restore(0, tmp_path / "four", 1, 1)


def test_uneven_boxes_restore_only_as_they_were_cut(tmp_path):
    def buckets(*edges, filled):
        values = torch.arange(10.0) * filled
        return [
            ShardedTensor("bucket", values[a:b], torch.float32, (b - a,), (10,), (a,), None)
            for a, b in itertools.pairwise(edges)
        ]

    with slurmft.Checkpointer(tmp_path, {"optimizer": buckets(0, 3, 10, filled=True)}) as saver:
        saver.save(1)
    with slurmft.Checkpointer(
        tmp_path, {"optimizer": (same := buckets(0, 3, 10, filled=0))}
    ) as saver:
        saver.restore()
    assert torch.cat([piece.data for piece in same]).tolist() == list(range(10))
    other = slurmft.Checkpointer(tmp_path, {"optimizer": buckets(0, 4, 10, filled=False)})
    with other, pytest.raises(MismatchError, match=r"bucket\+4 is missing"):
        other.restore()


def test_what_the_first_version_stored_restores(tmp_path):
    restore(0, shutil.copytree(Path(__file__).with_name("megatron-v1"), tmp_path / "store"), 1, 1)
