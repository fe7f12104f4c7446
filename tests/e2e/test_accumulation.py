"""A loop whose steps are microbatches resumes only from those that end in an update."""

import signal

import pytest

from tests.e2e.harness import SCRIPTS
from tests.runs import TWO_RANKS


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_kill_and_a_stop_amid_an_accumulation_lose_no_gradient(new_run, tmp_path, kind):
    hold = tmp_path / "hold"
    keys = (*TWO_RANKS, "checkpoint.snapshot_every_steps=1", "numerics.audit=false")
    script = [SCRIPTS / "accumulate.py", kind, hold]
    unbroken = new_run(*keys, script=script).start().finish()

    hold.touch()
    run = new_run(*keys, script=script).start("faults=kill-worker:rank=1,step=6")
    assert run.until_step(9)["incidents"][0]["resumed_step"] in (0, 3)
    run.process.send_signal(signal.SIGINT)
    run.until(lambda status: "stopping" in status["reason"], "the stop")
    hold.unlink()
    assert run.finish().status()["checkpoints"][-1]["step"] % 3 == 0
    run.start().finish()
    assert (run.history(), run.digest()) == (unbroken.history(), unbroken.digest())
