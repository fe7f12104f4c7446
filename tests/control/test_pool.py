"""Hosts that join from other jobs, come back after probation or leave, and a run that regrows."""

import random

import pytest

from slurmft.config import Config
from slurmft.control import events as ev
from slurmft.control.hosts.membership import MAX_PROBATIONS
from slurmft.control.hosts.placement import Allocation, fill_segments, in_segments
from slurmft.health.findings import Finding
from slurmft.history.entries import HostRecord
from slurmft.history.requests import Cordon
from slurmft.launcher import refill
from slurmft.launcher.refill import Refill
from slurmft.protocol import messages as msg
from tests.control.scenario import Scenario

SLOW_STEPS = ("assume.step_seconds=1", "train.steps=400", "numerics.audit_every_steps=3")
BROKEN = Finding("xid", "drain", "a GPU has failed")
FIRST, SECOND = "node0000", "node0001"  # the hosts that extra jobs are given


def pool(*overrides, **allocation):
    keys = (*SLOW_STEPS, "slurm.requeue_seconds=10", "health.probation_seconds=5", *overrides)
    run = Scenario(*keys, **{"can_give_back": True, "can_requeue": True} | allocation)
    run.run_to(3)
    return run


def is_spare(run, host):
    known = run.record.hosts.get(host)
    return bool(known and known.state == "spare" and not known.on_probation)


def told(run, kind):
    return [action for action in run.told if isinstance(action, kind)]


def train_on(run, steps=3):
    """It outlasts the end of a launch, as `run` does not."""
    goal, launch = run.record.step + steps, None
    while launch != run.supervisor.launches:
        launch = run.supervisor.launches
        run.run(lambda: run.record.state == "running" and run.record.step >= goal)
        while run.record.state == "recovering" and launch == run.supervisor.launches:
            run.advance()
    assert run.record.state == "running", run.record.reason


def test_a_run_loses_more_hosts_than_it_has_spares_and_never_requeues():
    run = pool("cluster.refill=true", "health.probation_seconds=0")
    for rank in (0, 1, 2, 0):
        run.cause("dead", run.host_of(rank))
        train_on(run, 40)
    assert (run.supervisor.launches, run.kinds()) == (1, ["host_lost"] * 4)
    assert run.history() == list(range(1, run.record.step + 1))
    assert run.record.seconds["queue_wait"] == 0, "each spare was there before it was needed"
    assert sum(is_spare(run, host) for host in run.record.hosts) == 1
    assert run.replay().domains == run.record.domains


@pytest.mark.parametrize("fault", ["dead", "wear"])
def test_with_no_spare_the_run_waits_for_an_extra_job_and_restores_from_memory(fault):
    run = pool("cluster.refill=true", "cluster.spares=0", "health.probation_seconds=0")
    run.cause(fault, "h1")
    train_on(run, 40)
    (incident,) = run.record.incidents
    assert (run.host_of(1), incident.restored_from) == (FIRST, ["memory", "peer"])
    assert run.supervisor.launches == 1 and run.record.seconds["queue_wait"] >= 10


@pytest.mark.parametrize("problem", ["refused", "never starts"])
def test_a_run_that_gets_no_extra_job_saves_and_requeues(problem):
    run = pool("cluster.refill=true", "cluster.spares=0", "health.probation_seconds=0")
    if problem == "refused":
        run.supervisor.refuses_until = float("inf")
    else:
        run.supervisor._start_extra_job = lambda *_: None
    lost_at, step = run.now, run.record.step
    run.kill("h1")
    run.run()
    assert (run.record.state, run.stored_steps()[-1]) == ("requeued", step)
    assert (run.now - lost_at < 10) == (problem == "refused")


def test_a_newcomer_runs_and_judges_nothing_until_it_has_passed_an_audit():
    run = pool("cluster.spares=0")
    run.supervisor.add_spares(1)
    run.run(lambda: FIRST in run.record.hosts)
    run.replace_controller()
    assert run.record.hosts[FIRST].on_probation
    answers, post = [], run.controller.post
    run.controller.post = lambda event: (answers.append(event), post(event))
    run.run(lambda: is_spare(run, FIRST))
    said = [type(e.message) for e in answers if isinstance(e, ev.Received) and e.host == FIRST]
    assert msg.Repeated in said
    run.replace_controller()
    run.kill("h2")
    train_on(run)
    assert (run.host_of(2), run.record.hosts[FIRST].job_id) == (FIRST, "1")


@pytest.mark.parametrize("fault", ["broken", "wrong"])
def test_a_bad_newcomer_is_given_back_and_costs_the_run_nothing(fault):
    run = pool("cluster.refill=true", "health.probation_seconds=0")
    if fault == "broken":
        run.hardware.broken[FIRST] = BROKEN
    else:
        run.hardware.wrong.add(FIRST)
    run.kill("h4")
    run.run(lambda: told(run, ev.GiveBack))
    assert told(run, ev.GiveBack) == [ev.GiveBack(FIRST, "1")]
    failed_at = run.now
    run.run(lambda: is_spare(run, SECOND))
    assert run.now - failed_at > refill.FIRST_BACKOFF_SECONDS
    assert run.record.generation == 1 and run.record.hosts[FIRST].cordoned_at is None


def test_a_host_that_is_sound_again_returns_once_and_stands_last_in_line():
    run = pool("cluster.spares=2")
    run.kill("h0")
    run.run(lambda: run.record.hosts["h0"].on_probation)
    assert not told(run, ev.Readmitted), "later launches exclude it until it has passed"
    run.run(lambda: is_spare(run, "h0"))
    assert told(run, ev.Readmitted) == [ev.Readmitted("h0")]
    run.find("h1", "drain")
    run.hardware.broken["h1"] = BROKEN
    train_on(run, 8)
    assert run.host_of(1) == "h5"
    run.kill("h0")
    run.run(lambda: len(told(run, ev.GiveBack)) == 2)
    assert sorted(run.record.domains) == ["h2", "h3", "h4", "h5"]
    starts = [host for start in told(run, ev.StartAgents) for host in start.hosts]
    assert (starts.count("h0"), starts.count("h1")) == (1, MAX_PROBATIONS)
    assert run.kinds() == ["host_lost", "hardware", "host_lost"], "failed probations are no news"


@pytest.mark.parametrize("fault", ["wrong", "slow", "operator"])
def test_a_fault_that_no_probation_could_show_keeps_a_host_out(fault):
    run = pool("simulate.slowdown=2")
    if fault == "operator":
        run.ask(Cordon("h1"))
    else:
        run.cause(fault, "h1")
    run.run(run.cordoned)
    run.run(lambda: run.record.hosts["h1"].review_at is None)
    assert run.cordoned() == ["h1"] and not told(run, ev.StartAgents)
    assert ("h1" in run.record.domains) == (fault == "operator"), "`uncordon` may want it back"


def test_a_wrong_host_that_slurm_offers_again_is_turned_away():
    run = pool()
    run.cause("wrong", "h1")
    run.run(lambda: told(run, ev.GiveBack))
    run.post(ev.HostsAllocated("9", {"h1": "h1"}))
    assert told(run, ev.GiveBack)[-1] == ev.GiveBack("h1", "9") and run.cordoned() == ["h1"]


@pytest.mark.parametrize("notice_seconds", [30, 0])
def test_the_hosts_of_an_extra_job_that_ends_are_not_to_blame(notice_seconds):
    run = pool("cluster.spares=0", "health.probation_seconds=0")
    for job in range(2):
        run.supervisor.add_spares(1)
        run.run(lambda job=job: is_spare(run, (FIRST, SECOND)[job]))
    run.kill("h3")
    train_on(run)
    run.cluster.jitter = lambda: 0.001
    run.supervisor.end_extra_job("1", notice_seconds)
    train_on(run, 10)
    assert run.host_of(3) == SECOND and list(run.supervisor.extra_jobs) == ["2"]
    assert run.record.hosts[FIRST].exclusion == "none"
    if notice_seconds:
        incident = run.record.incidents[-1]
        assert incident.kind == "preemption" and incident.resumed_step >= incident.step


def test_an_extra_job_that_takes_the_last_spare_with_it_is_replaced_by_another():
    run = pool("cluster.refill=true", "cluster.spares=0", "health.probation_seconds=0")
    run.supervisor.add_spares(2)
    run.run(lambda: is_spare(run, FIRST) and is_spare(run, SECOND))
    run.kill("h3")
    run.run(lambda: run.record.generation == 2)  # It restores, so both hosts drain in one halt.
    run.supervisor.end_extra_job("1", 100)
    train_on(run, 10)
    assert (run.record.hosts[run.host_of(3)].job_id, run.supervisor.launches) == ("2", 1)


@pytest.mark.parametrize("way", ["refill", "probation"])
def test_a_shrunk_run_grows_back_at_a_step_boundary(way):
    keys = ["cluster.refill=true", "health.probation_seconds=0"] if way == "refill" else []
    run = pool("cluster.spares=0", "cluster.min_dp=2", *keys, min_hosts=2)
    run.kill("h1")
    train_on(run)
    assert run.cluster.fitted.parallel.dp == 2
    shrunk_at = len(run.rows)
    train_on(run, 50)
    assert (run.cluster.fitted.parallel.dp, run.supervisor.launches) == (4, 3)
    steps = [row.step for row in run.rows[shrunk_at:]]
    assert steps == list(range(steps[0], run.record.step + 1)), "no step was trained twice"
    assert run.kinds() == ["host_lost"]


def test_a_shrunk_run_does_not_grow_while_the_store_fails():
    run = pool("cluster.spares=0", "cluster.min_dp=2", "checkpoint.durable_every_steps=2",
               "health.probation_seconds=15", min_hosts=2)  # fmt: skip
    run.kill("h1")
    train_on(run)
    run.store.is_up = False
    train_on(run, 25)
    assert is_spare(run, "h1") and run.supervisor.launches == 2
    run.store.is_up = True
    train_on(run, 60)
    assert run.cluster.fitted.parallel.dp == 4


def test_a_segment_stays_inside_one_block_or_else_the_job_requeues():
    blocks = dict(zip((f"h{n}" for n in range(6)), "aabbcc", strict=True))
    run = pool("cluster.spares=2", "health.probation_seconds=0", hosts_per_segment=2, blocks=blocks)
    run.kill("h0")
    train_on(run)
    assert [run.host_of(rank) for rank in range(4)] == ["h4", "h5", "h2", "h3"]
    assert is_spare(run, "h1") and "store" not in run.record.incidents[0].restored_from
    run.kill("h2")
    run.run()
    assert run.record.state == "requeued"


def test_no_choice_of_spares_splits_a_segment_or_uses_a_host_twice():
    for rng in map(random.Random, range(300)):
        size, segments = rng.randint(2, 4), rng.randint(1, 4)
        blocks = {f"h{n}": f"b{n // size % 5}" for n in range((segments + 2) * size)}
        hosts = list(in_segments(blocks, blocks, rng.choice(list(blocks))))
        count, allocation = segments * size, Allocation(domains=blocks, blocks=blocks)
        allocation.hosts_per_segment = size
        kept = {n: host for n, host in enumerate(hosts[:count]) if rng.random() < 0.8}
        spares = [host for host in hosts[count:] if rng.random() < 0.9]
        if chosen := fill_segments(kept, count, spares, allocation):
            placed = [(kept | chosen)[n] for n in range(count)]
            assert len(set(placed)) == count and set(chosen.values()) <= set(spares)
            assert all(blocks[placed[n]] == blocks[placed[n - n % size]] for n in range(count))


def lose(policy, hosts, now, **fields):
    for host in hosts:
        policy.on_message(ev.Cordoned(HostRecord(id=host, state="cordoned", **fields)), now)


def test_spares_are_asked_for_in_batches_and_a_needless_job_is_cancelled():
    policy = Refill()
    policy.on_launch(Config.load("llama3-405b"), hosts := [f"h{n}" for n in range(2100)])
    lose(policy, hosts[:5], 0)
    assert policy.due_at(0) is None
    lose(policy, hosts[5:20], 0)
    assert (policy.hosts_to_ask_for(1), policy.hosts_to_ask_for(100)) == (0, refill.MAX_JOB_HOSTS)
    policy.on_queued("1", 16, own=True)
    policy.on_queued("2", 3)  # A person has asked for this one.
    assert (policy.hosts_to_ask_for(200), policy.take_needless_job()) == (0, None)
    for host in hosts[:20]:
        policy.on_message(ev.Readmitted(host), 300)
    assert (policy.take_needless_job(), policy.take_needless_job()) == ("1", None)


def test_refusals_back_off_to_an_hour_until_a_newcomer_has_passed():
    policy, now, waits = Refill(), 0.0, []
    policy.on_launch(Config.load("demo", "cluster.refill=true"), [])
    for _ in range(8):
        policy.on_failed(now)
        assert not policy.outlook(now).refills
        waits.append(policy.due_at(now) - now)
        now += waits[-1]
    assert waits == [60, 120, 240, 480, 960, 1920, 3600, 3600]
    policy.on_dequeued("1", ["a", "b"], now)
    policy.on_message(ev.Readmitted("a"), now)
    lose(policy, "b", now, on_probation=True)
    assert (policy.due_at(now) - now, policy.avoided(now)) == (60, ["b"])


def test_a_host_that_the_controller_refuses_is_not_asked_for_again_at_once():
    """Another run may have taken it off a shared list of bad hosts, while this run bars it."""
    policy = Refill()
    policy.on_launch(Config.load("demo", "cluster.refill=true"), [])
    policy.on_dequeued("1", ["a"], 0)
    policy.on_message(ev.GiveBack("a", "1"), 0)
    assert (policy.due_at(0), policy.avoided(0)) == (60, ["a"])


@pytest.mark.parametrize("refill, outages", [("true", 1), ("false", 2)])
def test_a_silent_host_is_given_back_before_its_reboot_can_end_its_slurm_step(refill, outages):
    keys = ("cluster.spares=4", "simulate.reboot_fraction=1", "health.probation_seconds=600")
    run = pool(f"cluster.refill={refill}", *keys, hosts_per_srun=2)
    run.cause("dead", "h1")
    run.run()
    assert (run.record.state, run.record.generation) == ("completed", 1 + outages)
