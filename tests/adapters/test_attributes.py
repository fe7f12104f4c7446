"""What training changes in an object comes back in a new one, and its settings stay its own."""

import logging
import random
from collections import defaultdict, deque

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from slurmft.adapters.attributes import Attributes, ModuleSettings, generators, pack, unpack
from slurmft.checkpoint import values

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool])
SHAPES = st.lists(st.integers(0, 3), max_size=3)
TENSORS = st.builds(lambda shape, dtype: (9 * torch.rand(shape)).to(dtype), SHAPES, DTYPES)
ARRAYS = st.builds(lambda shape: np.arange(np.prod(shape, dtype=int)).reshape(shape).T, SHAPES)
TREES = st.recursive(
    SCALARS | TENSORS | ARRAYS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(), inner, max_size=3)
        | st.builds(deque, st.lists(inner, max_size=3), st.just(5))
    ),
    max_leaves=8,
)


@given(TREES)
def test_a_value_comes_back_through_a_checkpoints_encoding(tree):
    assert repr(unpack(values.decode(values.encode(pack(tree), ""), ""))) == repr(tree)


class Callback:
    def __init__(self, patience):
        self.patience, self.count, self.seen = patience, 0, defaultdict(list)
        self.scale = torch.ones(1, requires_grad=True)
        self.is_open, self.file = False, None


def test_only_changes_are_restored_and_in_place(caplog):
    old, new = Callback(3), Callback(7)
    saving, loading = Attributes(old), Attributes(new)
    old.count, old.is_open, old.file, old.best = 2, True, object(), 0.5
    old.seen["a"].append(1)
    old.scale.data *= 3
    seen, scale, at_start = new.seen, new.scale, loading.save()
    with caplog.at_level(logging.WARNING):
        loading.load(saving.save())
    assert "Callback.file was set in training" in caplog.text
    assert (new.patience, new.count, new.best, new.is_open) == (7, 2, 0.5, False)
    assert new.seen is seen and seen == {"a": [1]}
    assert new.scale is scale and scale.item() == 3 and scale.requires_grad

    loading.load(at_start)
    assert (new.count, new.seen, new.scale.item(), hasattr(new, "best")) == (0, {}, 1, False)


def test_a_modules_settings_come_back_but_not_the_size_of_a_cache():
    def build():
        model = nn.Sequential(nn.Dropout(0.1), nn.Identity())
        model[1].cached = 0
        model[1].register_buffer("table", torch.zeros(0), persistent=False)
        return model

    old, new = build(), build()
    saving, loading = ModuleSettings(old), ModuleSettings(new)
    assert saving.save() == {}
    old[0].p, old[1].cached, old[1].table = 0.3, 4, torch.zeros(4)
    old[1].eval()
    loading.load(saving.save())
    assert (new[0].p, new[1].cached, new[1].training) == (0.3, 0, False)
    loading.load({})
    assert (new[0].p, new[1].training) == (0.1, True)


def test_generators_are_found_once_in_owners_helpers_and_modules():
    owner, model = Callback(0), nn.Sequential(nn.Identity())
    owner.helper, owner.system = Callback(0), random.SystemRandom()
    owner.own = owner.again = random.Random()
    owner.helper.streams = [np.random.default_rng()]
    model[0].noise = torch.Generator()
    assert generators({"owner": owner}, model) == {
        "generator of owner.own": owner.own,
        "generator of owner.helper.streams.0": owner.helper.streams[0],
        "generator of model.0.noise": model[0].noise,
    }
