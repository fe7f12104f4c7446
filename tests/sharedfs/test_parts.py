"""The lease, requests, journal, status and store, across hosts that see one folder differently."""

import contextlib
import errno
import itertools
import os
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from slurmft.checkpoint.store import open_store
from slurmft.data.source import Source
from slurmft.data.stream import TokenStream
from slurmft.errors import CorruptError, InputError
from slurmft.history import lease, requests
from slurmft.history.branches import surviving_rows
from slurmft.history.entries import StateChanged
from slurmft.history.journal import JournalWriter, read_record
from slurmft.history.metrics import MetricsWriter
from slurmft.history.rundir import RunDir
from slurmft.launcher.slurm import deputy
from slurmft.report.curves import Curves
from slurmft.report.figures import read_figures
from slurmft.report.locate import find
from slurmft.system import files
from tests.e2e.harness import cli
from tests.e2e.test_stored_run import STORED
from tests.store.shards import MIB, floats, read, same, write
from tests.support import wait_for


@contextlib.contextmanager
def in_outage(host, caplog, *calls):
    """Starts the calls during an eviction, which ends once all are waiting. Gives their results."""
    with ThreadPoolExecutor(len(calls)) as pool:
        with host.evicted():
            caplog.clear()
            futures = [pool.submit(call) for call in calls]
            wait_for(lambda: caplog.text.count("waiting for the file") >= len(calls), "each call")
        yield [future.result() for future in futures]


def test_a_takeover_is_seen_at_once_by_hosts_that_remember_missing_names(mount, monkeypatch):
    monkeypatch.setattr(files, "MAX_OUTAGE_SECONDS", 0)  # Nobody may wait for a cache to expire.
    batch, other, agent = (RunDir(mount(bindfs=True).path / "run") for _ in range(3))
    assert lease.holder(agent) is None and not other.epochs()
    batch.path.mkdir()
    old = lease.Lease(batch)
    for run in (batch, agent):
        assert lease.is_held(run, 1, old.token) and not run.journal_file(2).exists()

    new = lease.Lease(other, expired_epoch=1)
    with contextlib.closing(JournalWriter(other, 2)) as journal:
        journal.append([StateChanged(0.0, "requeued", "the batch host was lost")])
    assert not batch.journal_file(2).exists(), "the mount does not cache names"
    assert not old.is_held() and lease.is_replaced(agent, 1) and new.is_held()
    old.release()
    with pytest.raises(InputError, match="in use"):
        old.advance()
    assert (lease.holder(agent).epoch, lease.holder(agent).released) == (2, False)
    assert read_record(agent).state == "requeued"


def test_a_store_shows_what_another_host_has_just_written(mount, monkeypatch):
    monkeypatch.setattr(files, "MAX_OUTAGE_SECONDS", 0)
    reader, writer = (open_store(str(mount(bindfs=True).path / "store")) for _ in range(2))
    for key in ("a/b/first", "a/b/second", "a/c/third"):  # The name that is cached differs.
        with pytest.raises(CorruptError, match="missing"):
            reader.get(key)
        writer.put(key, b"x")
        assert key in [entry.key for entry in reader.list()] and reader.get(key) == b"x"
        assert not reader.put(key, b"y", exclusive=True)


def test_readers_are_not_misled_by_cached_sizes(mount, server):
    near, far = RunDir(server), RunDir(mount(cache_attributes=True).path)
    held, metrics, curves = lease.Lease(near), MetricsWriter(near), Curves(far)
    metrics.begin(1, 0)
    with contextlib.closing(JournalWriter(near, 1)) as journal, contextlib.closing(metrics):
        for step in (1, 2, 3):
            held.url = "x" * step
            held.renew()
            journal.append([StateChanged(0.0, "running", str(step))])
            metrics.append({"step": step, "step_time_ms": 1.0})
            if step > 1:
                assert far.journal_file(1).stat().st_size < near.journal_file(1).stat().st_size
            assert (lease.holder(far).url, read_record(far).reason) == ("x" * step, str(step))
            assert curves.between(0, None, 10)["end"] == step
            for path in (far.lease_file, far.journal_file(1), *far.metrics.iterdir()):
                path.stat()  # This fills the cache.


@pytest.mark.parametrize("batch_host", ["dead", "stalled"])
def test_a_deputy_replaces_a_dead_holder_after_its_own_outage_but_no_stalled_one(
    mount, server, monkeypatch, batch_host
):
    near, host, looks = RunDir(server), mount(), itertools.count(1)
    shutil.copy(STORED / "launch.json", server)

    def sleep(signals, seconds):
        """Makes each look at the lease instant. This host is evicted from look 10 to look 40."""
        look = next(looks)
        if look == 10:
            outage.enter_context(host.evicted())
        elif look == 40:
            outage.close()
        elif look == 57:
            held.release()
        assert held.is_held()

    monkeypatch.setattr(deputy.signal, "sigtimedwait", sleep)
    monkeypatch.setattr(deputy, "fate", lambda *_: "running")
    monkeypatch.setattr(deputy.scheduler, "show_job", lambda *_, **__: {})
    with socket.create_server(("127.0.0.1", 0)) as port, contextlib.ExitStack() as outage:
        held = lease.Lease(near)
        held.url = f"http://127.0.0.1:{port.getsockname()[1]}"
        held.renew()
        if batch_host == "dead":
            port.close()
        taken = deputy.wait_for_lease(RunDir(host.path), SimpleNamespace(id="1", restarts=0), "")
    assert (taken and taken.epoch, next(looks)) == ((2, 56) if batch_host == "dead" else (None, 58))


def test_a_holder_that_was_replaced_during_its_outage_writes_nothing(mount, server, caplog):
    host = mount()
    old = lease.Lease(RunDir(host.path))
    with ThreadPoolExecutor() as pool, host.evicted():
        assert not lease.is_replaced(RunDir(host.path), 1)
        pool.submit(old.release)
        wait_for(lambda: "waiting for the file" in caplog.text, "the release to wait")
        lease.Lease(RunDir(server), expired_epoch=1)
    assert (lease.holder(RunDir(server)).epoch, old.is_held()) == (2, False)


def test_a_claim_that_worked_but_reported_an_error_is_not_taken_for_a_rival(tmp_path, monkeypatch):
    def touch_and_fail(path, exist_ok):
        monkeypatch.setattr(Path, "touch", touch)
        touch(path)
        raise OSError(errno.EIO, "the answer was lost")

    touch, held = Path.touch, lease.Lease(RunDir(tmp_path))
    monkeypatch.setattr(lease, "TERM_SECONDS", 0)
    monkeypatch.setattr(Path, "touch", touch_and_fail)
    held.advance()
    assert (held.epoch, held.is_held()) == (3, True)


def test_rows_that_an_eviction_dropped_are_written_again(mount, server):
    host = mount()
    writer = MetricsWriter(RunDir(host.path))
    writer.begin(1, 0)
    writer.append({"step": 1})
    with host.evicted(), files.no_retry():
        with pytest.raises(OSError):
            writer.append({"step": 2})
        assert not list(surviving_rows(RunDir(server))), "the eviction has dropped the first row"
        writer.begin(2, 2)
        with pytest.raises(OSError):
            writer.append({"step": 3})
    writer.close()
    assert [row["step"] for row in surviving_rows(RunDir(server))] == [1, 2, 3]


def test_readers_and_writers_wait_out_an_outage_or_say_that_it_lasts(
    mount, server, caplog, monkeypatch
):
    host, data = mount(), floats(MIB)
    run = RunDir(host.path / shutil.copytree(STORED, server / "run").name)
    store = open_store(str(host.path / "store"))
    write(store, "old", data)
    np.arange(1 << 20, dtype="<u4").tofile(server / "tokens")
    tokens = TokenStream([Source(str(host.path / "tokens"), 1 << 20, dtype="<u4")])
    tokens.read(0, 1)
    with store.open_blob("old") as blob:
        assert blob.view() is None  # On a mapping, the outage would be a SIGBUS.
        calls = (
            lambda: read_figures(find(str(run.path)))[0]["step"],
            lambda: same(blob.read(0, 100), data[:100]),
            lambda: tokens.read(900_000, 2).tolist(),
            lambda: write(store, "new", data),
        )
        with in_outage(host, caplog, *calls) as results:
            assert results[:3] == [6, True, [900_000, 900_001]]
    assert same(read(store, "new"), data)

    monkeypatch.setattr(files, "MAX_OUTAGE_SECONDS", 0)
    with host.evicted():
        status, _, error = cli("status", run.path)
    assert status == 1 and "Input/output error" in error and "damaged" not in error


def test_a_lease_that_is_replaced_under_its_reader_is_read_again(mount, server, monkeypatch):
    def open_and_renew(path):
        monkeypatch.setattr(files, "open_file", open_file)
        file = open_file(path)
        held.url = "renewed"
        held.renew()
        with pytest.raises(OSError, match="Stale file handle"):
            os.pread(file.fileno(), 1, 0)
        return file

    open_file, held = files.open_file, lease.Lease(RunDir(server))
    monkeypatch.setattr(files, "open_file", open_and_renew)
    assert lease.holder(RunDir(mount().path)).url == "renewed"


def test_a_launch_clears_abandoned_requests_but_none_that_is_awaited(mount):
    login, controller = (requests.Inbox(RunDir(mount().path)) for _ in range(2))
    assert controller.pending() == []
    login.post(requests.Cordon("abandoned"))
    login.post(requests.Restart(2))
    login.post(requests.Restart(3, job_id="6"))  # That job was cancelled in the queue.
    restart, stop = login.post(queued := requests.Restart(4, (), "7")), login.post(requests.Stop())
    controller.clear("7")
    assert login.take_answer(stop, requests.Stop()) is None
    assert controller.pending() == [(restart, queued), (stop, requests.Stop())]
    controller.answer(stop, True, "stopping")
    assert login.take_answer(stop, requests.Stop()) == (True, "stopping")


@pytest.mark.parametrize("skew_seconds", [-300, 300])
def test_status_tells_a_live_holder_from_a_dead_one_whatever_its_clock(
    tmp_path, monkeypatch, skew_seconds
):
    run, dead = RunDir(shutil.copytree(STORED, tmp_path / "run")), threading.Event()
    with contextlib.closing(JournalWriter(run, 1)) as journal:
        journal.append([StateChanged(0.0, "running", "")])

    def renew():
        state = lease.Holder(1, "far", 1, f"far/{skew_seconds}", time.time() + skew_seconds)
        files.replace_file(run.lease_file, msgspec.json.encode(state), sync=False)

    def keep_renewing():
        while not dead.wait(0.05):
            renew()

    renew()
    with ThreadPoolExecutor() as pool:
        pool.submit(keep_renewing)
        try:
            status, _ = read_figures(find(str(run.path)))
        finally:
            dead.set()
    assert (status["state"], status["controller"]["host"]) == ("running", "far")

    lease._clock_offsets.clear()  # as in another command
    renew()
    monkeypatch.setattr(lease, "WATCH_SECONDS", 0.2)
    assert read_figures(find(str(run.path)))[0]["controller"] is None
