"""The problems that are open now, each with what to do. Pure functions.

`status`, the dashboard and the alerts all take their words from here.
"""

import re
from typing import Literal

from msgspec import Struct

from slurmft.history.actions import is_spare
from slurmft.history.entries import Incident
from slurmft.history.record import LIVE_STATES, RunRecord
from slurmft.report import remedies
from slurmft.report.subject import Subject
from slurmft.report.text import counted, duration, progress, quote, some

SPIKE_KINDS = ("loss_spike", "nan")
SPIKE_WINDOW_SECONDS = 3600.0
LEVELS = ("urgent", "warning", "info")
# Slurm's reasons for a pending job that waiting does not cure.
_STUCK = re.compile(
    r"waits in the queue \((JobHeld\w*|JobHoldMaxRequeue|launch_failed\w*|Invalid\w+|BadConstraints"
    r"|DependencyNeverSatisfied|Partition(Config|NodeLimit|TimeLimit))"
)


class Problem(Struct, frozen=True):
    kind: str
    level: Literal["urgent", "warning", "info"]  # act now; act soon; the run sees to it
    title: str
    summary: str
    advice: str
    incident: int | None = None  # its place among the run's incidents
    evidence: str = ""


def attention(
    record: RunRecord, subject: Subject, now: float, has_controller: bool, is_quiet: bool = False
) -> list[Problem]:
    """The most urgent first."""
    found: list[Problem | None]
    if record.state == "failed":
        found = [failure(record, subject)]
    elif is_quiet or (record.state == "recovering" and not has_controller):
        found = [_silence(record, subject)]
    elif record.state in LIVE_STATES and has_controller:
        store = _failing_store(record, now)
        found = [
            store or lack_of_checkpoint(record, subject, now, record.launched_at),
            _shrunk(record, subject) or lack_of_spares(record, subject),
            _recent_spikes(record, subject, now),
            _tolerated_hosts(record, subject),
            _recovery(record),
        ]
    else:
        found = [_without_job(record, subject)]
    return sorted(filter(None, found), key=lambda problem: LEVELS.index(problem.level))


def failure(record: RunRecord, subject: Subject) -> Problem:
    cause = remedies.cause_of_failure(record)
    where = "" if not record.has_trained else f" at {progress(record.step, record.total_steps)}"
    return Problem(
        "failed",
        "urgent",
        "The run has failed",
        f"The run has failed{where}: {quote(record.reason)}",
        remedies.for_failure(record, subject),
        cause.number if cause else None,
        cause.evidence if cause else "",
    )


def lack_of_spares(record: RunRecord, subject: Subject) -> Problem | None:
    """A run that was given no spare and has lost no host has no problem."""
    out = [h.id for h in record.hosts.values() if h.state == "cordoned" or h.on_probation]
    if not out or any(map(is_spare, record.hosts.values())):
        return None
    after = "Losing another host stops training"
    if record.exit_plan:
        after = f"The launch is ending: {quote(record.exit_plan[1])}"
    elif "waiting for another job" in record.reason:
        after = "Training waits for another job's hosts"
    return Problem(
        "spares",
        "warning",
        "No spare is left",
        f"No spare is left, with {counted(len(out), 'host')} out ({some(out)}). {after}.",
        remedies.for_lack_of_hosts(record, subject),
    )


def lack_of_checkpoint(
    record: RunRecord, subject: Subject, now: float, launched_at: float
) -> Problem | None:
    newest = next(iter(record.usable_checkpoints()), None)
    step, created_at = (newest.id.step, newest.created_at) if newest else (0, launched_at)
    # Time in the queue puts no work at risk, and nor does a script that reports no steps.
    age, limit = now - max(created_at, launched_at), subject.max_checkpoint_age_seconds
    if not limit or age <= limit or record.step <= step:
        return None
    advice = "If checkpoint.durable_every_steps asks for one more often, look at the store."
    if any(map(remedies.is_failing_store, record.incidents)):
        advice = remedies.FAILING_STORE
    summary = f"The run is at step {record.step:,}, with no checkpoint for {duration(age)}"
    summary += f": the newest is of step {step:,}." if newest else ": it has none."
    return Problem("checkpoint", "urgent", "No recent checkpoint", summary, advice)


def repeated_spike(second: Incident, subject: Subject) -> Problem:
    command = subject.command("restart", "--from-step", "STEP", "--skip", "FIRST-LAST")
    return Problem(
        "spikes",
        "warning",
        "The loss keeps going wrong",
        f"The loss went wrong twice within an hour. The second: {quote(second.summary)}",
        f"Look at the curves and the skipped data. To skip more, run {command}.",
        second.number,
    )


def _shrunk(record: RunRecord, subject: Subject) -> Problem | None:
    if "going on with fewer replicas" not in record.last_exit_reason:
        return None
    active = counted(sum(host.state == "active" for host in record.hosts.values()), "host")
    summary = f"The run has shrunk to {active}, and is slower until it has enough to grow back."
    advice = remedies.for_lack_of_hosts(record, subject)
    return Problem("shrunk", "warning", "The run has shrunk", summary, advice)


def _recent_spikes(record: RunRecord, subject: Subject, now: float) -> Problem | None:
    match [incident for incident in record.incidents if incident.kind in SPIKE_KINDS]:
        case [*_, first, second]:
            gaps = second.detected_at - first.detected_at, now - second.detected_at
            return repeated_spike(second, subject) if max(gaps) <= SPIKE_WINDOW_SECONDS else None
    return None


def _failing_store(record: RunRecord, now: float) -> Problem | None:
    incident = next(filter(remedies.is_failing_store, record.incidents), None)
    if incident is None:
        return None
    newest = next(iter(record.usable_checkpoints()), None)
    at_risk = counted(max(0, record.step - (newest.id.step if newest else 0)), "step")
    return Problem(
        "storage",
        "urgent",
        "Checkpoints are failing",
        f"Checkpoints have been failing for {duration(max(0.0, now - incident.detected_at))}, "
        f"which puts {at_risk} at risk: {quote(incident.summary)}",
        remedies.FAILING_STORE,
        incident.number,
    )


def _recovery(record: RunRecord) -> Problem | None:
    if record.state != "recovering":
        return None
    return Problem(
        "recovering",
        "info",
        "Recovering",
        f"Training has stopped: {quote(record.reason)}",
        "Nothing is needed yet: the run is recovering by itself.",
        _open_outage(record),
    )


def _tolerated_hosts(record: RunRecord, subject: Subject) -> Problem | None:
    """One problem stands for all, as a shared fault may be found on every host."""
    if not (found := [i for i in record.incidents if remedies.is_tolerated(i, record)]):
        return None
    newest = found[-1]
    others = sorted({host for incident in found for host in incident.hosts} - {*newest.hosts})
    also = f". The same holds for {some(others)}" * bool(others)
    return Problem(
        "hosts",
        "warning",
        "A faulty host still trains",
        f"A faulty host still trains: {quote(newest.summary)}{also}",
        remedies.for_incident(newest, record, subject) or "",
        newest.number,
    )


def _silence(record: RunRecord, subject: Subject) -> Problem:
    end = f"`scancel {record.job_id}`" if record.job_id else "end its `slurmft run`"
    return Problem(
        "quiet",
        "urgent",
        "The controller is silent",
        f"The run's state is unknown: {quote(record.reason)}",
        "The controller is frozen, its host has died, or the disk is full. Read the job's output. "
        f"If nothing moves within ten minutes, {end} and run {subject.command('restart')}.",
    )


def _without_job(record: RunRecord, subject: Subject) -> Problem | None:
    reason, job = quote(record.reason), record.job_id
    if _STUCK.search(record.reason):
        advice = f"See `scontrol show job {job}`. A hold ends with `scontrol release {job}`."
        summary = f"Waiting will not start the job: {reason}"
        return Problem("queue", "urgent", "The job cannot start", summary, advice)
    if record.state == "requeued":
        advice = "Nothing is needed: the run resumes when Slurm starts the job again."
        summary = f"Training has stopped: {reason}"
        return Problem("queue", "info", "Requeued", summary, advice, _open_outage(record))
    if record.state == "stopped" and "has since left the queue" in record.reason:
        advice = f"Unless it was cancelled on purpose, run {subject.command('restart')}."
        summary = f"The run will not resume by itself: {reason}"
        return Problem("queue", "urgent", "The job has left the queue", summary, advice)
    return None


def _open_outage(record: RunRecord) -> int | None:
    outages = (i for i in reversed(record.incidents) if i.outage)
    return next((i.number for i in outages if i.recovered_at is None), None)
