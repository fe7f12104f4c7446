"""The fault search: it finds nothing in the real machine, and it does find planted bugs."""

import os
import subprocess
import sys

import pytest
from msgspec.structs import replace

from slurmft.agent.snapshot_cache import SnapshotCache
from slurmft.control import launch_journal
from slurmft.control.events import Reconcile
from slurmft.control.machine import Machine
from slurmft.control.policies.self_tests import SelfTestPolicy
from slurmft.control.snapshots.inventory import Inventory
from slurmft.control.snapshots.reconciler import Reconciler
from slurmft.control.snapshots.saves import Saves
from slurmft.control.snapshots.uploads import Uploads
from slurmft.history.record import RunRecord
from slurmft.protocol.barrier import Barrier
from slurmft.protocol.messages import Join
from slurmft.simulation.invariants import ViolationError
from slurmft.simulation.search import Trial
from slurmft.simulation.training import Worker

SEEDS = 300
ONCE_FAILED = [1457, 1485, 2258, 2447, 3733, 3752, 3845, 5365, 5707, 5745, 8855, 9236]


def test_no_schedule_of_faults_breaks_an_invariant_or_stops_progress():
    kinds, tiers, kept_ranks = set(), set(), 0
    for seed in (*range(SEEDS), *ONCE_FAILED):
        try:
            record = (trial := Trial(seed)).run()
        except Exception as error:
            error.add_note(f"replay it: python -m slurmft.simulation.search {seed}")
            raise
        kinds.update(incident.kind for incident in record.incidents)
        tiers.update(tier for incident in record.incidents for tier in incident.restored_from)
        kept_ranks += trial.world.cluster.kept_ranks
    assert kept_ranks > SEEDS, "survivors recover in place"
    assert tiers == {"memory", "peer", "store"}
    assert kinds == {
        *("worker_exit", "host_lost", "hang", "straggler", "hardware", "nan", "loss_spike", "sdc"),
        *("preemption", "storage", "operator", "controller", "run_killed"),
    }


def forget_a_writer(start):
    return lambda self, id, writers: start(self, id, dict([*writers.items()][1:] or writers))


def ignore_a_second_writer(on_failed):
    return lambda self, event: on_failed(self, replace(event, taken_over=False))


def trust_a_short_journal(on_message):
    def bug(self, host, message, hosts):
        message = replace(message, generation=0) if isinstance(message, Join) else message
        on_message(self, host, message, hosts)

    return bug


def mark_nothing(ask):
    def bug(self):
        ask(self)
        for action in self._context._actions:
            if isinstance(action, Reconcile):
                action.branches.clear()

    return bug


@pytest.mark.parametrize(
    ("owner", "name", "bug", "found"),
    [
        (
            SnapshotCache,
            "_is_free",
            lambda real: lambda self, rank, entry, nbytes: not entry.users,
            "overwritten",
        ),
        (Inventory, "is_complete", lambda real: lambda self, id: False, "passed over|was lost"),
        (Uploads, "start", forget_a_writer, "lacks a shard"),
        (RunRecord, "allows", lambda real: lambda self, step: True, "abandoned|convicted"),
        (Reconciler, "confirm", lambda real: lambda *_: True, "last step has no|no incident"),
        (Reconciler, "report_missing", lambda real: lambda *_: None, "lost with no incident"),
        (Reconciler, "on_failed", ignore_a_second_writer, "another job's store|no new fault"),
        (Reconciler, "ask", mark_nothing, "tip of a person's branch|marks are not"),
        (Saves, "request", lambda real: lambda *_: None, "save was never written"),
        (
            launch_journal,
            "is_behind",
            lambda _: lambda *_: False,
            "abandoned branch|batches it says",
        ),
        (Machine, "_on_message", trust_a_short_journal, "started twice|passed over"),
        (Barrier, "add", lambda real: lambda self, *_, **__: None, "no end|no new fault"),
    ],
)
def test_a_planted_bug_is_found(monkeypatch, owner, name, bug, found):
    monkeypatch.setattr(owner, name, bug(getattr(owner, name)))
    with pytest.raises(ViolationError, match=found):
        for seed in range(SEEDS):
            Trial(seed).run()


@pytest.mark.parametrize(("owner", "name"), [(Worker, "_self_test"), (SelfTestPolicy, "judge")])
def test_without_the_self_test_or_its_vote_a_wrong_host_leaves_work_behind(
    monkeypatch, owner, name
):
    monkeypatch.setattr(owner, name, lambda self, step: ())
    with pytest.raises(ViolationError, match="a wrong host's work"):
        for trial in map(Trial, range(3, 40 * SEEDS, 4)):
            if "wrong" in trial.kinds:
                trial.run()


def test_a_seed_replays_alike_in_any_process():
    def replay(hash_seed):
        code = "from slurmft.simulation.search import replay\nfor s in range(6): replay(s)"
        env = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.check_output([sys.executable, "-c", code], env=env, text=True)

    first = replay("1")
    assert "FAULT" in first and first.count("ENDED completed") == 6
    assert replay("2") == first
