"""Wrapped, sharded and quantized optimizers, and DDP's buckets, on real gloo ranks."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from slurmft import Checkpointer
from slurmft.errors import MismatchError
from tests.checkpoint import parts
from tests.checkpoint.support import assert_same, restore, run_ranks, save
from tests.checkpoint.test_distributed import network, train

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")


def weights(model):
    return [(p.to_local() if hasattr(p, "to_local") else p).tolist() for p in model.parameters()]


def resumes_exactly(folder, build, stops=(1, 2, 4)):
    """`build()` gives a state, and a function that trains a step and returns the weights."""
    _, step = build()
    expected = [step(number) for number in range(1, 7)]
    for stop in (0, *stops, 6):
        state, step = build()
        with Checkpointer(folder, state, keep_last=9) as checkpointer:
            for number in range((checkpointer.restore() or 0) + 1, stop + 1):
                assert step(number) == expected[number - 1], (folder.name, number)
            checkpointer.save(stop, lazy=True)
    with Checkpointer(folder, (loop := build())[0]) as checkpointer:
        for done in (stops[-1], 0, stops[0]):  # The same objects go back.
            checkpointer.restore(done)
            assert [loop[1](done + 1), loop[1](done + 2)] == expected[done : done + 2], folder.name


def loop(make_model, make_optimizer, change=None, wrap=None):
    def build():
        torch.manual_seed(0)
        model = make_model()
        state = {"model": model, "optimizer": make_optimizer(model)}
        changing, wrapped = change and change(state), []
        torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)

        def step(number):
            if changing:
                changing(number)
            if not wrapped:  # It is made after the restore, and is not in the state.
                wrapped.append(wrap(model) if wrap else model)
            model.zero_grad()
            wrapped[0](torch.randn(4, 4)).square().mean().backward()
            state["optimizer"].step()
            return weights(model)

        return state, step

    return build


def wide():
    return nn.Sequential(nn.Linear(4, 128), nn.Linear(128, 64), nn.Linear(64, 2))


def eight_bit(model):
    from torchao.optim import AdamW8bit

    return AdamW8bit(model.parameters(), 0.01)


def zero(parameters):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, lr=0.01)


@pytest.mark.slow
def test_8_bit_adam(tmp_path):
    with torch.compiler.set_stance("force_eager"):
        resumes_exactly(tmp_path / "alone", loop(wide, eight_bit))
        resumes_exactly(tmp_path / "hooked", loop(wide, lambda m: parts.hooked(eight_bit(m))))


def add_a_group(state):
    group = {"params": list(state["model"].extra.parameters())}
    return lambda step: step == 3 and state["optimizer"].add_param_group(group.copy())


def sharded_optimizers(rank, folder):
    for name in ("hooked", "own load", "wrapper", "forgetful", "dcp"):
        build = loop(
            lambda: fully_shard(parts.model()),
            parts.OPTIMIZERS[name],
            parts.groups_come_and_go if name == "wrapper" else None,
        )
        resumes_exactly(folder / name, build, stops=(4,))
    build = loop(parts.model, lambda m: zero(parts.trained(m)), wrap=DistributedDataParallel)
    resumes_exactly(folder / "zero", build, stops=(4,))
    build = loop(parts.model, lambda m: zero(parts.trained(m)), add_a_group)
    resumes_exactly(folder / "zero grows", build, stops=(4,))
    torch.compiler.set_stance("force_eager")
    resumes_exactly(folder / "8 bit", loop(lambda: fully_shard(wide()), eight_bit), stops=(4,))

    # Another layout.
    unbroken = train(network(0), range(4))
    for name, layouts in {"hooked": [(2, 1), (1, 2)], "zero": [None]}.items():
        for done, shape in zip((0, 2), layouts, strict=False):
            state = network(done, shape)
            state["optimizer"] = (
                parts.hooked(state["optimizer"]) if shape else zero(state["model"].parameters())
            )
            restore(folder / f"cut {name}", state)
            assert train(state, [done, done + 1]) == pytest.approx(unbroken[done:][:2], abs=1e-5)
            save(folder / f"cut {name}", state, done + 2)


def zero_on_one_rank(rank, folder):
    unbroken, state = network(0), network(1)
    state["optimizer"] = zero(state["model"].parameters())
    train(unbroken, range(4))
    restore(folder / "cut zero", state)
    train(state, [2, 3])
    assert_same(state["model"].state_dict(), unbroken["model"].state_dict())
    grown = loop(parts.model, lambda m: zero(parts.trained(m)))()[0]
    assert restore(folder / "zero grows", grown) == 6
    moments = grown["optimizer"].optim.state
    assert [moments[p]["step"] for p in grown["model"].parameters()] == [6, 6, 4, 4, 6, 6]
    model = fully_shard(wide())
    with pytest.raises(MismatchError, match=r"exp_avg\S* differs between the ranks"):
        restore(folder / "8 bit", {"model": model, "optimizer": eight_bit(model)})


@pytest.mark.slow
def test_wrapped_and_sharded_optimizers_resume_exactly_and_in_another_layout(tmp_path):
    run_ranks(2, sharded_optimizers, tmp_path)
    run_ranks(1, zero_on_one_rank, tmp_path)


class Shuffled(nn.Module):
    """Its gradients become ready in an order that its parameters' does not tell."""

    def __init__(self, unused=0):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(5 + unused))

    def forward(self, x):
        for number in (3, 0, 4, 1, 2):
            x = self.layers[number](x).tanh()
        return x


def ddp_ranks(rank, folder):
    def compressing(model):
        ddp = DistributedDataParallel(model, gradient_as_bucket_view=True, bucket_cap_mb=2e-4)
        ddp.register_comm_hook(None, fp16_compress_hook)
        return ddp

    def builtin(model):
        ddp = DistributedDataParallel(model)
        ddp._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        return ddp

    def adam(model):
        return torch.optim.Adam(model.parameters(), 0.01)

    resumes_exactly(
        folder / "in the state", loop(lambda: DistributedDataParallel(Shuffled()), adam)
    )
    for name, wrap in {
        "hooked": compressing,
        "builtin": builtin,
        "unused": lambda model: DistributedDataParallel(model, find_unused_parameters=True),
        "static": lambda model: DistributedDataParallel(model, static_graph=True),
    }.items():
        resumes_exactly(folder / name, loop(Shuffled, adam, wrap=wrap))
    static = functools.partial(DistributedDataParallel, static_graph=True, bucket_cap_mb=2e-4)
    resumes_exactly(folder / "static unused", loop(lambda: Shuffled(2), adam, wrap=static))
    resumes_exactly(folder / "evaluated", evaluated, stops=(2,))


def evaluated():
    """After a pass with no gradients, DDP leaves each rank its own buffers for the next."""
    torch.manual_seed(0)
    ddp = DistributedDataParallel(nn.BatchNorm1d(4))
    torch.manual_seed(dist.get_rank())

    def step(_):
        ddp(torch.randn(4, 4)).sum().backward()
        with torch.no_grad():
            ddp(torch.randn(4, 4))
        return ddp.module.running_mean.tolist()

    return {"model": ddp}, step


@pytest.mark.slow
def test_ddp_over_three_ranks_resumes_bit_for_bit(tmp_path):
    run_ranks(3, ddp_ranks, tmp_path)
