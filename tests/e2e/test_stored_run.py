"""Stored run directories must open, whole, in every release. Never regenerate run-v1 or run-v2."""

import shutil
from pathlib import Path

import pytest

from slurmft import Config
from slurmft.control.hosts.placement import Allocation
from slurmft.history import requests
from slurmft.history.jobs import JobEntry, read_entry
from slurmft.history.lease import holder
from slurmft.history.rundir import RunDir, read_json
from slurmft.launcher.bad_hosts import BadHosts
from tests.e2e.harness import SCRIPTS, RunView, cli

STORED = Path(__file__).parent / "run-v1"
LOSSES = [0, 1, 3, 7, 12, 18, 25, 33]  # batch 3 was NaN, and was skipped


@pytest.fixture
def run(new_run):
    run = new_run("parallel.pp=1", "parallel.dp=1", script=[SCRIPTS / "count.py", 8])
    shutil.copytree(STORED, run.path)
    return run


@pytest.mark.parametrize("summary", [True, False])
def test_it_is_read_with_or_without_its_summary(run, summary, tmp_path):
    if not summary:
        (run.path / "summary.json").unlink()
    status = run.status()
    assert (status["state"], status["step"], status["skipped_batches"]) == (
        "completed",
        6,
        [[3, 1]],
    )
    assert [incident["kind"] for incident in status["incidents"]] == ["host_lost", "nan"]
    assert run.metrics("loss") == [(loss,) for loss in LOSSES[:6]]
    assert cli("ckpt", "verify", run.path)[0] == 0
    assert cli("dashboard", run.path, "--html", tmp_path / "page.html")[0] == 0
    config = Config.load(str(run.path / "config.toml"), f"run.dir={run.path}")
    assert list(BadHosts(config, real_hosts=False).current()) == ["host0"]


def test_it_resumes_where_it_has_been_moved_to(run):
    assert run.start().finish().metrics("loss") == [(loss,) for loss in LOSSES]


def test_format_2_is_read_and_has_checksums(tmp_path):
    stored = RunDir(shutil.copytree(STORED.with_name("run-v2"), tmp_path / "run"))
    for _ in ("with its summary", "without"):
        status = RunView(stored.path).status()
        assert (status["state"], status["skipped_batches"]) == ("completed", [[3, 1]])
        stored.summary_file.unlink(missing_ok=True)
    assert RunView(stored.path).metrics("loss") == [(loss,) for loss in LOSSES[:6]]
    assert (stored.id(), cli("ckpt", "verify", stored.path)[0]) == ("60f4e0ad8a2c7427", 0)
    journal = stored.journal_file(1)
    journal.write_bytes(journal.read_bytes().replace(b"[[3,1]]", b"[[4,1]]"))
    assert "fails its checksum" in cli("status", stored.path)[2]


@pytest.mark.parametrize("damaged", ["journal/000001.jsonl", "run.json"])
def test_checkpoints_can_be_read_from_a_damaged_directory(tmp_path, damaged):
    path = shutil.copytree(STORED.with_name("run-v2"), tmp_path / "run")
    sound = cli("ckpt", "digest", path)[1]
    (path / "summary.json").unlink()
    (path / damaged).write_text("damaged\n")
    assert cli("status", path)[0] != 0
    assert cli("ckpt", "digest", path / "checkpoints")[:2] == (0, sound)


def test_a_jobs_entry_is_read(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (tmp_path / "slurmft" / "jobs").mkdir(parents=True)
    stored = (
        '{"version":1,"run_dir":"/r","error":"","user_excluded":["n6"],"options":["--nodes=3"]}'
    )
    (tmp_path / "slurmft" / "jobs" / "7.json").write_text(stored)
    assert read_entry("7") == JobEntry(run_dir="/r", user_excluded=["n6"], options=["--nodes=3"])


def test_the_files_of_its_last_launch_are_read():
    """`restart` and `cordon` read them before a new launch writes them again."""
    stored = RunDir(STORED)
    assert (stored.launch().script, stored.launch().cwd) == (["count.py", "6"], "/runs")
    assert list(read_json(stored.allocation_file, Allocation).domains) == ["host0", "host1"]
    assert holder(stored).released


def test_a_restart_that_waits_for_the_next_launch_is_read(tmp_path):
    (run := RunDir(tmp_path)).requests.mkdir()
    (run.requests / "1-0.request").write_text('{"type":"Restart","from_step":4,"skips":[[5,2]]}')
    assert requests.Inbox(run).pending() == [("1-0", requests.Restart(4, ((5, 2),)))]
