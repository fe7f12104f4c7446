"""Announced shifts, milestones, and what a person asks of a run that is training."""

import random

import pytest

from slurmft.checkpoint.ids import SnapshotId
from slurmft.control import events as ev
from slurmft.control.snapshots.uploads import is_milestone
from slurmft.health.deadline import StepDeadline
from slurmft.health.spikes import SHIFT
from slurmft.history import requests
from slurmft.history.entries import CheckpointRecord
from slurmft.history.record import RunRecord
from tests.control.scenario import Scenario, ScriptedWorker


@pytest.mark.parametrize("announced", [False, True])
def test_an_announced_shift_is_no_spike_even_for_a_new_controller(announced, monkeypatch):
    def send(worker, message):
        if getattr(message, "scalars", None) and announced and message.step == 40:
            message.scalars[SHIFT] = 1.0
        plain_send(worker, message)

    plain_send = ScriptedWorker.__base__.send
    monkeypatch.setattr(ScriptedWorker.__base__, "send", send)
    world = Scenario("numerics.on_spike=record", "train.steps=130")
    levels = {40: 3, 110: 6, 999: 60}
    world.loss_of = lambda step, _: random.Random(step).gauss(
        next(level for end, level in levels.items() if step < end), 0.05
    )
    world.run_to(43)
    world.replace_controller()
    world.run()
    spikes = [i.summary for i in world.record.incidents if i.kind == "loss_spike"]
    assert len(spikes) == 1 and f"from step {110 if announced else 40}" in spikes[0]


def test_a_phase_of_longer_steps_is_no_hang_even_if_a_restart_begins_it():
    deadline = StepDeadline(0, 1800)
    for step in range(1, 50):
        deadline.on_step(step, 6, declared=False)
    deadline.on_start()
    deadline.on_shift(90)
    for step in (50, 51):
        deadline.on_step(step, 90, declared=False)
    assert deadline.seconds() == 180


def test_a_milestone_is_each_nth_step_or_the_save_that_stands_for_it():
    earlier = CheckpointRecord(id=SnapshotId(1, 8), uri="", created_at=0)
    record = RunRecord(checkpoints=[earlier], saves=[SnapshotId(1, 9), SnapshotId(1, 12)])
    found = [step for step in range(9, 21) if is_milestone(record, SnapshotId(1, step), 10)]
    assert found == [10, 12, 20] and not is_milestone(record, SnapshotId(1, 10), 0)


@pytest.mark.parametrize("every", [1, 1000])
def test_a_save_is_of_the_next_step_or_soon_after_and_leaves_the_interval(every):
    world = Scenario(
        f"checkpoint.snapshot_every_steps={every}", "checkpoint.durable_every_steps=999"
    )
    world.run_to(20)
    assert world.ask(requests.Save()) == (True, "20")
    world.run_to(40)
    assert world.stored_steps() == [21]
    assert world.restorable() in ((39, 40) if every == 1 else (21, 22))


@pytest.mark.parametrize("from_step", [None, 10])
def test_a_change_ends_the_launch_with_nothing_lost_and_waits_for_its_answer(from_step):
    world = Scenario()
    world.run_to(24)
    world.post(ev.Asked("", requests.Restart(from_step, values={"train.lr": 1.0})))
    world.run(lambda: world.record.state == "recovering")
    assert not any(isinstance(told, ev.Answer) for told in world.told)
    assert world.record.exit_plan == ("recovering", "`slurmft restart` changes train.lr")
    assert world.record.rollback_step == from_step
    assert (from_step or world.history()[-1]) in world.stored_steps()
