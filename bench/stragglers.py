"""How soon the straggler detector finds a slow rank, whether it accuses healthy ones, and its cost.

The times are synthetic and seeded: unequal pipeline stages, jitter, lasting differences between
healthy chips, pauses of single ranks, bursts on single hosts, and periods in which all are slow.
"""

import argparse
import statistics
import time

import numpy as np

from slurmft.health.stragglers import Straggler, Stragglers

RANKS_PER_HOST = 8
STAGES = 16


class Cluster:
    def __init__(self, world_size: int, jitter: float, seed: int) -> None:
        self._random = random = np.random.default_rng(seed)
        self._jitter = jitter
        self._host = np.arange(world_size) // RANKS_PER_HOST
        self._work = self._host % STAGES
        self._stage_seconds = random.uniform(0.7, 1.4, STAGES)[self._work]
        self._burst_steps = np.zeros(self._host[-1] + 1)
        self._everyone = 1.0
        self._detector = Stragglers(world_size, RANKS_PER_HOST)
        self.chips = random.uniform(0.99, 1.01, world_size)  # each rank's time over the usual
        self.add_seconds: list[float] = []
        self.end_seconds: list[float] = []

    def step(self) -> list[Straggler]:
        add = self._detector.add
        reports = zip(self._work.tolist(), self._seconds().tolist(), strict=True)
        began_at = time.thread_time()
        for rank, (work, seconds) in enumerate(reports):
            add(rank, work, seconds)
        added_at = time.thread_time()
        found = self._detector.end_step()
        self.end_seconds.append(time.thread_time() - added_at)
        self.add_seconds.append(added_at - began_at)
        return found

    def _seconds(self) -> np.ndarray:
        random, bursts = self._random, self._burst_steps
        seconds = self._stage_seconds * self.chips
        seconds *= random.lognormal(0, self._jitter, len(seconds))
        paused = random.random(len(seconds)) < 0.01
        seconds[paused] *= random.uniform(1.2, 10, paused.sum())
        bursts -= 1
        bursts[(random.random(len(bursts)) < 1e-4) & (bursts < -100)] = 10
        if random.random() < 0.005:
            self._everyone = random.choice([1.0, 1.3])
        return self._everyone * seconds * np.where(bursts[self._host] > 0, 1.5, 1)


def steps_to_find(cluster: Cluster, rank: int, slowdown: float) -> int | None:
    """None if any other rank is named first, or none in 1,000 steps."""
    if any(cluster.step() for _ in range(70)):
        return None
    cluster.chips[rank] = 1 + slowdown
    for step in range(1, 1001):
        if found := cluster.step():
            return step if [straggler.ranks for straggler in found] == [(rank,)] else None
    return None


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=16_384, help="world size")
    parser.add_argument("--steps", type=int, default=20_000, help="healthy steps")
    parser.add_argument("--trials", type=int, default=20, help="streams with one straggler")
    parser.add_argument("--jitter", type=float, default=0.02, help="deviation of a step's time")
    parser.add_argument("--slowdown", type=float, default=0.05, help="of the straggler")
    options = parser.parse_args()
    if options.ranks % RANKS_PER_HOST or options.ranks < 2 * STAGES * RANKS_PER_HOST:
        parser.error("--ranks must be a multiple of 8, and at least 256")
    if min(options.steps, options.trials) < 1:
        parser.error("--steps and --trials must be at least 1")

    delays = [
        steps_to_find(
            Cluster(options.ranks, options.jitter, seed),
            seed * 7919 % options.ranks,
            options.slowdown,
        )
        for seed in range(1, options.trials + 1)
    ]
    found = [delay for delay in delays if delay]
    print(f"{options.slowdown:.0%} straggler: found in {len(found)} of {len(delays)} streams")
    if found:
        print(f"  after {statistics.median(found):.0f} steps (median), {max(found)} at most")

    cluster = Cluster(options.ranks, options.jitter, seed=0)
    drained = sum(len(cluster.step()) for _ in range(options.steps))
    print(f"{options.steps} healthy steps of {options.ranks} ranks: {drained} hosts drained")
    add_ns = statistics.median(cluster.add_seconds) / options.ranks * 1e9
    end_ms = statistics.median(cluster.end_seconds) * 1e3
    print(f"CPU time (median): add {add_ns:.0f} ns, end_step {end_ms:.2f} ms")


if __name__ == "__main__":
    main()
