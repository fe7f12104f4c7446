"""A script with no Worker, which reports nothing but its start and its end."""

import pytest

from slurmft.control import events as ev
from slurmft.control.machine import Machine
from slurmft.protocol import messages as msg
from tests.control import world as parts
from tests.control.world import Host, World

LIMITS = ("health.start_seconds=20", "health.max_restarts=2")


@pytest.fixture(autouse=True)
def plain(monkeypatch):
    send = Host.send
    monkeypatch.setattr(parts, "Machine", lambda *a: Machine(*a[:3], False, *a[4:]))
    monkeypatch.setattr(Host, "may_step", lambda self: False)
    monkeypatch.setattr(Host, "send", lambda self, m: type(m) is msg.Restored or send(self, m))


def last_for(world, seconds):
    world.run_to(0)
    until = world.now + seconds
    world.run(lambda: world.now >= until)


def crash(world):
    generation = world.record.generation
    world.holder(1).crash()
    world.run(lambda: world.record.generation > generation)


@pytest.mark.parametrize("seconds, state", [(30, "running"), (1, "failed")])
def test_crashes_are_a_loop_only_if_they_come_quickly(seconds, state):
    world = World(*LIMITS)
    for _ in range(6):
        last_for(world, seconds)
        crash(world)
    last_for(world, 1)
    assert (world.record.state, set(world.kinds())) == (state, {"worker_exit"})


def test_only_a_planned_halt_has_grace_and_a_long_launch_clears_the_count():
    world = None
    for _ in range(4):
        world = World(*LIMITS, "health.max_host_crashes=9", after=world, can_requeue=True)
        last_for(world, 1)
        crash(world)
        last_for(world, 30)
        world.post(ev.StopRequested("the time limit", "requeued"))
        world.run()
        graces = [order.grace_seconds for order in world.sent if isinstance(order, msg.Halt)]
        assert (world.record.state, set(graces[:-1]), graces[-1]) == ("requeued", {0}, 90)
