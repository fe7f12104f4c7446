"""A host's workers, with the agent's real shelf of snapshots. Or all hosts' alike, as one."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from slurmft.agent.snapshot_cache import SnapshotCache
from slurmft.checkpoint.ids import SnapshotId
from slurmft.protocol import messages as msg
from slurmft.simulation.job import Job, Outcome

if TYPE_CHECKING:
    from slurmft.simulation.world import World

SLOT_WAIT_SECONDS = 0.5
COMPUTE_JITTER = 0.01


class WorkerGroup:
    def __init__(
        self,
        world: "World",
        job: Job,
        shelf: SnapshotCache,
        rank: int,
        say: Callable[[msg.AgentMessage], None],
        restore: Callable[[], None],
    ) -> None:
        """A host's shards are shelved as one, under its first `rank`."""
        self._world = world
        self._clock = world.clock
        self._shelf = shelf
        self._rank = rank
        self._say = say
        self._generation = job.start.generation
        self.job = job
        self.restore = restore
        self.hosts: list[str] = []
        self.state = job.state
        self.begun = self._snapshot_step = job.state.step
        self.every_steps = job.start.snapshot_every_steps
        self.cadence: msg.Cadence | None = None
        self.to_record: dict[str, int] = {}  # hosts, and from which step
        self.auditees: list[str] = []  # in the step that has begun
        self.before_step: Callable[[], bool] = lambda: False  # True if it has taken over
        self._stall_seconds = 0.0
        self._stop_at: int | None = None
        self._paused = self._waiting = False
        self.alive = True

    def begin(self, tiers: list[msg.Tier]) -> None:
        if self.alive:
            self._say(msg.Restored(self._generation, tiers))
            self.proceed()

    def tell(self, order: msg.ForWorkers) -> None:
        match order:
            case msg.Pause() if self.alive:
                self._paused = True
                self._say(msg.Paused(self._generation, self.begun))
            case msg.StopAt():
                self._paused, self._stop_at = False, order.step
                if self._waiting:
                    self.proceed()
            case msg.Cadence():
                self.cadence = order

    def proceed(self) -> None:
        config, step = self.job.config, self.state.step
        self._waiting = self._paused and step < config.train.steps
        if not self.alive or self._waiting:
            return
        if step >= min(config.train.steps, step + 1 if self._stop_at is None else self._stop_at):
            self._finish()
        elif not self.before_step():
            self.begun = step + 1
            if config.numerics.audit and self.begun == config.train.steps:
                self.auditees = self.hosts
            else:
                self.auditees = [h for h, first in self.to_record.items() if first <= self.begun]
            self.job.arrive()

    def end_step(self, outcome: Outcome) -> None:
        job, step = self.job, outcome.state.step
        if not self.alive or job.hung.intersection(self.hosts[:1]):
            return
        if step == job.start.trace_step:
            origins = {self._rank: "aten.mm"} if self.hosts[0] in outcome.nan_makers else {}
            self._say(msg.Traced(self._generation, not outcome.nan_makers, origins))
        elif outcome.nan_makers:
            self._say(msg.NotFinite(self._generation, step, "the loss"))
        else:
            self.state = outcome.state
            self._report(outcome)
            if self.cadence and step >= self.cadence.from_step:
                self.every_steps, self.cadence = self.cadence.snapshot_every_steps, None
            if self.next_snapshot(step) == step:
                self._stall_seconds += job.timings.stall_seconds
                self._clock.after(job.timings.stall_seconds, self._snapshot_and_proceed)
            else:
                self.proceed()

    def next_snapshot(self, step: int) -> int:
        """The first step, from this one on, after which one is taken."""
        intervals = (self.every_steps, self.job.config.checkpoint.durable_every_steps)
        return min(step + -step % every for every in intervals if every)

    def _report(self, outcome: Outcome) -> None:
        world, job, step = self._world, self.job, outcome.state.step
        last, per_host = step == job.config.train.steps, job.config.cluster.ranks_per_host
        for host in self.auditees:
            self.to_record.pop(host, None)
            claim = {job.seats[host] * per_host: [world.hardware.checksum(host)]}
            world.fleet.say(host, msg.Recorded(self._generation, step, last, "", claim))
        stall_seconds, self._stall_seconds = self._stall_seconds, 0.0
        self._say(
            msg.StepDone(
                self._generation,
                step,
                self._rank,
                outcome.scalars | world.work,
                outcome.seconds + stall_seconds,
                stall_seconds,
                self._compute_times(),
                audited=bool(self.auditees),
                total_steps=job.config.train.steps,
            )
        )

    def _compute_times(self) -> list[tuple[int, int, float]]:
        """Only for pipeline stages with a slow host: a rank is compared with no other."""
        job, hardware = self.job, self._world.hardware
        slow = {job.seats[host]: lag for host, lag in hardware.slow.items() if host in job.seats}
        if not slow:
            return []
        parallel, per_host = job.config.parallel, job.config.cluster.ranks_per_host
        ranks = np.arange(self._rank, self._rank + per_host * len(self.hosts))
        stages = ranks // parallel.tp % parallel.pp
        timed = np.isin(stages, [seat * per_host // parallel.tp % parallel.pp for seat in slow])
        ranks, stages = ranks[timed], stages[timed]
        seconds = self._world.noise.normal(1, COMPUTE_JITTER, len(ranks))
        for seat, lag in slow.items():
            seconds[ranks // per_host == seat] += lag
        return list(zip(ranks.tolist(), stages.tolist(), seconds.tolist(), strict=True))

    def _snapshot_and_proceed(self) -> None:
        if self.alive:
            if not self._snapshot() and self.state.step < self.job.config.train.steps:
                self._say(msg.Snapshotted(self._generation, self.state.step, False))
            self.proceed()

    def _snapshot(self) -> bool:
        if bay := self._shelf.claim(self._rank, 0):
            self._snapshot_step = self.state.step
            bay.id, bay.tier = SnapshotId(self._generation, self.state.step), "memory"
            self.job.remember(bay.id, self.state)
            self._shelf.release(bay)
            self._say(msg.Snapshotted(self._generation, self.state.step, True))
        return bay is not None

    def _finish(self) -> None:
        if not self.alive:
            return
        if self._snapshot_step == self.state.step or self._snapshot():
            self.alive = False
            self._say(msg.Finished(self._generation, self.state.step < self.job.config.train.steps))
        else:
            self._clock.after(SLOT_WAIT_SECONDS, self._finish)
