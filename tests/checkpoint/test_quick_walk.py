"""The native passes that every step makes, each against what torch itself says."""

import math
import random

import pytest
import torch
from torch import nn

from slurmft import Checkpointer
from slurmft.checkpoint import _copy
from slurmft.checkpoint.capture import Capture
from slurmft.checkpoint.layout import MANY_TINY, Layout, Sources
from slurmft.errors import InputError
from slurmft.worker.guards.state_check import LANES, _lanes
from tests.worker.test_nans import not_finite


class Extra(nn.Module):
    def state_dict(self, *args, **kwargs):
        found = super().state_dict(*args, **kwargs)
        found[kwargs.get("prefix", "") + "extra"] = torch.ones(1)
        return found


def change(model, rng):
    """One random edit of a model's structure, by ways that no hook of torch's sees."""
    module, name = rng.choice(list(model.modules())), rng.choice("abc")
    match rng.randrange(10):
        case 0 | 1:
            module._modules["m" + name] = rng.choice([nn.Linear(1, 1), nn.BatchNorm1d(1), None])
        case 2:
            module._parameters["p" + name] = rng.choice([nn.Parameter(torch.ones(1)), None])
        case 3:
            module.register_buffer("b" + name, torch.ones(1), persistent=rng.random() < 0.5)
        case 4 if held := rng.choice([module._parameters, module._buffers, module._modules]):
            del held[rng.choice(list(held))]
        case 5 if module._parameters:  # The same names and tensors, under another owner.
            rng.choice(list(model.modules()))._parameters.update([module._parameters.popitem()])
        case 6:
            module._non_persistent_buffers_set.clear()
        case 7 if (leaf := rng.choice(list(model.modules()))) is not module and not leaf._modules:
            module._modules["shared"] = leaf
        case 8 if rng.random() < 0.1:
            module._modules["own"] = Extra()
        case 9 if rng.random() < 0.1:
            module.register_state_dict_pre_hook(
                lambda owner, *_: owner._buffers.setdefault("late", torch.ones(1))
            )


@pytest.mark.parametrize("seed", range(20))
def test_the_walk_follows_every_change_of_a_model(seed):
    rng, model = random.Random(seed), nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    for _ in range(40):
        change(model, rng)
        found = Capture({"model": model}).owned()
        wanted = {f"model/{n}": t for n, t in model.state_dict(keep_vars=True).items()}
        assert found.keys() == wanted.keys()
        assert all(found[key] is wanted[key] for key in wanted if not key.endswith("extra"))


def test_names_that_are_equal_but_differ_get_their_own_keys():
    keys = [Capture({"d": {name: torch.ones(1)}}).keys for name in (1, True, 1.0, "1")]
    assert keys == [["d/[1]"], ["d/[True]"], ["d/[1.0]"], ["d/1"]]


def test_a_model_that_contains_itself_is_refused_and_still_checked():
    model = nn.Sequential(nn.Linear(1, 1))
    model[0].parent = model
    with pytest.raises(InputError, match="contains itself"):
        Capture({"model": model})
    assert not_finite({"model": model}, {}) == ""


def test_a_layout_notices_another_dtype_at_the_same_address():
    dtypes = {item for item in vars(torch).values() if isinstance(item, torch.dtype)}
    dtypes = [dtype for dtype in dtypes if not str(dtype).startswith("torch.q")]
    memory = torch.zeros(16, dtype=torch.uint8)
    views = [memory[: dtype.itemsize].view(dtype) for dtype in dtypes]
    for view in views:
        layout = Layout(sources := Sources(Capture({"t": view})))
        layout.plans(sources)
        held = [other.dtype for other in views if layout.holds(Sources(Capture({"t": other})))]
        assert held == [view.dtype]


def test_many_tiny_parameters_are_copied_before_a_lazy_save_returns(tmp_path):
    model = nn.ParameterList(torch.ones(size) for size in [1] * MANY_TINY + [2000])
    assert Layout(Sources(Capture({"model": model}))).lazy_members == [MANY_TINY]
    with Checkpointer(tmp_path, {"model": model}) as checkpointer, torch.no_grad():
        checkpointer.save(1, lazy=True)
        torch._foreach_zero_(list(model)[:-1])
        checkpointer.wait()
        checkpointer.restore()
    assert all(parameter.eq(1).all() for parameter in model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_bad_number_is_found_at_any_place_and_an_extreme_one_is_not(dtype):
    limits = torch.finfo(dtype)
    good = torch.tensor([limits.max, limits.min, limits.tiny / 2, -0.0, 1] * 15, dtype=dtype)
    for start, size in [(0, 1), (1, 2), (0, 3), (3, 4), (1, 37), (0, 75)]:
        assert not _copy.maybe_not_finite([good[start : start + size]], torch.Tensor)
        for place in range(len(good)):
            for bad in (math.nan, math.inf, -math.inf):
                spoiled = good.clone()
                spoiled[place] = bad
                found = _copy.maybe_not_finite([spoiled[start : start + size]], torch.Tensor)
                assert len(found) == (start <= place < start + size)


def test_the_finite_check_reads_just_the_elements_of_trained_parameters():
    memory, freed = torch.ones(4, 4), torch.ones(1 << 20)
    memory[0, 1] = math.nan
    model = nn.ParameterDict({"strided": memory[:, 0], "freed": freed[1000:]})
    model["frozen"] = nn.Parameter(torch.tensor(-math.inf), requires_grad=False)
    freed.untyped_storage().resize_(0)
    state = {"model": model}
    assert not_finite(state, {}) == ""
    model["sparse"] = torch.eye(2).to_sparse()
    assert not_finite(state, {}) == ""
    memory[3, 0] = math.inf
    assert not_finite(state, {}) == "a parameter"
    del model["strided"], model["sparse"]
    model["frozen"].requires_grad_()
    assert not_finite(state, {}) == "a parameter"


def test_lane_sums_are_those_that_torch_takes_on_a_gpu():
    memory = torch.randint(256, [1 << 16], generator=torch.manual_seed(0), dtype=torch.uint8)
    tensors = [
        memory.view(dtype)[start : start + size]
        for dtype in (torch.uint8, torch.bfloat16, torch.float32, torch.complex64)
        for start in (0, 1, 2)
        for size in (2, 3, 96, 128, 4096)
    ]
    tensors.append(torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last))
    found = torch.frombuffer(_copy.lane_sums(tensors, torch.Tensor, LANES), dtype=torch.int32)
    assert found.equal(torch.cat([_lanes(t).sum(0, dtype=torch.int32) for t in tensors]))
    for odd in (memory[::2], memory[:1].expand(1 << 30), memory[:0], torch.eye(2).to_sparse()):
        assert _copy.lane_sums([odd], torch.Tensor, LANES) is None


def test_threads_that_share_a_scan_find_what_one_would_whatever_happens_meanwhile():
    engine, rng = _copy.Engine(4), random.Random(0)
    tensors = [torch.rand(rng.choice([1, 7, 64, 1000, 100_003])) for _ in range(200)]
    alone = _copy.lane_sums(tensors, torch.Tensor, LANES)
    assert _copy.lane_sums(tensors, torch.Tensor, LANES, engine) == alone
    spoiled, calls = [tensors[0], *tensors[17::31], tensors[-1]], []
    for tensor in spoiled:
        tensor[rng.randrange(len(tensor))] = math.nan
    found = _copy.maybe_not_finite(tensors, torch.Tensor, engine, lambda: calls.append(1))
    assert (list(map(id, found)), calls) == (list(map(id, spoiled)), [1])
    assert _copy.maybe_not_finite([], torch.Tensor, engine) == []
    with pytest.raises(ZeroDivisionError):
        _copy.maybe_not_finite(tensors, torch.Tensor, engine, lambda: 1 / 0)
