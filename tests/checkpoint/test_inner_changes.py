"""Changes that no key of the state shows: inside objects, closures and an optimizer's own dicts."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.optim.lr_scheduler import LambdaLR

from slurmft import Checkpointer
from slurmft.checkpoint.snapshotter import Snapshotter
from slurmft.errors import InputError
from tests.checkpoint import parts
from tests.checkpoint.test_changes import shard_of

STEPS = 6


class Counting(torch.optim.SGD):
    """Like MADGRAD, it keeps a tensor in its `state` that belongs to no parameter."""

    def step(self):
        self.state["k"] = self.state.get("k", torch.zeros(2)) + 1
        self.param_groups[0]["lr"] = 0.1 / self.state["k"][0].item()
        super().step()


class Deriving(torch.optim.SGD):
    """It works an attribute out from its groups when it is loaded."""

    k = 0

    def __setstate__(self, state):
        super().__setstate__(state)
        self.k = self.param_groups[0].get("k", 0)

    def step(self):
        self.k += 1
        self.param_groups[0].update(k=self.k, lr=0.1 / self.k)
        super().step()


def bare(model, optimizer):
    return {"model": model, "optimizer": optimizer}


def bound_methods(model, optimizer):
    methods = {name: getattr(optimizer, name) for name in ("state_dict", "load_state_dict")}
    return {"model": model, "optimizer": SimpleNamespace(**methods)}


def scheduled(model, optimizer):
    return bare(model, optimizer) | {"rate": LambdaLR(optimizer, lambda step: 0.9**step)}


def in_a_closure(flat):
    options = dcp.StateDictOptions(flatten_optimizer_state_dict=flat)

    def wrap(model, optimizer):
        class App:
            def state_dict(self):
                return list(dcp.get_state_dict(model, optimizer, options=options))

            def load_state_dict(self, state):
                given = {"model_state_dict": state[0], "optim_state_dict": state[1]}
                dcp.set_state_dict(model, optimizer, **given, options=options)

        return {"app": App()}

    return wrap


def with_tensor_betas(parameters, lr):
    return torch.optim.Adam(parameters, lr, betas=(torch.tensor(0.9), torch.tensor(0.99)))


LOOPS = {
    "tensor betas": (with_tensor_betas, bare),
    "bare": (torch.optim.AdamW, bare),
    "counting": (Counting, bare),
    "deriving": (Deriving, bare),
    "scheduled": (torch.optim.AdamW, scheduled),
    "bound methods": (torch.optim.AdamW, bound_methods),
    "dcp": (torch.optim.AdamW, in_a_closure(flat=False)),
    "flat dcp": (torch.optim.AdamW, in_a_closure(flat=True)),
}


def build(kind, wrap):
    torch.manual_seed(0)
    model = parts.model()
    model.unused = nn.Parameter(torch.ones(1))
    model.extra.requires_grad_(False)
    optimizer = kind(parts.trained(model), 0.01)
    if wrap is bare:
        optimizer.param_groups[0]["warming"] = True
    state = wrap(model, optimizer)
    scheduler = state.get("rate")

    def train(step):
        if step == 2:
            model.extra.requires_grad_(True)
            optimizer.add_param_group({"params": list(model.extra.parameters())})
        if step == 2 and scheduler:
            scheduler.base_lrs.append(0.01)
            scheduler.lr_lambdas.append(scheduler.lr_lambdas[0])
        if step == 3 and wrap is bare:
            optimizer.param_groups[0]["warm"] = optimizer.param_groups[0].pop("warming")
        if step in (3, 5):
            model.b.requires_grad_(step == 5)
        model(torch.randn(4, 4)).square().mean().backward()
        optimizer.step()
        model.zero_grad()
        if scheduler:
            scheduler.step()
        return sorted(optimizer.param_groups[0]), [p.tolist() for p in model.parameters()]

    return state, train


@pytest.mark.parametrize("name", LOOPS)
def test_they_come_back_in_a_new_process_and_in_the_same_one(name):
    expected = list(map(build(*LOOPS[name])[1], range(1, STEPS + 1)))
    shards = []
    for step in range(1, STEPS + 1):
        state, train = build(*LOOPS[name])
        snapshotter = Snapshotter(state, 0, 1)
        shards = shards or [shard_of(snapshotter, 0)]
        snapshotter.load(shards[-1])
        assert train(step) == expected[step - 1]
        shards.append(shard_of(snapshotter, step))
    for step in (3, 1, 0):
        snapshotter.load(shards[step])
        assert [train(n) for n in range(step + 1, STEPS + 1)] == expected[step:]


@pytest.mark.parametrize("kind", [torch.optim.AdamW, Counting])
def test_master_weights_that_only_the_optimizer_has_come_back(kind, tmp_path):
    def train(folder, stop):
        torch.manual_seed(0)
        model = nn.Linear(4, 4).bfloat16()
        masters = [parameter.detach().float() for parameter in model.parameters()]
        optimizer = kind(masters, 0.01)
        with Checkpointer(tmp_path / folder, bare(model, optimizer)) as checkpointer:
            for _ in range(checkpointer.restore() or 0, stop):
                model(torch.randn(4, 4).bfloat16()).square().mean().backward()
                for master, parameter in zip(masters, model.parameters(), strict=True):
                    master.grad, parameter.grad = parameter.grad.float(), None
                optimizer.step()
                for master, parameter in zip(masters, model.parameters(), strict=True):
                    parameter.data.copy_(master)
            checkpointer.save(stop)
        return [master.tolist() for master in masters]

    train("resumed", 3)
    assert train("resumed", STEPS) == train("unbroken", STEPS)


@pytest.mark.parametrize("zeroing", ["to none", "in place", "before the next"])
def test_gradients_are_saved_only_while_they_await_their_update(zeroing, tmp_path):
    def train(folder, stop):
        torch.manual_seed(0)
        model = nn.Linear(4, 4)
        optimizer = torch.optim.Adam(model.parameters())
        with Checkpointer(tmp_path / folder, bare(model, optimizer)) as checkpointer:
            for step in range((checkpointer.restore() or 0) + 1, stop + 1):
                if step % 3 == 1 and zeroing == "before the next":
                    optimizer.zero_grad()
                model(torch.randn(4)).square().mean().backward()
                if step % 3 == 0:
                    optimizer.step()
                    if zeroing != "before the next":
                        optimizer.zero_grad(set_to_none=zeroing == "to none")
            ref = checkpointer.save(stop)
        assert ("%gradients" in Path(ref.uri).read_text()) == bool(stop % 3)
        return model.weight.tolist()

    *_, resumed = (train("resumed", stop) for stop in (1, 2, 3, 5, STEPS))
    assert resumed == train("unbroken", STEPS)


@pytest.mark.parametrize("evaluated", ["", "0"])
def test_a_save_during_an_evaluation_does_not_resume_in_eval_mode(tmp_path, evaluated):
    for _ in range(2):
        model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(2).eval())
        with Checkpointer(tmp_path, {"model": model}) as checkpointer:
            checkpointer.restore()
            assert [part.training for part in model.modules()] == [True, True, False]
            model.get_submodule(evaluated).eval()
            checkpointer.save(1)


def test_a_lazy_module_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match="model/weight, which has no memory yet"):
        Checkpointer(tmp_path, {"model": nn.LazyLinear(2)})


def test_a_scheduler_may_be_made_again_but_not_with_another_function(tmp_path):
    def warm_up(step):
        return min(1, step / 5)

    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    with Checkpointer(tmp_path, state := {"rate": LambdaLR(optimizer, warm_up)}) as checkpointer:
        state["rate"] = LambdaLR(optimizer, warm_up)
        checkpointer.save(1)
        state["rate"] = LambdaLR(optimizer, lambda step: 0.5**step)
        with pytest.raises(InputError, match="cannot save rate: it follows other functions"):
            checkpointer.save(2)


def test_weights_that_are_untied_in_training_are_refused_at_the_save(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    with Checkpointer(tmp_path, bare(model, optimizer)) as checkpointer:
        model[1].weight = nn.Parameter(torch.ones(2, 2))
        optimizer.add_param_group({"params": [model[1].weight]})
        with pytest.raises(InputError, match="cannot save optimizer/param_groups"):
            checkpointer.save(1)
