"""Real runs whose store is shared, pinned, taken away or taken over."""

import subprocess
import sys

import torch

from slurmft import Checkpointer
from slurmft.checkpoint.repository import Repository
from tests.checkpoint.support import listed, steps_in
from tests.e2e.harness import SCRIPTS, cli
from tests.support import wait_for

ONE_RANK = (
    *("parallel.pp=1", "parallel.dp=1", "cluster.spares=0", "health.hang_seconds=300"),
    *("checkpoint.durable_every_steps=1000", "checkpoint.keep_daily=false", "numerics.audit=false"),
)


def gated(new_run, folder, steps, saves, waits, *settings):
    for step in waits:
        (folder / f"wait-{step}").touch()
    return new_run(*ONE_RANK, *settings, script=[SCRIPTS / "gated.py", folder, steps, *saves])


def total_in(uri, step=None):
    with Checkpointer(uri, state := {"total": torch.zeros(2)}) as checkpointer:
        checkpointer.restore(step)
    return state["total"][0].item()


def test_a_live_run_keeps_its_store_its_pins_and_its_saves_through_an_unmount(new_run, tmp_path):
    store = tmp_path / "mount" / "store"
    settings = (f"checkpoint.uri={store}", "checkpoint.keep_last=8")
    run = gated(new_run, tmp_path, 14, range(1, 14), [4], *settings).start()
    run.until(lambda status: len(status["checkpoints"]) == 3, "three saves")
    assert cli("ckpt", "pin", run.path, "--step", 1)[0] == 0
    assert cli("ckpt", "remove", store, "--step", 2)[0] == 0
    status, _, error = cli(*gated(new_run, tmp_path, 14, [], [], *settings).arguments())
    assert status == 2 and str(run.path) in error

    store.parent.rename(tmp_path / "away")
    (tmp_path / "wait-4").unlink()
    run.until(lambda status: status["incidents"], "the incident")
    assert not store.parent.exists()
    (tmp_path / "away").rename(store.parent)
    (incident,) = run.finish().status()["incidents"]
    assert incident["kind"] == "storage" and "unmounted" in incident["summary"]
    assert listed(store) == [(1, "pinned"), *((step,) for step in range(7, 14)), (14, "pinned")]
    assert [total_in(store, step) for step in (1, 7, 8, 13)] == [1, 7, 8, 13]


def test_an_emptied_store_is_made_again_only_on_request_and_a_release_ends_the_run(
    new_run, tmp_path
):
    run = gated(new_run, tmp_path, 9, [1, 3, 5], [2, 4, 6]).start()
    store = run.path / "checkpoints"
    run.until(lambda status: status["checkpoints"], "a save")
    assert cli("ckpt", "recreate", run.path)[0] == 2
    store.rename(tmp_path / "lost")
    (tmp_path / "wait-2").unlink()
    run.until(lambda status: status["incidents"], "the incident")
    assert not store.exists()
    assert cli("ckpt", "recreate", run.path)[0] == 0
    lost = "the store has lost the checkpoint of step 1"
    run.until(lambda s: lost in [i["summary"] for i in s["incidents"]], "the loss to be found")
    wait_for(lambda: steps_in(store) == [3], "the save that waited", 100)

    assert cli("ckpt", "release", store)[0] == 0
    (tmp_path / "wait-4").unlink()
    assert "taken over" in run.finish(1).output()
    assert steps_in(store) == [3]
    heir = gated(new_run, tmp_path, 4, [], [], f"checkpoint.uri={store}").start().finish()
    assert heir.metrics("step", "total") == [(4, 4)]
    status, _, error = cli(*run.arguments())
    assert status == 2 and str(heir.path) in error


def test_a_warm_start_holds_its_origin_and_goes_back_to_it(new_run, tmp_path):
    def write_source(total):
        with Checkpointer(source, {"total": torch.full((2,), 100.0 * total)}, keep_last=1) as other:
            other.save(total)
        Repository(str(source)).prune(1, keep_daily=False)

    source = tmp_path / "source"
    write_source(1)
    run = gated(new_run, tmp_path, 4, [2], [3], f"checkpoint.warm_start={source}").start()
    run.until(lambda status: status["checkpoints"], "a save")
    write_source(2)
    assert listed(source) == [(1, "held_by"), (2,)]
    (tmp_path / "wait-3").unlink()
    run.finish()
    assert listed(source) == [(1,), (2,)]

    restart = [sys.executable, "-m", "slurmft", "restart", run.path, "--from-step", "0"]
    subprocess.run(restart, check=True, capture_output=True, timeout=300)
    assert run.metrics("total") == [(101,), (102,), (103,), (104,)]
    assert (4, "pinned", "abandoned", "tip") in listed(run.path / "checkpoints")
    write_source(3)
    status, _, error = cli("restart", run.path, "--from-step", 0)
    assert status == 2 and "is no longer in" in error
    assert total_in(run.path / "checkpoints") == 104
