"""Whole runs whose directory fills up, moves, is replaced, or gets an older journal back."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.e2e.harness import SCRIPTS, Run, RunView
from tests.runs import TWO_RANKS
from tests.support import require, wait_for

ONE_RANK = (
    *TWO_RANKS,
    "parallel.dp=1",
    "checkpoint.snapshot_every_steps=1",
    "checkpoint.durable_every_steps=4",
)
SUMS = [(total,) for total in itertools.accumulate(range(12))]


class Steered(Run):
    def __init__(self, path, folder, *overrides, hold=()):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        super().__init__(path, *ONE_RANK, *overrides, script=[SCRIPTS / "chatty.py", folder])
        self._log = folder / "output"
        for step in hold:
            (folder / f"hold-{step}").touch()

    def go_on(self, step, to=None):
        (self.folder / f"hold-{step}").unlink()
        if to:
            wait_for((self.folder / f"at-{to}").exists, f"step {to}")

    def command(self, *arguments, **options):
        command = [sys.executable, "-m", "slurmft", *map(str, arguments)]
        self.process = subprocess.Popen(command, env=self._env, start_new_session=True, **options)
        return self.process


@pytest.fixture
def steered(tmp_path):
    numbers = itertools.count()
    with contextlib.ExitStack() as runs:

        def make(path, *overrides, **options):
            run = Steered(path, tmp_path / f"steer{next(numbers)}", *overrides, **options)
            return runs.enter_context(contextlib.closing(run))

        yield make


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk])
    require(mounted.returncode == 0, "the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@contextlib.contextmanager
def full(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))
    yield
    (disk / "filler").unlink()


def test_a_full_disk_and_a_reader_that_has_stopped_cost_nothing(steered, small_disk, tmp_path):
    store = f"checkpoint.uri={tmp_path / 'store'}"
    run = steered(small_disk / "run", store, "run.log_megabytes=1", hold=(3, 5, 10, 12))
    (run.folder / "flood-2").touch()
    run.path.mkdir(0o755)
    run._log.touch()
    launcher = run.command(
        *run.arguments(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, umask=0o077
    )
    with launcher.stdout:  # The flood fills this pipe, and nobody ever reads it.
        worker = run.until_step(2)["hosts"][0]["workers"][0]["pid"]

        # Steps, a checkpoint and a restart all go on while nothing can be written.
        with full(small_disk):
            run.go_on(3, to=5)
            wait_for(lambda: list(tmp_path.glob("store/manifests/*4.json")), "a checkpoint")
            os.kill(worker, signal.SIGKILL)
            run.go_on(5, to=10)
        controller = run.until_step(9, generation=2)["controller"]["pid"]

        # The next controller meets a damaged row.
        rows = max((run.path / "metrics").glob("0*"))
        wait_for(lambda: b'"step":9,' in rows.read_bytes(), "the rows to be written")
        with rows.open("ab") as file:
            file.write(b"\0\0\0\n")
        os.kill(controller, signal.SIGKILL)
        run.go_on(10, to=12)
        agent = Path("/proc", str(run.until_step(11)["hosts"][0]["pid"]))

        # The run fails while that cannot be recorded, and the launcher still says so.
        with full(small_disk):
            (run.folder / "bug-12").touch()
            run.go_on(12)
            wait_for(lambda: not agent.exists(), "the agent to be dismissed")
        run.finish(expect=1)

    status = run.status()
    assert (status["state"], run.metrics("loss")) == ("failed", SUMS[:11])
    assert [i["kind"] for i in status["incidents"]] == ["worker_exit", "controller", "worker_exit"]
    log, older = (run.path / "logs" / f"rank-00000.log{end}" for end in ("", ".1"))
    assert max(log.stat().st_size, older.stat().st_size) < 1.1 * 2**20
    text = older.read_text() + log.read_text()
    for way, step in itertools.product(("python", "descriptor", "child"), range(3, 12)):
        assert f"{way} {step}" in text
    assert not [path for path in run.path.rglob("*") if path.stat().st_mode & 0o077]


def test_a_run_outlasts_a_short_move_and_never_touches_its_successor(steered, tmp_path):
    path, moved = tmp_path / "run", tmp_path / "moved"
    alert = f'alerts.command=["tee", "-a", "{(pages := tmp_path / "pages")}"]'
    old = steered(path, alert, hold=(3, 7, 10)).start()
    old.until_step(2)
    path.rename(moved)
    old.go_on(3, to=7)
    assert not path.exists()
    moved.rename(path)
    old.until(lambda status: status["step"] == 6 and status["checkpoints"], "it to catch up")

    # Moved for good, with steps still to do: the launch fails, and the path stays empty.
    path.rename(moved)
    old.go_on(7, to=10)
    old.go_on(10)
    assert "was moved, deleted or unmounted" in old.finish(expect=1).output()
    assert not path.exists()
    assert pages.read_text().count("[page]") == pages.read_text().count("was moved, deleted") == 1

    # It resumes where it is. There it is deleted while frozen, and a new run takes its place.
    again = steered(moved, hold=(10,)).start()
    again.until_step(9)
    assert again.metrics("loss") == SUMS[:9]
    os.killpg(again.process.pid, signal.SIGSTOP)
    shutil.rmtree(moved)
    new = steered(moved, hold=(2,)).start()
    new.until_step(1)
    os.killpg(again.process.pid, signal.SIGCONT)
    again.go_on(10)
    assert "was deleted or replaced" in again.finish(expect=1).output()
    assert pages.read_text().count("[page]") == 2 and "deleted or replaced" in pages.read_text()
    new.go_on(2)
    status = new.finish().status()
    assert (status["generation"], status["incidents"], new.metrics("loss")) == (1, [], SUMS)
    assert not list(moved.glob("checkpoints/*/g000002*"))


def test_neither_an_interrupted_restart_nor_an_older_journal_changes_the_run(steered, tmp_path):
    run = steered(tmp_path / "run", hold=(5,)).start()
    run.until(lambda s: 4 in [c["step"] for c in s["checkpoints"]], "step 4")
    shutil.copytree(run.path / "journal", tmp_path / "older")
    restart = [sys.executable, "-m", "slurmft", "restart", run.path, "--from-step", "4"]
    subprocess.run([*restart, "--skip", "4-5"], check=True)
    run.go_on(5)
    skipping = [(total,) for total in itertools.accumulate([0, 1, 2, 3, *range(6, 14)])]
    assert run.finish().metrics("loss") == skipping

    (run.path / "summary.json").unlink()
    shutil.rmtree(run.path / "journal")
    shutil.copytree(tmp_path / "older", run.path / "journal")
    view = RunView(run.path)
    assert view.status()["skipped_batches"] == []

    # This restart is killed once it is in the journal, and before any worker can go back.
    (tmp_path / "slow").mkdir()
    (tmp_path / "slow" / "torch.py").write_text("import time; time.sleep(600)")
    path = f"{tmp_path / 'slow'}:{os.environ.get('PYTHONPATH', '')}"
    sound, run._env = run._env, run._env | {"PYTHONPATH": path}
    run.command(*restart[3:], "--skip", "7")
    wait_for(lambda: view.status()["skipped_batches"] == [[4, 2], [7, 1]], "the rewind")
    run.close()
    run._env = sound
    status = run.start().finish().status()
    assert (status["skipped_batches"], status["reason"]) == ([[4, 2]], "every worker has finished")
    assert run.metrics("loss") == skipping
    assert "running: from step 12" in run.output() and "is withdrawn" in run.output()
