"""Freezes a random worker of one real run again and again, and checks each verdict and its time."""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from slurmft.control.recovery import EXAMINE_SECONDS
from slurmft.health.deadline import COLD_STEPS, MIN_SECONDS
from slurmft.report.locate import find
from slurmft.report.status import read_status

RANKS = 4
PATIENCE_SECONDS = 300.0

# Most of a step is sleep, so that the run needs little CPU. It still has three collectives.
SCRIPT = """
import time, torch, slurmft, torch.distributed as dist
dist.init_process_group("gloo")
state = {"total": torch.zeros(1)}
with slurmft.Worker(state) as worker:
    for step in worker.steps(10**9):
        for _ in range(3):
            time.sleep(0.01)
            dist.all_reduce(part := torch.ones(1))
        state["total"] += part
"""


class Hang(NamedTuple):
    rank: int
    host: str
    seconds: float  # from the SIGSTOP to the verdict
    incidents: list[dict[str, Any]]  # all that followed from it

    @property
    def is_right(self) -> bool:
        verdicts = [(found["kind"], found["ranks"], found["hosts"]) for found in self.incidents]
        return verdicts == [("hang", [self.rank], [self.host])]


def hangs(
    folder: Path, count: int, hang_seconds: float, trainer: bool, seed: int
) -> Iterator[Hang]:
    run, log, rng = folder / "run", folder / "log", random.Random(seed)
    command = [sys.executable, "-m", "slurmft", "run", "demo", f"run.dir={run}"]
    command += ["train.steps=1000000000", f"health.hang_seconds={hang_seconds}", "cluster.spares=0"]
    command += ["health.straggler_slowdown=0", "numerics.on_spike=record"]
    if not trainer:
        (folder / "script.py").write_text(SCRIPT)
        command += ["--", str(folder / "script.py")]

    def until(condition: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while job.poll() is None and time.monotonic() < deadline:
            if (run / "run.json").exists() and condition(now := read_status(find(str(run)))):
                return now
            time.sleep(0.2)
        raise SystemExit(f"MISSED the run has ended, or is stuck:\n{log.read_text()[-3000:]}")

    def until_warm(seen: int) -> dict[str, Any]:
        def is_warm(now: dict[str, Any]) -> bool:
            if now["state"] != "running" or len(now["incidents"]) < seen:
                return False
            resumed = [found["resumed_step"] or 0 for found in now["incidents"]]
            return now["step"] > max(resumed, default=0) + COLD_STEPS + 2

        return until(is_warm)

    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as job:
        try:
            before = until_warm(0)
            for _ in range(count):
                rank, seen = rng.randrange(RANKS), len(before["incidents"])
                workers = ((host, worker) for host in before["hosts"] for worker in host["workers"])
                host, pid = next((h["id"], w["pid"]) for h, w in workers if w["rank"] == rank)
                time.sleep(rng.uniform(0, 0.2))
                os.kill(pid, signal.SIGSTOP)
                stopped_at, before = time.time(), until_warm(seen + 1)
                new = before["incidents"][seen:]
                yield Hang(rank, host, new[0]["detected_at"] - stopped_at, new)
        finally:
            job.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--hangs", type=int, default=200, help="in a row")
    parser.add_argument("--hang-seconds", type=float, default=3, help="0 is the default deadline")
    parser.add_argument("--trainer", action="store_true", help="the demo, not a light script")
    parser.add_argument("--seed", type=int, default=0, help="of the ranks and the moments")
    parser.add_argument("--dir", default=tempfile.gettempdir(), help="where the run goes")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the run is ended
    limit, done = (options.hang_seconds or MIN_SECONDS) + EXAMINE_SECONDS, []
    with tempfile.TemporaryDirectory(prefix="slurmft-bench-", dir=options.dir) as folder:
        settings = (options.hangs, options.hang_seconds, options.trainer, options.seed)
        for hang in hangs(Path(folder), *settings):
            done.append(hang)
            said = "; ".join(f"{found['kind']}: {found['summary']}" for found in hang.incidents)
            print(f"{len(done):4} rank {hang.rank} {hang.seconds:5.1f} s  {said}", flush=True)
    seconds = sorted(hang.seconds for hang in done)
    right, timely = sum(hang.is_right for hang in done), sum(s <= limit for s in seconds)
    print(f"{right} of {len(done)} verdicts are right, and {timely} came within {limit:g} s")
    print(f"seconds to the verdict: median {seconds[len(done) // 2]:.1f}, most {seconds[-1]:.1f}")
    sys.exit(min(right, timely) < len(done))


if __name__ == "__main__":
    main()
