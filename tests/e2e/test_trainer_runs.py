"""The built-in trainer under the real controller and agents, with processes really killed."""

import os
import shutil
import signal
from statistics import fmean

import pytest

from tests.e2e.harness import SCRIPTS, cli
from tests.runs import DROPOUT
from tests.support import public_data


@pytest.fixture
def unbroken(unbroken_demo):
    return unbroken_demo


def assert_same_training(run, unbroken):
    assert run.history() == unbroken.history()
    assert run.digest() == unbroken.digest()


def assert_loss_falls(run):
    losses = [loss for (loss,) in run.metrics("loss")]
    assert fmean(losses[-5:]) < 0.7 * losses[0]


def test_an_unbroken_run_learns_and_accounts_for_itself(unbroken):
    assert_loss_falls(unbroken)
    status = unbroken.status()
    assert (status["state"], status["step"], status["incidents"]) == ("completed", 60, [])
    assert status["checkpoints"][-1]["step"] == 60
    assert len(status["checkpoints"]) <= 3 + 2, "the last three, and one of each day"
    goodput = status["goodput"]
    assert sum(goodput["seconds"].values()) == pytest.approx(goodput["wall_seconds"])
    assert cli("ckpt", "verify", unbroken.path)[0] == 0
    assert "tokens/s" in unbroken.output()
    assert len(list((unbroken.path / "logs").glob("rank-*.log"))) == 4


def test_it_learns_public_text_in_one_process(new_run):
    text = public_data("text/tinyshakespeare.txt")
    run = new_run(f"data.paths={text}", "parallel.pp=1", "parallel.dp=1", "cluster.spares=0")
    assert_loss_falls(run.start().finish())


def test_three_workers_killed_from_outside_change_nothing(new_run, unbroken):
    run = new_run(*DROPOUT, "cluster.spares=0").start()
    step = 0
    for generation, rank in enumerate([1, 2, 0], 1):
        step = run.until_step(step + 4, generation)["step"]
        run.kill_worker(rank)
    run.finish()
    assert_same_training(run, unbroken)
    incidents = run.status()["incidents"]
    assert [(i["kind"], i["ranks"]) for i in incidents] == [("worker_exit", [r]) for r in (1, 2, 0)]
    for incident in incidents:
        assert incident["restored_from"] == ["memory"]
        assert incident["step"] + 1 - incident["resumed_step"] <= 2


def test_a_run_killed_whole_then_interrupted_resumes_exactly(new_run, unbroken):
    run = new_run(*DROPOUT, "cluster.spares=0").start()
    run.until(lambda s: s["checkpoints"] and s["step"] >= 13, "a checkpoint")
    status, _, error = cli(*run.arguments())
    assert (status, "is in use" in error) == (2, True)
    run.process.kill()
    run.finish(-signal.SIGKILL)
    assert run.status()["state"] == "failed"

    status, _, error = cli(*run.arguments("model.dim=128", "run.seed=5"))
    assert status == 2
    assert "model.dim was 64 and is now 128" in error and "run.seed was 0 and is now 5" in error

    run.start("train.steps=500", "health.hang_seconds=100").until(
        lambda s: s["state"] == "running" and s["step"] > s["incidents"][0]["resumed_step"],
        "a step",
    )
    for _ in range(2):
        os.killpg(run.process.pid, signal.SIGINT)
    status = run.finish().status()
    assert (status["state"], status["checkpoints"][-1]["step"]) == ("stopped", status["step"])
    assert [(i["kind"], i["restored_from"]) for i in status["incidents"]] == [
        ("run_killed", ["store"])
    ]
    assert_same_training(run.start().finish(), unbroken)


def test_a_3d_checkpoint_continues_in_other_layouts(new_run):
    common = ("cluster.spares=0", "checkpoint.durable_every_steps=3", "train.steps=6")
    source = new_run(*common, "parallel.tp=2", "cluster.ranks_per_host=4", "train.steps=3")
    digest = source.start().finish().digest()
    copies = []
    for layout in (("parallel.dp=4", "cluster.ranks_per_host=4"), ("parallel.dp=1",)):
        copies.append(new_run(*common, "parallel.pp=1", *layout))
        copy_checkpoints(source, copies[-1])
        # A warm start that trains on nothing yet shows the tensors as this layout holds them.
        assert resaved_digest(new_run, source, "parallel.pp=1", *layout) == digest
    expected = source.start("train.steps=6").finish().history()[3:]
    for copy in copies:
        history = copy.start().finish().history()
        assert [row[0] for row in history] == [4, 5, 6]
        for row, reference in zip(history, expected, strict=True):
            assert row == pytest.approx(reference, abs=1e-5)


def test_a_warm_start_names_the_layers_that_no_rank_has(new_run, unbroken):
    layout = ("parallel.pp=1", "cluster.ranks_per_host=2", "cluster.spares=0", "model.layers=1")
    run = new_run(*layout, f"checkpoint.warm_start={unbroken.path}").start().finish(1)
    assert "no rank has: model/" in run.output() and "layers.1." in run.output()
    assert run.status()["checkpoints"] == []


def copy_checkpoints(source, target):
    shutil.copytree(source.path / "checkpoints", target.path / "checkpoints")
    assert cli("ckpt", "release", target.path / "checkpoints")[0] == 0


def resaved_digest(new_run, source, *layout):
    script = [SCRIPTS / "resave.py"]
    warm = f"checkpoint.warm_start={source.path}"
    return new_run("cluster.spares=0", warm, *layout, script=script).start().finish().digest()
