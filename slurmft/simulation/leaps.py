"""Passes over healthy steps, to the next one on which anything could depend.

These are played in full: the first steps of a launch and of a generation, each that becomes a
checkpoint, the last snapshots before a fault, a whole rotation of audits before a host turns
wrong, and all steps while something is amiss. The rest are charged at the intervals that the
machine has chosen.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

from slurmft.control.audits import CASES_PER_SPARE, HOSTS_PER_AUDITOR
from slurmft.control.cadence import SAMPLES
from slurmft.control.course import Phase
from slurmft.control.machine import Machine
from slurmft.health.deadline import COLD_STEPS
from slurmft.health.spikes import LEVEL_REPORTS
from slurmft.simulation.crew import WorkerGroup
from slurmft.simulation.faults import Kind

if TYPE_CHECKING:
    from slurmft.simulation.world import World

FIRST_STEPS = 3 * SAMPLES  # of a launch, in which the machine times snapshots and audits
MAX_ROTATION_STEPS = 20_000
SLOW_STEPS = 160  # well past the time that it takes to name a straggler, who may have to be kept


class Outlook(NamedTuple):
    calm: bool
    checkpoint_at: float | None  # when the next is due by the clock; unknown while one is written
    audit_every_steps: float


# These two functions are the simulator's only way inside the controller.


def _forecast(machine: Machine) -> Outlook:
    uploads = machine.course.uploads
    return Outlook(
        machine.phase is Phase.TRAINING and not (uploads.is_owed or machine.recovery.pausing),
        uploads.next_at if uploads.current is None else None,
        machine.training.audits.every_steps(),
    )


def _account(machine: Machine, steps: int, seconds: dict[str, float]) -> None:
    """Leaves the controller as if it had seen these healthy steps."""
    ledger, record = machine.course.ledger, machine.record
    for cause, spent in seconds.items():
        ledger.charge(cause, (record.accounted_until or 0) + spent)
    ledger.reach(record.step + steps)
    machine.training.audits.last_step += steps


def leap(world: "World", crew: WorkerGroup, stored_at: float) -> bool:
    """Returns whether it has leapt. If so, it has the crew proceed afterwards."""
    machine, job = world.shell.machine, crew.job
    if not machine or not world.leaps or job.played_steps < COLD_STEPS or job.is_blocked:
        return False
    world.played_in_launch += 1
    outlook = _forecast(machine)
    if world.played_in_launch < FIRST_STEPS or crew.cadence or crew.to_record or not outlook.calm:
        return False
    if world.is_uneasy() or _is_ailing(world, crew, outlook):
        return False
    steps = _next_to_play(world, crew, outlook, stored_at) - 1 - job.state.step
    while steps > 0:
        seconds = _seconds(crew, outlook, steps)
        if world.clock.now + sum(seconds.values()) < world.next_trouble()[0]:
            crew.begun += steps
            world.clock.after(sum(seconds.values()), _land, world, crew, steps, seconds)
            return True
        steps = steps * 7 // 8
    return False


def _land(world: "World", crew: WorkerGroup, steps: int, seconds: dict[str, float]) -> None:
    if crew.alive and not crew.job.is_blocked:
        crew.job.advance(crew.state.step + steps)
        crew.state = crew.job.state
        assert world.shell.machine
        _account(world.shell.machine, steps, seconds)
        crew.proceed()


def _rotation_steps(crew: WorkerGroup, outlook: Outlook) -> int:
    """An upper bound, as audits that queue for a few spares come further apart."""
    timings = crew.job.timings
    queued_steps = 3 + CASES_PER_SPARE * timings.audit_seconds / timings.step_seconds
    steps = 1.25 * HOSTS_PER_AUDITOR * max(outlook.audit_every_steps, queued_steps)
    return min(math.ceil(steps), MAX_ROTATION_STEPS) * crew.job.config.numerics.audit


def _is_ailing(world: "World", crew: WorkerGroup, outlook: Outlook) -> bool:
    """For only so long, since a run may be set up to live with a fault, or not to see it."""
    job = crew.job
    patience = max(
        SLOW_STEPS * bool(job.slowdown()),
        3 * _rotation_steps(crew, outlook) * bool(job.wrong_hosts()),
    )
    return job.state.is_spiking or job.played_steps - job.ailing_since < patience


def _seconds(crew: WorkerGroup, outlook: Outlook, steps: int) -> dict[str, float]:
    job, config, first = crew.job, crew.job.config, crew.state.step
    snapshots = (first + steps) // crew.every_steps - first // crew.every_steps
    audits = steps / math.ceil(outlook.audit_every_steps) * config.numerics.audit
    return {
        "useful": steps * job.timings.step_seconds,
        "straggler_drag": steps * job.timings.step_seconds * job.slowdown(),
        "checkpoint_stall": snapshots * job.timings.stall_seconds,
        "audits": audits * job.timings.audit_step_seconds,
    }


def _next_to_play(world: "World", crew: WorkerGroup, outlook: Outlook, stored_at: float) -> int:
    job, done, every = crew.job, crew.state.step, crew.every_steps
    pace = sum(_seconds(crew, outlook, every).values()) / every

    def step_at(when: float) -> int:
        return done + 1 + math.floor(max(0, min((when - world.clock.now) / pace, 2**53)))

    def snapshot_from(step: int) -> int:
        return crew.next_snapshot(max(step, done + 1))

    trouble_at, kind = world.next_trouble()
    lead_steps: dict[Kind | None, int] = {
        "wrong": _rotation_steps(crew, outlook),
        "spike": LEVEL_REPORTS,  # the detector looks this far back for an onset
    }
    hit = step_at(trouble_at) - lead_steps.get(kind, 0)
    # The newest snapshot at the fault, and any older one that is then the newest on the peers.
    copying = step_at(world.clock.now + 2 * job.timings.peer_seconds) - done - 1
    wanted = [job.config.train.steps, hit - 1, snapshot_from(hit - copying - 2 * every)]
    if durable_every := job.config.checkpoint.durable_every_steps:
        wanted.append(done + durable_every - done % durable_every)
    elif outlook.checkpoint_at is not None:
        wanted.append(snapshot_from(step_at(outlook.checkpoint_at)))
    if outlook.checkpoint_at is None:
        wanted.append(step_at(stored_at) + 1)
    for batch in world.bad_batches:
        if batch > job.state.batch:
            step = done + batch - job.state.batch
            while job.start.overrides.batch_of(step - 1) >= batch:
                step -= 1
            wanted.append(step)
    return min(wanted)
