"""Real runs whose numbers go wrong, held bit for bit against runs whose numbers did not."""

import csv
import json
import signal
import subprocess
import sys

import pytest

from tests.e2e.harness import SCRIPTS
from tests.runs import DROPOUT, TWO_RANKS


def assert_same_training(run, clean):
    assert (run.history(), run.digest()) == (clean.history(), clean.digest())


def cordoned(status):
    return [host["id"] for host in status["hosts"] if host["state"] == "cordoned"]


def test_a_nan_and_a_spike_equal_their_skip_list_though_the_rollback_is_killed(new_run):
    common = (*DROPOUT, "parallel.dp=1")
    run = new_run(*common, "faults=[nan:rank=0,step=8,spike:rank=1,step=35]").start()
    run.until(lambda s: "loss_spike" in [i["kind"] for i in s["incidents"]], "the spike")
    run.process.kill()
    status = run.finish(-signal.SIGKILL).start().finish().status()
    nan, spike, *others = status["incidents"]
    assert (nan["kind"], nan["skipped"], cordoned(status)) == ("nan", [[7, 1]], [])
    assert "also on other hardware" in nan["summary"] and "rank 0" in nan["evidence"]
    assert spike["resumed_step"] < 35 and [i["kind"] for i in others] == ["run_killed"]
    with (run.path / "logs" / "skipped-0.tsv").open() as file:
        listed = list(csv.DictReader(file, delimiter="\t"))
    assert {row["batch"] for row in listed} == {"7"}
    assert nan["skipped_samples"][0]["token_offset"] == int(listed[0]["token_offset"])

    skips = f"data.skip_batches={json.dumps(status['skipped_batches'])}"
    unguarded = ("numerics.audit=false", "numerics.compare_every_steps=0", "cluster.spares=0")
    assert_same_training(run, new_run(*common, *unguarded, skips).start().finish())


def test_a_nan_that_happens_once_skips_nothing(new_run, unbroken_loop, tmp_path):
    (tmp_path / "nan-12").touch()
    run = new_run(*TWO_RANKS, script=[SCRIPTS / "loop.py", tmp_path]).start().finish()
    (incident,) = run.status()["incidents"]
    assert (incident["kind"], incident["skipped"], incident["step"]) == ("nan", [], 11)
    assert_same_training(run, unbroken_loop)


def test_wrong_products_are_traced_to_their_host_on_each_stage_and_tensor_rank(new_run):
    layout = ("parallel.tp=2", "parallel.dp=1", "train.steps=14", "train.global_batch=4")
    clean = new_run(*layout, "cluster.spares=0", "cluster.ranks_per_host=4", "numerics.audit=false")
    faults = "faults=[sdc:rank=1,step=3,sdc:rank=2,step=12]"
    audits_alone = ("numerics.audit_every_steps=3", "numerics.self_test=false")
    run = new_run(*layout, faults, "cluster.spares=3", *audits_alone)
    (run.path / "faults").mkdir(parents=True)
    (run.path / "faults" / "sdc-host-host4").touch()  # the first spare is wrong from the start
    status = run.start().finish().status()
    *trained, spare = sorted((i["kind"], i["hosts"], i["ranks"]) for i in status["incidents"])
    assert trained == [("sdc", ["host1"], [1]), ("sdc", ["host2"], [2])]
    # It takes over rank 1 if its first audit ends after host1's. tests/control has the other order.
    assert spare in [("sdc", ["host4"], []), ("sdc", ["host4"], [1])]
    assert cordoned(status) == ["host1", "host2", "host4"]
    assert_same_training(run, clean.start().finish())


@pytest.mark.parametrize("leaving", ["lost", "cordoned"])
def test_a_wrong_host_that_leaves_before_its_turn_leaves_no_work_behind(
    new_run, unbroken_loop, tmp_path, leaving
):
    """The kernel test covers a host that is lost, and an audit one that is let go."""
    settings = (*TWO_RANKS, "cluster.spares=2", "numerics.audit_every_steps=1000")
    script = [SCRIPTS / "loop.py", tmp_path]
    if leaving == "lost":
        (tmp_path / "wrong-host1-8").touch()
        (tmp_path / "wrong-host2-1").touch()  # The first spare is wrong from its first step.
        faults = ("faults=kill-host:rank=1,step=9", "cluster.spares=3")
        run = new_run(*settings, *faults, script=script).start()
    else:
        (tmp_path / "hold-12").touch()
        faults = "faults=sdc:rank=1,step=8"
        run = new_run(*settings, faults, "numerics.self_test=false", script=script).start()
        run.until_step(11)
        with subprocess.Popen([sys.executable, "-m", "slurmft", "cordon", run.path, "host1"]):
            run.until(lambda status: "draining" in status["reason"], "the cordon to be heard")
            (tmp_path / "hold-12").unlink()
    first, *later = run.finish().status()["incidents"]
    assert (first["kind"], first["hosts"]) == ("sdc", ["host1"])
    if leaving == "lost":
        assert (first["resumed_step"] <= 7, later[0]["hosts"]) == (True, ["host2"])
        assert "differed from those that other chips got" in later[0]["evidence"]
    assert_same_training(run, unbroken_loop)


def test_a_flipped_bit_in_one_replica_is_traced_to_its_host(new_run, tmp_path):
    common = (*TWO_RANKS, "parallel.dp=3", "numerics.compare_every_steps=6")
    script = [SCRIPTS / "loop.py", tmp_path]
    run = new_run(*common, "faults=flip:rank=2,step=14", "cluster.spares=1", script=script)
    status = run.start().finish().status()
    assert [(i["kind"], i["ranks"]) for i in status["incidents"]] == [("sdc", [2])]
    assert cordoned(status) == ["host2"]
    clean = new_run(*common, "cluster.ranks_per_host=3", script=script)
    assert_same_training(run, clean.start().finish())
