"""Real processes that hang, slow down or fail their checks."""

import json
import os
import signal

import pytest

from bench.hangs import hangs as freeze_again_and_again
from tests.e2e.harness import SCRIPTS, cli
from tests.runs import DROPOUT, TWO_RANKS

SAYINGS = {"stop": "is stopped", "gil": "holds the GIL", "read": "stuck outside communication"}


def test_each_kind_of_hang_names_its_rank_on_either_stage(new_run, unbroken_demo, tmp_path):
    hangs = [
        (kind, rank)
        for kind, first in zip(SAYINGS, (0, 2, 0), strict=True)
        for rank in (first, first + 1)
    ]
    for number, (kind, rank) in enumerate(hangs, 1):
        (tmp_path / f"{kind}-{rank}-{3 * number}").touch()
    health = ("health.hang_seconds=5", "health.host_silence_seconds=4", "health.max_host_crashes=9")
    script = [SCRIPTS / "hanging_trainer.py", tmp_path]
    run = new_run(*DROPOUT, *health, "cluster.spares=2", script=script).start()
    step = 20
    for generation, rank in ((7, 2), (8, 1)):
        step = run.until_step(step + 2, generation)["step"]
        os.kill(run.host_of(rank)["pid"], signal.SIGSTOP)
    incidents = run.finish().status()["incidents"]

    assert [i["ranks"] for i in incidents] == [[rank] for _, rank in hangs] + [[2], [1]]
    assert [i["kind"] for i in incidents] == ["hang"] * 6 + ["host_lost"] * 2
    for generation, ((kind, _), incident) in enumerate(zip(hangs, incidents, strict=False), 1):
        assert SAYINGS[kind] in incident["summary"] and "faulty_read" in incident["evidence"]
        saved = run.path / "logs" / f"hang-{generation}"
        assert ["loop.py" in f.read_text() for f in saved.glob("*.stacks.txt")] == [True] * 4
        assert any(json.loads(f.read_text())["gloo"] for f in saved.glob("*.flight.json"))
    phases = ["detect", "stop", "fork", "rendezvous", "build", "restore", "first_step"]
    assert [name for name in incidents[0]["phases"] if name != "rendezvous"] == [
        p for p in phases if p != "rendezvous"
    ]
    assert (run.history(), run.digest()) == (unbroken_demo.history(), unbroken_demo.digest())


def test_a_failed_check_a_drill_and_an_operator_each_move_the_run_on(
    new_run, unbroken_loop, tmp_path
):
    for step in (5, 12, 20, 26):
        (tmp_path / f"hold-{step}").touch()
    check = f"hardware.check_command=! cat {tmp_path}/broken-$SLURMFT_HOST"
    options = (
        check,
        "hardware.check_every_seconds=0.2",
        "run.allow_inject=true",
        "cluster.spares=1",
    )
    run = new_run(*TWO_RANKS, *options, script=[SCRIPTS / "loop.py", tmp_path]).start()

    run.until_step(4)
    (tmp_path / "broken-host0").write_text("fan 3 has stopped")
    run.until(lambda status: "draining a host: host0" in status["reason"], "the check to fail")
    (tmp_path / "hold-5").unlink()
    (incident,) = run.until_step(11, generation=2)["incidents"]
    assert (incident["kind"], "fan 3" in incident["evidence"]) == ("hardware", True)

    (tmp_path / "broken-host0").unlink()
    assert cli("cordon", run.path, "host1")[0] == 2, "no spare is left"
    assert cli("uncordon", run.path, "HOST0")[0] == 0
    assert cli("inject", run.path, "kill-host:rank=9,step=1")[0] == 2
    assert cli("inject", run.path, "kill-host:rank=1,step=14")[0] == 0
    (tmp_path / "hold-12").unlink()
    run.until_step(19, generation=3)
    assert run.host_of(1)["id"] == "host0"

    controller = run.status()["controller"]["pid"]
    os.kill(controller, signal.SIGSTOP)  # so that steps are done and their reports are lost
    (tmp_path / "hold-20").unlink()
    run.until(lambda _: (tmp_path / "at-26").exists(), "training to go on with no controller")
    os.kill(controller, signal.SIGKILL)
    run.until_step(25)
    assert cli("restart", run.path, "--from-step", "10")[0] == 0
    (tmp_path / "hold-26").unlink()
    kinds = [incident["kind"] for incident in run.finish().status()["incidents"]]
    assert kinds == ["hardware", "host_lost", "controller", "operator"]
    assert (run.history(), run.digest()) == (unbroken_loop.history(), unbroken_loop.digest())


def test_with_no_spare_a_run_may_shrink_and_keep_its_batches(new_run):
    common = ("parallel.pp=1", "cluster.spares=0", "train.steps=8")
    reference = new_run(*common, "parallel.dp=1").start()
    run = new_run(*common, "cluster.min_dp=1", "faults=kill-host:rank=0,step=5").start().finish()
    assert [host["state"] for host in run.status()["hosts"]] == ["active", "cordoned"]
    for row, expected in zip(run.history(), reference.finish().history(), strict=True):
        assert row == pytest.approx(expected, abs=1e-5)


def test_a_worker_frozen_at_any_moment_is_named_and_nobody_else_is_harmed(tmp_path):
    frozen = list(freeze_again_and_again(tmp_path, count=3, hang_seconds=3, trainer=False, seed=0))
    assert [hang.is_right for hang in frozen] == [True] * 3, frozen


def test_a_bug_on_every_rank_is_tried_once_more_and_held_against_no_host(new_run, tmp_path):
    (script := tmp_path / "bug.py").write_text(
        "import torch, slurmft, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "with slurmft.Worker({'x': torch.zeros(1)}) as worker:\n"
        "    for step in worker.steps(9):\n"
        "        dist.barrier()\n"
        "        assert step < 5, f'rank {dist.get_rank()} has a bug'\n"
    )
    status = new_run(*TWO_RANKS, "cluster.spares=1", script=[script]).start().finish(1).status()
    assert "2 ranks raised AssertionError" in status["reason"] and status["generation"] == 2
    assert [host["error_counts"] for host in status["hosts"]] == [{}] * 3
