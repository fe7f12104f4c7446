"""A script with no Worker, which reports nothing but its start and its end."""

import pytest

from slurmft.control import events as ev
from slurmft.protocol import messages as msg
from tests.control.scenario import Scenario

LIMITS = ("health.start_seconds=20", "health.max_restarts=2")


def last_for(world, seconds):
    world.run_to(0)
    world.run_for(seconds)


def crash(world):
    generation = world.record.generation
    world.crash(1)
    world.run(lambda: world.record.generation > generation)


@pytest.mark.parametrize("seconds, state", [(30, "running"), (1, "failed")])
def test_crashes_are_a_loop_only_if_they_come_quickly(seconds, state):
    world = Scenario(*LIMITS, plain_script=True)
    for _ in range(6):
        last_for(world, seconds)
        crash(world)
    last_for(world, 1)
    assert (world.record.state, set(world.kinds())) == (state, {"worker_exit"})


def test_only_a_planned_halt_has_grace_and_a_long_launch_clears_the_count():
    world = None
    for _ in range(4):
        world = Scenario(
            *LIMITS, "health.max_host_crashes=9", after=world, can_requeue=True, plain_script=True
        )
        last_for(world, 1)
        crash(world)
        last_for(world, 30)
        world.post(ev.StopRequested("the time limit", "requeued"))
        world.run()
        graces = [order.grace_seconds for order in world.sent if isinstance(order, msg.Halt)]
        assert (world.record.state, set(graces[:-1]), graces[-1]) == ("requeued", {0}, 90)
