"""A user's own loop under `slurmft run`, held at chosen steps so that each fault is exact."""

import contextlib
import csv
import io
import json
import os
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from slurmft.checkpoint.shard import Tail
from slurmft.errors import CorruptError
from tests.checkpoint.support import listed
from tests.e2e.harness import SCRIPTS, cli
from tests.minio import Minio
from tests.runs import TWO_RANKS
from tests.support import wait_for


@pytest.fixture
def loop(new_run, tmp_path):
    def make(*overrides, hold=(), env=None):
        for step in hold:
            (tmp_path / f"hold-{step}").touch()
        return new_run(*TWO_RANKS, *overrides, script=[SCRIPTS / "loop.py", tmp_path], env=env)

    return make


@pytest.fixture
def unbroken(unbroken_loop):
    return unbroken_loop


def slots(agent_pid, rank, step):
    """The agent's memory that holds a rank's shard of a step, opened as files."""
    found = {}
    for path in Path(f"/proc/{agent_pid}/fd").iterdir():
        with contextlib.suppress(OSError, CorruptError):
            if f"memfd:slurmft-rank-{rank}" in os.readlink(path):
                data = path.read_bytes().rstrip(b"\0")
                if Tail.of(memoryview(data), "a slot").id.step == step:
                    found[path.stat().st_ino] = path
    return list(found.values())


def flip_a_byte(path):
    with open(path, "r+b") as file:
        first = file.read(1)
        file.seek(0)
        file.write(bytes([first[0] ^ 1]))


def test_a_flipped_byte_in_each_tier_falls_through_to_the_next(loop, unbroken, tmp_path):
    run = loop("checkpoint.durable_every_steps=5", hold=[4, 11, 21]).start()

    def damage_and_restart(step, peer=False, store=False):
        run.until(lambda s: s["state"] == "running" and s["step"] == step, f"step {step}")
        if step % 5 == 0:
            run.until(lambda s: step in [c["step"] for c in s["checkpoints"]], "the checkpoint")
        agents = [run.host_of(rank)["pid"] for rank in (0, 1)]
        copies = [wait_for(lambda a=agent: slots(a, 0, step), "a copy")[0] for agent in agents]
        for copy in copies[: 1 + peer]:
            flip_a_byte(copy)
        if store:
            flip_a_byte(next(run.path.glob(f"checkpoints/shards/00/*-s*0{step}/*")))
        generation = run.status()["generation"]
        run.kill_worker(1)
        status = run.until_step(0, generation + 1)
        (tmp_path / f"hold-{step + 1}").unlink()
        return status["incidents"][-1]

    incident = damage_and_restart(3)
    assert (incident["resumed_step"], incident["restored_from"]) == (3, ["memory", "peer"])
    incident = damage_and_restart(10, peer=True)
    assert (incident["resumed_step"], incident["restored_from"]) == (10, ["memory", "store"])
    incident = damage_and_restart(20, peer=True, store=True)
    assert (incident["kind"], incident["resumed_step"] < 20) == ("storage", True)
    run.finish()
    assert (run.history(), run.digest()) == (unbroken.history(), unbroken.digest())

    for shard in run.path.glob("checkpoints/shards/01/*/*"):
        flip_a_byte(shard)
    assert cli("ckpt", "verify", run.path)[0] == 1
    assert "will not start from scratch" in run.start().finish(1).output()
    assert run.history() == unbroken.history()


def test_s3_carries_the_run_through_an_outage_and_a_host_lost_with_its_peer(
    loop, unbroken, tmp_path, monkeypatch
):
    with Minio(tmp_path / "minio") as minio:
        for name, value in minio.environment().items():
            monkeypatch.setenv(name, value)
        uri = f"checkpoint.uri={minio.uri('run')}"
        run = loop(uri, "cluster.spares=2", "checkpoint.upload_timeout_seconds=8", hold=[5, 16, 18])
        run.start().until_step(4)
        minio.stop()
        (tmp_path / "hold-5").unlink()
        status = run.until(lambda s: s["incidents"] and s["step"] == 15, "an incident")
        assert (status["incidents"][0]["kind"], status["checkpoints"]) == ("storage", [])
        minio.start()
        status = run.until(lambda s: s["incidents"][0]["recovered_at"], "uploads to resume")
        assert status["checkpoints"][-1]["step"] == 15

        (tmp_path / "hold-16").unlink()
        run.until_step(17)
        agents = [run.host_of(rank)["pid"] for rank in (0, 1)]
        minio.stop()
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for agent in agents:
                os.kill(agent, number)
        log = run.path / "logs/rank-00000.log"
        wait_for(lambda: "waiting for the store" in log.read_text(), "the restore to wait")
        minio.start()
        assert run.until_step(0, generation=2)["generation"] == 2
        (tmp_path / "hold-18").unlink()
        incidents = run.finish().status()["incidents"]
        assert not any("has lost" in incident["summary"] for incident in incidents)
        (incident,) = (found for found in incidents if found["kind"] != "storage")
        assert (incident["hosts"], incident["restored_from"]) in (
            (["host0", "host1"], ["store"]),
            (["host1", "host0"], ["store"]),
        )
        assert (run.history(), run.digest()) == (unbroken.history(), unbroken.digest())


def test_a_script_that_always_crashes_ends_the_run_with_the_culprits_traceback(loop, tmp_path):
    (tmp_path / "crash-7").touch()
    run = loop("health.max_restarts=2").start().finish(1)
    output, status = run.output(), run.status()
    assert "rank 1 on host1 raised ZeroDivisionError" in output and 'loop.py", line' in output
    assert "gloo" not in output.lower() and "\x1b" not in output
    # One more if the first crash came before the other rank's snapshot of step 6.
    assert [incident["ranks"] for incident in status["incidents"]] in ([[1]] * 4, [[1]] * 5)
    assert (status["state"], status["checkpoints"][-1]["step"]) == ("failed", 6)


def test_a_hang_a_dead_zygote_and_a_stop_lose_nothing(loop, unbroken, tmp_path):
    run = loop("faults=hang:rank=1,step=3", "health.hang_seconds=6", hold=[8]).start()
    run.until_step(7, generation=2)
    worker = run.host_of(0)["workers"][0]["pid"]
    zygote = int(Path(f"/proc/{worker}/stat").read_text().rpartition(") ")[2].split()[1])
    os.kill(zygote, signal.SIGKILL)
    run.until_step(7, generation=3)

    lease = json.loads((run.path / "lease.json").read_text())
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="403"):
        direct.open(lease["url"] + "/agent")
    assert (run.path / "launch.json").stat().st_mode & 0o777 == 0o600

    with ThreadPoolExecutor() as pool:
        stopping = pool.submit(subprocess.run, [sys.executable, "-m", "slurmft", "stop", run.path])
        run.until(lambda s: "stopping" in s["reason"], "the stop to be heard")
        (tmp_path / "hold-8").unlink()
        assert stopping.result().returncode == 0
    status = run.finish().status()
    assert (status["state"], status["checkpoints"][-1]["step"]) == ("stopped", status["step"])
    assert [incident["kind"] for incident in status["incidents"]][:2] == ["hang", "worker_exit"]
    assert not (tmp_path / "finished").exists(), "code after the loop ran, though it was stopped"
    run.start().finish()
    assert (run.history(), run.digest()) == (unbroken.history(), unbroken.digest())


def test_a_script_saves_and_restores_for_itself(new_run):
    run = new_run(
        *TWO_RANKS,
        "cluster.ranks_per_host=2",
        "checkpoint.snapshot_every_steps=50",
        'faults=["kill-worker:rank=1,step=1"]',
        script=[SCRIPTS / "rewind.py"],
    )
    status = run.start().finish().status()
    assert run.metrics("step", "loss") == [(step, step) for step in range(1, 6)]
    assert [incident["resumed_step"] for incident in status["incidents"]] == [0]
    assert status["checkpoints"][-1]["step"] == 5
    assert listed(run.path / "checkpoints") == [
        (0,),
        (1,),
        (2,),
        (3,),
        (4, "abandoned", "tip"),
        (5, "pinned"),
    ]


def test_a_process_leaves_its_worker_and_enters_one_again(new_run):
    run = new_run(
        *TWO_RANKS,
        "cluster.ranks_per_host=2",
        "checkpoint.snapshot_every_steps=1",
        script=[SCRIPTS / "reenter.py"],
    )
    status = run.start().finish().status()
    assert run.metrics("loss") == [(total,) for total in (1, 3, 6, 10, 15, 21)]
    assert (status["incidents"], status["generation"]) == ([], 3)
    assert status["checkpoints"][-1]["step"] == 6
    assert (run.path / "logs/rank-00001.log").read_text().count(", pid ") == 1


def test_a_script_without_a_worker_gets_torchruns_variables_and_restarts(new_run, tmp_path):
    script = tmp_path / "plain.py"
    script.write_text(
        "import os, sys, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "total = torch.tensor(int(os.environ['LOCAL_RANK']) + 1)\n"
        "dist.all_reduce(total)\n"
        "print('sum', total.item(), sys.argv[1:])\n"
        "dist.destroy_process_group()\n"
        "sys.exit(3 * (os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'))\n"
    )
    run = new_run(*TWO_RANKS, "cluster.ranks_per_host=2", script=[script, "--a=b c", "--"])
    status = run.start().finish().status()
    assert "exited with status 3" in status["incidents"][0]["summary"]
    assert (status["state"], status["generation"]) == ("completed", 2)
    assert "sum 3 ['--a=b c', '--']" in (run.path / "logs" / "rank-00001.log").read_text()


def test_metrics_as_csv_keep_a_scripts_names_as_text(unbroken):
    rows = list(csv.DictReader(io.StringIO(cli("metrics", unbroken.path, "--csv")[1])))
    assert [(int(row["step"]), float(row["loss"])) for row in rows] == unbroken.metrics(
        "step", "loss"
    )
    assert rows[4]["'=odd, name"] == "5.0"
