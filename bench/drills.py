"""Every fire drill in every phase of a step, and during a recovery, on the in-place path.

Each run has all eight drills, and moves each to the next phase, so six runs cover every pair. A
run must name each culprit, keep survivors' processes, and end as the unbroken run with its skips.
"""

import argparse
import json
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent))  # A test imports this file too.

from gpu_runs import Run, cli, expect, print_incidents, running

from slurmft.config.faults import Fault, parse_fault

RANK_SCRIPT = str(Path(__file__).resolve().with_name("drills_rank.py"))
PHASES = ("data", "forward", "backward", "optimizer", "snapshot", "recovery")
# The straggler detector needs 24 steps of one generation, and the spike detector a baseline.
INCIDENTS = {
    "kill-worker:rank=1,step=3": "worker_exit",
    "kill-host:rank=2,step=6": "host_lost",
    "hang:rank=3,step=10": "hang",
    "slow:rank=0,step=13,factor=4": "straggler",
    "nan:rank=2,step=52": "nan",
    "spike:rank=1,step=58": "loss_spike",
    "flip:rank=3,step=71": "sdc",
    "sdc:rank=1,step=77": "sdc",
}
MODEL = ["model.dropout=0.1", "train.steps=80", "train.global_batch=8", "data.seq_len=32"]
UNDER_FAULTS = [
    *("cluster.spares=4", "checkpoint.keep_last=9", "health.max_host_crashes=9"),
    *("health.hang_seconds=10", "health.leave_seconds=5"),
    f"faults={json.dumps(list(INCIDENTS))}",
]
Ending = tuple[list[tuple[float, float]], str]


def phases_of(rotation: int) -> dict[Fault, str]:
    faults = enumerate(map(parse_fault, INCIDENTS), rotation)
    return {fault: PHASES[number % len(PHASES)] for number, fault in faults}


def ending_of(run: Run) -> Ending:
    history = [(row["loss"], row["grad_norm"]) for row in run.metrics()]
    return history, cli("ckpt", "digest", run.path).splitlines()[-1]


def names_each_fault(incidents: list[dict[str, Any]], phases: dict[Fault, str]) -> bool:
    """A fault that comes during a recovery may share the incident of the kill that began it."""
    found, passed = [(incident["kind"], incident["ranks"]) for incident in incidents], True
    for (fault, phase), kind in zip(phases.items(), INCIDENTS.values(), strict=True):
        if phase == "recovery" and found[:1] == [("worker_exit", [fault.rank ^ 2])]:
            del found[0]
        if (fault.kind, phase) == ("nan", "snapshot") and found[:2] == [("nan", [])] * 2:
            del found[0]  # It shows in the next step, whose batch is skipped first, in vain.
        its_kind, ranks = found.pop(0) if found else ("nothing", [])
        is_named = fault.rank in ranks or fault.kind in ("nan", "spike")  # These are the batch's.
        passed &= expect(
            its_kind == kind and is_named, f"{fault.kind}, {phase}: {its_kind} {ranks}"
        )
    return expect(not found, "there is no other incident") and passed


def keeps_processes(run: Run, generations: int) -> bool:
    logs = "".join(log.read_text() for log in run.path.glob("logs/rank-*.log"))
    kept = Counter(map(int, re.findall(r"generation (\d+), pid \d+, in place", logs)))
    counts = [kept[generation] for generation in range(2, generations + 1)]
    what = f"ranks that kept their process in each recovery: {counts}"
    return expect(all(counts) and "cannot be kept" not in logs, what)


def rotate(rotation: int, unbroken: dict[str, Ending]) -> tuple[bool, dict[str, Any]]:
    """Returns whether the run has passed, and its status. `unbroken` has endings by their skips."""
    phases = phases_of(rotation)
    script = [RANK_SCRIPT, json.dumps({fault.step: phase for fault, phase in phases.items()})]
    keys = [*MODEL, *UNDER_FAULTS]
    if any((fault.kind, phase) == ("hang", "recovery") for fault, phase in phases.items()):
        keys.append("health.start_seconds=60")  # which that hang costs
    with running(f"rotation-{rotation}", "demo", keys, script) as run:
        print_incidents(status := run.finish())
        passed = names_each_fault(status["incidents"], phases)
        passed &= keeps_processes(run, status["generation"])
        ending = ending_of(run)
    skips = f"data.skip_batches={json.dumps(status['skipped_batches'])}"
    if skips not in unbroken:
        keys = [*MODEL, skips, "cluster.ranks_per_host=4", "cluster.spares=0"]
        with running(f"unbroken-{rotation}", "demo", keys, []) as run:
            passed &= expect(not run.finish()["incidents"], "the unbroken run has no incident")
            unbroken[skips] = ending_of(run)
    what = f"its losses, norms and digest are those of an unbroken run with {skips}"
    return expect(ending == unbroken[skips], what) and passed, status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    every = range(len(PHASES))
    parser.add_argument("--rotations", nargs="+", type=int, choices=every, default=every)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    unbroken: dict[str, Ending] = {}
    passed = True
    for rotation in options.rotations:
        print(f"\n== rotation {rotation}")
        try:
            passed &= rotate(rotation, unbroken)[0]
        except SystemExit as error:
            print(error)
            passed = False
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
