"""Optimizers, wrappers and changes of state, from which the tests of exact resume build loops.

An optimizer's part takes the model. A change's part takes the state, adds what it begins with, and
returns a function that the loop calls with each step's number, from 1, before the forward pass.
"""

import random
from collections import OrderedDict, deque, namedtuple

import numpy as np
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)


def model():
    """The optimizers train all but its `extra` layer, which a change may give them."""
    layers = {"a": nn.Linear(4, 8), "drop": nn.Dropout(0.2), "extra": nn.Linear(8, 8)}
    return nn.Sequential(OrderedDict(layers | {"b": nn.Linear(8, 1)}))


def trained(model):
    return [p for name, p in model.named_parameters() if "extra." not in name]


class Precise(torch.optim.Optimizer):
    """Its state has other dtypes and shapes than its parameters, which torch's loading converts."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.02})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                if not state:
                    state["sum"] = torch.zeros_like(p, dtype=torch.float64)
                    state["exp_avg"] = torch.zeros(2)
                    state |= {"count": torch.tensor(2**40), "mode": "slow"}
                state["sum"].mul_(0.9).add_(p.grad.double() / 3)
                state["count"] += 1
                state["exp_avg"] += 1
                scale = {"slow": 1}[state["mode"]] / (state["count"].item() - 2**40)
                p.sub_(state["sum"].to(p.dtype), alpha=group["lr"] * scale)


class OwnLoad(Precise):
    """It has state of its own beside the parameters'."""

    calls = 0

    def step(self):
        self.calls += 1
        self.param_groups[0]["lr"] = 0.02 / self.calls
        super().step()

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]
        super().load_state_dict(state)


class Wrapper:
    """It keeps the inner optimizer's list of groups, which torch's loading would replace."""

    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def step(self):
        self.param_groups[0]["lr"] *= 0.9
        self.inner.step()

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


class Forgetful(torch.optim.Optimizer):
    """Like the usual SAM, it inherits a `state_dict` that leaves its inner optimizer out."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})
        self.base = torch.optim.Adam(self.param_groups)
        self.param_groups = self.base.param_groups
        self.defaults.update(self.base.defaults)

    def step(self):
        self.base.step()


class DcpApp(Wrapper):
    """The wrapper of DCP's tutorial, whose `state_dict` steps a fresh optimizer."""

    def __init__(self, model, inner):
        super().__init__(inner)
        self.model = model

    def state_dict(self):
        return get_optimizer_state_dict(self.model, self.inner)

    def load_state_dict(self, state):
        set_optimizer_state_dict(self.model, self.inner, state)


def hooked(optimizer):
    optimizer.register_load_state_dict_post_hook(lambda _: None)
    return optimizer


def widening(optimizer):
    """Saves its moments as float64, and leaves it to torch to cast them back."""

    def widen(_, contents):
        state = contents["state"]
        wide = {
            n: {k: v if k == "step" else v.double() for k, v in state[n].items()} for n in state
        }
        return contents | {"state": wide}

    optimizer.register_state_dict_post_hook(widen)
    return optimizer


OPTIMIZERS = {
    "sgd": lambda model: torch.optim.SGD(trained(model), 0.05),
    "adamw": lambda model: torch.optim.AdamW(trained(model), 0.01),
    "tensor rate": lambda model: torch.optim.Adam(trained(model), torch.tensor(0.01)),
    "precise": lambda model: Precise(trained(model)),
    "hooked": lambda model: hooked(Precise(trained(model))),
    "widening": lambda model: widening(torch.optim.AdamW(trained(model), 0.01)),
    "own load": lambda model: OwnLoad(trained(model)),
    "wrapper": lambda model: Wrapper(Precise(trained(model))),
    "forgetful": lambda model: Forgetful(trained(model)),
    "dcp": lambda model: DcpApp(model, torch.optim.AdamW(trained(model), 0.01)),
}


def groups_come_and_go(state):
    extra, optimizer = state["model"].extra.requires_grad_(False), state["optimizer"]

    def change(step):
        if step == 3:
            extra.requires_grad_(True)
            optimizer.add_param_group({"params": [extra.weight], "lr": 0.003})
            optimizer.add_param_group({"params": [extra.bias], "lr": 0.003})
        if step == 6:
            for parameter in optimizer.param_groups.pop(1)["params"]:
                optimizer.state.pop(parameter, None)
                parameter.requires_grad_(False)
        return [len(group["params"]) for group in optimizer.param_groups]

    return change


def numbers_become_tensors(state):
    state.update(best=float("inf"), log={"last": None}, norm=torch.zeros(()))

    def change(step):
        draw = torch.rand(())
        state["best"] = min(state["best"], draw)
        state["log"]["last"] = [draw, step] if step % 3 else None
        state["norm"] = float(state["norm"]) + 1 if step % 2 else torch.tensor(state["norm"])
        return repr((state["best"], state["log"], state["norm"]))

    return change


def lists_grow_and_shrink(state):
    state["losses"] = losses = []
    state["recent"] = recent = deque(maxlen=3)
    state["queue"] = queue = [torch.zeros(1)] * 4

    def change(step):
        losses.append({"step": step, "draw": torch.rand(2)})
        recent.append(torch.rand(step))
        queue[0] = torch.rand(1)
        del queue[max(2, 6 - step) :]
        return repr((losses, recent, queue))

    return change


def tensors_change_shape_and_dtype(state):
    state["bank"] = bank = torch.zeros(0, 2)
    state["total"] = torch.zeros((), dtype=torch.int32)
    state["model"].register_buffer("seen", torch.zeros(1))

    def change(step):
        model = state["model"]
        bank.data = torch.cat([bank, torch.rand(1, 2)])
        state["total"] = state["total"] + (0.5 if step > 2 else 1)
        model.seen = torch.cat([model.seen, torch.rand(1)])
        if step == 4:
            model.b.register_buffer("mask", torch.rand(3))
        return repr((bank, state["total"], model.seen, getattr(model.b, "mask", None)))

    return change


def entries_come_and_go(state):
    state.update(warmup=torch.ones(2), flag=True, top=state["model"].b.state_dict())
    state["twins"] = [torch.zeros(1)] * 2

    def change(step):
        if step == 3:
            del state["warmup"], state["flag"]
            state["twins"][0] = torch.zeros(1)  # It is equal to the other, but apart from it.
            state["top"] = {k: v.clone() for k, v in state["model"].b.state_dict().items()}
            state["late"] = {
                "torch": torch.Generator().manual_seed(1),
                "python": random.Random(1),
                "numpy": np.random.default_rng(1),
                "pair": (torch.rand(1), "text"),
            }
        if step > 4:
            state["twins"][0] += 1
        draws = [state["twins"]]
        if late := state.get("late"):
            draws += [torch.rand(1, generator=late["torch"]), late["python"].random(), late["pair"]]
            draws += [late["numpy"].random(), state["top"]]
        return repr((sorted(state.keys() & {"warmup", "flag", "late"}), draws))

    return change


Sample = namedtuple("Sample", "step draw")


class Memory:
    def __init__(self):
        self.fields = {"recent": deque(maxlen=2), "cache": {"first": torch.zeros(1)}}

    def state_dict(self):
        return self.fields

    def load_state_dict(self, state):
        self.fields = state


def an_object_changes_inside(state):
    state["memory"] = memory = Memory()

    def change(step):
        fields = memory.fields
        fields["recent"].append(Sample(step, torch.rand(step)))
        fields["cache"] = {f"step {step}": torch.rand(1).double()}
        if step > 2:
            fields.setdefault("generator", random.Random(0)).random()
        draws = [sample.draw for sample in fields["recent"]]
        return repr((draws, fields["cache"], step > 2 and fields["generator"].random()))

    return change


def two_entries_become_one(state):
    state.update(fast=torch.zeros(2), slow=torch.ones(2))

    def change(step):
        if step == 3:
            state["slow"] = state["fast"]
        if step == 6:
            state["slow"] = state["slow"].clone()
        state["fast"] += step
        return state["slow"].tolist()

    return change


def a_part_stops_training(state):
    state["noise"] = noise = nn.Sequential(nn.Dropout(), nn.Dropout().eval())

    def change(step):
        if step in (2, 5):
            noise[0].train(step == 5)
        if step == 4:
            noise[1].train()
        return noise(torch.ones(8)).tolist()

    return change


CHANGES = {
    part.__name__.replace("_", " "): part
    for part in (
        groups_come_and_go,
        numbers_become_tensors,
        lists_grow_and_shrink,
        tensors_change_shape_and_dtype,
        entries_come_and_go,
        an_object_changes_inside,
        two_entries_become_one,
        a_part_stops_training,
    )
}


def _in_step_3(action):
    return lambda state: lambda step: action(state) if step == 3 else None


REFUSED = {
    "scheduler": _in_step_3(
        lambda state: state.update(
            scheduler=torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)]), 2)
        )
    ),
    "teacher": _in_step_3(lambda state: state.update(teacher=model())),
    "optimizer": _in_step_3(
        lambda state: state.update(optimizer=torch.optim.Adagrad(state["model"].parameters()))
    ),
    "model/a.adapter": _in_step_3(
        lambda state: state["model"].a.add_module("adapter", nn.Linear(1, 1))
    ),
    "optimizer/param_groups": _in_step_3(
        lambda state: state["optimizer"].add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    ),
}
"""By the key that the refusal names, at the first save from step 3 on."""
