"""The trainer and the examples through every fire drill, held against an unbroken run.

Each rank is a host of its own, and the hosts share the GPU. That tests NCCL's results and its
aborts, but not its speed.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from gpu_runs import REPO, Run, cli, expect, print_incidents, running

STEPS = 76
EXAMPLES = REPO / "examples"
SMALL = str(EXAMPLES / "small.toml")


class Drill(NamedTuple):
    fault: str
    incident: str


# The straggler detector needs 24 steps of one generation, and the spike detector a baseline.
DRILLS = {
    "kill-worker": Drill("kill-worker:rank=1,step=2", "worker_exit"),
    "kill-host": Drill("kill-host:rank=0,step=4", "host_lost"),
    "hang": Drill("hang:rank=1,step=8", "hang"),
    "slow": Drill("slow:rank=0,step=9,factor=4", "straggler"),
    "nan": Drill("nan:rank=0,step=48", "nan"),
    "spike": Drill("spike:rank=1,step=54", "loss_spike"),
    "flip": Drill("flip:rank=1,step=67", "sdc"),
    "sdc": Drill("sdc:rank=1,step=73", "sdc"),
}
TRAINER = [
    "train.deterministic=true",
    "train.dtype=bf16",
    "model.dropout=0.1",
    "parallel.dp=2",
]
LAYOUTS = {
    "tp": ["parallel.tp=2", "parallel.pp=1", "train.micro_batch=8"],
    "pp": ["parallel.pp=2", "train.micro_batch=4"],
}
SCRIPTS = {
    "ddp": "ddp.py",
    "fsdp": "hf_fsdp2.py",
    "plain": "plain.py",
    "trainer": "hf_trainer.py",
    "trainer-fsdp": "hf_trainer.py --fsdp",
    "lightning": "lightning_fit.py",
    "accelerate": "accelerate_loop.py",
    "torchtitan": "titan_llama.py",
    **{f"zero{stage}": f"deepspeed_zero.py --stage={stage}" for stage in (1, 2, 3)},
}
WATCHFUL = ["numerics.compare_every_steps=4", "checkpoint.keep_last=9", "health.max_host_crashes=9"]


def weights(output: str) -> str:
    """The last that were printed, since an audit of the last step can send a script back."""
    return "".join(re.findall(r"^weights (\w+)$", output, re.MULTILINE)[-1:])


def digest(run: Run, subject: str) -> str:
    if subject in SCRIPTS:
        return weights(run.output())
    return cli("ckpt", "digest", run.path).splitlines()[-1]


def is_clean(run: Run, status: dict[str, Any]) -> bool:
    journal = "".join(file.read_text() for file in run.path.glob("journal/*.jsonl"))
    entries = [json.loads(line) for line in journal.splitlines()]
    audits = sum(entry["type"] == "Audited" and entry["replayed"] for entry in entries)
    failed = [note for note in status["notes"] if re.search("audit|is off", note["summary"])]
    quiet = expect(not status["incidents"], "the unbroken run has no incident")
    return expect(audits and not failed, f"all of its {audits} audits agree") and quiet


def has_a_survivor(run: Run, status: dict[str, Any]) -> bool:
    """Ranks that kept their process say so, in each generation that follows an abort."""
    logs = "".join(log.read_text() for log in run.path.glob("logs/rank-*.log"))
    kept = re.findall(r"^slurmft: generation (\d+), pid \d+, in place$", logs, re.MULTILINE)
    # A mismatch of two copies may blame any rank.
    wanted = sum(i["kind"] != "sdc" for i in status["incidents"])
    what = f"ranks kept their process {len(kept)} times, in {len(set(kept))} generations"
    return expect(len(set(kept)) >= wanted and "cannot be kept" not in logs, what)


def through_drills(subject: str, options: argparse.Namespace, drills: list[Drill]) -> bool:
    device, steps = options.device, options.steps
    config, keys, script = "demo", [*TRAINER, f"train.steps={steps}", *LAYOUTS.get(subject, ())], []
    if subject in SCRIPTS:
        example, *arguments = SCRIPTS[subject].split()
        config, keys, script = SMALL, [], [str(EXAMPLES / example), *arguments, f"--steps={steps}"]
    keys += [f"train.device={device}", *WATCHFUL]
    if options.in_place:
        keys += ["health.in_place=always", "health.leave_seconds=10"]

    if device == "cuda":
        keys.append("health.hang_seconds=10")
    if subject == "tp":  # Its partner would look as slow, since a real host holds a whole TP group.
        drills = [drill for drill in drills if drill != DRILLS["slow"]]

    faults = f"faults={json.dumps([drill.fault for drill in drills])}"
    with running(subject, config, [*keys, faults, "cluster.spares=4"], script) as run:
        status = run.finish()
        print_incidents(status)
        found, broken = [incident["kind"] for incident in status["incidents"]], digest(run, subject)
        passed = not options.in_place or has_a_survivor(run, status)
    wanted = [drill.incident for drill in drills]
    passed &= expect(found == wanted, f"{subject}: the incidents are {', '.join(wanted)}")

    skips = f"data.skip_batches={json.dumps(status['skipped_batches'])}"
    with running(f"{subject}-unbroken", config, [*keys, skips], script) as run:
        print_incidents(status := run.finish())
        passed &= is_clean(run, status)
        return expect(digest(run, subject) == broken != "", f"both end as {broken}") and passed


def plain_script(device: str) -> bool:
    """A script with no Worker takes no drills, so its processes are killed from outside."""
    keys, script = [f"train.device={device}"], [str(EXAMPLES / "plain.py"), "--steps=400"]
    with (
        running("plain", SMALL, keys, script) as run,
        running("plain-unbroken", SMALL, keys, script) as unbroken,
    ):
        status = run.until(lambda _: (run.path.parent / "plain.pt").exists())
        os.kill(status["hosts"][1]["pid"], 9)
        print_incidents(status := run.finish())
        unbroken.finish()
        kinds = [incident["kind"] for incident in status["incidents"]]
        same = weights(run.output()) == weights(unbroken.output()) != ""
        return expect(same and kinds == ["host_lost"], "plain.py is exact through a lost host")


def checkpointer_alone() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        example = [sys.executable, str(EXAMPLES / "checkpointer.py"), "--steps=400", "--uri"]
        with subprocess.Popen([*example, f"{folder}/broken"]) as first:
            while first.poll() is None and not list(Path(folder).glob("broken/manifests/*.json")):
                time.sleep(0.01)
            first.kill()
        resumed, unbroken = (
            subprocess.check_output([*example, f"{folder}/{name}"], text=True)
            for name in ("broken", "unbroken")
        )
    midway = re.search(r"after step (?!400)[1-9]", resumed)
    return expect(midway and weights(resumed) == weights(unbroken), "checkpointer.py is exact")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="+", choices=[*LAYOUTS, *SCRIPTS, "checkpointer"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--drills", nargs="+", choices=list(DRILLS), default=list(DRILLS))
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--in-place", action="store_true", help="survivors must keep their process")
    options = parser.parse_args()
    drills = [drill for name, drill in DRILLS.items() if name in options.drills]
    passed = True
    for subject in options.subjects:
        if subject == "plain":
            passed &= plain_script(options.device)
        elif subject == "checkpointer":
            passed &= checkpointer_alone()
        else:
            passed &= through_drills(subject, options, drills)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
