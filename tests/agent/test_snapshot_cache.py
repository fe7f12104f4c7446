from slurmft.agent.snapshot_cache import SnapshotCache
from slurmft.checkpoint.ids import SnapshotId
from slurmft.protocol.messages import Retain


def fill(shelf, step):
    bay = shelf.claim(0, 100)
    bay.id = SnapshotId(1, step)
    shelf.release(bay)
    return bay


def test_a_slot_being_flushed_survives_a_restart_that_wants_it():
    shelf = SnapshotCache(2)
    shelf.begin([0], [], Retain(1, 0, [], [], []))
    flushed, newest = fill(shelf, 1), fill(shelf, 2)
    assert shelf.claim(0, 100) is None, "either may yet become the restore point"
    with shelf.using(flushed):
        shelf.begin([0], [], Retain(2, 2, [], [newest.id], []))
        assert shelf.claim(0, 100) is None
    assert shelf.claim(0, 100) is flushed


def test_a_bigger_shard_replaces_a_slot_and_a_former_peers_copies_are_let_go():
    shelf = SnapshotCache(1)
    shelf.begin([0], [], Retain(1, 0, [], [], []))
    small = fill(shelf, 1)
    shelf.retain(Retain(1, 0, [1], [], []))
    big = shelf.claim(0, 10 << 20)
    assert (shelf.numbers(0), small.slot.fd) == ([big.number], -1)
    shelf.release(big)
    shelf.begin([], [], Retain(2, 0, [], [], []))
    assert shelf.numbers(0) == []
