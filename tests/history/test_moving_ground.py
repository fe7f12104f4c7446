"""A run directory that is moved, replaced, damaged, or holds files of the user's."""

import contextlib
import json
import os
import shutil

import pytest

from slurmft.errors import CorruptError
from slurmft.history import lease
from slurmft.history.branches import last_step, recent_rows, surviving_rows
from slurmft.history.entries import Compared, RollbackChosen
from slurmft.history.journal import JournalWriter, read_record
from slurmft.history.metrics import MetricsWriter
from slurmft.history.requests import Inbox, Stop
from slurmft.history.rundir import RunDir
from slurmft.protocol.overrides import ScheduleOverrides
from slurmft.report.curves import Curves
from slurmft.report.export import state
from slurmft.system import files
from tests.e2e.harness import cli
from tests.e2e.test_stored_run import STORED


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    return RunDir(tmp_path / "run")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_no_writer_makes_a_moved_directory_again_and_all_go_on_once_it_is_back(run, tmp_path):
    held, metrics = lease.Lease(run), MetricsWriter(run)
    metrics.begin(1, 0)
    metrics.add({"step": 1})
    writers = (
        held.renew,
        held.advance,
        metrics.flush,
        lambda: Inbox(run).post(Stop()),
        lambda: state.save(state.path(run, "alerts"), state.State()),
    )
    run.path.rename(tmp_path / "moved")
    for write in writers:
        with files.no_retry(), pytest.MonkeyPatch.context() as patch, pytest.raises(OSError):
            patch.setattr(files, "MAX_OUTAGE_SECONDS", 0)
            write()
    assert not run.path.exists()
    (tmp_path / "moved").rename(run.path)
    for write in writers:
        write()
    metrics.close()
    assert held.is_held() and list(surviving_rows(run)) == [{"step": 1}]


@pytest.mark.parametrize("successor", ["a new run", "an older copy"])
def test_a_holder_leaves_alone_what_has_taken_its_directorys_place(run, tmp_path, successor):
    old = lease.Lease(run)
    shutil.copytree(run.path, tmp_path / "copy")
    if successor == "an older copy":
        old.advance()
    shutil.rmtree(run.path)
    if successor == "an older copy":
        (tmp_path / "copy").rename(run.path)
    else:
        run.path.mkdir()
        assert lease.Lease(run).epoch == old.epoch
    before = contents(run.path)
    for write in (old.renew, old.advance):
        with pytest.raises(lease.DisplacedError):
            write()
    old.release()
    assert contents(run.path) == before


def test_a_file_never_lands_in_a_folder_that_came_after_the_look(run, tmp_path):
    looks = []

    def look_and_swap():
        looks.append(True)
        if len(looks) == 2:
            run.path.rename(tmp_path / "moved")
            run.path.mkdir()
        return True

    with pytest.raises(FileNotFoundError):
        files.replace_file(run.summary_file, b"old", only_if=look_and_swap)
    assert not contents(run.path)


def test_a_writer_notices_an_older_copy_of_its_own_file(run):
    with contextlib.closing(JournalWriter(run, 1)) as journal:
        journal.append([Compared(0.0, 1)])
        older = run.journal_file(1).read_bytes()
        journal.append([Compared(0.0, 2)])
        files.replace_file(run.journal_file(1), older)
        with pytest.raises(CorruptError, match="cut short or replaced"):
            journal.append([Compared(0.0, 3)])
    assert run.journal_file(1).read_bytes() == older


def test_no_changed_byte_and_no_lost_or_repeated_line_changes_the_tables(run):
    with contextlib.closing(JournalWriter(run, 1)) as journal:
        skip = RollbackChosen(0.0, 17, False, ScheduleOverrides(((20, 3),)))
        journal.append([skip, Compared(1.0, 5), Compared(2.0, 8)])
    sound, record = run.journal_file(1).read_bytes(), read_record(run)
    for at in range(len(sound) - 1):
        for bit in (1, 4):
            run.journal_file(1).write_bytes(sound[:at] + bytes([sound[at] ^ bit]) + sound[at + 1 :])
            with contextlib.suppress(CorruptError):
                assert read_record(run) == record
    first, second, third = sound.splitlines(keepends=True)
    for lines in ([second, third], [first, third, second], [first, second, third, second]):
        run.journal_file(1).write_bytes(b"".join(lines))
        with pytest.raises(CorruptError, match="fails its checksum"):
            read_record(run)


def test_an_empty_lease_blocks_nothing_and_a_live_holder_is_still_found(tmp_path, monkeypatch):
    run = RunDir(shutil.copytree(STORED, tmp_path / "run"))
    run.lease_file.write_bytes(b"")
    assert json.loads(cli("status", run.path, "--json")[1])["state"] == "completed"
    monkeypatch.setattr(lease, "TERM_SECONDS", 0.1)
    held = lease.Lease(run)
    run.lease_file.write_bytes(b"")
    monkeypatch.setattr(lease, "TERM_SECONDS", 100)
    monkeypatch.setattr(lease.time, "sleep", lambda seconds: held.renew())
    with pytest.raises(lease.InputError, match="in use"):
        lease.Lease(run)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.toml", "lr = 3"),
        ("summary.json", "{}"),
        ("data-files.json", "[]"),
        ("run.json", '{"lr": 3}'),
        ("run.json", '{"version": 1}'),
        ("run.json", "[]"),
    ],
)
def test_a_users_own_file_is_never_overwritten(run, name, text):
    (run.path / name).write_text(text)
    before = contents(run.path)
    status, _, error = cli("run", "demo", f"run.dir={run.path}", "--", "-m", "script")
    assert (status, name in error, contents(run.path)) == (2, True, before)


@pytest.mark.parametrize(("umask", "mode"), [(0o077, 0o600), (0o022, 0o644), (0o002, 0o664)])
def test_a_replaced_file_follows_the_umask_and_not_its_folder(run, umask, mode):
    run.path.chmod(0o755)
    old = os.umask(umask)
    try:
        files.replace_file(run.config_file, b"")
        files.replace_file(run.launch_file, b"", private=True)
    finally:
        os.umask(old)
    assert [f.stat().st_mode & 0o777 for f in (run.config_file, run.launch_file)] == [mode, 0o600]


@pytest.mark.parametrize(
    "line", [b"\0\0\0", b"[]", b'{"step":5,"loss":"x"}', b'{"loss":1}', b"\xff", b"[" * 9999]
)
def test_readers_of_metrics_pass_over_a_damaged_line(run, line, caplog):
    rows = [b'{"step":%d,"loss":1.0,"step_time_ms":1.0}' % step for step in range(1, 10)]
    rows[4] = rows[8] = line
    run.metrics.mkdir()
    (run.metrics / "000001-from-0.jsonl").write_bytes(b"\n".join(rows) + b"\n")
    sound = [1, 2, 3, 4, 6, 7, 8]
    assert [row["step"] for row in surviving_rows(run)] == sound
    assert caplog.text.count("has a damaged line") == 2
    assert [row["step"] for row in recent_rows(run, 100)] == sound
    assert (last_step(run, 1), Curves(run).between(0, None, 100)["end"]) == (8, 8)


def test_a_changed_digit_does_not_move_the_step_that_a_new_controller_adopts(run):
    run.metrics.mkdir()
    (run.metrics / "000002-from-10.jsonl").write_text('{"step":11}\n{"step":12}\n{"step":93}\n')
    assert last_step(run, 2) == 12
