"""Phases, milestones, forks, changes and evaluation, on real runs of the built-in trainer."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from slurmft.history.journal import read_record
from slurmft.history.rundir import RunDir
from tests.e2e.harness import RunView, cli
from tests.minio import BUCKET, Minio
from tests.support import REPO

SMALL = (
    *("parallel.dp=1", "cluster.spares=0", "model.dim=32", "model.dropout=0.1", "data.seq_len=16"),
    *("checkpoint.keep_last=1", "checkpoint.keep_daily=false", "train.global_batch=4"),
)
ONE_RANK = (*SMALL, "parallel.pp=1")


def ok(*arguments):
    status, out, error = cli(*arguments)
    assert status == 0, error
    return out.strip()


def launched(*arguments):
    """For a command that runs a whole launch, which takes over the signals of its process."""
    command = [sys.executable, "-m", "slurmft", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


def listed(where):
    return json.loads(ok("ckpt", "list", where, "--json"))


def pinned(where):
    return [row["step"] for row in listed(where) if row["pinned"]]


def test_three_phases_survive_kills_and_rollbacks_across_each_boundary(new_run, tmp_path):
    for name in ("a", "b", "c"):
        (tmp_path / f"{name}.txt").write_text(" ".join(f"{name}{n}" for n in range(400)))
    a, b, c = (json.dumps(str(tmp_path / f"{name}.txt")) for name in "abc")
    phases = (
        "{start_step=6, train.global_batch=8}",
        "{start_step=10, data.seq_len=32, train.global_batch=2}",  # fewer microbatches than stages
        f"{{start_step=14, data.paths=[{b}, {c}], data.weights=[1, 2], train.global_batch=4}}",
    )
    keys = (
        *(*SMALL, "parallel.stages_per_rank=2", "cluster.ranks_per_host=2", "train.steps=18"),
        *(f"data.paths=[{a}, {b}]", "data.weights=[3, 1]", f"phases=[{', '.join(phases)}]"),
        *(
            "data.validation_fraction=0.2",
            "train.validate_every_steps=9",
            "data.skip_batches=[[2,3]]",
        ),
        *("checkpoint.snapshot_every_steps=4", "checkpoint.durable_every_steps=4"),
    )
    unbroken = new_run(*keys, "checkpoint.keep_every_steps=4").start().finish()
    history, digest = unbroken.history(), unbroken.digest()
    assert unbroken.metrics("tokens") == [(n,) for n in [64] * 5 + [128] * 4 + [64] * 4 + [128] * 5]
    rows = [json.loads(line) for line in ok("metrics", unbroken.path).splitlines()]
    assert [row["step"] for row in rows if row.get("expected_shift")] == [6, 10, 14]
    assert {f"validation_loss/{name}.txt" for name in "abc"} <= rows[8].keys() & rows[17].keys()
    assert pinned(unbroken.path) == [4, 8, 12, 16, 18]

    ok("fork", unbroken.path, "--step", 4, "--to", fork := tmp_path / "the fork")
    shutil.rmtree(unbroken.path)
    ok("ckpt", "pin", f"{fork}@4")
    # Each kill takes the run back to the snapshot before a boundary.
    kills = [f"kill-worker:rank={step // 4 % 2},step={step}" for step in (7, 11, 15)]
    launched("restart", fork, f"faults={json.dumps(kills)}")
    view = RunView(fork)
    status = view.status()
    assert [incident["resumed_step"] for incident in status["incidents"]] == [4, 8, 12]
    assert (view.history(), view.digest(), status["notes"]) == (history[4:], digest, [])

    status, _, error = cli("restart", fork, "phases=[{start_step=17, data.seq_len=8}]")
    assert status == 2 and "a new one from step 17, which has been trained already" in error
    launched("restart", fork, "--from-step", 4)
    assert (view.history(), view.digest()) == (history[4:], digest)
    assert read_record(RunDir(fork)).parent.step == 4


def test_a_live_run_saves_evaluates_and_changes_and_then_repeats_the_change(new_run, tmp_path):
    gate, seen = tmp_path / "gate", tmp_path / "seen"
    script = 'until [ -e "$0" ]; do sleep 0.05; done; ls "$2" && echo "$3" >> "$1"; exit 3'
    command = json.dumps(["sh", "-c", script, str(gate), str(seen)])
    rare = ("checkpoint.snapshot_every_steps=100000", "checkpoint.durable_every_steps=100000")
    keys = ("train.steps=99999", "train.decay=constant", "numerics.on_spike=record", *rare)
    run = new_run(*ONE_RANK, *keys, f"checkpoint.on_written={command}").start()
    before = run.until_step(6)["step"]
    first, second = ok("save", run.path), ok("save", run.path)
    rows = listed(run.path)
    assert [row["uri"] for row in rows] == [first, second] and rows[0]["step"] > before
    assert rows[0]["held_by"] == ["checkpoint.on_written"]
    ok("ckpt", "pin", first)

    for key, words in [("model.dim=64", "model.dim was 32"), ("data.seq_len=8", "[[phases]]")]:
        status, _, error = cli("restart", run.path, key)
        assert status == 2 and words in error
    assert run.status()["generation"] == 1
    gate.touch()
    ok("restart", run.path, "train.lr=1e-3", "train.beta1=0.5", "train.micro_batch=1")
    step = run.status()["changes"][0]["step"]
    run.until_step(step + 3)
    ok("stop", run.path)
    status = run.finish().status()
    end, history, digest = status["step"], run.metrics("step", "lr", "loss"), run.digest()
    assert [lr for _, lr, _ in history[5:]] == [3e-3] * (step - 5) + [1e-3] * (end - step)
    assert status["goodput"]["seconds"]["lost_work"] == 0
    assert {rows[0]["step"], rows[1]["step"], step, end} == set(map(int, seen.read_text().split()))
    assert f"on_written ended with status 3, for step {end}" in json.dumps(status["notes"])
    assert not any(row["held_by"] for row in listed(run.path))

    launched("restart", run.path, "--from-step", rows[0]["step"], f"train.steps={end}")
    assert (run.metrics("step", "lr", "loss"), run.digest()) == (history, digest)


def test_a_pin_outlives_retention_on_s3_and_its_fork_outlives_the_parent(
    new_run, tmp_path, monkeypatch
):
    with Minio(tmp_path / "minio") as server:
        for name, value in server.environment().items():
            monkeypatch.setenv(name, value)
        uri, other = server.uri("parent"), server.uri("fork")
        run = new_run(*ONE_RANK, f"checkpoint.uri={uri}", "train.steps=5").start().finish()
        assert pinned(uri) == [5]
        run.start("train.steps=30").finish()
        assert [row["step"] for row in listed(uri)] == [5, 30]
        digest = run.digest()

        ok(
            "fork",
            run.path,
            "--step",
            5,
            "--to",
            fork := tmp_path / "fork",
            f"checkpoint.uri={other}",
        )
        client = server.client()
        for found in client.list_objects_v2(Bucket=BUCKET, Prefix="parent/")["Contents"]:
            client.delete_object(Bucket=BUCKET, Key=found["Key"])
        shutil.rmtree(run.path)
        launched("run", fork)
        assert RunView(fork).digest() == digest


def test_the_guides_commands_run(tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", (REPO / "docs/steering.md").read_text(), re.DOTALL)
    (tmp_path / "docs").symlink_to(REPO / "docs")
    shutil.copytree(REPO / "slurmft/train", tmp_path / "slurmft/train")
    script = f'slurmft() {{ "$PYTHON" -P -m slurmft "$@"; }}\n{"".join(blocks)}'
    done = subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", script],
        cwd=tmp_path,
        env=os.environ | {"PYTHON": sys.executable},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    main, anneal = (json.loads(line) for line in done.stdout.splitlines() if line.startswith("{"))
    assert (main["step"], anneal["step"], main["lr"]) == (40, 40, 3e-3)
    assert anneal["lr"] == pytest.approx(3e-4)
    assert {"validation_loss/web", "validation_loss/code"} <= main.keys() & anneal.keys()
    assert pinned(tmp_path / "runs/main") == [20, 40]
    assert list((tmp_path / "annealed").glob("*.safetensors"))
