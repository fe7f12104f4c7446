"""Survivors keep their process and model, and the run still ends as the unbroken one does."""

import json
import re
from itertools import cycle, islice

from tests.e2e.harness import SCRIPTS
from tests.runs import TWO_RANKS

IN_A_STEP = ["forward", "backward", "accumulating", "updating", "validation", "reporting"]
IN_A_RECOVERY = ["connecting", "building", "restoring"]
PATIENT = ("health.max_host_crashes=1000", "checkpoint.snapshot_every_steps=1", "cluster.spares=0")
THREE_AXES = ("parallel.tp=2", "parallel.pp=2", "parallel.dp=2", "cluster.ranks_per_host=8")


def processes(run, rank):
    """The rank's process in each generation."""
    log = next(run.path.glob(f"logs/rank-{rank:05}.log")).read_text()
    return re.findall(r"slurmft: generation \d+, pid (\d+)", log)


def broken_and_unbroken(new_run, keys, script, faults):
    unbroken = new_run(*keys, script=script).start().finish()
    run = new_run(*keys, script=[*script, *faults]).start().finish()
    assert run.history() == unbroken.history()
    assert run.digest() == unbroken.digest()
    return run


def users_loop(new_run, folder, kind, faults, ranks=2):
    script = [SCRIPTS / "reentrant.py", folder, kind, 2 * len(faults) + 4]
    keys = (f"parallel.dp={ranks}", f"cluster.ranks_per_host={ranks}", "health.leave_seconds=4")
    run = broken_and_unbroken(new_run, (*TWO_RANKS, *PATIENT, *keys), script, faults)
    _, *holdings = map(json.loads, (folder / "holdings").read_text().splitlines())
    return run, holdings


def test_a_hundred_recoveries_of_an_fsdp_loop_are_exact_and_leak_nothing(new_run, tmp_path):
    faults = list(islice(cycle(IN_A_STEP), 100))
    run, holdings = users_loop(new_run, tmp_path, "fsdp", faults)
    assert len(holdings) == len(set(processes(run, 1))) == 101
    assert len({(held["pid"], held["model"]) for held in holdings}) == 1
    early, late = holdings[10:30], holdings[-20:]
    # The snapshots' slots are made as they are needed, and each has two descriptors.
    for what, slack in (("fd", 4), ("task", 0), ("bytes", 8 << 20)):
        assert min(held[what] for held in late) <= min(held[what] for held in early) + slack, what


def test_a_ddp_loop_mixes_survivors_with_new_processes_even_during_a_recovery(new_run, tmp_path):
    faults = ["backward", "connecting", "validation", "building", "updating", "restoring", "late"]
    run, _ = users_loop(new_run, tmp_path, "ddp", faults, ranks=3)
    kept = processes(run, 0)
    assert kept[0] == kept[1] and kept[4] == kept[5] == kept[6], "rank 0 stays where it can"
    assert kept[6] != kept[7], "it missed its deadline"
    assert processes(run, 1)[6] == processes(run, 1)[7], "that costs no other rank its process"


def test_a_loop_may_build_its_model_anew(new_run, tmp_path):
    run, _ = users_loop(new_run, tmp_path, "rebuilt", ["backward", "accumulating"])
    assert len(set(processes(run, 0))) == 1


def test_the_trainer_recovers_in_place_from_each_phase_of_a_step(new_run, layout=THREE_AXES):
    faults = ["reading:1", "forward:2", "backward:1", "reducing:3", "updating:2", "validation:1"]
    keys = ("model.dropout=0.1", "train.steps=16", "train.validate_every_steps=1")
    keys += ("train.validation_batches=1", "data.validation_fraction=0.2", *PATIENT, *layout)
    run = broken_and_unbroken(new_run, keys, [SCRIPTS / "dying_trainer.py"], faults)
    assert [i["ranks"] for i in run.status()["incidents"]] == [[int(f[-1])] for f in faults]
    assert [len(set(processes(run, rank))) for rank in range(4)] == [1, 4, 3, 2]
