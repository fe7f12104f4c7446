"""A loop made of any parts, killed at any step, goes on exactly or is refused by name."""

import random

import accelerate  # noqa: F401  (Each fork would pay for the import.)
import pytest
import torch

from tests.checkpoint import parts
from tests.worker import loader_parts as data
from tests.worker.lives import live

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(set_vital|fork|worker)")]
LOOPS, STEPS = 26, 12
EPOCH_STEPS = data.SIZE // data.BATCH
REFUSED_AS = {"unseeded": "Unseeded", "read once": "ReadOnce", "memoized": "Memoized"}


def dealt(options, number, salt):
    """Options are dealt like cards, so that all are used before any is used again."""
    rounds, place = divmod(number, len(options))
    return random.Random(f"{salt} {rounds}").sample(list(options), len(options))[place]


def draw(number):
    chance = random.Random(number)
    loader = {
        "kind": dealt([*data.KINDS, "torch", "torchdata"], number, "kind"),
        "dataset": dealt([*data.MAPS, *data.STREAMS, *data.UNREPEATABLE], number, "dataset"),
        "sampler": dealt(data.SAMPLERS, number, "sampler"),
        "workers": dealt([*data.WORKERS, "none", "none"], number, "workers"),
    }
    if loader["dataset"] in ("read once", "memoized"):  # A new worker's copy does repeat.
        loader["workers"] = "none"
    steps = [*range(STEPS), *[EPOCH_STEPS, 2 * EPOCH_STEPS] * 3]
    return {
        "loader": loader,
        "bare": dealt([False, True], number, "bare"),
        "optimizer": dealt(parts.OPTIMIZERS, number, "optimizer"),
        "changes": sorted(
            {dealt(parts.CHANGES, number, "change"), chance.choice([*parts.CHANGES])}
        ),
        "kills": sorted(set(chance.sample(steps, chance.randint(1, 3)))),
    }


def build(loop):
    state, at = data.reading(data.make_loader(**loop["loader"]), loop["bare"])
    model = state["model"] = parts.model()
    state["optimizer"] = parts.OPTIMIZERS[loop["optimizer"]](model)
    changes = [parts.CHANGES[name](state) for name in loop["changes"]]

    def step(number):
        batch = at(number - 1).float()
        changed = [change(number) for change in changes]
        loss = model(torch.sin(batch[:, None] * torch.arange(1, 5))).square().mean()
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        weights = sum(parameter.double().sum().item() for parameter in model.parameters())
        return [batch.tolist(), loss.item(), weights, data.noise(), changed]

    return state, step


@pytest.mark.parametrize("number", range(LOOPS))
def test_a_drawn_loop_is_exact_or_refused_before_its_first_step(number, tmp_path):
    loop = draw(number)
    unbroken = live(lambda: build(loop), tmp_path / "unbroken", [STEPS])
    if name := REFUSED_AS.get(loop["loader"]["dataset"]):
        (message,) = unbroken
        assert message.startswith("refused: ") and name in message, loop
        return
    assert [type(result) for result in unbroken] == [list] * STEPS, (loop, unbroken[-1])
    assert live(lambda: build(loop), tmp_path / "killed", [*loop["kills"], STEPS]) == unbroken, loop
