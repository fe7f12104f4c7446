"""The agent's decisions, on a host with ranks 0 and 1. The fault search plays it among others."""

import signal
from functools import partial

import pytest
from msgspec.structs import replace

from slurmft.agent import events as ev
from slurmft.agent.machine import AgentMachine
from slurmft.agent.snapshot_cache import SnapshotCache
from slurmft.checkpoint.ids import SnapshotId
from slurmft.protocol import local
from slurmft.protocol import messages as msg
from slurmft.protocol.overrides import ScheduleOverrides
from slurmft.simulation.hosts import NoMemory

HERE, PEER, OTHER_PEER = (msg.Address(ip, 1) for ip in ("here", "peer", "other"))
ID = SnapshotId(1, 7)


def start(generation=1, restore=None, fork=True):
    step = restore.id.step if restore else 0
    retain = msg.Retain(generation, step, [], [restore.id] if restore else [], [])
    return msg.Start(
        generation, 0, fork, HERE, restore, step, [], retain, 1, ScheduleOverrides(), None
    )


def play(machine, *events):
    """Returns the actions, with only the message of those that carry one."""
    actions = [action for event in events for action in machine.handle(event, 0.0)]
    return [getattr(action, "message", action) for action in actions]


def both(*messages):
    return [ev.FromWorker(rank, message) for rank in (0, 1) for message in messages]


@pytest.fixture
def agent():
    machine = AgentMachine(msg.Join("host", 1, HERE), 2, SnapshotCache(3, NoMemory))
    play(machine, ev.Connection(True), msg.Preflight([]), msg.Checked())
    return partial(play, machine)


def test_a_rank_tries_each_peer_then_the_store_and_says_why_all_failed(agent):
    plan = msg.Restore(ID, {0: [PEER, OTHER_PEER], 1: []}, durable=True)
    first, fork = agent(start(2, plan))
    assert (first.shards, fork.ranks) == ([(PEER, 0)], [0, 1]), "the fetch overlaps the fork"
    assert agent(ev.FromWorker(0, local.Open())) == []
    (second,) = agent(ev.Fetched(first, ok=False))
    assert second.shards == [(OTHER_PEER, 0)]
    assert agent(ev.Fetched(first, ok=False)) == [], "an old fetch says nothing of this one"
    assert [source.tier for source in agent(ev.Fetched(second, ok=False))] == ["store"]
    (report,) = agent(ev.FromWorker(0, local.Open(corrupt="store: a bad checksum")))
    assert isinstance(report, msg.Unrestorable)
    assert all(word in report.reason for word in ("peer", "other", "a bad checksum"))


def test_a_halt_keeps_the_last_snapshot_grants_no_slot_and_makes_later_orders_wait(agent):
    agent(start(), *both(local.Reserve(8)))
    assert agent(msg.Halt(1, kill=True, step=6), msg.Preflight([])) == [ev.Stop(True, 0)]
    assert agent(*both(local.Sealed(7, 8), local.Reserve(8))) == [msg.Snapshotted(1, 7, True)]
    killed, crashed = ev.WorkerExited(0, -signal.SIGKILL), ev.WorkerExited(1, -signal.SIGSEGV)
    assert agent(killed, crashed) == [ev.ExplainExit(1, 1, -signal.SIGSEGV)]
    assert agent(ev.Stopped(99)) == [msg.Halted(1, [(ID, [0, 1])], 99), msg.Preflight([])]


@pytest.mark.parametrize("connections", [[False], [False, True]])
def test_of_the_orders_that_wait_for_a_halt_only_a_dismissal_outlasts_the_connection(
    agent, connections
):
    dismiss = msg.Dismiss("the run is stopped")
    agent(start(), msg.Halt(1, kill=True, step=0), msg.Preflight([]), dismiss)
    assert dismiss not in agent(*map(ev.Connection, connections))
    assert agent(ev.Stopped(99)) == [dismiss]


def test_a_fetch_that_ends_during_a_halt_is_not_handed_to_a_dead_worker(agent):
    fetch, _ = agent(start(2, msg.Restore(ID, {0: [PEER], 1: []}, durable=True)))
    agent(ev.FromWorker(0, local.Open()), msg.Halt(2, kill=True, step=7))
    assert agent(ev.Fetched(fetch, ok=False)) == []


def test_workers_that_rewind_enter_the_next_generation_without_a_fork(agent):
    agent(start(), *both(local.Reserve(8), local.Sealed(7, 8)))
    assert agent(*both(msg.Rewind(1, 7))) == [msg.Rewind(1, 7)]
    agent(msg.Halt(1, kill=False, step=9), ev.Stopped(99))
    sources = agent(start(2, msg.Restore(ID, {0: [], 1: []}, durable=False), fork=False))
    assert [(s.generation, s.tier, s.id) for s in sources] == [(2, "memory", ID)] * 2
    assert agent(*both(local.Loaded(b""))) == [msg.Restored(2, ["memory"] * 2)]


def test_only_a_script_with_no_worker_gets_sigterm_and_time_to_save(agent):
    halt = msg.Halt(1, kill=True, step=0, grace_seconds=30)
    agent(start())
    assert agent(halt) == [local.Terminate(), local.Terminate(), ev.Stop(True, 30)]
    assert agent(ev.WorkerExited(0, 1), ev.WorkerExited(1, 0)) == [msg.Finished(1, stopped=True)]
    agent(ev.Stopped(99), start(), *both(msg.Reached(1, "build")))
    assert agent(halt) == [ev.Stop(True, 0)]


def test_a_new_controller_gets_the_signals_at_once_and_the_steps_that_it_asks_for(agent):
    def step(number):
        return both(msg.StepDone(1, number, 0, {}, 1.0, 0.0))

    agent(start(), *step(1), *step(2), ev.Connection(False))
    assert agent(*step(3), msg.Signalled("SIGUSR1")) == []
    join, signalled = agent(ev.Connection(True), *step(4))
    assert (join.warm, join.standing.node_rank, signalled.name) == (True, 0, "SIGUSR1")
    assert [report.step for report in agent(msg.Replay(1, 1), *step(5))] == [2, 3, 4, 5]


def test_only_workers_that_can_leave_and_are_not_blamed_are_spared(agent):
    halt = msg.Halt(1, kill=True, step=0, in_place=True)
    agent(start(), ev.FromWorker(1, local.Reentrant(True)))
    assert agent(halt) == [ev.Stop(True, 0, [1])]
    agent(ev.Stopped(99), start(), *both(local.Reentrant(True)))
    assert agent(replace(halt, blamed=[1])) == [ev.Stop(True, 0, [0])]
    assert agent(ev.Stopped(99, [0]), msg.Preflight([])) == [msg.Halted(1, [], 99)]
    assert agent(halt) == [ev.Stop(True, 0, [0])], "a survivor outlasts a second halt"
    agent(ev.Stopped(99, [0]))
    assert agent(replace(halt, in_place=False)) == [ev.Stop(True, 0, [])]


@pytest.mark.parametrize(
    ("changes", "kept"),
    [({}, [0]), ({"in_place": False}, []), ({"restore": None}, []), ({"node_rank": None}, [])],
)
def test_a_survivor_goes_on_only_if_it_lives_keeps_its_rank_and_has_a_snapshot(
    agent, changes, kept
):
    agent(start(), *both(local.Reentrant(True)), msg.Halt(1, kill=True, step=7, in_place=True))
    agent(ev.Stopped(99, [0, 1]), ev.WorkerExited(1, -signal.SIGKILL))
    order = replace(start(2, msg.Restore(ID, {0: [], 1: []}, durable=True)), in_place=True)
    (action,) = agent(replace(order, **changes))
    assert action.kept == kept
