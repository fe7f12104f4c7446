"""These count passes on a clock that only the model moves, since real times would vary."""

import copy
import pickle
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage
from torch.nn.parallel import DistributedDataParallel

from slurmft.worker.drills.slowdown import slow_down
from slurmft.worker.guards import clocks, timing
from slurmft.worker.guards.timing import ComputeTimer

now = [0.0]


@torch.library.custom_op("slurmft_tests::work", mutates_args=())
def work(x: torch.Tensor) -> torch.Tensor:
    now[0] += 1
    return x.clone()


work.register_fake(torch.empty_like)
work.register_autograd(lambda _, gradient: gradient)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return work(self.linear(x)).tanh()


class Model(nn.Module):
    def __init__(self, layers=range(8), width=4):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleDict({str(index): Block(width) for index in layers})

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x)
        return x


def pass_time(seconds):
    now[0] += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(clocks.CpuClock, "mark", lambda _: now[0])
    monkeypatch.setattr(clocks.CpuClock, "burn", lambda _, seconds: pass_time(seconds))


@pytest.fixture
def alone():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
    torch.compiler.reset()


def train(model):
    model.zero_grad()
    loss = model(torch.ones(2, 4)).square().sum()
    loss.backward()
    return loss.item(), [
        getattr(p.grad, "_local_tensor", p.grad).tolist() for p in model.parameters()
    ]


def sharded(model):
    for layer in model.layers.values():
        fully_shard(layer, mesh=dist.init_device_mesh("cpu", (1,)))
        # Where FSDP waits for the weights.
        layer.register_forward_pre_hook(torch.compiler.disable(lambda *_: pass_time(100)))
    return model


def compiled_in_place(model):
    for layer in model.layers.values():
        layer.compile(backend="eager", fullgraph=True)
    return model


def compiled_wrappers(model):
    for name, layer in list(model.layers.items()):
        model.layers[name] = torch.compile(layer, backend="eager", fullgraph=True)
    return model


WRAPPINGS = {
    "plain": lambda model: model,
    "ddp": DistributedDataParallel,
    "fsdp": sharded,
    "compiled in place": compiled_in_place,
    "compiled wrappers": compiled_wrappers,
    "fsdp of compiled wrappers": lambda model: sharded(compiled_wrappers(model)),
    "fsdp compiled in place": lambda model: sharded(compiled_in_place(model)),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_a_few_blocks_are_timed_without_waits_and_results_stay(clock, alone, wrapping):
    expected = train(Model())
    model = WRAPPINGS[wrapping](Model())
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "epoch": 3}
    timer = ComputeTimer(state)
    assert timer.take() is None
    assert train(model) == train(model) == expected
    assert timer.take() == 2 * timing.TIMED_BLOCKS

    undo = slow_down(state, 3)
    assert train(model) == expected
    assert timer.take() == 3 * timing.TIMED_BLOCKS
    undo()
    train(model)
    assert timer.take() == timing.TIMED_BLOCKS
    timer.close()
    assert train(model) == expected
    assert timer.take() is None


def test_a_model_compiled_whole_stays_one_graph(clock, alone):
    expected, graphs = train(Model()), []
    inner = Model()
    model = torch.compile(inner, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    outside, inside = ComputeTimer({"model": model}), ComputeTimer({"model": inner})
    for _ in range(2):
        assert train(model) == expected
        assert (outside.take(), inside.take(), len(graphs)) == (8, None, 1)


def test_copies_and_pickles_carry_nothing_of_the_timer(clock):
    model = Model()
    timer = ComputeTimer({"model": model})
    slow_down({"model": model}, 2)
    assert b"slurmft" not in pickle.dumps(model)
    assert train(copy.deepcopy(model)) == train(Model())
    assert timer.take() is None


def test_work_is_equal_only_for_the_same_stage_of_the_same_model(clock, alone):
    def work_of(model):
        return ComputeTimer({"parts": [model]}).work

    assert work_of(Model()) == work_of(sharded(Model()))
    assert work_of(Model()) == work_of(SimpleNamespace(model=Model(), state_dict=dict))
    models = Model(range(2)), Model(range(2, 4)), Model(range(2), width=8)
    assert len({work_of(model) for model in models}) == 3

    stage = PipelineStage(Model(range(2)), 0, 1, torch.device("cpu"))
    timer = ComputeTimer({"nested": {"stages": (stage,)}})
    for _ in range(timing.MAX_PASSES):
        train(stage.submod)
    assert (timer.work, timer.take()) == (work_of(models[0]), timing.MAX_PASSES)
    assert ComputeTimer({"weights": torch.ones(3)}).take() is None


def test_the_drill_spends_real_cpu_time_in_both_passes():
    class Busy(nn.Linear):
        def forward(self, x):
            until = time.thread_time() + 0.01
            while time.thread_time() < until:
                pass
            return super().forward(x)

    model = Busy(4, 4)
    timer = ComputeTimer({"model": model})
    slow_down({"model": model}, 2)
    began_at = time.thread_time()
    train(model)
    # Lower bounds on CPU time, which hold on any machine.
    assert timer.take() >= 0.02
    assert time.thread_time() - began_at >= 0.04
