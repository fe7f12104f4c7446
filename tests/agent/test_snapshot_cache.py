import pytest

from slurmft.agent.snapshot_cache import SnapshotCache
from slurmft.checkpoint.ids import SnapshotId
from slurmft.protocol.messages import Retain


def fill(cache, step):
    entry = cache.claim(0, 100)
    entry.id = SnapshotId(1, step)
    cache.release(entry)
    return entry


def test_a_slot_being_flushed_survives_a_restart_that_wants_it():
    cache = SnapshotCache(2)
    cache.begin([0], [], Retain(1, 0, [], [], []))
    flushed, newest = fill(cache, 1), fill(cache, 2)
    assert cache.claim(0, 100) is None, "either may yet become the restore point"
    with cache.using(flushed):
        cache.begin([0], [], Retain(2, 2, [], [newest.id], []))
        assert cache.claim(0, 100) is None
    assert cache.claim(0, 100) is flushed


def test_a_bigger_shard_replaces_a_slot_and_a_former_peers_copies_are_let_go():
    cache = SnapshotCache(1)
    cache.begin([0], [], Retain(1, 0, [], [], []))
    small = fill(cache, 1)
    cache.retain(Retain(1, 0, [1], [], []))
    big = cache.claim(0, 10 << 20)
    assert (cache.numbers(0), small.slot.fd) == ([big.number], -1)
    cache.release(big)
    cache.begin([], [], Retain(2, 0, [], [], []))
    assert cache.numbers(0) == []


@pytest.mark.parametrize("budget_bytes, held", [(400, [1, 2, 8, 9]), (399, [8, 9])])
def test_older_snapshots_are_kept_only_within_their_budget(budget_bytes, held):
    cache = SnapshotCache(2, older_budget_bytes=budget_bytes)
    cache.begin([0, 1], [], Retain(1, 0, [], [], []))
    for step in range(1, 10):
        newest = fill(cache, step).id
        cache.retain(Retain(1, step, [], [newest], [], older=[SnapshotId(1, 1), SnapshotId(1, 2)]))
    assert sorted(id.step for id, _ in cache.holdings()) == held
