"""Who is blamed for hangs, slowness, repeats and findings, in the simulator."""

import pytest

from slurmft.control import events as ev
from slurmft.control.recovery import Halting
from slurmft.health.blame import Failure
from slurmft.health.findings import Finding
from slurmft.protocol import messages as msg
from tests.control.scenario import Scenario


def six_seconds(step):
    return 6.0


def test_by_default_a_silent_host_is_lost_within_8_s_and_a_hang_within_a_minute():
    world = Scenario("train.steps=25", seconds_of=six_seconds)
    world.run_to(5)
    world.kill(world.host_of(0), silently=True)
    silent_at = world.now
    for step in (12, 18):  # twice, as detection must still be on after a recovery
        world.run_to(step)
        world.hang(step % 4)
        hung_at = world.now
        world.run(lambda: world.record.state == "recovering")
        incident = world.record.incidents[-1]
        assert (incident.kind, incident.ranks) == ("hang", [step % 4])
        assert 29 < incident.detected_at - hung_at < 60
    assert world.record.incidents[0].detected_at - silent_at < 8
    world.run()
    phases = world.record.incidents[0].phases
    assert list(phases) == ["detect", "stop", "fork", "restore", "first_step"]
    assert (phases["detect"], phases["first_step"]) == pytest.approx((7.2, 6), abs=1)


def test_a_hang_with_no_culprit_cordons_nobody():
    world = Scenario()
    for step in (5, 10, 15):
        world.run_to(step)
        world.freeze(2)
        world.run(lambda: world.record.state == "recovering")
    world.run()
    assert (world.kinds(), world.cordoned()) == (["hang"] * 3, [])
    assert all(not incident.hosts for incident in world.record.incidents)


def test_cold_steps_and_declared_sections_are_no_hang_and_do_not_blunt_the_deadline():
    world = Scenario(
        "train.steps=20", seconds_of=lambda step: {1: 250, 2: 100, 9: 900}.get(step, 6)
    )
    world.run_to(8)
    world.worker(0).send(msg.Section(generation=1, step=9, seconds=1000))
    world.run_to(12)
    world.hang(1)
    hung_at = world.now
    world.run()
    (incident,) = world.record.incidents
    assert (incident.step, incident.detected_at - hung_at < 60) == (12, True)


def test_a_long_step_that_nobody_declared_costs_one_restart_and_is_then_learnt():
    world = Scenario("train.steps=35", seconds_of=lambda step: 200 if step % 10 == 0 else 6)
    world.run()
    (incident,) = world.record.incidents
    assert (world.record.state, "only lasts 200 s" in incident.summary) == ("completed", True)
    assert world.record.error_counts() == {}


def test_a_straggler_is_drained_with_no_step_lost_and_the_next_kept_for_want_of_a_spare():
    world = Scenario("train.steps=400", seconds_of=six_seconds)
    world.run_to(5)
    world.hardware.slow["h2"] = 0.06
    world.run(world.cordoned)
    world.hardware.slow["h0"] = 0.3
    world.run()
    drained, kept = world.record.incidents
    assert (drained.kind, drained.hosts, drained.step < 105) == ("straggler", ["h2"], True)
    assert drained.lost_seconds > 0 and kept.lost_seconds > 0
    assert (kept.hosts, "there is no spare" in kept.summary) == (["h0"], True)
    assert (world.cordoned(), len(world.rows)) == (["h2"], 400)


@pytest.mark.parametrize(
    ("speed", "steps", "times", "setting", "drained"),
    [
        (1.35, 80, 4, 30, False),  # dips of 8 s, which do not add up
        (1.35, 80, 1, 0, True),
        (1.35, 350, 1, 30, True),
        (1.06, 400, 1, 30, True),
        (3, 30, 1, 30, True),
    ],
)
def test_with_short_steps_a_host_is_not_drained_for_a_brief_dip(
    speed, steps, times, setting, drained
):
    world = Scenario(
        "train.steps=2000", f"health.straggler_seconds={setting}", seconds_of=lambda step: 0.1
    )
    for began in range(100, 100 + 300 * times, 300):
        world.run_to(began)
        world.hardware.slow["h2"] = speed - 1
        world.run_to(began + steps)
        world.hardware.slow["h2"] = 0.0
    world.run()
    assert (world.kinds(), world.cordoned()) == (["straggler"] * drained, ["h2"] * drained)


@pytest.mark.parametrize(("steps", "state"), [(100, "completed"), (5000, "requeued")])
def test_with_no_spare_a_straggler_is_left_only_if_the_requeue_pays(steps, state):
    world = Scenario(
        "cluster.spares=0", f"train.steps={steps}", seconds_of=six_seconds, can_requeue=True
    )
    world.hardware.slow["h2"] = 0.5
    world.run()
    assert (world.record.state, world.cordoned()) == (state, ["h2"] * (state == "requeued"))


def test_a_host_that_crashes_twice_is_cordoned_once_its_rank_runs_well_elsewhere():
    world = Scenario()
    world.crashes = lambda worker: (worker.host, worker.state.step) == ("h1", 14)
    world.run()
    assert (world.record.state, world.cordoned()) == ("completed", ["h1"])
    assert world.kinds() == ["worker_exit"] * 2


def test_an_error_that_follows_its_rank_is_the_users_bug():
    world = Scenario()
    world.crashes = lambda worker: (worker.rank, worker.state.step) == (1, 14)
    world.run()
    assert (world.record.state, world.cordoned(), world.stored_steps()[-1]) == ("failed", [], 14)
    assert "it did the same on h1" in world.record.reason and len(world.kinds()) == 3
    assert world.record.error_counts() == {}


def raise_on(world, ranks, step, apart_seconds=0.0, generations=range(99), **details):
    """These ranks meet one bug in this step, one after another."""

    def strike(job, rank):
        if not job.is_over and not isinstance(world.controller.machine.phase, Halting):
            world.crash(rank, f"raised KeyError: {rank}", **details)

    def crashes(worker):
        if (worker.rank, worker.begun) == (0, step - 1) and worker.generation in generations:
            for number, rank in enumerate(ranks):
                world.clock.after(0.02 + number * apart_seconds, strike, worker.job, rank)
        return False

    world.crashes = crashes


@pytest.mark.parametrize("spares", [0, 1])
@pytest.mark.parametrize("ranks", [(0, 1, 2, 3), (3, 1)], ids=["all ranks", "one stage"])
@pytest.mark.parametrize("apart_seconds", [0, 0.3])
def test_a_bug_that_many_hosts_meet_is_tried_once_more_and_held_against_none(
    spares, ranks, apart_seconds
):
    world = Scenario(f"cluster.spares={spares}")
    raise_on(world, ranks, 15, apart_seconds)
    world.run()
    record = world.record
    assert (record.state, record.generation, world.stored_steps()[-1]) == ("failed", 2, 14)
    assert f"{len(ranks)} ranks raised KeyError" in record.reason and "in the job" in record.reason
    assert (record.error_counts(), world.cordoned()) == ({}, [])


def test_ranks_that_all_fail_for_want_of_a_file_system_get_the_whole_budget_of_restarts():
    world = Scenario()
    raise_on(world, range(4), 15, generations=range(1, 5), transient=True)
    world.run()
    assert (world.record.state, world.kinds()) == ("completed", ["worker_exit"] * 4)
    assert world.record.error_counts() == {}


def test_hosts_that_leave_together_each_have_their_incident():
    world = Scenario("cluster.spares=2")
    world.run_to(5)
    world.find("h1", "drain")
    world.find("h2", "drain", "a link is down")
    world.run()
    assert world.record.error_counts() == {"h1": {"hardware": 1}, "h2": {"hardware": 1}}
    assert world.record.generation == 2


def test_findings_are_noted_restarted_for_or_drained():
    world = Scenario("train.steps=20", seconds_of=six_seconds)
    world.run_to(3)
    for name in world.hosts:
        world.find(name, "note", "Xid 45")
    world.run_to(5)
    world.find("h0", "restart")
    world.run(lambda: world.record.generation == 2)
    world.find("h0", "restart", "the same fault, reported late")
    world.run_to(9)
    world.find("h3", "drain")
    world.run()
    assert [(i.kind, i.hosts) for i in world.record.incidents] == [
        ("hardware", ["h0"]),
        ("hardware", ["h3"]),
    ]
    assert (world.cordoned(), len(world.record.notes["Xid 45"].hosts)) == (["h3"], 5)


def test_a_fault_on_every_host_cannot_empty_the_cluster():
    world = Scenario("cluster.spares=8")
    world.run_to(5)
    for name in world.hosts:
        world.find(name, "drain", "the site's check fails")
    world.run()
    assert (world.record.state, len(world.cordoned())) == ("completed", 3)


def test_hosts_lost_together_past_the_cap_are_not_held_against_later_launches():
    world = Scenario("cluster.spares=8", "parallel.dp=8")
    world.run_to(5)
    for index in range(6):
        world.kill(f"h{index}", silently=True)
    world.run()
    (incident,) = world.record.incidents
    excluded = [host for host in world.record.hosts.values() if host.exclusion != "none"]
    assert (len(incident.hosts), len(excluded), world.record.generation) == (6, 4, 2)


def test_a_failed_preflight_keeps_a_host_from_training_but_on_all_hosts_it_is_the_config():
    world = Scenario()
    world.hardware.broken["h1"] = Finding("preflight", "drain", "a wrong answer")
    world.run()
    assert (world.record.state, world.record.generation, world.cordoned()) == (
        "completed",
        1,
        ["h1"],
    )
    world = Scenario(can_requeue=True)
    for name in world.hosts:
        world.hardware.broken[name] = Finding("preflight", "drain", "the host shows 0 GPUs")
    world.run()
    assert (world.record.state, world.cordoned()) == ("failed", [])
    assert "0 GPUs" in world.record.reason


def test_an_idle_spare_is_checked_again():
    world = Scenario("health.preflight_every_seconds=60", "train.steps=20", seconds_of=six_seconds)
    world.run_to(2)
    world.hardware.broken["h4"] = Finding("preflight", "drain", "a wrong answer")
    world.run()
    assert (world.record.generation, world.cordoned()) == (1, ["h4"])


def test_a_host_is_pardoned_when_a_slow_error_turns_out_to_follow_the_rank():
    world = Scenario()
    for generation, step in enumerate((10, 20, 30), 1):
        world.run(
            lambda g=generation, s=step: (world.record.generation, world.record.step) >= (g, s)
        )
        world.crash(0, "raised MemoryError")
    world.run()
    assert (world.record.state, world.cordoned()) == ("completed", [])


@pytest.mark.parametrize("victim", [0, 2])
def test_a_death_during_the_examination_does_not_replace_the_verdict(victim):
    world = Scenario("health.hang_seconds=3")
    world.run_to(10)
    world.hang(2)
    world.run(lambda: any(isinstance(order, msg.Examine) for order in world.sent))
    world.crash(victim, "was ended by signal 11", signalled=True)
    world.run()
    assert [(i.kind, i.hosts) for i in world.record.incidents] == [("hang", ["h2"])]


@pytest.mark.parametrize(
    "fault, seconds",
    [("dead", 7.2), ("broken connections", 3), ("another's crash", 7.2), ("stopped", 12)],
)
def test_a_silent_host_is_lost_as_soon_as_the_evidence_allows(fault, seconds):
    world = Scenario()
    world.run_to(5)
    world.fleet.beat()
    silent_at = world.now
    if fault == "stopped":  # Its kernel answers, as a starved agent's does.
        world.hosts["h1"].joined, world.hosts["h1"].send = False, lambda message: None
    else:
        world.kill("h1", silently=True)
    if fault == "another's crash":
        world.crash(3, signalled=True)
    if fault in ("broken connections", "another's crash"):
        failure = Failure(0, world.now, "lost a peer", "", communication=True)
        world.fleet.report("h0", msg.Failed(1, failure))
    world.run(world.cordoned)
    assert (world.cordoned(), world.now - silent_at) == (["h1"], pytest.approx(seconds, abs=0.8))
    world.run()
    crashes = ["worker_exit"] * (fault == "another's crash")
    assert (world.record.state, world.kinds()) == ("completed", [*crashes, "host_lost"])


@pytest.mark.parametrize("seconds", [2, 4, 6.5])
def test_a_host_that_is_cut_off_for_a_while_is_not_lost(seconds):
    world = Scenario()
    world.run_to(5)
    world.cluster.network.cut_until["h1"] = world.now + seconds
    world.run()
    assert (world.record.state, world.kinds()) == ("completed", [])


def test_one_witness_or_an_old_answer_loses_no_host():
    world = Scenario()
    world.run_to(5)
    world.fleet.probe = lambda witness, order: asked.append((witness, order))
    asked, world.cluster.network.cut_until["h1"] = [], world.now + 10
    world.run(lambda: len(asked) == 2)
    (first, order), (second, _) = asked
    failed = msg.HostProbed("h1", order.asked_at, reached=False)
    for witness in (first, first):
        world.post(ev.Received(witness, failed))
    world.post(ev.Received(second, msg.HostProbed("h1", order.asked_at - 1, reached=False)))
    world.post(ev.Received("h1", msg.Heartbeat()))
    world.post(ev.Received(second, failed))
    world.run()
    assert (world.record.state, world.kinds()) == ("completed", [])


@pytest.mark.parametrize("hosts, state", [(8, "completed"), (13, "failed")])
def test_a_burst_of_broken_hosts_pages_nobody_until_it_is_long(hosts, state):
    world = Scenario("health.max_restarts=2", "cluster.spares=13", "train.steps=15")
    world.run_to(12)
    for generation in range(1, hosts + 1):
        world.run(lambda g=generation: world.fleet.job and world.fleet.job.start.generation == g)
        if not world.is_over:
            world.kill(next(h.id for h in world.record.hosts.values() if h.node_rank == 0))
    world.run()
    assert world.record.state == state
    assert state == "completed" or "2 restarts in a row" in world.record.reason


def test_hosts_that_were_lost_do_not_keep_a_broken_one_in_the_run():
    world = Scenario("health.max_cordons_per_hour=2", "cluster.spares=28", "train.steps=10")
    world.run_to(5)
    for name in ("h10", "h11", "h12"):
        world.kill(name)
    for name in ("h1", "h2", "h3"):
        world.find(name, "drain")
    world.run()
    assert world.cordoned() == ["h1", "h2", "h10", "h11", "h12"]


def test_a_link_that_is_down_ends_the_wait_for_its_step():
    world = Scenario("train.steps=8", seconds_of=six_seconds)
    world.run_to(5)
    world.freeze(1)
    world.run_for(5)
    world.find("h1", "drain", "a port is down")
    world.run()
    (incident,) = world.record.incidents
    assert (incident.kind, incident.resumed_step, world.cordoned()) == ("hardware", 5, ["h1"])
    assert incident.lost_seconds == pytest.approx(12, abs=1)
