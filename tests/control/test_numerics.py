"""NaNs, spikes and silent corruption, in the simulator."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmft.control import events as ev
from slurmft.control.policies import audits
from slurmft.history import requests
from slurmft.protocol import messages as msg
from slurmft.protocol.overrides import ScheduleOverrides
from tests.control.scenario import Scenario


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 6)), max_size=6))
def test_steps_take_the_batches_that_are_not_skipped_in_order(spans):
    overrides = ScheduleOverrides().skipping(spans[:2]).skipping(spans[2:])
    left = [batch for batch in range(200) if not any(0 <= batch - f < n for f, n in spans)]
    assert [overrides.batch_of(step) for step in range(1, 61)] == left[:60]


def test_a_nan_that_does_not_repeat_skips_nothing():
    world = Scenario()
    world.makes_nan = lambda worker, batch: (worker.generation, worker.rank, batch) == (1, 2, 14)
    world.run()
    (incident,) = world.record.incidents
    assert (world.record.state, incident.kind, incident.resumed_step) == ("completed", "nan", 14)
    assert (world.record.overrides, world.cordoned()) == (ScheduleOverrides(), [])


@pytest.mark.parametrize("spares", [0, 1])
def test_a_nan_that_repeats_on_other_hardware_is_the_batchs(spares):
    world = Scenario(f"cluster.spares={spares}")
    world.makes_nan = lambda worker, batch: (worker.rank, batch) == (2, 14)
    world.run()
    (incident,) = world.record.incidents
    assert "also on other hardware; batch 14 is skipped" in incident.summary
    assert (world.record.overrides.skips, incident.skipped) == (((14, 1),), ((14, 1),))
    assert (world.history(), world.cordoned()) == (list(range(1, 61)), [])


@pytest.mark.parametrize(("spares", "state"), [(1, "completed"), (0, "requeued")])
def test_a_nan_that_follows_a_host_is_the_hosts(spares, state):
    world = Scenario(f"cluster.spares={spares}", can_requeue=True)
    world.makes_nan = lambda worker, batch: worker.host == "h2" and batch >= 14
    world.run()
    assert (world.record.state, world.cordoned(), world.record.overrides) == (
        state,
        ["h2"],
        ScheduleOverrides(),
    )
    assert [(i.kind, i.hosts) for i in world.record.incidents] == [("nan", ["h2"])]


def test_nans_that_no_skip_gets_around_stop_the_run_before_them():
    world = Scenario()
    world.makes_nan = lambda worker, batch: batch >= 24
    world.run()
    assert (world.record.state, "needs a person" in world.record.reason) == ("failed", True)
    assert max(c.id.step for c in world.record.usable_checkpoints()) < 25


def spiky(bad_batch, heals_at_a_low_rate=False):
    """The loss is ruined from the step that trains on the batch."""

    def loss_of(step, overrides):
        hits = [s for s in range(1, step + 1) if overrides.batch_of(s) == bad_batch]
        ruined = hits and not (heals_at_a_low_rate and overrides.lr_factor(hits[0]) < 1)
        return random.Random(step).gauss(30 if ruined else 3, 0.05)

    return loss_of


@pytest.mark.parametrize("seed", range(12))
def test_a_spike_is_skipped_however_the_rollback_is_cut_short(seed):
    world = Scenario(seed=seed)
    world.loss_of = spiky(33)
    world.run(lambda: world.record.incidents)
    world.move(seed * 4)
    if seed % 2:
        world.replace_controller()
    elif seed:
        world = Scenario(after=world)
        world.loss_of = spiky(33)
    world.run()
    spike = world.record.incidents[0]
    assert (world.record.state, world.kinds().count("loss_spike")) == ("completed", 1)
    ((first, count),) = world.record.overrides.skips
    assert first <= 33 < first + count and spike.resumed_step <= first
    assert all(c.id.generation > 1 or c.id.step <= first for c in world.record.usable_checkpoints())


def test_a_spike_may_get_a_lower_rate_instead_and_one_that_recurs_stops_the_run():
    world = Scenario("numerics.on_spike=lower-lr")
    world.loss_of = spiky(33, heals_at_a_low_rate=True)
    world.run()
    assert (world.record.state, world.record.overrides.skips) == ("completed", ())
    assert [world.record.overrides.lr_factor(step) for step in (20, 34, 500)] == [1, 0.1, 1]

    world = Scenario("numerics.on_spike=lower-lr")
    world.loss_of = spiky(33)
    world.run()
    assert (world.record.state, world.kinds()) == ("failed", ["loss_spike"] * 3)
    assert world.record.usable_checkpoints()[0].id.step in (30, 31)


@pytest.mark.parametrize("rollback_steps", [2, 20])
@pytest.mark.parametrize("follows", ["step", "batch"])
@pytest.mark.parametrize("new_controller", [False, True])
def test_the_skips_for_a_lasting_rise_are_withdrawn_before_the_run_fails(
    follows, rollback_steps, new_controller
):
    def loss_of(step, overrides):
        place = step if follows == "step" else overrides.batch_of(step)
        return random.Random(step).gauss(4 if place >= 300 else 3, 0.01)

    settings = ("train.steps=330", f"numerics.rollback_steps={rollback_steps}")
    world = Scenario(*settings, "data.skip_batches=[[5,2]]")
    world.loss_of = loss_of
    world.run(lambda: world.record.generation == 2 and world.record.resumed)
    if new_controller:
        world.replace_controller()
    world.run()
    record = world.replay()
    assert (record.state, record.overrides.skips) == ("failed", ((5, 2),))
    assert "on_spike=record" in record.reason and not any(i.skipped for i in record.incidents)

    again = Scenario(*settings, "numerics.on_spike=record", after=world)
    again.loss_of = loss_of
    again.run()
    assert (again.record.state, again.fleet.job.state.gaps) == ("completed", ((5, 2),))


def test_a_skip_that_helped_outlasts_a_later_one_that_is_withdrawn():
    world, ruined = Scenario("train.steps=120"), spiky(33)
    world.loss_of = lambda step, overrides: ruined(step, overrides) + (step >= 90)
    world.run()
    first, *later = world.record.incidents
    assert (world.record.state, world.record.overrides.skips) == ("failed", first.skipped)
    assert first.skipped and [incident.skipped for incident in later] == [()] * 3


def test_a_blip_is_noted_and_not_rolled_back():
    world = Scenario()
    world.loss_of = lambda step, _: random.Random(step).gauss(30 if step == 40 else 3, 0.05)
    world.run()
    assert (world.kinds(), [note[:17] for note in world.record.notes]) == (
        [],
        ["a blip at step 40"],
    )


def test_an_operator_may_skip_batches_that_are_still_to_come():
    world = Scenario()
    world.run_to(25)
    assert "the next is batch 20" in world.ask(requests.Restart(20, ((19, 3),)))[1]
    assert world.ask(requests.Restart(20, ((22, 3),)))[0]
    world.run()
    assert world.fleet.job.start.overrides.batch_of(23) == 25


@pytest.mark.parametrize("onset", [5, 75, 149])
@pytest.mark.parametrize("name", ["h0", "h3"])
def test_a_wrong_host_is_cordoned_for_good_and_its_work_undone(name, onset):
    world = Scenario("train.steps=150", "checkpoint.keep_last=1")
    world.run_to(onset - 1)
    world.cause("wrong", name)
    world.run()
    (incident,) = world.record.incidents
    assert (world.record.state, incident.kind, incident.hosts) == ("completed", "sdc", [name])
    assert onset - 70 < incident.resumed_step < onset
    assert world.record.hosts[name].exclusion == "lasting"


LEAVINGS = {
    "drain": lambda world: world.find("h1", "drain"),
    "cordon": lambda world: world.ask(requests.Cordon("h1")),
    "straggler": lambda world: world.hardware.slow.update(h1=2.0),
    "stop": lambda world: world.ask(requests.Stop()),
    "preemption": lambda world: world.post(ev.StopRequested("preempted", "requeued")),
    "another's drain": lambda world: world.find("h2", "drain"),
}


def finish(world, *settings):
    """Launches the run again if need be, and returns the hosts whose wrong work it has kept."""
    world.run()
    if world.record.state != "completed":
        world = Scenario(*settings, after=world)
        world.run()
    assert world.record.state == "completed"
    return world.cluster.states[max(world.store.committed_at)].corrupted_by


@pytest.mark.parametrize("how", LEAVINGS)
@pytest.mark.parametrize("wrong", [True, False])
def test_a_host_is_audited_before_it_is_let_go(how, wrong):
    """The fault shows only in training's own products, and no audit is due."""
    settings = ("numerics.audit_every_steps=1000", "train.steps=90")
    spares = 0 if how == "another's drain" else 1  # With no spare, all hosts leave.
    world = Scenario(*settings, f"cluster.spares={spares}", can_requeue=True)
    world.run_to(14)
    world.hardware.wrong.update(["h1"] * wrong)
    world.run_to(22)
    LEAVINGS[how](world)
    assert not finish(world, *settings)
    convicted = [incident.hosts for incident in world.record.incidents if incident.kind == "sdc"]
    assert convicted == [["h1"]] * wrong
    assert wrong or len(world.rows) == world.record.step, "a step was lost"


def test_a_drain_waits_for_no_audit_of_the_hosts_that_stay():
    world = Scenario("numerics.audit_every_steps=1000")
    world.run_to(14)
    world.find("h1", "drain")
    world.run(lambda: world.record.generation == 2)
    assert [order.host for order in world.sent if isinstance(order, msg.Repeat)] == ["h1"]


def test_a_stop_saves_at_once_and_does_not_wait_for_ever_for_its_audits():
    world = Scenario("health.stop_seconds=20", timings={"audit_seconds": 1000})
    world.run_to(4)
    world.ask(requests.Stop())
    world.run_for(5)
    assert (world.is_over, world.stored_steps()[-1]) == (False, world.record.step)
    world.run_for(20)
    assert (world.record.state, world.kinds()) == ("stopped", [])


@pytest.mark.parametrize("moves", range(0, 120, 12))
@pytest.mark.parametrize("how", ["closed", "silent", "job killed"])
@pytest.mark.parametrize("shows_in", ["any product", "some values"])
def test_a_wrong_host_that_is_lost_at_any_moment_leaves_no_work_behind(shows_in, how, moves):
    world = Scenario("train.steps=25", seed=moves)
    world.hardware.shows_in = shows_in
    world.run_to(18)
    world.cause("wrong", "h1")
    world.move(moves)
    if how == "job killed":
        world = Scenario("train.steps=25", after=world)
    else:
        world.kill("h1", silently=how == "silent")
    assert not finish(world)


def disputed(*settings):
    """Only audits see h1's fault. One auditor has differed, and the second is at work."""
    world = Scenario(*settings, seconds_of=lambda _: 6, timings={"audit_seconds": 20})
    world.cause("wrong", "h1")
    world.run(lambda: world.record.disputed_hosts)
    return world


@pytest.mark.parametrize("how", ["closed", "silent", "drained as a worker crashes"])
def test_a_host_that_leaves_while_an_auditor_differs_has_its_work_undone(how):
    world = disputed()
    if how in ("closed", "silent"):
        world.kill("h1", silently=how == "silent")
    else:
        world.find("h1", "drain")
        world.crash(0)
    world.run(lambda: world.record.generation == 2)
    world.kill("h1")
    assert not finish(world)
    doubt = next(incident for incident in world.record.incidents if incident.kind == "sdc")
    assert (doubt.hosts, doubt.suspects) == ([], ("h1",))
    assert sum(row.step == 1 for row in world.rows) == 2


@pytest.mark.parametrize("how", ["new controller", "batch host lost", "job killed", "no spare"])
def test_a_dispute_outlasts_its_controller_and_its_launch(how):
    world = disputed()
    if how == "no spare":
        world.kill("h4")
        world.kill("h2")
    elif how != "job killed":
        world.replace_controller("h4" * (how == "batch host lost"))
    if how == "new controller":
        world.kill("h1")
    else:
        world.run(lambda: how == "job killed")
        world = Scenario(after=world, excluded={"h1": ""})
    assert not finish(world)
    assert sum(i.suspects == ("h1",) for i in world.record.incidents) == 1
    assert not world.record.disputed_hosts


def test_a_disputed_host_that_then_fails_a_self_test_goes_back_to_its_audit():
    world = disputed()
    step = world.record.step
    world.fleet.report("h1", msg.Miscomputed(1, step, 1, "got a wrong answer", step - 1))
    assert not finish(world)
    assert [(i.kind, i.hosts) for i in world.record.incidents] == [("sdc", ["h1"])]


def test_a_run_does_not_complete_while_a_host_is_disputed():
    settings = ("numerics.audit_every_steps=1000", "checkpoint.keep_last=1", "parallel.dp=2")
    world = disputed(*settings)
    while not world.is_over:  # Every further auditor fails.
        for host in ("h0", "h2"):
            world.fleet.report(host, msg.Repeated(1, "h1", 60, "", {}, "out of memory"))
        world.run_for(5)
    assert world.record.state == "failed" and "in doubt" in world.record.reason
    again = Scenario(*settings, after=world, excluded={"h1": ""})
    assert not finish(again)


@pytest.mark.parametrize(("unaudited_steps", "replays"), [(5, 2), (1000, 5)])
def test_products_that_never_repeat_undo_nothing_when_a_host_is_lost(
    unaudited_steps, replays, monkeypatch
):
    """Either no audit has agreed for long, or an earlier one has shown why none can."""
    monkeypatch.setattr(audits, "UNAUDITED_STEPS", unaudited_steps)
    world = Scenario("train.steps=100", seconds_of=lambda _: 6, timings={"audit_seconds": 20})
    world.claim_of = lambda worker: [worker.rank == 1]
    world.run(lambda: sum(type(o) is msg.Repeat and o.host == "h1" for o in world.sent) == replays)
    world.kill("h1")
    world.run()
    assert (world.record.state, world.kinds()) == ("completed", ["host_lost"])


def test_a_wrong_spare_is_the_one_cordoned_and_training_never_stops():
    world = Scenario()
    world.cause("wrong", "h4")
    world.run()
    assert (world.record.state, world.record.generation, world.cordoned()) == (
        "completed",
        1,
        ["h4"],
    )


def test_with_no_spare_active_hosts_audit_each_other():
    world = Scenario("cluster.spares=0", can_requeue=True)
    world.run_to(14)
    world.cause("wrong", "h2")
    world.run()
    assert (world.record.state, world.cordoned()) == ("requeued", ["h2"])
    again = Scenario("cluster.spares=1", after=world, excluded={"h2": ""})
    again.run()
    assert again.rows[0].step <= 15


@pytest.mark.parametrize("onset", [24, 55])
@pytest.mark.parametrize("lasts", [True, False])
def test_two_hosts_that_disagree_convict_neither_and_keep_none_of_that_work(lasts, onset):
    world = Scenario("cluster.spares=0", "parallel.dp=2")
    world.run_to(onset)
    world.cause("wrong", "h1")
    world.run(lambda: world.kinds() and not lasts)
    world.hardware.wrong.clear()
    world.run()
    assert (set(world.kinds()), world.cordoned()) == ({"sdc"}, [])
    assert (world.record.state, "no third host" in world.record.reason) == (
        "failed" if lasts else "completed",
        lasts,
    )
    assert not finish(world, "cluster.spares=0", "parallel.dp=2")


@pytest.mark.parametrize(("replicas", "cordoned"), [(4, ["h1"]), (2, [])])
def test_a_replica_whose_parameters_differ_is_outvoted(replicas, cordoned):
    world = Scenario(
        "numerics.audit=false", "numerics.compare_every_steps=20", f"parallel.dp={replicas}"
    )

    def checksums(worker):
        flipped = worker.host == "h1" and worker.state.step > 25 and worker.generation == 1
        return {"checksums": [(worker.rank, 7, int(flipped))] * (worker.state.step % 20 == 0)}

    world.more_of = checksums
    world.run()
    (incident,) = world.record.incidents
    assert (world.record.state, world.cordoned(), incident.resumed_step) == (
        "completed",
        cordoned,
        10,
    )


def test_each_kind_of_second_goes_to_its_own_cause():
    world = Scenario(
        "train.steps=100", "cluster.spares=0", seconds_of=lambda step: 9 if step == 50 else 6
    )
    world.hardware.slow["h2"] = 0.2
    world.more_of = lambda worker: {
        "data_seconds": 0.1,
        "validation_seconds": 2.0 * (worker.state.step == 30),
        "audited": worker.state.step == 50,
    }
    world.run()
    seconds = world.record.seconds
    assert (seconds["data_wait"], seconds["validation"]) == pytest.approx((10, 2))
    assert seconds["audits"] == pytest.approx(3, abs=0.6)
    assert seconds["straggler_drag"] > 30
    assert sum(seconds.values()) == pytest.approx(world.record.accounted_until - world.began_at)


def test_products_that_never_replay_as_they_trained_convict_nobody():
    world = Scenario("train.steps=100")
    world.claim_of = lambda worker: [worker.rank == 3]
    world.run()
    assert (world.record.state, world.kinds(), world.cordoned()) == ("completed", [], [])
    assert world.record.notes["an audit could not be completed"].hosts == ["h3"]


def test_a_cold_first_step_and_the_wait_after_a_failure_are_not_useful():
    world = Scenario("train.steps=20", seconds_of=lambda step: 106 if step == 1 else 6)
    world.run_to(10)
    world.crash(0, fatal=True)
    world.run()
    again = Scenario("train.steps=20", after=world)
    seconds = again.record.seconds
    assert (seconds["useful"], seconds["startup"], seconds["downtime"]) == pytest.approx(
        (60, 100, 100), abs=3
    )


def test_retention_keeps_what_a_patient_rollback_needs():
    unguarded = ("numerics.audit=false", "numerics.compare_every_steps=0", "checkpoint.keep_last=1")
    world = Scenario(*unguarded, "numerics.spike_patience_steps=50", "train.steps=260")
    world.loss_of = spiky(180)
    world.run(each_move=lambda: len(world.stored_steps()) <= 7 or pytest.fail("too many are kept"))
    (incident,) = world.record.incidents
    assert (world.record.state, 60 < incident.resumed_step < 180) == ("completed", True)


@pytest.mark.parametrize("fault", ["controller", "spare", "worker"])
def test_an_inquiry_outlasts_other_faults(fault):
    world = Scenario()
    world.makes_nan = lambda worker, batch: (worker.rank, batch) == (2, 14)
    world.run(lambda: world.record.generation == 3 and world.record.resumed)
    if fault == "controller":
        world.replace_controller()
    elif fault == "spare":
        world.kill("h4")
    else:
        world.crash(0)
    world.run()
    assert (world.record.state, world.record.overrides.skips) == ("completed", ((14, 1),))
    assert "hang" not in world.kinds() and world.cordoned() == ["h4"] * (fault == "spare")
