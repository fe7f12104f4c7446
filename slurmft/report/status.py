"""A run's status as plain data: the public shape of `status --json`."""

import time
from typing import Any

import msgspec

from slurmft.history.entries import Incident, State
from slurmft.history.jobs import read_entry
from slurmft.history.journal import read_record
from slurmft.history.lease import FRESH_SECONDS, Holder, holder, seconds_since_renewal
from slurmft.history.record import LIVE_STATES, RunRecord
from slurmft.report import remedies
from slurmft.report.actions import actions_by_incident
from slurmft.report.attention import attention
from slurmft.report.locate import ASK_SECONDS, Target
from slurmft.report.subject import Subject
from slurmft.report.text import duration, is_progress_known, resumed
from slurmft.system import scheduler
from slurmft.system.scheduler import SlurmError

UNFINISHED_STATES = (*LIVE_STATES, "requeued")
QUIET_SECONDS = 120.0  # for this long, a lease that is not renewed may be in an outage
_HAS_NODES = ("RUNNING", "SUSPENDED", "COMPLETING")
_IDLE_CAUSES = {"failed": "downtime", "recovering": "downtime", "requeued": "queue_wait"}
_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD")


def read_status(target: Target) -> dict[str, Any]:
    return status(*observe(target), Subject.of(target.run) if target.run else Subject())


def observe(target: Target) -> tuple[RunRecord, Holder | None]:
    """Returns the record with the run's true state, and the lease if a controller is at work.

    It asks Slurm only if the run directory shows no such controller.
    """
    run = target.run
    # In this order: a controller writes its last state before the lease is let go.
    lease = holder(run) if run else None
    alive = lease.is_alive() if lease else False
    age = seconds_since_renewal(run, lease) if run and lease else 0.0
    record = read_record(run) if run else RunRecord()
    if alive or (alive is None and age < FRESH_SECONDS):
        return record, lease
    job_id = max(target.job_id, record.job_id, key=lambda id: [int(n or 0) for n in id.split("_")])
    job, answered = None, True
    try:
        job = scheduler.show_job(job_id, 1, ASK_SECONDS) if job_id else None
    except SlurmError:
        answered = False
    may_run = not record.job_id or not answered or (job and job["JobState"] in _HAS_NODES)
    if alive is None and age < QUIET_SECONDS and may_run:
        return record, lease
    if not answered and job_id != record.job_id:
        record.state, record.reason = "starting", f"Slurm does not answer about job {job_id}"
    elif answered or record.state in LIVE_STATES:
        record.state, record.reason = _without_controller(record, job_id, job)
    record.job_id = job_id
    return record, None


def _without_controller(
    record: RunRecord, job_id: str, job: dict[str, str] | None
) -> tuple[State, str]:
    state, reason, job_state = record.state, record.reason, job["JobState"] if job else "gone"
    is_its_job = job_id == record.job_id
    if record.exit_plan and state in LIVE_STATES:  # Slurm killed it while it saved
        state, reason = record.exit_plan
    if (
        (entry := read_entry(job_id) if job_id else None)
        and entry.error
        and job_state not in _WAITING
    ):
        return "failed", entry.error
    if job and job_state in _WAITING:
        waits = f"job {job_id} waits in the queue ({job['Reason']})".removesuffix(" (None)")
        return ("requeued", f"{reason}; {waits}") if is_its_job else ("starting", waits)
    if job_state in _HAS_NODES and not is_its_job:
        return "starting", f"job {job_id} is starting"
    if job_state in _HAS_NODES and state in UNFINISHED_STATES:
        return ("requeued", reason) if state == "requeued" else ("recovering", "no controller")
    if job and job_state == "CANCELLED" and state in UNFINISHED_STATES:
        return "stopped", f"job {job_id} was cancelled"
    if not is_its_job and (job or not record.generation):
        log = f": see {job['StdOut']}" if job and "StdOut" in job else ""
        return "failed", f"job {job_id} ended before it started the run{log}"
    if state == "requeued":
        return "stopped", f"{reason}, but job {job_id} has since left the queue"
    if state in LIVE_STATES or (state != record.state and state == "completed"):
        return "failed", "the controller is gone; the command that started the run resumes it"
    return state, reason


def status(
    record: RunRecord,
    lease: Holder | None = None,
    subject: Subject | None = None,
    is_quiet: bool = False,
) -> dict[str, Any]:
    """A record with no `subject` is taken as it stands, whatever time has passed since."""
    live = record.state in LIVE_STATES and lease is not None
    now = time.time() if subject and not subject.simulated else record.accounted_until or 0.0
    subject, seconds = subject or Subject(), dict(record.seconds)
    # The next launch will account for this time in the same way.
    idle_seconds = max(0.0, now - (record.accounted_until or now))
    if idle_cause := None if live else _IDLE_CAUSES.get(record.state):
        seconds[idle_cause] = seconds.get(idle_cause, 0.0) + idle_seconds
    incidents = _incidents(record, subject)
    outages = [i for i in record.incidents if i.outage and i.recovered_at is None]
    if outages and (live or idle_cause):
        lost = outages[-1].lost_seconds
        lost = max(lost, now - outages[-1].detected_at) if live else lost + idle_seconds
        incidents[outages[-1].number]["lost_seconds"] = lost
    wall_seconds, error_counts = sum(seconds.values()), record.error_counts()
    is_dead = record.state in ("failed", "requeued")
    return {
        "state": record.state,
        "reason": record.reason,
        "attention": msgspec.to_builtins(attention(record, subject, now, live, is_quiet)),
        "simulated": subject.simulated,
        "script": subject.is_script,
        "progress_known": is_progress_known(record),
        "step": record.step,
        "total_steps": record.total_steps,
        "generation": record.generation,
        "job_id": record.job_id or None,
        "controller": {"host": lease.host, "pid": lease.controller_pid} if lease else None,
        "hosts": [
            {
                "id": host.id,
                "state": "released" if is_dead and host.state != "cordoned" else host.state,
                "reason": host.reason,
                "on_probation": host.on_probation,
                "job_id": host.job_id or None,
                "error_counts": error_counts.get(host.id, {}),
                "last_heartbeat": host.last_heartbeat,
                "pid": host.pid,
                "workers": [
                    {"rank": rank, "pid": pid} for rank, pid in sorted(host.workers.items()) if live
                ],
            }
            for host in record.hosts.values()
        ],
        "checkpoints": [
            {"step": c.id.step, "complete": True, "uri": c.uri, "created_at": c.created_at}
            for c in reversed(record.usable_checkpoints())
        ],
        "snapshots": dict.fromkeys(("memory", "peer"))
        | {
            tier: {"step": s, "created_at": at}
            for tier, (s, at) in record.snapshots.items()
            if live
        },
        "skipped_batches": [list(span) for span in record.overrides.skips],
        "changes": msgspec.to_builtins(record.changes),
        "phases": msgspec.to_builtins(record.phases),
        "parent": msgspec.to_builtins(record.parent),
        "incidents": incidents,
        "notes": [
            {"summary": summary, **msgspec.to_builtins(note)}
            for summary, note in record.notes.items()
        ],
        "goodput": {
            "fraction": seconds["useful"] / wall_seconds if wall_seconds else 0.0,
            "wall_seconds": wall_seconds,
            "seconds": seconds,
        },
    }


def _incidents(record: RunRecord, subject: Subject) -> list[dict[str, Any]]:
    cause, rows = remedies.cause_of_failure(record), msgspec.to_builtins(record.incidents)
    for incident, row, done in zip(
        record.incidents, rows, actions_by_incident(record), strict=True
    ):
        del row["number"], row["outage"]
        row["outcome"] = _outcome(incident, record)
        row["actions"] = done
        row["advice"] = remedies.for_incident(incident, record, subject)
        if incident is cause:
            row["advice"] = remedies.for_failure(record, subject)
    return list(rows)


def _outcome(incident: Incident, record: RunRecord) -> str:
    if incident.recovered_at is None:
        ongoing = "recovering" if incident.outage else "still failing"
        return ongoing if record.state in UNFINISHED_STATES else "not recovered from"
    if incident.resumed_step is None:
        if (seconds := incident.recovered_at - incident.detected_at) and not incident.outage:
            return f"over after {duration(seconds)}"
        return "training went on"
    return resumed(incident, record)
