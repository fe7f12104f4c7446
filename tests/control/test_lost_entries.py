"""A journal that has lost its newest entries, and a person's rewind that was cut short."""

import msgspec
import pytest

from slurmft.control import events as ev
from slurmft.history.requests import Restart
from tests.control.scenario import Scenario

OPTIONS = ("train.steps=40", "checkpoint.durable_every_steps=5")


def launch_again(world, requeued=False):
    world.supervisor.kill_job(requeue=False)
    world.run_for(0.01)
    world.supervisor.allocation.requeued = requeued
    world.supervisor.launch()


def assert_completes_with(world, skips):
    world.run()
    assert (world.record.state, world.record.overrides.skips) == ("completed", skips)
    assert world.cluster.states[max(world.store.committed_at)].gaps == skips


@pytest.mark.parametrize("copied_at", [2, 12])
def test_an_older_journal_takes_the_skips_and_the_audited_step_from_the_store(copied_at):
    world = Scenario(*OPTIONS, "numerics.audit_every_steps=2")
    world.run_to(copied_at)
    older = msgspec.json.encode(world.record)
    world.run_to(12)
    assert world.ask(Restart(10, ((11, 3),)))[0]
    world.run_to(27)
    world.supervisor.kill_job(requeue=False)
    world.controller.put_back(older)
    world.supervisor.launch()
    audited_step = world.store.manifests[max(world.store.committed_at)].checked.audited_step
    assert 12 < world.record.clean_step(0) == audited_step < 25
    assert_completes_with(world, ((11, 3),))
    assert world.record.resume_step == 25
    assert "the journal is older" in world.record.incidents[-1].summary


def test_a_controller_that_dies_with_unwritten_decisions_is_not_adopted_blindly():
    world = Scenario(*OPTIONS)
    world.run_to(12)
    world.controller.set_directory("full")
    assert world.ask(Restart(10, ((11, 3),)))[0]
    world.run_to(22)
    world.replace_controller()
    world.run()
    assert world.record.state == "recovering" and "journal has lost" in world.record.reason
    launch_again(world)
    assert_completes_with(world, ((11, 3),))
    assert (world.record.generation, world.record.resume_step) == (3, 20)


def test_a_checkpoint_that_lands_during_a_rollback_has_the_skips_that_it_was_trained_with():
    world = Scenario(*OPTIONS, timings={"store_seconds": 0.15})
    world.run_to(15)
    assert world.ask(Restart(10, ((11, 3),)))[0]
    world.run()
    for id, manifest in world.store.manifests.items():
        assert world.cluster.states[id].follows(manifest.overrides)


@pytest.mark.parametrize(
    ("ended_by", "requeued", "goes_back"),
    [("a kill", False, False), ("Ctrl-C", False, False), ("a kill", True, True)],
)
def test_a_restart_that_never_went_back_lapses_with_its_launch(ended_by, requeued, goes_back):
    world = Scenario(*OPTIONS)
    world.run_to(22)
    launch_again(world)
    assert world.ask(Restart(10, ((11, 3),)))[0]
    if ended_by == "Ctrl-C":
        world.post(ev.StopRequested("it got SIGINT"))
        world.run()
    launch_again(world, requeued)
    assert_completes_with(world, ((11, 3),) if goes_back else ())
    assert world.record.resume_step == (10 if goes_back else 20)


def test_a_rewind_that_a_live_run_has_accepted_outlasts_a_kill():
    world = Scenario(*OPTIONS)
    world.run_to(22)
    assert world.ask(Restart(10, ((11, 3),)))[0]
    launch_again(world)
    assert_completes_with(world, ((11, 3),))


def test_a_rewind_that_fails_takes_its_skips_with_it():
    world = Scenario(*OPTIONS)
    world.run_to(22)
    world.store.rotten.update(id for id in world.store.committed_at if id.step == 10)
    assert world.ask(Restart(10, ((11, 3),)))[0]
    world.run()
    assert world.record.state == "failed"
    launch_again(world)
    assert_completes_with(world, ())
