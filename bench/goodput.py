"""Goodput with a worker killed every minute: slurmft, and torchrun + DCP at its best interval.

Goodput is the steps gained, priced at the rate with no faults and no checkpoints, over wall time.
The jobs are recovery.py's, and the clock is this process's. A shared machine's speed drifts by
more than the launchers differ, so they take turns, a kill at a time, with calm runs in between.
"""

import argparse
import itertools
import signal
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from common import at_least, positive, print_table, workspace
from recovery import Observer, Stuck
from recovery_jobs import Job

from slurmft.control.snapshots.intervals import young_daly_seconds

WARM_SECONDS = 1
HANG_SECONDS = 60
RANKS = 4
PROBE_STEPS = 10  # between the checkpoints whose cost is measured


class Result(NamedTuple):
    steps: int
    seconds: float
    outage_seconds: float  # the restart, and the steps redone
    restart_seconds: float
    redone: int


class Trials:
    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self._folders = (folder.resolve() / str(index) for index in itertools.count())
        self._options = options
        self._losses: dict[int, float] = {}

    def step_seconds(self) -> float:
        """Under torchrun, with no faults and no checkpoints."""
        with self._job("torchrun", f"checkpoint.durable_every_steps={10**9}") as observer:
            first, began_at = _warm(observer)
            last, ended_at = observer.train_until(began_at + self._options.calm_seconds)
        return (ended_at - began_at) / (last - first)

    def checkpoint_seconds(self) -> float:
        """All that DCP adds to the steps after a save, over those before the next."""
        with self._job("torchrun", f"checkpoint.durable_every_steps={PROBE_STEPS}") as observer:
            ends = [_warm(observer), *(observer.train_until(0) for _ in range(12 * PROBE_STEPS))]
        halves = [0.0, 0.0]
        for (step, began_at), (_, ended_at) in itertools.pairwise(ends):
            halves[2 * (step % PROBE_STEPS) >= PROBE_STEPS] += ended_at - began_at
        return max(0.0, halves[0] - halves[1]) * PROBE_STEPS / (len(ends) - 1)

    def with_kill(self, index: int, into_step: float, launcher: str, *settings: str) -> Result:
        """One period, with the kill in its middle."""
        period = self._options.period_seconds
        with self._job(launcher, *settings) as observer:
            first, began_at = _warm(observer)
            step, killed_at = observer.train_until(began_at + period / 2)
            recovery = observer.recover("worker kill", (index + 1) % RANKS, 0, into_step)
            last, ended_at = observer.train_until(began_at + period)
        pace = (killed_at - began_at) / (step - first)
        outage = into_step + recovery.seconds + (recovery.redone - 1) * pace
        return Result(last - first, ended_at - began_at, outage, recovery.seconds, recovery.redone)

    @contextmanager
    def _job(self, launcher: str, *settings: str) -> Iterator[Observer]:
        samples = self._options.batch
        batch = f"train.global_batch={samples}", f"train.micro_batch={samples // 8}"
        print(launcher, *settings)
        with Job(launcher, next(self._folders), 0, HANG_SECONDS, *batch, *settings) as job:
            yield Observer(job, self._losses)


def _warm(observer: Observer) -> tuple[int, float]:
    return observer.train_until(observer.train_until(0)[1] + WARM_SECONDS)


def compare(trials: Trials, kills: int, period_seconds: float) -> None:
    calm, cost_seconds = [trials.step_seconds()], trials.checkpoint_seconds()
    best = max(2, round(young_daly_seconds(cost_seconds, period_seconds) / calm[0]))
    print(f"a DCP checkpoint costs {1e3 * cost_seconds:.0f} ms: Young/Daly gives {best} steps")

    jobs = {
        "slurmft": (
            "slurmft",
            "checkpoint.snapshot_every_steps=0",  # the defaults, which the preset overrides
            "checkpoint.durable_every_steps=0",
            f"checkpoint.mtbf_hours={period_seconds / 3600}",
        )
    }
    for steps in (best // 2, best, best * 2):
        every = f"checkpoint.durable_every_steps={steps}"
        jobs[f"torchrun + DCP every {steps} steps"] = ("torchrun", every)
    results: dict[str, list[Result]] = {name: [] for name in jobs}
    for turn, (index, name) in enumerate(itertools.product(range(kills), jobs)):
        results[name].append(trials.with_kill(index, calm[0] * (index + 0.5) / kills, *jobs[name]))
        if turn % 2:
            calm.append(trials.step_seconds())
    print("undisturbed steps took, in ms:", *(f"{1e3 * seconds:.0f}" for seconds in calm))
    report(results, statistics.mean(calm))


def report(results: dict[str, list[Result]], step_seconds: float) -> None:
    rows = {}
    for name, runs in results.items():
        steps, seconds, outage, restart, redone = map(statistics.mean, zip(*runs, strict=True))
        rows[name] = [100 * steps * step_seconds / seconds, 100 * outage / seconds, restart, redone]
    columns = ("goodput, %", "in outages, %", "restart, s", "steps redone")
    print_table("Under the same worker kills", columns, rows)
    ours, *theirs = (row[0] for row in rows.values())
    if max(theirs) != theirs[1]:
        print("a neighbour beat Young/Daly's interval, so the neighbour is the baseline")
    at_least("slurmft's goodput, %", ours, 90)
    at_least("points ahead of torchrun + DCP at its best interval", ours - max(theirs), 0)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--kills", type=positive, default=3, help="for each of four set-ups")
    parser.add_argument("--period-seconds", type=positive, default=60, help="between kills")
    parser.add_argument("--calm-seconds", type=positive, default=8, help="to measure a step in")
    parser.add_argument("--batch", type=positive, default=128, help="the preset has 16")
    parser.add_argument("--dir", default=tempfile.gettempdir(), help="where checkpoints go")
    options = parser.parse_args()
    if options.batch % 8:
        parser.error("--batch must be a multiple of 8")
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the jobs are ended
    with workspace(options) as folder:
        try:
            compare(Trials(folder, options), options.kills, options.period_seconds)
        except Stuck as error:
            raise SystemExit(f"MISSED {error}") from None


if __name__ == "__main__":
    main()
