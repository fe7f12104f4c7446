"""The controller and its store: marks, lost checkpoints, another writer, and a script's saves."""

import pytest

from slurmft.control.decisions import RestartNow, Rollback, Verdict
from slurmft.history.requests import Restart, Stop
from tests.control.scenario import Scenario

EVERY_10 = ("train.steps=60", "checkpoint.durable_every_steps=10", "checkpoint.keep_daily=false")


def marked(run):
    return {
        id.step: kind for id, kind in run.store.branches.items() if id in run.store.committed_at
    }


def summaries(run):
    return [incident.summary for incident in run.record.incidents]


def test_the_store_learns_of_a_rollback_before_the_new_branch_has_a_checkpoint():
    run = Scenario(*EVERY_10)
    run.run_to(33)
    run.store.stuck_until = run.now + 20
    spike = RestartNow(Verdict("loss_spike", "a spike"), rollback=Rollback(15))
    run.controller.machine._recovery.carry_out(spike)
    run.run_for(1)
    assert marked(run) == {20: "abandoned", 30: "abandoned"}
    assert run.stored_steps() == [10, 20, 30]


def test_the_tip_of_a_branch_that_a_person_left_outlives_retention():
    run = Scenario(*EVERY_10, "checkpoint.keep_last=3")
    run.run_to(33)
    assert run.ask(Restart(10))[0]
    run.run(lambda: 11 in run.stored_steps())
    run.run_for(0.2)
    assert marked(run) == {20: "left", 30: "tip"}
    run.run()
    assert (marked(run), run.stored_steps()) == ({30: "tip"}, [10, 30, 40, 50, 60])
    assert run.replay().checkpoints == run.record.checkpoints


def test_a_run_does_not_complete_while_its_store_is_gone():
    run = Scenario(*EVERY_10, "health.stop_seconds=20")
    run.run(lambda: 60 in run.stored_steps() and run.record.usable_checkpoints()[0].id.step == 60)
    run.store.is_mounted = False
    run.run()
    assert run.record.state == "failed" and "unmounted" in run.record.reason
    assert run.kinds() == ["storage"]


def test_a_store_that_comes_back_has_lost_nothing():
    run = Scenario(*EVERY_10, "train.steps=100")
    run.run_to(25)
    run.store.is_mounted = False
    run.run_to(45)
    run.store.is_mounted = True
    run.run()
    assert run.record.state == "completed" and run.stored_steps()[:2] == [10, 20]
    assert [(i.kind, i.outage, bool(i.recovered_at)) for i in run.record.incidents] == [
        ("storage", False, True)
    ]


@pytest.mark.parametrize("step", [20, 60])
def test_a_checkpoint_that_the_store_has_lost_is_an_incident_and_the_last_is_written_again(step):
    run = Scenario(*EVERY_10)
    run.run(lambda: step in [checkpoint.id.step for checkpoint in run.record.checkpoints])
    run.store.lose(max(run.store.committed_at))
    run.run()
    assert (run.record.state, run.stored_steps()[-1]) == ("completed", 60)
    assert summaries(run) == [f"the store has lost the checkpoint of step {step}"]
    assert [c.id.step for c in run.record.checkpoints] == run.stored_steps()


@pytest.mark.parametrize("by_a_person", [False, True])
def test_a_launch_says_if_a_checkpoint_went_missing_meanwhile(by_a_person):
    first = Scenario(*EVERY_10)
    first.run_to(24)
    first.ask(Stop())
    first.run()
    newest = max(first.store.committed_at)
    first.store.remove(newest) if by_a_person else first.store.lose(newest)
    second = Scenario(*EVERY_10, after=first)
    second.run()
    assert second.kinds() == ["storage"] * (not by_a_person)
    assert (second.rows[0].step, second.record.state) == (first.stored_steps()[-1] + 1, "completed")
    assert second.rows[0].step <= newest.step


def test_a_run_whose_store_is_taken_over_ends_and_leaves_it_alone():
    run = Scenario(*EVERY_10, "checkpoint.keep_last=1")
    run.run_to(25)
    before, run.store.is_ours = dict(run.store.committed_at), False
    run.run()
    assert run.record.state == "failed" and "taken over" in run.record.reason
    assert run.record.step < 60 and run.store.committed_at == before


def saving(steps, *settings, **options):
    run = Scenario("train.steps=40", "checkpoint.durable_every_steps=1000", *settings, **options)
    run.cluster.save_steps = set(steps)
    return run


def test_every_save_is_written_to_a_slow_store_and_waiting_for_it_is_no_hang():
    run = saving(range(3, 30), "health.hang_seconds=2", timings={"store_seconds": 9})
    run.run()
    assert (run.record.state, run.kinds()) == ("completed", [])
    assert run.stored_steps() == [*range(3, 30), 40]


def test_a_new_controller_writes_the_saves_that_ranks_are_waiting_for():
    run = saving(range(3, 15), timings={"store_seconds": 9})
    run.run_for(5)
    assert run.record.step < 15 and not run.stored_steps()
    run.replace_controller()
    run.run_for(200)
    assert (run.record.state, run.stored_steps()) == ("completed", [*range(3, 15), 40])


@pytest.mark.parametrize(
    "fault",
    [lambda run: run.crash(1), lambda run: run.kill("h1"), lambda run: run.replace_controller()],
    ids=["crash", "lost host", "new controller"],
)
@pytest.mark.parametrize("replicas", [0, 1])
def test_a_save_of_step_0_is_written_as_step_0(fault, replicas):
    run = saving([0], f"checkpoint.peer_replicas={replicas}", timings={"store_seconds": 6})
    run.run_to(9)
    fault(run)
    run.run()
    assert (run.record.state, run.stored_steps()) == ("completed", [0, 40])
    assert "storage" not in run.kinds()


def test_one_save_holds_nothing_up():
    run = saving([5], timings={"store_seconds": 50})
    run.run_to(39)
    assert run.stored_steps() == [] and run.restorable() == 39
    run.run()
    assert run.stored_steps() == [5, 40]


@pytest.mark.parametrize(
    ("fault", "resumed_at"),
    [
        (lambda run: run.crash(1), 20),
        (lambda run: run.kill("h1"), 5),
        (lambda run: run.replace_controller(), None),
        (lambda run: run.store.__setattr__("stuck_until", run.now + 30), None),
    ],
    ids=["crash", "lost host", "new controller", "stuck store"],
)
def test_saves_that_wait_for_the_store_survive(fault, resumed_at):
    run = saving([5, 7], timings={"store_seconds": 6})
    run.run_to(20)
    fault(run)
    run.run()
    assert (run.record.state, run.stored_steps()) == ("completed", [5, 7, 40])
    resumed = [incident.resumed_step for incident in run.record.incidents if incident.outage]
    assert resumed == [resumed_at] * (resumed_at is not None)


def test_a_stop_writes_the_saves_that_wait():
    run = saving([5, 7], "health.stop_seconds=10", timings={"store_seconds": 15})
    run.run_to(20)
    run.ask(Stop())
    run.run()
    assert (run.record.state, run.stored_steps()) == ("stopped", [5, 7, run.record.step])
