"""Passes over healthy steps, to the next one on which anything could depend.

These are played in full: the first steps of a launch and of a generation, each that becomes a
checkpoint, the last snapshots before a fault, a whole rotation of audits before a host turns
wrong, and all steps while something is amiss. The rest are charged at the intervals that the
controller has chosen.
"""

import math
from collections import Counter

from slurmft.control.policies.audits import CASES_PER_SPARE, HOSTS_PER_AUDITOR
from slurmft.control.snapshots.intervals import SAMPLES
from slurmft.health.deadline import COLD_STEPS
from slurmft.health.spikes import LEVEL_REPORTS
from slurmft.simulation.faults import Kind
from slurmft.simulation.machine import Forecast, SimulatedMachine
from slurmft.simulation.merged import MergedFleet
from slurmft.simulation.training import Job, Worker
from slurmft.simulation.world import World

FIRST_STEPS = 3 * SAMPLES  # of a launch, in which the controller times snapshots and audits
MAX_ROTATION_STEPS = 20_000
SLOW_STEPS = 160  # well past the time that it takes to name a straggler, which may have to be kept


class Leaps:
    """Makes a merged fleet leap. Owns only the count of steps that each launch has played."""

    def __init__(self, world: World) -> None:
        assert isinstance(world.fleet, MergedFleet)
        self._world, self._fleet, self._clock = world, world.fleet, world.clock
        self._played = Counter[int]()
        self._fleet.leap = self._leap

    def _leap(self, worker: Worker) -> bool:
        """Returns whether it has leapt. If so, the worker proceeds when it lands."""
        world, job, machine = self._world, worker.job, self._world.controller.machine
        if not machine or job.played_steps < COLD_STEPS or job.is_blocked:
            return False
        self._played[launch := world.supervisor.launches] += 1
        if self._played[launch] < FIRST_STEPS or worker.cadence or worker.record_from:
            return False
        forecast = machine.forecast()
        if not forecast.is_calm or world.needs_ticks() or _is_degraded(job, forecast):
            return False
        steps = self._next_to_play(worker, forecast) - 1 - job.state.step
        while steps > 0:
            seconds = _seconds(worker, forecast, steps)
            if self._clock.now + sum(seconds.values()) < world.next_disruption()[0]:
                worker.begun += steps
                self._clock.after(sum(seconds.values()), _land, machine, worker, steps, seconds)
                return True
            steps = steps * 7 // 8
        return False

    def _next_to_play(self, worker: Worker, forecast: Forecast) -> int:
        job, done, every, now = worker.job, worker.state.step, worker.every_steps, self._clock.now
        pace = sum(_seconds(worker, forecast, every).values()) / every

        def step_at(when: float) -> int:
            return done + 1 + math.floor(max(0, min((when - now) / pace, 2**53)))

        def snapshot_from(step: int) -> int:
            return worker.next_snapshot(max(step, done + 1))

        disruption_at, kind = self._world.next_disruption()
        lead_steps: dict[Kind | None, int] = {
            "wrong": _rotation_steps(job, forecast),
            "spike": LEVEL_REPORTS,  # The detector looks this far back for an onset.
        }
        hit = step_at(disruption_at) - lead_steps.get(kind, 0)
        # Play the newest snapshot at the fault, and any older one that is the newest on the peers.
        copying = step_at(now + 2 * job.timings.peer_seconds) - done - 1
        wanted = [job.config.train.steps, hit - 1, snapshot_from(hit - copying - 2 * every)]
        if durable_every := job.config.checkpoint.durable_every_steps:
            wanted.append(done + durable_every - done % durable_every)
        elif forecast.checkpoint_at is not None:
            wanted.append(snapshot_from(step_at(forecast.checkpoint_at)))
        if forecast.checkpoint_at is None:
            wanted.append(step_at(self._fleet.stored_at) + 1)
        for batch in job.cluster.bad_batches:
            if batch > job.state.batch:
                step = done + batch - job.state.batch
                while job.start.overrides.batch_of(step - 1) >= batch:
                    step -= 1
                wanted.append(step)
        return min(wanted)


def _land(machine: SimulatedMachine, worker: Worker, steps: int, seconds: dict[str, float]) -> None:
    if worker.alive and not worker.job.is_blocked:
        worker.job.advance(worker.state.step + steps)
        worker.state = worker.job.state
        machine.pass_over(steps, seconds)
        worker.proceed()


def _rotation_steps(job: Job, forecast: Forecast) -> int:
    """An upper bound, since audits that queue for a few spares come further apart."""
    queued_steps = 3 + CASES_PER_SPARE * job.timings.audit_seconds / job.timings.step_seconds
    steps = 1.25 * HOSTS_PER_AUDITOR * max(forecast.audit_every_steps, queued_steps)
    return min(math.ceil(steps), MAX_ROTATION_STEPS) * job.config.numerics.audit


def _is_degraded(job: Job, forecast: Forecast) -> bool:
    """A slow or wrong host counts only for a time, since a run may keep it, or never see it."""
    patience = max(
        SLOW_STEPS * bool(job.slowdown()),
        3 * _rotation_steps(job, forecast) * bool(job.wrong_hosts()),
    )
    return job.state.is_spiking or job.played_steps - job.degraded_since < patience


def _seconds(worker: Worker, forecast: Forecast, steps: int) -> dict[str, float]:
    job, first = worker.job, worker.state.step
    snapshots = (first + steps) // worker.every_steps - first // worker.every_steps
    audits = steps / math.ceil(forecast.audit_every_steps) * job.config.numerics.audit
    return {
        "useful": steps * job.timings.step_seconds,
        "straggler_drag": steps * job.timings.step_seconds * job.slowdown(),
        "checkpoint_stall": snapshots * job.timings.stall_seconds,
        "audits": audits * job.timings.audit_step_seconds,
    }
