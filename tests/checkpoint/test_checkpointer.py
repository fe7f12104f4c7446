"""One process: slow, full and damaged storage, retention, and SIGKILL."""

import gc
import itertools
import os
import resource
import shutil
import signal
import threading
import tracemalloc
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slurmft import Checkpointer, Error
from slurmft.checkpoint import keys, retention
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.reader import Reader
from slurmft.checkpoint.repository import Repository
from slurmft.errors import CorruptError, InputError, StoreError
from tests.checkpoint.support import (
    counter,
    flip,
    manifest_file,
    restore,
    restored_step,
    run_process,
    save,
    save_steps,
    shard_file,
    slow_storage,
    steps_in,
)
from tests.minio import BUCKET, Minio
from tests.store import proxy

DAY = 86_400


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if is_data(path))


def is_data(path):
    return path.is_file() and path.parent.name != "claims"


def test_slow_storage_overtakes_saves_and_never_costs_the_only_checkpoint(tmp_path):
    state, refs = counter(), []
    save_steps(tmp_path, [1])
    with Checkpointer(tmp_path, state, keep_last=1) as checkpointer, slow_storage() as gate:
        checkpointer.restore()
        for step in range(2, 6):
            state["x"].fill_(step)
            refs.append(checkpointer.save(step))
        assert [ref.wait(0) for ref in refs] == ["pending", "overtaken", "overtaken", "pending"]
        assert restored_step(tmp_path) == 1
        gate.set()
    assert [ref.status for ref in refs] == ["written", "overtaken", "overtaken", "written"]
    assert refs[-1].uri == str(manifest_file(tmp_path, 5))
    assert (steps_in(tmp_path), restored_step(tmp_path)) == ([5], 5)


def fill_the_disk(folder):
    """A limit on file size fails a write part-way, as a full disk does."""
    state = counter()
    with Checkpointer(folder, state, keep_last=1) as checkpointer:
        checkpointer.restore()
        checkpointer.save(2).wait()
        before, limits = files_in(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        ref = checkpointer.save(3)
        with pytest.raises(StoreError, match="cannot write"):
            checkpointer.wait()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert ref.status == "failed"
        assert steps_in(folder) == [2]
        assert all(name in before for name in files_in(folder) if name.startswith("shards"))
        state["x"].fill_(4)
        checkpointer.save(4)


def test_only_a_lazy_save_gives_way_and_any_other_waits_for_a_slot(tmp_path):
    state, refs = counter(), []
    with Checkpointer(tmp_path, state, keep_last=9) as checkpointer, slow_storage() as gate:
        for step in range(1, 7):
            if step == 4:  # Both slots now hold saves that must be written.
                threading.Timer(0.2, gate.set).start()
            checkpointer.fence()
            state["x"].fill_(step)
            refs.append(checkpointer.save(step, lazy=step == 2))
    assert [ref.step for ref in refs if ref.status == "overtaken"] == [2]
    assert [restored_step(tmp_path, step) for step in steps_in(tmp_path)] == [1, 3, 4, 5, 6]


def test_a_stores_retention_stays_until_a_script_changes_it_by_name(tmp_path):
    save_steps(tmp_path, range(1, 6), keep_last=100)
    for step in (6, 7):
        save_steps(tmp_path, [step])
    assert steps_in(tmp_path) == list(range(1, 8))
    save_steps(tmp_path, [8], keep_last=2)
    save_steps(tmp_path, [9, 10])
    assert steps_in(tmp_path) == [8, 9, 10]


def test_a_full_disk_fails_one_save_and_the_next_works(tmp_path):
    assert run_process(fill_the_disk, tmp_path) == 0
    assert restored_step(tmp_path) == 4
    assert len(files_in(tmp_path)) == 3


DAMAGE = {
    "tensor": lambda folder, step: flip(shard_file(folder, step), 300_000),
    "last chunk": lambda folder, step: flip(shard_file(folder, step), 799_999),
    "tail": lambda folder, step: flip(shard_file(folder, step), -500),
    "magic": lambda folder, step: flip(shard_file(folder, step), -1),
    "truncated": lambda folder, step: os.truncate(shard_file(folder, step), 4096),
    "emptied": lambda folder, step: os.truncate(shard_file(folder, step), 0),
    "deleted": lambda folder, step: shard_file(folder, step).unlink(),
    "manifest": lambda folder, step: flip(manifest_file(folder, step), 90),
    "huge manifest": lambda folder, step: os.truncate(manifest_file(folder, step), 1 << 36),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damage_falls_through_to_an_older_step_and_then_refuses(tmp_path, damage):
    save_steps(tmp_path, [1, 2])
    damage(tmp_path, 2)
    assert restored_step(tmp_path) == 1
    with pytest.raises(CorruptError):
        restored_step(tmp_path, 2)
    damage(tmp_path, 1)
    with pytest.raises(CorruptError, match="no usable checkpoint"):
        restore(tmp_path, state := counter())
    assert state["x"].eq(-1).all()


def test_another_runs_shard_is_not_taken(tmp_path):
    save_steps(tmp_path / "a", [1, 2])
    save(tmp_path / "b", counter(), 2)
    shutil.copy(shard_file(tmp_path / "b", 2), shard_file(tmp_path / "a", 2))
    assert restored_step(tmp_path / "a") == 1


def test_a_damaged_checkpoint_does_not_count_as_kept(tmp_path):
    save_steps(tmp_path, [1, 2], keep_last=2)
    DAMAGE["tensor"](tmp_path, 2)
    save_steps(tmp_path, [3], keep_last=2)
    assert steps_in(tmp_path) == [1, 3]


def test_what_is_saved_after_a_rollback_is_the_newest(tmp_path):
    save_steps(tmp_path, [10, 20, 30], keep_last=9)
    state = counter()
    with Checkpointer(tmp_path, state, keep_last=9) as checkpointer:
        for _ in range(2):
            assert checkpointer.restore(10) == 10
            state["x"].fill_(15)
            checkpointer.save(15).wait()
    assert restored_step(tmp_path) == 15
    for path in tmp_path.glob("shards/*/*15/*"):
        flip(path, 0)
    assert restored_step(tmp_path) == 10


def test_forgetting_to_restore_deletes_nothing(tmp_path, caplog):
    save_steps(tmp_path, [100])
    save(tmp_path, counter(), 1, keep_last=1)
    assert "without restoring" in caplog.text
    assert restored_step(tmp_path, 100) == 100


def test_bad_arguments(tmp_path):
    with pytest.raises(InputError, match="keep_last"):
        Checkpointer(tmp_path, {}, keep_last=0)
    with pytest.raises(InputError, match="must be a dict"):
        Checkpointer(tmp_path, [])
    with Checkpointer(tmp_path, {}) as checkpointer:
        for step in (-1, 1.5, "1", 1 << 64):
            with pytest.raises(InputError, match="whole number"):
                checkpointer.save(step)
        checkpointer.save(3)
        with pytest.raises(InputError, match=r"no checkpoint of step 4\. It has: 3"):
            checkpointer.restore(4)
    with pytest.raises(Error, match="closed"):
        checkpointer.save(4)


def end_without_closing(folder):
    state = counter()
    state["x"].fill_(1)
    Checkpointer(folder, state).save(1, lazy=True)


def test_the_last_save_survives_an_exception_and_a_missing_close(tmp_path):
    assert run_process(end_without_closing, tmp_path) == 0
    assert restored_step(tmp_path) == 1
    with pytest.raises(ZeroDivisionError), Checkpointer(tmp_path, counter()) as checkpointer:
        checkpointer.save(2)
        raise ZeroDivisionError
    assert steps_in(tmp_path) == [1, 2]


def die_while_saving(folder, calls):
    state, count = counter(), itertools.count(1)

    def fatal(function):
        def call(*arguments, **keywords):
            if next(count) == calls:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **keywords)

        return call

    with Checkpointer(folder, state, keep_last=1) as checkpointer:
        checkpointer.restore()
        for name in ("write", "replace", "link", "unlink"):
            setattr(os, name, fatal(getattr(os, name)))
        state["x"].fill_(2)
        checkpointer.save(2, lazy=True)
        if not calls:
            os.kill(os.getpid(), signal.SIGKILL)


def test_sigkill_before_each_change_to_the_store(tmp_path):
    """During the copy, then at each step of the marker, shard, manifest and deletion."""
    save_steps(tmp_path / "first", [1])
    found = []
    for calls in itertools.count():
        folder = shutil.copytree(tmp_path / "first", tmp_path / str(calls))
        status = run_process(die_while_saving, folder, calls)
        found.append(restored_step(folder))
        save_steps(folder, [3], keep_last=1)
        assert all("-s000000003" in name for name in files_in(folder))
        if status != -signal.SIGKILL:
            break
    assert status == 0
    assert found == sorted(found)
    assert found.count(1) > 5
    assert found.count(2) > 3


def test_retention_keeps_the_last_one_a_day_and_one_being_read(tmp_path):
    # The files are all of today, as they are in a copy.
    for step, day in {1: 1, 2: 1, 3: 2, 4: 2, 5: 2, 6: 3}.items():
        with mock.patch("time.time", return_value=float(day * DAY + step)):
            save_steps(tmp_path, [step], keep_last=9)
    for name in ("notes.txt", "manifests/mine.json", "shards/00/mine"):
        (tmp_path / name).write_text("not slurmft's")
    repository = Repository(str(tmp_path))
    with repository.reading(repository.find(3)[0]):
        repository.prune(1, keep_daily=True)
        assert steps_in(tmp_path) == [2, 3, 5, 6]
        assert restored_step(tmp_path, 3) == 3
    with repository.reading(repository.find(2)[0], linger=True):
        os.utime(next(tmp_path.glob("readers/*")), (DAY, DAY))  # Its reader died long ago.
    repository.prune(1, keep_daily=False)
    assert steps_in(tmp_path) == [6]
    repository.reconcile({}, known=())
    assert len(files_in(tmp_path)) == 3 + 3


def test_a_reader_that_loses_the_race_with_retention_takes_the_new_one(tmp_path, monkeypatch):
    def too_late(repository, id):
        monkeypatch.undo()
        save_steps(tmp_path, [2], keep_last=1)
        return repository.reading(id)

    save_steps(tmp_path, [1])
    monkeypatch.setattr(Repository, "reading", too_late)
    assert restored_step(tmp_path) == 2


IDS = st.builds(SnapshotId, st.integers(0, 2), st.integers(0, 6))


@given(
    st.dictionaries(IDS, st.floats(0, 4 * DAY)),
    st.integers(0, 3),
    st.booleans(),
    st.sets(IDS),
    st.sets(IDS),
)
def test_retention_spares_what_it_must(created_at, keep_last, keep_daily, protect, unusable):
    gone = set(retention.expired(created_at, keep_last, keep_daily, protect, unusable))
    usable = sorted(created_at.keys() - unusable)
    assert not gone & {*usable[-max(1, keep_last) :], *protect}
    days = {created_at[id] // DAY for id in usable}
    if keep_daily:
        assert {created_at[id] // DAY for id in usable if id not in gone} == days
    assert len(set(usable) - gone - protect) <= max(1, keep_last) + keep_daily * len(days)


def test_nothing_grows_over_1000_saves_and_nothing_is_left(tmp_path):
    def slots():
        return Path("/proc/self/maps").read_text().count("slurmft-slot")

    def heap_bytes_after(steps):
        for step in steps:
            checkpointer.save(step, lazy=True)
        checkpointer.wait()
        gc.collect()
        # pathlib interns names, and Python may move its whole table of those at any moment.
        sizes = sorted(trace.size for trace in tracemalloc.take_snapshot().traces)
        return sum(sizes[:-1] if sizes[-1] > 1 << 20 else sizes)

    gc.collect()
    before = slots(), threading.active_count()
    with Checkpointer(tmp_path, counter()) as checkpointer:
        tracemalloc.start()
        try:
            early, late = heap_bytes_after(range(50)), heap_bytes_after(range(50, 1050))
        finally:
            tracemalloc.stop()
        assert late - early < 200_000
        assert slots() == before[0] + 2
    assert (slots(), threading.active_count()) == before


def test_on_s3_through_an_outage_and_a_flipped_byte(tmp_path, monkeypatch):
    with Minio(tmp_path) as minio:
        for name, value in (minio.environment() | {"AWS_MAX_ATTEMPTS": "2"}).items():
            monkeypatch.setenv(name, value)
        uri, state = minio.uri("a run"), counter()
        save_steps(uri, [1, 2, 3], keep_last=2)
        with Checkpointer(uri, state, keep_last=2) as checkpointer:
            assert checkpointer.restore() == 3
            minio.stop()
            with pytest.raises(StoreError):
                checkpointer.save(4).wait()
            with pytest.raises(StoreError):  # Not "there are no checkpoints".
                checkpointer.restore()
            minio.start()
            state["x"].fill_(5)
            checkpointer.save(5, lazy=True)
        assert (steps_in(uri), restored_step(uri)) == ([3, 5], 5)

        client, key = minio.client(), f"a run/{keys.shard(SnapshotId(2, 5), 0)}"
        assert client.list_objects_v2(Bucket=BUCKET)["KeyCount"] == 2 * 3 + 1
        data = bytearray(client.get_object(Bucket=BUCKET, Key=key)["Body"].read())
        assert len(data) < state["x"].nbytes / 2
        data[20] ^= 1
        client.put_object(Bucket=BUCKET, Key=key, Body=bytes(data))
        assert restored_step(uri) == 3


def test_a_byte_damaged_in_any_one_download_condemns_nothing(tmp_path, monkeypatch):
    def restores():
        assert restored_step(uri) == 1

    def warm_starts():
        state = counter()
        restore(tmp_path / "new", state, warm_start=uri)
        assert state["x"].eq(1).all()

    def verifies():
        with Reader(Repository(uri), SnapshotId(1, 1)) as reader:
            assert not list(reader.damage())

    def spoil_the_end(request):  # The tail's read begins with bytes that it does not use.
        status, headers, body = request.forward()
        request.reply(status, headers, body[:-30] + bytes([body[-30] ^ 1]) + body[-29:])

    with Minio(tmp_path) as minio, proxy.Proxy(minio.port) as faulty:
        for name, value in minio.environment().items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("AWS_ENDPOINT_URL", faulty.endpoint)
        uri = minio.uri("run")
        save_steps(uri, [1], compression="none")
        for read in (restores, warm_starts, verifies):
            faulty.seen.clear()
            read()
            downloads = len(faulty.paths("range"))
            assert downloads >= 3  # The manifest, the tail and the tensors.
            for sound in range(downloads):
                faulty.fail("range", *[proxy.relay] * sound, spoil_the_end)
                read()
                assert not faulty.pending()


def test_one_kind_of_optimizer_does_not_restore_into_another(tmp_path):
    model = torch.nn.Linear(2, 2)
    with Checkpointer(tmp_path, {"m": model, "o": torch.optim.AdamW(model.parameters())}) as ckpt:
        ckpt.save(1)
    state = {"m": model, "o": torch.optim.SGD(model.parameters())}
    with Checkpointer(tmp_path, state) as ckpt, pytest.raises(Error, match="another kind"):
        ckpt.restore()
