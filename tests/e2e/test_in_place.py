"""Survivors keep their process and model, and the run still ends as the unbroken one does.

Now and then gloo overlooks a closed socket in mid-transfer, and that survivor is forked at its
deadline. So each test allows for a few more forks than its faults explain.
"""

import json
import re
from itertools import cycle, groupby, islice
from operator import itemgetter

from bench import drills as matrix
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
    lives = [list(life) for _, life in groupby(holdings, itemgetter("pid", "model"))]
    assert len(lives) <= 3
    early, late = (life := max(lives, key=len))[10:20], life[-10:]
    # The snapshots' slots are made as they are needed, and each has two descriptors.
    for what, slack in (("fd", 4), ("task", 0), ("bytes", 8 << 20)):
        assert min(held[what] for held in late) <= min(held[what] for held in early) + slack, what


def test_a_ddp_loop_mixes_survivors_with_new_processes_even_during_a_recovery(new_run, tmp_path):
    faults = ["backward", "connecting", "validation", "building", "updating", "restoring", "late"]
    run, _ = users_loop(new_run, tmp_path, "ddp", faults, ranks=3)
    late, other = processes(run, 0), processes(run, 1)
    assert late[6] != late[7], "it missed its deadline"
    # A rank that was still connecting at a fault may be late as well.
    assert len(set(other)) <= 5 and len(other) == 8


def test_a_loop_may_build_its_model_anew_and_is_forked_if_torch_lacks_a_name(new_run, tmp_path):
    run, _ = users_loop(new_run, tmp_path, "rebuilt", ["backward", "accumulating", "updating"])
    pids = processes(run, 0)
    assert len(set(pids[:3])) < 3 and pids[3] != pids[2]
    assert "TrainingState" in (run.path / "logs" / "rank-00000.log").read_text()


def test_the_trainer_recovers_in_place_from_each_phase_of_a_step(new_run, layout=THREE_AXES):
    faults = ["reading:1", "forward:2", "backward:1", "reducing:3", "updating:2", "validation:1"]
    keys = ("model.dropout=0.1", "train.steps=14", "train.validate_every_steps=1")
    keys += ("train.global_batch=8", "train.micro_batch=2", "data.seq_len=16")
    keys += ("health.leave_seconds=5", "health.hang_seconds=300")
    keys += ("train.validation_batches=1", "data.validation_fraction=0.2", *PATIENT, *layout)
    run = broken_and_unbroken(new_run, keys, [SCRIPTS / "dying_trainer.py"], faults)
    assert [i["ranks"] for i in run.status()["incidents"]] == [[int(f[-1])] for f in faults]
    lives = [processes(run, rank) for rank in range(4)]
    assert sum(len(set(pids)) - 1 for pids in lives) <= len(faults) + 4


def test_a_replicated_trainer_goes_through_every_fire_drill_in_place(new_run):
    faults = ["forward:1:hang", "backward:2", "restoring:0:host", "reducing:3:hang"]
    faults += ["building:1", "updating:0:hang"]
    drills = ["slow:rank=0,step=12,factor=4", "nan:rank=0,step=52", "spike:rank=1,step=58"]
    drills += ["flip:rank=1,step=71", "sdc:rank=3,step=77"]
    keys = ("parallel.pp=1", "parallel.dp=4", "parallel.dp_replicas=2", "model.dropout=0.1")
    keys += ("train.steps=80", "train.global_batch=8", "data.seq_len=32", *PATIENT)
    keys += ("numerics.compare_every_steps=4", "checkpoint.keep_last=9")
    hosts = ("cluster.ranks_per_host=2", "cluster.spares=3", "health.hang_seconds=5")
    script = [SCRIPTS / "dying_trainer.py", *faults]
    run = new_run(*keys, *hosts, f"faults={json.dumps(drills)}", script=script).start().finish()
    status = run.status()
    kinds = {"hang", "host_lost", "straggler", "nan", "loss_spike", "sdc"}
    assert kinds <= {incident["kind"] for incident in status["incidents"]}
    logs = "".join(log.read_text() for log in run.path.glob("logs/rank-*.log"))
    in_place = set(re.findall(r"generation (\d+), pid \d+, in place", logs))
    assert len(in_place) >= len(faults) + len(drills) - 3 and "cannot be kept" not in logs

    skips = f"data.skip_batches={json.dumps(status['skipped_batches'])}"
    unbroken = new_run(*keys, "cluster.ranks_per_host=4", skips).start().finish()
    assert (run.history(), run.digest()) == (unbroken.history(), unbroken.digest())


def test_each_fire_drill_in_a_phase_of_its_own_is_named_and_changes_nothing():
    """One of the six runs that between them put every drill in every phase."""
    passed, status = matrix.rotate(1, {})
    assert passed
    _, lost, _, slow, *_, flip, _ = status["incidents"]
    assert (lost["hosts"], lost["restored_from"]) == (["host2"], ["memory", "peer"])
    assert lost["step"] - lost["resumed_step"] <= 2
    assert (slow["hosts"], slow["resumed_step"]) == (["host0"], slow["step"])
    assert flip["hosts"] == ["host3"] and "one bit of rank 3's" in flip["evidence"]
    assert 60 <= flip["resumed_step"] <= 69
    assert [host["state"] for host in status["hosts"]] == ["cordoned"] * 4 + ["active"] * 4
