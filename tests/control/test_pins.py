"""The table of what is held sets the slot budget, and keeps checkpoints for rollbacks."""

import pytest

from slurmft.checkpoint.ids import SnapshotId
from slurmft.config import Config
from slurmft.control.context import Context
from slurmft.control.snapshots.pins import Pins
from slurmft.history.record import RunRecord
from slurmft.protocol.pins import slots_per_rank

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
    assert (
        held(new_pins("numerics.audit=true", rollback_step=30, exit_plan=("completed", ""))) == {}
    )
