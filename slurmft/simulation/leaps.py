"""Passes over healthy steps, to the next one on which anything could depend.

These are played in full: the first steps of a launch and of a generation, the last snapshots before
a fault, each checkpoint that a fault could take the run back to, and all steps while something is
amiss. The rest are charged at the intervals that the controller has chosen, and are credited with
the audits that they would have had.
"""

import math
from collections import Counter

from slurmft.control.snapshots.intervals import SAMPLES, durable_seconds
from slurmft.health.deadline import COLD_STEPS
from slurmft.health.spikes import LEVEL_REPORTS
from slurmft.simulation.clock import EPOCH
from slurmft.simulation.faults import Kind
from slurmft.simulation.machine import Forecast, MergedMachine
from slurmft.simulation.merged import MergedFleet
from slurmft.simulation.training import Job, Worker
from slurmft.simulation.world import World

FIRST_STEPS = 3 * SAMPLES  # of a launch, in which the controller times snapshots and audits
SLOW_STEPS = 160  # well past the time that it takes to name a straggler, which may have to be kept
# A rollback may use the older snapshots in memory, which are up to this many steps old.
LEAD_STEPS: dict[Kind | None, int] = {"spike": 40, "wrong": 40}


class Leaps:
    """Makes a merged fleet leap. Owns only the count of steps that each launch has played."""

    def __init__(self, world: World) -> None:
        assert isinstance(world.fleet, MergedFleet)
        self._world, self._fleet, self._clock = world, world.fleet, world.clock
        self._played = Counter[int]()
        self._fleet.leap = self._leap

    def _leap(self, worker: Worker) -> bool:
        """Returns whether it has leapt. If so, the worker proceeds when it lands."""
        world, job, machine = self._world, worker.job, self._fleet.machine
        if not machine:
            return False
        machine.skips_sound_audits = not self._has_a_wrong_host()
        if job.played_steps < COLD_STEPS or job.is_blocked:
            return False
        self._played[launch := world.supervisor.launches] += 1
        if self._played[launch] < FIRST_STEPS or worker.cadence or not machine.is_calm():
            return False
        if job.state.is_spiking or world.needs_ticks() or _may_have_a_straggler(job):
            return False
        disruption_at, kind = world.next_disruption()
        if disruption_at - self._clock.now < LEAD_STEPS.get(kind, 2) * job.timings.step_seconds:
            return False
        timings, step = job.timings, worker.step_seconds()
        forecast = machine.forecast(timings.audit_seconds / step, timings.audit_step_seconds / step)
        if self._may_find_a_wrong_host(job, forecast):
            return False
        done, pace = worker.state.step, _pace(worker, forecast)
        last = self._next_to_play(worker, pace) - 1
        forecast = self._without_idle_checkpoints(worker, forecast, pace, last)
        last = min(last, self._next_checkpoint(worker, forecast, pace) - 1)
        while last > done:
            seconds = _seconds(worker, forecast, last - done)
            if self._clock.now + (total := sum(seconds.values())) < world.next_disruption()[0]:
                worker.begun = last
                self._clock.after(total, _land, machine, worker, seconds, forecast)
                return True
            last = done + (last - done) * 7 // 8
        return False

    def _has_a_wrong_host(self) -> bool:
        return any(map(self._fleet.is_up, self._world.cluster.hardware.wrong))

    def _may_find_a_wrong_host(self, job: Job, forecast: Forecast) -> bool:
        """A wrong host counts only for a time, since a run may keep it, or never see it."""
        is_recent = job.played_steps - job.degraded_since < 3 * _rotation_steps(job, forecast)
        return is_recent and self._has_a_wrong_host()

    def _step_at(self, worker: Worker, pace: float, when: float) -> int:
        steps = math.floor(max(0, min((when - self._clock.now) / pace, 2**53)))
        return worker.state.step + 1 + steps

    def _next_to_play(self, worker: Worker, pace: float) -> int:
        job, done = worker.job, worker.state.step
        disruption_at, kind = self._world.next_disruption()
        hit = self._step_at(worker, pace, disruption_at) - LEAD_STEPS.get(kind, 0)
        # Play the newest snapshot at the fault, and any older one that is the newest on the peers.
        copying = math.floor(2 * job.timings.peer_seconds / pace)
        snapshot = worker.next_snapshot(max(hit - copying - 2 * worker.every_steps, done + 1))
        wanted = [job.config.train.steps, hit - 1, snapshot]
        for batch in job.cluster.bad_batches:
            if batch > job.state.batch:
                step = done + batch - job.state.batch
                while job.start.overrides.batch_of(step - 1) >= batch:
                    step -= 1
                wanted.append(step)
        return min(wanted)

    def _next_checkpoint(self, worker: Worker, forecast: Forecast, pace: float) -> int:
        """The step that becomes the next checkpoint, or else the one after the upload in hand."""
        done, wanted = worker.state.step, []
        if every := worker.job.config.checkpoint.durable_every_steps:
            wanted.append(done + every - done % every)
        elif forecast.checkpoint_at is not None:
            wanted.append(worker.next_snapshot(self._step_at(worker, pace, forecast.checkpoint_at)))
        if forecast.checkpoint_at is None:
            wanted.append(self._step_at(worker, pace, self._fleet.stored_at) + 1)
        return min(wanted)

    def _without_idle_checkpoints(
        self, worker: Worker, forecast: Forecast, pace: float, last: int
    ) -> Forecast:
        """Leaves out whole periods of checkpoints, up to the last before one may be needed."""
        job, due_at = worker.job, forecast.checkpoint_at
        if due_at is None or self._has_a_wrong_host():
            return forecast
        upload, between_snapshots = job.timings.store_seconds, worker.every_steps * pace
        period = upload + durable_seconds(upload, forecast.mtbf_seconds)
        period = math.ceil(period / between_snapshots) * between_snapshots
        needed_at = self._clock.now + (last - worker.state.step) * pace
        reach = (2 * _rotation_steps(job, forecast) + LEVEL_REPORTS) * pace
        for fault in self._world.faults_until(needed_at + reach):
            if fault.kind in LEAD_STEPS:
                back = reach if fault.kind == "wrong" else LEVEL_REPORTS * pace
                needed_at = min(needed_at, EPOCH + fault.seconds - back)
        periods = (needed_at - upload - between_snapshots - due_at) // period
        return forecast._replace(checkpoint_at=due_at + max(0, periods) * period)


def _land(
    machine: MergedMachine, worker: Worker, seconds: dict[str, float], forecast: Forecast
) -> None:
    if worker.alive and not worker.job.is_blocked:
        machine.pass_over(worker.begun - worker.state.step, seconds, forecast)
        worker.job.advance(worker.begun)
        worker.state = worker.job.state
        worker.proceed()


def _rotation_steps(job: Job, forecast: Forecast) -> int:
    rounds = forecast.rounds
    return math.ceil(len(job.node_ranks) / rounds.hosts) * rounds.every_steps if rounds else 0


def _may_have_a_straggler(job: Job) -> bool:
    """A slow host counts only for a time, since a run may keep it."""
    return job.played_steps - job.degraded_since < SLOW_STEPS and bool(job.slowdown())


def _pace(worker: Worker, forecast: Forecast) -> float:
    """The mean seconds of a step."""
    timings, rounds = worker.job.timings, forecast.rounds
    audits = timings.audit_step_seconds / rounds.every_steps if rounds else 0.0
    return worker.step_seconds() + timings.stall_seconds / worker.every_steps + audits


def _seconds(worker: Worker, forecast: Forecast, steps: int) -> dict[str, float]:
    job, first = worker.job, worker.state.step
    snapshots = (first + steps) // worker.every_steps - first // worker.every_steps
    audits = len(forecast.rounds.until(first + steps)) if forecast.rounds else 0
    return {
        "useful": steps * job.timings.step_seconds,
        "straggler_drag": steps * job.timings.step_seconds * job.slowdown(),
        "checkpoint_stall": snapshots * job.timings.stall_seconds,
        "audits": audits * job.timings.audit_step_seconds + steps * job.timings.test_seconds,
    }
