"""The table of what is held sets the slot budget, and keeps checkpoints for rollbacks."""

import random

import pytest

from slurmft.checkpoint.ids import SnapshotId
from slurmft.config import Config
from slurmft.control.context import Context
from slurmft.control.snapshots.pins import Pins
from slurmft.history.record import RunRecord
from slurmft.protocol.pins import slots_per_rank
from tests.control.scenario import Scenario

STORED = {SnapshotId(1, step) for step in range(10, 101, 10)}


def new_pins(*settings, **record):
    config = Config.load("demo", "parallel.pp=1", "parallel.dp=2", *settings)
    return Pins(Context(config, RunRecord(**record), 0.0))


def held(pins):
    return {id.step: reason for id, reason in pins.in_store(STORED).items()}


@pytest.mark.parametrize("peers, slots", [(0, 3), (1, 5), (2, 5)])
def test_a_rank_has_one_more_slot_than_can_be_pinned(peers, slots):
    assert slots_per_rank(Config.load("demo", f"checkpoint.peer_replicas={peers}")) == slots
    assert len(new_pins().snapshots) == 4


def test_each_checkpoint_that_a_rollback_could_need_is_held_with_its_reason():
    settings = ("numerics.audit=true", "numerics.compare_every_steps=0")
    pins = new_pins(*settings, step=100, clean_steps={0: 95, 1: 99}, unaudited_hosts={"a": 25})
    pins.on_generation(SnapshotId(1, 10))
    pins.before_spike = [55]
    assert held(pins) == {
        10: "the workers restore from it",
        20: "a host's work after it has not been audited",
        50: "a spike may have begun after it",
        60: "a spike may have begun after it",
        90: "a host's work after it has not been audited",
    }


def test_a_completed_run_holds_nothing_for_rollbacks():
    completed = {"exit_plan": ("completed", "")}
    assert held(new_pins("numerics.audit=true", **completed)) == {}
    assert 30 in held(new_pins(rollback_step=30, **completed)), "its last steps are in doubt"


def spiking(*settings, batch):
    world = Scenario("train.steps=130", "checkpoint.durable_every_steps=1000", *settings)
    world.loss_of = lambda step, overrides: random.Random(step).gauss(
        30 if step > batch and overrides.batch_of(batch + 1) == batch else 3, 0.05
    )
    return world


@pytest.mark.parametrize(
    "every_steps, batch, before",
    [(1, 90, ""), (1, 95, "crash"), (1, 99, "new controller"), (0, 99, "lost host"), (20, 101, "")],
)
def test_a_spike_goes_back_tens_of_steps_from_memory(every_steps, batch, before):
    world = spiking(f"checkpoint.snapshot_every_steps={every_steps}", batch=batch)
    world.run_to(batch - 4)
    if before == "crash":
        world.crash(1)
    elif before == "lost host":
        world.kill("h1")
    elif before:
        world.replace_controller()
    world.run()
    spike = world.record.incidents[-1]
    assert (spike.kind, spike.restored_from) == ("loss_spike", ["memory"])
    assert spike.step - 40 <= spike.resumed_step <= batch - 2


def test_with_no_budget_for_older_snapshots_a_spike_goes_back_to_a_checkpoint():
    world = spiking(
        "checkpoint.older_snapshots_gb=0", "checkpoint.durable_every_steps=50", batch=90
    )
    world.run()
    (spike,) = world.record.incidents
    assert (spike.resumed_step, spike.restored_from) == (50, ["store"])


def test_a_step_that_a_person_names_lets_go_of_the_older_snapshots():
    pins = new_pins(rollback_step=50, rollback_is_exact=True)
    pins.older = [SnapshotId(2, 30), SnapshotId(2, 41)]
    pins.on_generation(SnapshotId(1, 50))
    assert pins.older == [SnapshotId(1, 50)]
