"""Flipped bits between two steps of an optimizer, and the changes that scripts mean to make."""

import random
from contextlib import closing

import pytest
import torch
from torch import nn

from slurmft.worker.guards import state_check
from slurmft.worker.guards.state_check import StateCheck
from tests.worker.test_guards import DEVICES


def train(
    between, device="cpu", dtype=torch.float32, max_norm=None, replicated=lambda model: set()
):
    """The verdict on each of six steps. `between(step, model, optimizer)` comes before each."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(16, 64, max_norm=max_norm), nn.Linear(64, 7))
    model.scale = nn.Parameter(torch.tensor(4.0))
    optimizer = torch.optim.AdamW(model.to(device, dtype).parameters(), lr=0.01, eps=1e-3)
    verdicts = []
    with closing(StateCheck({"model": model, "optimizer": optimizer}, replicated(model))) as check:
        for step in range(1, 7):
            check.begin_step(1, step)
            between(step, model, optimizer)
            (model(torch.arange(16, device=device)).square().mean() - model.scale).backward()
            optimizer.step()
            optimizer.zero_grad()
            verdicts.append(check.end_step()())
    return verdicts


def flip(tensor, bit):
    tensor.data.view(-1).view(torch.uint8)[bit // 8] ^= 1 << bit % 8


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("small_bytes", [None, 0, 1 << 20])
def test_any_flipped_bit_of_a_weight_or_a_moment_is_found(device, dtype, small_bytes, monkeypatch):
    if small_bytes is not None:  # They are summed as on a GPU, singly or in stacks.
        monkeypatch.setattr(state_check, "lane_sums", lambda *_: None)
        monkeypatch.setattr(state_check, "SMALL_BYTES", small_bytes)
    chance = random.Random(0)
    for _ in range(12):
        name = chance.choice(["0.weight", "1.weight", "1.bias"])
        field = chance.choice(["", "exp_avg", "exp_avg_sq"])

        def between(step, model, optimizer, name=name, field=field):
            if step == 4:
                tensor = model.get_parameter(name)
                tensor = optimizer.state[tensor][field] if field else tensor
                flip(
                    tensor,
                    chance.choice([8 * tensor.nbytes - 1, chance.randrange(8 * tensor.nbytes)]),
                )

        found = (f"{field} of {name}" if field else name, 2)
        assert train(between, device, dtype) == [None, None, None, found, None, None]


def test_a_flip_just_after_a_restore_is_found_and_one_in_a_replica_is_left_to_the_comparison():
    def between(step, model, optimizer):
        if step == 1:
            flip(model[1].weight, 3)

    assert train(between)[0] == ("1.weight", 0)
    assert not any(train(between, replicated=lambda model: set(map(id, model.parameters()))))


def test_a_flip_after_the_last_update_is_found_and_a_restore_is_none():
    weight = nn.Parameter(torch.ones(8))
    optimizer = torch.optim.SGD([weight])
    with closing(StateCheck({"optimizer": optimizer}, set())) as check:
        check.begin_step(1, 1)
        check.forget()
        flip(weight, 5)
        optimizer.step()
        assert not check.end_step()()
        check.begin_step(1, 2)
        optimizer.step()
        flip(weight, 5)
        assert check.end_step(is_last=True)() == ("tensor 0 of the optimizer", 1)


def swap_with_an_average(model, optimizer):
    for weight in model.parameters():
        weight.data.copy_(weight.data * 0.99 + 0.01)


def clip_the_largest(model, optimizer):
    weight = model[1].weight
    weight.data.clamp_(max=weight.data.view(-1).topk(2).values[1].item())


def just_under_the_largest(model):
    """A clamp to this moves one weight by one unit of its last place."""
    return model[1].weight.max().nextafter(torch.tensor(0.0)).detach()


def nudge_one_bit_openly(model, optimizer):
    model[1].weight.detach().view(torch.int32)[0, 0] ^= 1


def rebind(model, optimizer):
    model[1].weight.data = model[1].weight.data * 2


CHANGES = [
    swap_with_an_average,
    clip_the_largest,
    nudge_one_bit_openly,
    rebind,
    lambda model, _: model[1].weight.data.clip_(max=just_under_the_largest(model).item()),
    lambda model, _: model[1].weight.data.copy_(
        model[1].weight.data.clamp(max=just_under_the_largest(model))
    ),
    lambda model, _: model[0].weight.data.mul_(0.5),
    lambda model, _: model[0].weight.data[3].neg_(),
    lambda model, _: model[0].weight.data.renorm_(2, 0, 1),
    lambda model, _: model[0].weight.data.div_(model[0].weight.data.norm(dim=1, keepdim=True)),
    lambda model, _: model.scale.data.mul_(2),
    lambda model, _: model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}),
    lambda _, optimizer: optimizer.state.clear(),
    lambda _, optimizer: optimizer.load_state_dict(optimizer.state_dict()),
]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("first_step", [1, 4])
def test_what_a_script_changes_between_steps_is_no_alarm(change, first_step):
    assert not any(train(lambda step, *parts: step >= first_step and change(*parts)))


def test_clamps_compute_and_compile_as_ever():
    def clamped(values):
        return values.clamp(0, 2).clamp_(min=torch.tensor(1.0)) * values

    with closing(StateCheck({}, set())):
        for run in (clamped, torch.compile(clamped, backend="aot_eager", fullgraph=True)):
            values = torch.tensor([-1.0, 1.5, 3.0], requires_grad=True)
            run(values).sum().backward()
            assert (run(values.data).tolist(), values.grad.tolist()) == ([-1, 2.25, 6], [1, 3, 2])


def test_a_flip_is_still_found_beside_what_the_script_changes():
    def between(step, model, optimizer):
        model[1].bias.data.mul_(0.9)
        if step == 4:
            flip(model[1].weight, 70)

    assert train(between, max_norm=1.0) == [None, None, None, ("1.weight", 2), None, None]
