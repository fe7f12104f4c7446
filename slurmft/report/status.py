"""A run's status as plain data: the public shape of `status --json`."""

from typing import Any

import msgspec

from slurmft.history import drills
from slurmft.history.entries import State
from slurmft.history.jobs import read_entry
from slurmft.history.journal import read_record
from slurmft.history.lease import FRESH_SECONDS, Holder, holder, seconds_since_renewal
from slurmft.history.record import LIVE_STATES, RunRecord
from slurmft.report.locate import ASK_SECONDS, Target
from slurmft.system import scheduler
from slurmft.system.scheduler import SlurmError

UNFINISHED_STATES = (*LIVE_STATES, "requeued")
QUIET_SECONDS = 120.0  # for this long, a lease that is not renewed may be in an outage
_HAS_NODES = ("RUNNING", "SUSPENDED", "COMPLETING")
_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD")


def read_status(target: Target) -> dict[str, Any]:
    found, run = _read_status(target), target.run
    return found | {
        "simulated": bool(run and run.info().simulated),
        "unfired_drills": drills.unfired(run) if run else [],
    }


def _read_status(target: Target) -> dict[str, Any]:
    """Asks Slurm only if the run directory shows no controller at work."""
    run = target.run
    # In this order: a controller writes its last state before the lease is let go.
    lease = holder(run) if run else None
    alive = lease.is_alive() if lease else False
    age = seconds_since_renewal(run, lease) if run and lease else 0.0
    record = read_record(run) if run else RunRecord()
    if alive or (alive is None and age < FRESH_SECONDS):
        return status(record, lease)
    job_id = max(target.job_id, record.job_id, key=lambda id: [int(n or 0) for n in id.split("_")])
    job, answered = None, True
    try:
        job = scheduler.show_job(job_id, 1, ASK_SECONDS) if job_id else None
    except SlurmError:
        answered = False
    may_run = not record.job_id or not answered or (job and job["JobState"] in _HAS_NODES)
    if alive is None and age < QUIET_SECONDS and may_run:
        return status(record, lease)
    if not answered and job_id != record.job_id:
        record.state, record.reason = "starting", f"Slurm does not answer about job {job_id}"
    elif answered or record.state in LIVE_STATES:
        record.state, record.reason = _without_controller(record, job_id, job)
    record.job_id = job_id
    return status(record)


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
        waits = f"job {job_id} waits in the queue ({job['Reason']})"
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


def status(record: RunRecord, lease: Holder | None = None) -> dict[str, Any]:
    live = record.state in LIVE_STATES and lease is not None
    hidden = ("number", "outage")
    wall_seconds, error_counts = sum(record.seconds.values()), record.error_counts()
    return {
        "state": record.state,
        "reason": record.reason,
        "step": record.step,
        "total_steps": record.total_steps,
        "generation": record.generation,
        "job_id": record.job_id or None,
        "controller": {"host": lease.host, "pid": lease.controller_pid} if lease else None,
        "hosts": [
            {
                "id": host.id,
                "state": host.state,
                "reason": host.reason,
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
        "incidents": [
            {key: value for key, value in msgspec.to_builtins(found).items() if key not in hidden}
            for found in record.incidents
        ],
        "notes": [
            {"summary": summary, **msgspec.to_builtins(note)}
            for summary, note in record.notes.items()
        ],
        "goodput": {
            "fraction": record.seconds["useful"] / wall_seconds if wall_seconds else 0.0,
            "wall_seconds": wall_seconds,
            "seconds": record.seconds,
        },
    }
