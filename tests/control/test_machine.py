import math

import pytest

from slurmft.checkpoint.ids import SnapshotId
from slurmft.control import events as ev
from slurmft.history.requests import Restart
from slurmft.protocol import messages as msg
from tests.control.scenario import STEP_SECONDS, Scenario

STALL = "assume.stall_seconds=0.002"


def test_a_healthy_run_checkpoints_on_schedule_and_at_its_end():
    world = Scenario("train.steps=25")
    world.run()
    assert (world.record.state, world.record.generation, world.kinds()) == ("completed", 1, [])
    assert world.stored_steps() == [10, 20, 25]
    assert world.history() == list(range(1, 26))


def test_a_dead_worker_restarts_everyone_from_memory_and_its_victims_are_not_blamed():
    world = Scenario()
    world.run_to(14)
    world.crash(0, communication=True)
    world.run_for(1)
    assert world.record.state == "running", "a victim's word alone should wait for the culprit's"
    world.crash(2)
    world.run()
    (incident,) = world.record.incidents
    assert (incident.kind, incident.ranks, incident.hosts) == ("worker_exit", [2], ["h2"])
    assert (incident.resumed_step, incident.restored_from) == (14, ["memory"])
    assert world.record.error_counts() == {"h2": {"worker_exit": 1}}


@pytest.mark.parametrize("silently", [False, True])
def test_a_spare_takes_a_lost_hosts_ranks_from_peer_memory(silently):
    world = Scenario()
    world.run_to(14)
    killed_at = world.now
    world.kill(world.host_of(1), silently)
    world.run()
    (incident,) = world.record.incidents
    assert (incident.kind, incident.ranks, incident.hosts) == ("host_lost", [1], ["h1"])
    assert incident.restored_from == ["memory", "peer"]
    assert incident.resumed_step >= 13
    assert incident.lost_seconds == pytest.approx(incident.recovered_at - killed_at, abs=0.6)
    assert (incident.detected_at - killed_at > 7) == silently
    assert (world.record.hosts["h1"].state, world.record.hosts["h4"].node_rank) == ("cordoned", 1)


def test_losing_a_host_with_its_peer_sends_everyone_to_the_store():
    world = Scenario("cluster.spares=2")
    world.run_to(17)
    world.kill("h1")
    world.kill("h2")
    world.run()
    (incident,) = world.record.incidents
    assert (incident.hosts, incident.resumed_step) == (["h1", "h2"], 10)
    assert incident.restored_from == ["store"]
    assert world.record.seconds["lost_work"] > 0


def test_two_replicas_survive_losing_a_host_with_its_first_peer():
    world = Scenario("cluster.spares=2", "checkpoint.peer_replicas=2")
    world.run_to(17)
    world.kill("h1")
    world.kill("h2")
    world.run()
    assert world.record.incidents[0].resumed_step >= 16


def test_a_lone_host_is_mirrored_by_its_spare():
    world = Scenario("parallel.dp=1")
    world.run_to(17)
    world.kill(world.host_of(0))
    world.run()
    assert world.record.incidents[0].restored_from == ["peer"]


def test_with_no_spare_left_the_peers_copy_is_made_durable_and_a_rerun_resumes_it():
    world = Scenario("cluster.spares=0")
    world.run_to(17)
    world.kill(world.host_of(3))
    world.run()
    assert world.record.state == "failed"
    assert "no spare" in world.record.reason
    assert world.stored_steps()[-1] in (16, 17)
    again = Scenario("cluster.spares=0", after=world)
    again.run()
    assert (again.record.state, again.rows[0].step) == ("completed", world.stored_steps()[-1] + 1)


def test_an_idle_spare_is_lost_without_a_restart():
    world = Scenario()
    world.run_to(5)
    world.kill("h4")
    world.run()
    assert (world.record.state, world.record.generation) == ("completed", 1)
    assert world.kinds() == ["host_lost"]


def test_a_host_that_never_joins_is_replaced_at_the_deadline():
    world = Scenario()
    world.kill("h2", silently=True)
    world.run()
    assert world.record.state == "completed"
    assert "did not join" in world.record.incidents[0].summary


def test_a_host_that_cannot_end_its_workers_is_replaced():
    world = Scenario()
    world.run_to(5)
    world.hosts["h3"].stop = lambda spare: None
    world.crash(0)
    world.run()
    assert world.record.state == "completed"
    assert "could not end its workers" in world.record.hosts["h3"].reason


def test_fifty_kills_in_a_row_are_survived_while_the_run_moves_on():
    world = Scenario("train.steps=110")
    for kill in range(1, 51):
        world.run(lambda kill=kill: world.record.generation == kill)
        world.run_to(2 * kill)
        world.crash(kill % 4)
    world.run()
    assert (world.record.state, len(world.record.incidents)) == ("completed", 50)


def test_crashes_without_progress_end_the_run_with_its_work_saved():
    world = Scenario("health.max_restarts=3", "cluster.spares=0")
    world.crashes = lambda worker: (worker.host, worker.state.step) == ("h1", 14)
    world.run()
    assert (world.record.state, world.stored_steps()[-1]) == ("failed", 14)
    assert world.kinds() == ["worker_exit"] * 5  # the first came after progress
    assert "3 restarts in a row" in world.record.reason


def test_bad_input_is_not_retried():
    world = Scenario()
    world.run_to(3)
    world.crash(1, fatal=True)
    world.run()
    assert (world.record.state, world.record.generation) == ("failed", 1)


def test_a_hang_is_restarted_without_cordoning():
    world = Scenario("health.hang_seconds=20")
    world.run_to(5)
    world.freeze(2)
    hung_at = world.now
    world.run()
    (incident,) = world.record.incidents
    assert (world.record.state, incident.kind) == ("completed", "hang")
    assert incident.detected_at - hung_at == pytest.approx(20, abs=1.5)
    assert all(host.state != "cordoned" for host in world.record.hosts.values())


def test_a_controller_that_stood_still_blames_nobody():
    world = Scenario()
    world.run_to(5)
    machine, world.controller.machine = world.controller.machine, None
    world.cluster.network.controller_cut_until = world.now + 600.1
    world.run_for(600)
    world.controller.machine = machine
    world.post(ev.Tick())
    world.cluster.start_ticking()
    world.run()
    assert (world.record.state, world.kinds()) == ("completed", [])


def test_a_corrupt_snapshot_falls_back_to_an_older_step_for_all():
    world = Scenario("health.max_restarts=0")
    world.run_to(15)
    for host in world.hosts.values():
        host.rotten.update((2, SnapshotId(1, step)) for step in range(11, 20))
    world.crash(0)
    world.run()
    assert world.record.state == "completed"
    assert {incident.resumed_step for incident in world.record.incidents} == {10}
    assert set(world.kinds()) == {"worker_exit", "storage"}


def test_with_every_checkpoint_corrupt_the_run_refuses_to_start():
    first = Scenario("train.steps=20")
    first.run()
    world = Scenario(after=first)
    world.store.rotten.update(world.store.committed_at)
    world.run()
    assert (world.record.state, world.rows) == ("failed", [])
    assert "will not start from scratch" in world.record.reason
    assert len(world.record.usable_checkpoints()) == 2, "they may yet be repaired"


def test_a_checkpoint_beyond_the_restored_step_is_never_resumed_from():
    first = Scenario("train.steps=20")
    first.run()
    second = Scenario(after=first)
    second.store.rotten.add(SnapshotId(1, 20))
    second.run(lambda: second.rows)
    third = Scenario(after=second)
    third.run()
    assert third.rows[0].step == 11
    assert third.kinds() == ["storage", "run_killed"]


def test_a_store_outage_is_one_incident_and_training_goes_on():
    world = Scenario("train.steps=400")
    world.run_to(12)
    world.store.is_up = False
    world.run_to(200)
    assert (world.stored_steps(), world.kinds()) == ([10], ["storage"])
    world.store.is_up = True
    world.run()
    assert (world.record.state, world.record.generation) == ("completed", 1)
    assert world.record.incidents[0].recovered_at is not None
    assert world.stored_steps()[-1] == 400


def test_a_stuck_upload_never_costs_a_snapshot():
    world = Scenario()
    world.store.stuck_until = math.inf
    world.run_to(55)
    assert world.restorable() >= 54
    assert sum(isinstance(order, msg.Persist) for order in world.sent) == 4


def test_a_run_whose_last_step_cannot_be_saved_says_so():
    world = Scenario("train.steps=15")
    world.run_to(12)
    world.store.is_up = False
    world.run()
    assert world.record.state == "failed"
    assert "the store does not answer" in world.record.reason


@pytest.mark.parametrize("moves", range(0, 600, 23))
def test_a_stop_at_any_moment_saves_the_last_step_trained(moves):
    world = Scenario(seed=moves)
    world.move(moves)
    world.post(ev.StopRequested("asked"))
    world.move()
    world.post(ev.StopRequested("asked again"))
    world.run()
    assert (world.record.state, world.record.reason, world.kinds()) == ("stopped", "asked", [])
    assert max(world.stored_steps(), default=0) == world.record.step


def test_a_stop_ends_the_run_even_if_a_rank_never_answers():
    world = Scenario()
    world.run_to(14)
    world.freeze(1)
    world.post(ev.StopRequested("asked"))
    world.run()
    assert (world.record.state, world.stored_steps()[-1]) == ("stopped", 14)


def test_a_cordoned_host_and_an_old_generation_are_not_heard():
    world = Scenario()
    world.run_to(14)
    world.kill("h1")
    world.run(lambda: world.record.generation == 2 and world.record.state == "running")
    before, world.dismissed = len(world.rows), []
    for host in world.hosts:
        world.post(ev.Received(host, msg.StepDone(1, 99, 0, {}, 1.0, 0.0)))
        world.post(ev.Received(host, msg.Finished(1, False)))
    assert (len(world.rows), world.record.state) == (before, "running")
    assert not world.controller.is_between_generations and world.dismissed[-1] == "h1"


def test_the_snapshot_interval_follows_young_and_daly():
    world = Scenario("checkpoint.snapshot_every_steps=0", "checkpoint.mtbf_hours=0.1", STALL)
    world.run()
    (cadence,) = [order for order in world.sent if isinstance(order, msg.Cadence)]
    assert cadence.snapshot_every_steps == round(math.sqrt(2 * 0.002 * 360) / STEP_SECONDS)


def test_failures_shorten_the_snapshot_interval():
    world = Scenario(
        "checkpoint.snapshot_every_steps=0", "checkpoint.mtbf_hours=0.1", "train.steps=400", STALL
    )
    for step in (50, 100, 150):
        world.run_to(step)
        world.crash(0)
    world.run()
    intervals = [o.snapshot_every_steps for o in world.sent if isinstance(o, msg.Cadence)]
    assert intervals[0] == 12 and intervals[-1] <= 8


def test_the_durable_interval_grows_with_the_upload_time():
    def checkpoints(upload_steps):
        world = Scenario(
            "checkpoint.durable_every_steps=0",
            "checkpoint.mtbf_hours=0.002",
            "train.steps=300",
            timings={"store_seconds": 0.01 + upload_steps * STEP_SECONDS},
        )
        world.run()
        return len(world.stored_steps())

    assert checkpoints(0) > 2 * checkpoints(30) >= 4


@pytest.mark.parametrize("seed", range(60))
def test_under_random_delays_a_restorable_snapshot_is_never_overwritten(seed):
    world = Scenario("train.steps=30", seed=seed)
    best = {}

    def check():
        if world.is_over:
            return
        for lost in (None, *world.hosts.values()):
            if lost is None:
                step = world.restorable()
                assert step >= best.get(lost, 0)
                best[lost] = step
            elif retains := [o for o in world.sent[-1:] if isinstance(o, msg.Retain)]:
                # With two replicas pinned, the older is promised to be whole on the peers.
                for promised in retains[0].on_peers[:-1]:
                    assert world.restorable(without=lost) >= promised.step

    world.run(each_move=check)
    assert (world.record.state, world.stored_steps()[-1]) == ("completed", 30)


@pytest.mark.parametrize("seed", range(150))
def test_random_faults_end_in_a_whole_history_that_the_journal_reproduces(seed):
    world = Scenario("train.steps=30", "cluster.spares=3", "health.max_restarts=9", seed=seed)
    began_at, rng = world.began_at, world.rng
    for _ in range(3):
        world.move(rng.choice([0, 3, 30, 300]))
        if world.is_over:
            break
        name = rng.choice([name for name in world.hosts if world.fleet.is_up(name)])
        if (rank := world.running_rank(name)) is not None and rng.random() < 0.5:
            world.crash(rank, communication=rng.random() < 0.3)
        elif world.record.step < 25:
            world.kill(name, silently=rng.random() < 0.5)
    world.run()
    record, replayed = world.record, world.replay()
    assert (record.state, world.stored_steps()[-1]) == ("completed", 30), record.reason
    assert world.history() == list(range(1, 31))
    assert all(incident.recovered_at for incident in record.incidents)
    assert sum(record.seconds.values()) == pytest.approx(record.accounted_until - began_at)
    for table in ("state", "step", "generation", "incidents", "checkpoints", "seconds"):
        assert getattr(replayed, table) == getattr(record, table)
    assert [(h.id, h.state, h.node_rank) for h in replayed.hosts.values()] == [
        (h.id, h.state, h.node_rank) for h in record.hosts.values()
    ]


def test_a_run_that_went_back_to_step_0_survives_a_kill_before_its_next_checkpoint():
    world = Scenario("checkpoint.durable_every_steps=20")
    world.run(lambda: world.record.checkpoints)
    assert world.ask(Restart(0))[0]
    world.store.stuck_until = math.inf
    world.run(lambda: world.record.generation == 2 and world.record.resumed)
    world = Scenario("checkpoint.durable_every_steps=20", after=world)
    world.run()
    assert world.record.state == "completed" and world.history()[0] == 1


def test_ranks_that_time_out_are_not_blamed_for_one_that_is_stuck():
    world = Scenario()
    world.run_to(1)
    world.hang(2)
    world.crash(0, "timed out", communication=True)
    world.run()
    assert [(i.kind, i.ranks) for i in world.record.incidents] == [("hang", [2])]


def test_a_checkpoint_that_the_journal_never_heard_of_still_forbids_a_start_from_scratch():
    world = Scenario()
    world.store.stuck_until = math.inf
    world.run_to(2)
    assert world.record.may_start_afresh()
    world.store.committed_at[SnapshotId(1, 1)] = world.now
    assert not Scenario(after=world).record.may_start_afresh()
