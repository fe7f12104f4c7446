"""Requeues, lost steps, restarted controllers and operators, in the simulator."""

import pytest

from slurmft.control import events as ev
from slurmft.history import requests
from tests.control.scenario import Scenario

JOB = {"job_id": "7", "can_requeue": True, "hosts_per_srun": 2}


def test_a_restarted_controller_adopts_the_workers_and_misses_no_step():
    world = Scenario("assume.step_seconds=1")
    world.run_to(14)
    world.replace_controller()
    world.run()
    assert (world.record.state, world.record.generation) == ("completed", 1)
    assert (world.kinds(), world.history()) == (["controller"], list(range(1, 61)))
    assert world.stored_steps() == [10, 20, 30, 40, 50, 60]


def test_a_worker_that_dies_with_no_controller_is_still_blamed():
    world = Scenario()
    world.run_to(14)
    world.crash(2)
    world.replace_controller()
    world.run()
    assert (world.record.state, world.record.incidents[-1].ranks) == ("completed", [2])


@pytest.mark.parametrize("seed", range(120))
def test_a_controller_may_die_at_any_moment_among_other_faults(seed):
    world = Scenario(
        "train.steps=30", "cluster.spares=2", "health.max_restarts=9", seed=seed, **JOB
    )
    rng = world.rng
    for fault in rng.sample(["controller"] * 3 + ["worker", "host", "cordon"], 6):
        world.move(rng.choice([0, 3, 30, 200]))
        name = rng.choice(list(world.hosts))
        if world.is_over:
            break
        if fault == "controller":
            world.replace_controller()
        elif fault == "worker" and (rank := world.running_rank(name)) is not None:
            world.crash(rank, signalled=True)
        elif fault == "host" and world.record.step < 20:
            world.kill(name, silently=rng.random() < 0.5)
        elif fault == "cordon":
            world.ask(requests.Cordon(name))
    world.run()
    assert (world.record.state, world.stored_steps()[-1]) == ("completed", 30), world.record.reason
    assert world.history() == list(range(1, 31))
    assert sum(world.record.seconds.values()) == pytest.approx(
        world.record.accounted_until - world.began_at
    )


def test_out_of_spares_a_job_saves_requeues_and_accounts_for_its_wait():
    world = Scenario(**JOB)
    for step, rank in ((14, 0), (27, 2)):
        world.run_to(step)
        world.kill(world.host_of(rank))
    world.run()
    assert (world.record.state, world.stored_steps()[-1] >= 26) == ("requeued", True)
    bad = [told.host.id for told in world.told if isinstance(told, ev.Cordoned)]
    assert bad == ["h0", "h2"]
    again = Scenario(
        "cluster.spares=2", after=world, requeued=True, excluded=dict.fromkeys(bad, "bad")
    )
    again.run()
    assert (again.record.state, again.cordoned(), again.kinds()) == (
        "completed",
        bad,
        ["host_lost"] * 2,
    )
    assert again.record.seconds["queue_wait"] == pytest.approx(100, abs=1)
    assert again.record.incidents[-1].lost_seconds > 100


def test_a_job_that_is_preempted_before_its_journal_has_a_generation_loses_no_seconds():
    world = Scenario(**JOB)
    written = list(world.entries)  # The run directory is then moved, and the controller dies.
    world.run(lambda: world.record.generation)
    world.entries = written
    again = Scenario(after=world, requeued=True, **JOB)
    again.run()
    assert (again.record.state, again.kinds()) == ("completed", ["run_killed"])
    wall = again.record.accounted_until - world.began_at
    assert sum(again.record.seconds.values()) == pytest.approx(wall) and wall > 100


def test_with_no_spare_a_run_that_may_shrink_saves_in_order_to():
    world = Scenario("cluster.spares=0", min_hosts=2, **JOB)
    world.run_to(17)
    world.kill(world.host_of(1))
    world.run()
    assert (world.record.state, world.stored_steps()[-1] >= 16) == ("recovering", True)


def test_requeues_without_progress_end_the_run_with_the_reason():
    world, states = None, []
    for _ in range(4):
        world = Scenario("slurm.max_requeues=2", after=world, requeued=bool(world), **JOB)
        world.post(ev.StopRequested("the job was preempted", "requeued"))
        world.run()
        states.append(world.record.state)
    assert states == ["requeued"] * 3 + ["failed"]
    assert "3 requeues in a row" in world.record.reason and "preempted" in world.record.reason


def test_a_stop_or_the_end_outranks_a_requeue():
    world = Scenario(**JOB)
    world.run_to(14)
    world.post(ev.StopRequested("time limit", "requeued"))
    world.ask(requests.Stop())
    world.run()
    assert world.record.state == "stopped"


def test_the_hosts_of_a_lost_step_come_back_though_the_spares_are_too_few():
    world = Scenario("cluster.spares=0", **JOB)
    world.run_to(17)
    for name in ("h0", "h1"):
        world.kill(name)
    world.run_for(2)
    world.post(ev.SlurmStepLost(["h0", "h1"]))
    world.run()
    assert (world.record.state, world.cordoned()) == ("completed", [])
    assert world.record.incidents[0].resumed_step >= 16, "peers are in other steps"
    assert world.record.incidents[0].hosts == []


def test_a_host_that_was_already_lost_does_not_come_back_with_its_step():
    world = Scenario(**JOB)
    world.run_to(14)
    world.kill("h0", silently=True)
    world.run(lambda: world.record.generation == 2 and world.record.step > 20)
    world.post(ev.SlurmStepLost(["h0", "h1"]))
    world.run()
    assert (world.record.state, world.cordoned()) == ("completed", ["h0"])


def test_a_controller_that_is_itself_cut_off_blames_nobody():
    world = Scenario(**JOB)
    world.run_to(14)
    world.cluster.network.controller_cut_until = world.now + 600
    world.run()
    assert (world.record.state, world.kinds()) == ("completed", [])


def test_a_deputy_saves_the_lost_batch_hosts_shards_from_its_peer():
    world = Scenario(**JOB)
    world.run_to(17)
    world.kill("h0", silently=True)
    world.replace_controller(lost_batch_host="h0")
    world.run()
    assert (world.record.state, world.cordoned()) == ("requeued", ["h0"])
    assert world.stored_steps()[-1] >= 16


def test_an_operator_moves_a_host_out_and_back_with_no_step_redone():
    world = Scenario("checkpoint.peer_replicas=0")
    world.run_to(14)
    assert world.ask(requests.Cordon("h1"))[0]
    assert "no spare" in world.ask(requests.Cordon("h2"))[1]
    assert "not one of" in world.ask(requests.Cordon("h9"))[1]
    world.run(world.cordoned)
    assert world.record.hosts["h1"].exclusion == "lasting"
    assert world.ask(requests.Uncordon("h1"))[0] and world.ask(requests.Cordon("h2"))[0]
    world.run_to(40)
    assert world.ask(requests.Restart())[0]
    world.run()
    assert (world.record.hosts["h1"].node_rank, world.cordoned()) == (2, ["h2"])
    assert (world.kinds(), len(world.rows)) == (["operator"] * 3, 60)


@pytest.mark.parametrize("step", [0, 10])
def test_going_back_to_a_step_survives_the_controllers_death(step):
    world = Scenario()
    world.run_to(25)
    assert world.ask(requests.Restart(15)) == (
        False,
        "there is no checkpoint of step 15; the run has: 10, 20",
    )
    assert world.ask(requests.Restart(step))[0]
    world.replace_controller()
    world.run(lambda: world.record.generation == 2 and world.record.resumed)
    assert [c.id.step for c in world.record.usable_checkpoints()] == [step] * bool(step)
    world.run()
    assert (world.record.state, len(world.rows) >= 85 - step) == ("completed", True)


def test_a_drill_is_refused_unless_the_config_allows_it():
    world = Scenario()
    world.run_to(2)
    assert "run.allow_inject" in world.ask(requests.Inject("hang:rank=0,step=1"))[1]


def test_when_no_agent_can_start_the_run_fails_and_no_host_is_held_to_blame():
    world = Scenario(**JOB)
    for name in world.hosts:
        world.kill(name, silently=True)
        world.post(ev.HostGone(name, "lost its agent", "srun: unrecognized option"))
    world.run()
    assert (world.record.state, "no agent could be started" in world.record.reason) == (
        "failed",
        True,
    )
    assert {host.exclusion for host in world.record.hosts.values()} == {"none"}


def test_warm_spares_do_not_wait_long_for_a_host_that_never_joins():
    world = Scenario("health.start_seconds=1800", **JOB)
    world.kill("h2", silently=True)
    world.run_to(1)
    assert (world.now - world.began_at < 100, world.record.hosts["h2"].exclusion) == (
        True,
        "expiring",
    )
