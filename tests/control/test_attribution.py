"""Each fault keeps an incident of its own, which names its host."""

import random

import pytest

from slurmft.control import events as ev
from tests.control.scenario import Scenario

JOB = {"job_id": "7", "can_requeue": True, "hosts_per_srun": 2}


def told(world):
    return [(incident.kind, incident.hosts) for incident in world.record.incidents]


def two_spares(*overrides, **options):
    world = Scenario("cluster.spares=2", "train.steps=20", *overrides, **options)
    world.run_to(8)
    return world


def test_a_slurm_step_that_a_lost_host_ends_names_that_host():
    world = two_spares(**JOB)
    world.kill("h0", silently=True)
    world.run(lambda: world.record.generation == 2 and world.record.step > 10)
    for name in ("h1", "h2"):
        world.kill(name)
    world.post(ev.SlurmStepLost(["h0", "h1", "h2"], "srun: Node failure on h0"))
    world.run()
    assert (world.record.state, told(world)) == ("completed", [("host_lost", ["h0"])] * 2)
    step = world.record.incidents[1]
    assert step.summary.endswith("which ended the Slurm step with the agents of h1, h2")
    assert (step.ranks, step.evidence) == ([1, 2], "srun: Node failure on h0")


def test_spares_that_are_lost_together_share_an_incident():
    world = two_spares(**JOB)
    for name in ("h4", "h5"):
        world.kill(name)
    world.run_for(0.2)
    assert told(world) == [("host_lost", ["h4", "h5"])]
    world.post(ev.SlurmStepLost(["h4", "h5"]))
    world.run()
    (incident,) = world.record.incidents
    assert (incident.hosts, incident.suspects, world.cordoned()) == ([], ("h4", "h5"), [])


FIRST = {
    "worker_exit": lambda world: world.crash(0, "was ended by signal 6", signalled=True),
    "hardware": lambda world: world.find("h0", "restart"),
}
SECOND = {
    "hardware": lambda world: world.find("h2", "drain", "another GPU is broken"),
    "host_lost": lambda world: world.kill("h2"),
}


@pytest.mark.parametrize("first", FIRST)
@pytest.mark.parametrize("second", SECOND)
def test_one_hosts_fault_is_never_rewritten_as_anothers(first, second):
    for seed in range(6):
        world = two_spares("assume.step_seconds=6", seed=seed)
        FIRST[first](world)
        world.run(lambda world=world: world.record.incidents)
        world.move(random.Random(seed).randrange(4))
        SECOND[second](world)
        world.run()
        assert (world.record.state, told(world)) == (
            "completed",
            [(first, ["h0"]), (second, ["h2"])],
        )
        assert all(incident.resumed_step for incident in world.record.incidents)


def test_a_nan_during_a_drain_does_not_take_the_drains_incident():
    world = two_spares()
    world.makes_nan = lambda worker, batch: (worker.generation, worker.rank) == (1, 1)
    world.find("h2", "drain")
    world.run()
    assert sorted(told(world)) == [("hardware", ["h2"]), ("nan", [])]


def test_a_broken_gpu_explains_the_crash_on_its_own_host():
    world = two_spares(seed=1)
    FIRST["worker_exit"](world)
    world.run(lambda: world.record.incidents)
    world.find("h0", "drain")
    world.run()
    assert told(world) == [("hardware", ["h0"])]
