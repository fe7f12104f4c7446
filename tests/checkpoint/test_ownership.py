"""Whose a store is and what it keeps, for Checkpointers and for a person with `slurmft ckpt`."""

import json
import os
import shutil
import threading
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmft import Checkpointer
from slurmft.checkpoint import claims, marks, retention
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.repository import Repository
from slurmft.checkpoint.store import Store
from slurmft.checkpoint.store.directory import DirectoryStore
from slurmft.errors import OwnershipError, StoreError
from tests.checkpoint.support import (
    counter,
    listed,
    restored_step,
    save_steps,
    shard_file,
    steps_in,
)
from tests.e2e.harness import cli
from tests.e2e.test_stored_run import STORED
from tests.minio import Minio
from tests.support import wait_for

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(params=["directory", pytest.param("s3", marks=pytest.mark.slow)])
def uri(request, tmp_path, monkeypatch):
    if request.param == "directory":
        return str(tmp_path / "a store")
    server = request.getfixturevalue("minio")
    for name, value in server.environment().items():
        monkeypatch.setenv(name, value)
    return server.uri(tmp_path.name)


def put(checkpointer, state, step, value=None):
    state["x"].fill_(step if value is None else value)
    return checkpointer.save(step).wait()


def test_of_two_that_start_together_only_the_first_to_save_writes(uri):
    state = counter()
    refused = pytest.raises(OwnershipError, match="has begun")
    with Checkpointer(uri, state) as first, refused, Checkpointer(uri, state) as second:
        put(first, state, 1)
        put(second, state, 1, value=-7)
    assert restored_step(uri) == 1


def test_a_later_writer_takes_over_and_a_reader_does_not(uri):
    state = counter()
    old = Checkpointer(uri, state, keep_last=1)
    put(old, state, 1)
    assert restored_step(uri) == 1
    put(old, state, 2)
    save_steps(uri, [3])
    with pytest.raises(OwnershipError, match="taken over by a Checkpointer"):
        put(old, state, 3, value=-7)
    with pytest.raises(OwnershipError):  # A loop that never waits is stopped too.
        old.save(4)
    assert (steps_in(uri), restored_step(uri)) == ([2, 3], 3)
    assert old.restore() == 3
    put(old, state, 4)
    old.close()
    assert restored_step(uri) == 4


def test_a_writer_that_loses_the_store_during_an_upload_harms_nothing(tmp_path, monkeypatch):
    began, go, write = threading.Event(), threading.Event(), Store.write_blob

    def stalled(*arguments):
        monkeypatch.undo()
        began.set()
        go.wait()
        return write(*arguments)

    monkeypatch.setattr(Store, "write_blob", stalled)
    with pytest.raises(OwnershipError), Checkpointer(tmp_path, counter()) as old:
        old.save(1)
        began.wait()
        try:
            save_steps(tmp_path, [1])
        finally:
            go.set()
    assert (steps_in(tmp_path), restored_step(tmp_path)) == ([1], 1)


def test_a_runs_store_is_read_but_not_written_until_it_is_released(tmp_path):
    old = shutil.copytree(STORED / "checkpoints", tmp_path / "from the first release")
    save_steps(new := tmp_path / "new", [1])
    claims.take(Repository(str(new)).store, claims.new("run", "ab" * 8, "/runs/a"), 1)
    assert restored_step(new) == 1
    for folder, owner in ((old, "a run"), (new, "/runs/a")):
        refused = pytest.raises(OwnershipError, match=f"{owner}.*warm_start.*ckpt release")
        with Checkpointer(folder, counter()) as checkpointer, refused:
            checkpointer.save(9)
        assert cli("ckpt", "release", folder)[0] == 0
        with Checkpointer(folder, counter()) as checkpointer:
            checkpointer.save(9)
    assert (steps_in(old), steps_in(new)) == ([4, 6, 9], [1, 9])


def test_a_checkpointers_store_from_the_first_release_is_adopted(tmp_path):
    save_steps(tmp_path, [1, 2])
    shutil.rmtree(tmp_path / "claims")
    save_steps(tmp_path, [3, 4])
    assert listed(tmp_path) == [(2,), (3,), (4,)]


@pytest.mark.parametrize("leaves_a_mount_point", [False, True])
def test_a_store_that_has_gone_is_not_made_again(tmp_path, leaves_a_mount_point):
    state, folder = counter(), tmp_path / "mount" / "store"
    with Checkpointer(folder, state) as checkpointer:
        put(checkpointer, state, 1)
        checkpointer.restore()  # It also waits for retention.
        folder.parent.rename(tmp_path / "away")
        if leaves_a_mount_point:
            folder.mkdir(parents=True)
        with pytest.raises(StoreError, match="unmounted, moved or emptied"):
            put(checkpointer, state, 2)
        with pytest.raises(StoreError, match="unmounted, moved or emptied"):
            checkpointer.restore()
        assert folder.exists() == leaves_a_mount_point and not list(folder.glob("*"))
        shutil.rmtree(folder.parent, ignore_errors=True)
        (tmp_path / "away").rename(folder.parent)
        put(checkpointer, state, 3)
    assert steps_in(folder) == [1, 3]


def test_going_back_costs_nothing_and_the_tip_stays_until_it_is_removed(uri):
    save_steps(uri, [10, 20, 30])
    assert restored_step(uri, 10) == 10
    assert listed(uri) == [(10,), (20,), (30,)]
    with Checkpointer(uri, state := counter()) as checkpointer:
        checkpointer.restore(10)
        put(checkpointer, state, 11)
    assert listed(uri) == [(10,), (20, "abandoned"), (30, "abandoned", "tip"), (11,)]
    save_steps(uri, [12, 13, 40])
    assert listed(uri) == [(30, "abandoned", "tip"), (12,), (13,), (40,)]
    assert restored_step(uri, 30) == 30

    with Checkpointer(uri, state) as checkpointer:  # Back to the old branch, which leaves this one.
        checkpointer.restore(30)
        put(checkpointer, state, 31)
    assert listed(uri) == [(30,), (13, "abandoned"), (40, "abandoned", "tip"), (31,)]
    assert restored_step(uri) == 31
    assert cli("ckpt", "remove", uri, "--step", 40)[0] == 0
    assert steps_in(uri) == [30, 13, 31]


def test_a_manifests_uri_names_one_of_two_checkpoints_of_a_step(tmp_path):
    save_steps(uri := str(tmp_path), [1, 2])
    with Checkpointer(uri, state := counter()) as checkpointer:
        checkpointer.restore(1)
        put(checkpointer, state, 2)
    _, left, new = (row["uri"] for row in json.loads(cli("ckpt", "list", uri, "--json")[1]))
    assert cli("ckpt", "pin", left)[0] == cli("ckpt", "unpin", new)[0] == 0
    assert cli("ckpt", "remove", left)[0] == 2
    assert [row[:2] for row in listed(uri)] == [(1,), (2, "pinned"), (2,)]


def test_pins_outlive_retention_and_removal_is_careful(uri):
    def ckpt(action, step):
        status, out, err = cli("ckpt", action, uri, "--step", step)
        return status, out + err

    with Checkpointer(uri, state := counter(), keep_last=1) as checkpointer:
        put(checkpointer, state, 1)
        status, said = ckpt("remove", 1)
        assert status == 2 and "only checkpoint" in said
        assert ckpt("pin", 1)[0] == ckpt("pin", 1)[0] == 0
        assert ckpt("pin", 7)[0] == cli("ckpt", "pin", uri)[0] == 2
        for step in (2, 3):
            put(checkpointer, state, step)
    assert listed(uri) == [(1, "pinned"), (3,)]
    row = json.loads(cli("ckpt", "list", uri, "--json")[1])[0]
    manifest = Repository(uri).manifest(SnapshotId(1, 1))
    assert row["uri"] == f"{uri}/manifests/g000001-s000000001.json"
    assert row["created_at"] == manifest.created_at
    status, said = ckpt("remove", 1)
    assert status == 2 and "ckpt unpin" in said
    assert restored_step(uri, 1) == 1
    assert ckpt("unpin", 1)[0] == ckpt("remove", 1)[0] == 0
    assert listed(uri) == [(3,)]
    left = [entry.key for entry in Repository(uri).store.list() if "s000000001" in entry.key]
    assert left == ["marks/g000001-s000000001.deleted"]


@pytest.mark.parametrize("calls_before", range(6))
def test_a_pin_that_races_with_retention_either_holds_or_says_so(tmp_path, calls_before):
    """The pin is made before each in turn of retention's changes to the store."""
    save_steps(tmp_path, [1, 2])
    pruner, pinner, id = Repository(str(tmp_path)), Repository(str(tmp_path)), SnapshotId(1, 1)
    calls, kept = [], []
    thread = threading.Thread(target=lambda: kept.append(pinner.keep(id, "pinned")))

    def racing(change):
        def call(*arguments):
            if len(calls) == calls_before:
                thread.start()
                wait_for(lambda: kept or "pinned" in pinner.marks().of(id), "the pin")
            calls.append(change)
            return change(*arguments)

        return call

    pruner.store.put, pruner.store.delete = racing(pruner.store.put), racing(pruner.store.delete)
    pruner.prune(1, keep_daily=False)
    thread.join()
    assert kept == [calls_before < 3]
    assert steps_in(tmp_path) == ([1, 2] if kept[0] else [2])
    assert not kept[0] or restored_step(tmp_path, 1) == 1


def test_a_reader_is_spared_though_the_stores_clock_is_behind(tmp_path):
    save_steps(tmp_path, [1, 2])
    repository = Repository(str(tmp_path))
    with repository.reading(SnapshotId(1, 1)):
        for path in tmp_path.rglob("*"):
            os.utime(path, (time.time() - 7200,) * 2)
        assert repository.prune(1, keep_daily=False) == []


def test_a_checkpoint_can_be_removed_from_a_full_disk(tmp_path, monkeypatch):
    def put_if_there_is_room(store, *arguments):
        if len(list(tmp_path.glob("shards/*/*/*"))) > 1:
            raise StoreError("No space left on device")
        return real(store, *arguments)

    save_steps(tmp_path, [1, 2])
    real = DirectoryStore.put
    monkeypatch.setattr(DirectoryStore, "put", put_if_there_is_room)
    assert cli("ckpt", "remove", tmp_path, "--step", 1)[0] == 0
    assert Repository(str(tmp_path)).reconcile({}, [SnapshotId(1, 1)]) == ([SnapshotId(1, 1)], [])


def test_reconciling_tells_a_loss_from_a_removal(tmp_path):
    save_steps(tmp_path, [1, 2, 3, 4], keep_last=9)
    repository = Repository(str(tmp_path))
    ids = repository.find()
    assert repository.remove(ids[0])
    next(tmp_path.glob("manifests/*2.json")).unlink()
    shard_file(tmp_path, 4).unlink()
    assert repository.reconcile({}, ids) == ([ids[0]], [ids[1]])
    assert repository.reconcile({}, ids[2:], last=ids[3]) == ([], [ids[3]])
    assert not repository.marks().having("deleted")


IDS = st.builds(SnapshotId, st.integers(0, 2), st.integers(0, 6))


@given(st.dictionaries(IDS, st.floats(0, 4e5)), st.integers(1, 3), st.booleans(), st.sets(IDS))
def test_leaving_a_branch_never_makes_retention_delete_more(created_at, keep_last, daily, left):
    gone = set(retention.expired(created_at, keep_last, daily, left=left))
    assert gone <= set(retention.expired(created_at, keep_last, daily))
    assert gone <= set(retention.expired(created_at, keep_last, daily, unusable=left))


def test_version_1_of_claims_and_marks_is_read():
    """Never regenerate marks-v1."""
    store = Repository(str(HERE / "marks-v1")).store
    number, claim = claims.standing(store)
    assert (number, str(claim)) == (3, "run 0123456789abcdef in /runs/a")
    claims.check(store, (3, "fedcba9876543210"))
    found, ids = marks.read(store), [SnapshotId(1, step) for step in range(1, 7)]
    assert [found.branch(id) for id in ids] == ["abandoned", "left", "tip", None, None, None]
    assert (found.kept, found.having("deleted")) == (set(ids[2:5]), {ids[5]})
    assert marks.holders(store, ids[4], found.of(ids[4])) == ["/runs/b"]
