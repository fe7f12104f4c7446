"""What a person should do about a failed run or an incident. Pure functions."""

from slurmft.history.entries import Incident
from slurmft.history.record import LIVE_STATES, RunRecord
from slurmft.report.subject import Subject
from slurmft.report.text import some

IN_USE = ("active", "spare")
BUG = "Read the traceback, and mend the script, the data or the config."
CHECK_STORE = "Check the store's space, quota and credentials."
FAILING_STORE = f"{CHECK_STORE} Do not stop the run: its newest steps are only in memory."
# The first of these with a phrase that is in the run's reason applies. Stored runs have nothing
# but their reason to go by.
FAILURES = {
    ("the cause is in the job", "a restart cannot mend that"): BUG,
    ("no agent could be started", "hosts fail the same check"): (
        "It is the install, the config or the allocation: run `slurmft doctor` on one of the hosts."
    ),
    ("no spare is left", "too few of the hosts are usable", "cannot requeue"): (
        "Uncordon hosts that have been repaired, ask for more nodes, or set cluster.refill or "
        "cluster.min_dp."
    ),
    ("passing faults keep coming", "also after a rollback", "no more may be cordoned"): (
        "Numbers go wrong, and no one host explains it. Look for a kernel that does not repeat or "
        "a new driver, and then test the hardware."
    ),
    ("none is usable", "no checkpoint from before that is left", "has no usable copy"): (
        "Run {verify}, and choose a sound step for --from-step."
    ),
    ("needs a person",): (
        "Look at the curves. If the rise is harmless, set numerics.on_spike=record. Otherwise "
        "lower the learning rate, or go further back and skip more."
    ),
    ("got another batch",): "Put the data back as it was.",
    ("has been taken over",): "Another job has claimed the store. Stop it, and run {release}.",
    ("has been unmounted, moved or emptied",): "Put the store back.",
    ("tensors that no rank has",): (
        "The script's state has lost entries. Put them back, or start a new run with "
        "checkpoint.warm_start."
    ),
    ("requeues in a row made no progress",): (
        "Treat the last fault. A time limit may be too short to start and save in."
    ),
    ("raised ", "exited with status"): BUG,
    ("restarts in a row made no progress",): "Treat the last fault, which keeps coming back.",
    ("the checkpoint of step", "could not be saved", "last checkpoint was not found"): (
        "Check the store's space, quota and credentials, and run {verify}."
    ),
    ("the controller is gone",): (
        "The job was killed, or lost all of its hosts at once. Its output may say why."
    ),
    ("the controller could not go on",): (
        "Read the job's output, and check that the run directory's disk can be written."
    ),
}


def for_failure(record: RunRecord, subject: Subject) -> str:
    found = (text for phrases, text in FAILURES.items() if any(p in record.reason for p in phrases))
    treat = next(found, "Read the job's output, and treat the reason.").format(
        verify=subject.command("ckpt verify"), release=subject.command("ckpt release")
    )
    if not record.hosts:  # No launch has stored what `restart` would need.
        return f"{treat} Then start the run again."
    return f"{treat} Then resume with {subject.command('restart')}."


def cause_of_failure(record: RunRecord) -> Incident | None:
    """The incident that a failed run ended with, if any."""
    if record.state != "failed":
        return None
    for incident in reversed(record.incidents):
        if incident.summary in record.reason:
            return incident
        if incident.outage:
            is_open = incident.recovered_at is None
            return incident if is_open and "the controller" not in record.reason else None
    return None


def for_lack_of_hosts(record: RunRecord, subject: Subject) -> str:
    held = [
        id for id, host in record.hosts.items() if host.state == "cordoned" and id in record.domains
    ]
    uncordon = subject.command("uncordon", held[0] if len(held) == 1 else "HOST")
    if not record.job_id:
        return (
            f"Give back a host that is sound with {uncordon}."
            if held
            else "Wait for the probation to end."
        )
    if subject.refills:
        more = "The run asks Slurm for more by itself: see `squeue --me`, and the job's output"
    else:
        more = f"Get more with {subject.command('spares', '--add', max(1, len(held)))}"
    return f"{more}." + f" Give back a host that is sound with {uncordon}." * bool(held)


def is_failing_store(incident: Incident) -> bool:
    return incident.kind == "storage" and not incident.outage and incident.recovered_at is None


def is_tolerated(incident: Incident, record: RunRecord) -> bool:
    """Whether the incident's host was found faulty in this launch, and still has its ranks."""
    return (
        incident.kind in ("hardware", "straggler")
        and not incident.outage
        and incident.detected_at >= record.launched_at
        and bool(_hosts_in("active", incident, record))
    )


def for_incident(incident: Incident, record: RunRecord, subject: Subject) -> str | None:
    """None if nothing is needed, or no longer."""
    hosts, kind, resumed_step = some(incident.hosts), incident.kind, incident.resumed_step
    if kind == "sdc" and hosts and not any(_hosts_in(s, incident, record) for s in IN_USE):
        return (
            f"Have {hosts} replaced, since it may pass `slurmft doctor`. Discard anything that was "
            "exported from the steps that were undone."
        )
    if kind not in ("operator", "preemption") and (
        cordoned := _hosts_in("cordoned", incident, record)
    ):
        return _for_cordoned(kind, cordoned, record, subject)
    if is_tolerated(incident, record):
        command = subject.command("cordon", incident.hosts[0])
        if record.state not in LIVE_STATES:
            return f"{hosts} was never taken out. Have it checked before it trains again."
        return f"{hosts} still trains. Once the run can do without it, run {command}."
    match kind:
        case "worker_exit" if "signal 9 " in incident.summary:
            return "If nobody killed the worker, its host has probably run out of memory."
        case "worker_exit" if incident.ranks:
            command = subject.command("logs", "--rank", incident.ranks[0])
            where = "the script" if subject.is_script else "the data or the config"
            return f"Read the error ({command}). If its cause is in {where}, mend that."
        case "hang":
            allow = "declare it with worker.section" * subject.is_script
            allow = allow or "raise health.hang_seconds"
            return f"The stacks show where the step stood. If it was only long, {allow}."
        case "nan" | "loss_spike" if incident.skipped:
            listed = f" (logs/skipped-{incident.number}.tsv)" * bool(incident.skipped_samples)
            return f"Look at the curves, and at the data that was skipped{listed}."
        case "loss_spike" if not incident.outage:
            command = subject.command("restart", "--from-step", "STEP")
            return f"Look at the curves. If the loss does not come down, go back with {command}."
        case "sdc":
            suspects = hosts or some(incident.suspects) or "the hosts"
            return f"If it happens again, have {suspects} tested."
        case "storage" if is_failing_store(incident):
            return FAILING_STORE if record.state in LIVE_STATES else CHECK_STORE
        case "storage" if incident.outage or incident.recovered_at == incident.detected_at:
            return f"Check the store, and run {subject.command('ckpt verify')}."
        case "preemption" if resumed_step is not None and resumed_step < incident.step:
            return "Steps were lost. Ask for a grace time that is long enough to save in."
    return None


def _for_cordoned(kind: str, hosts: list[str], record: RunRecord, subject: Subject) -> str:
    names, first = some(hosts), hosts[0]
    sinfo = ", `sinfo -R`" * bool(record.job_id)
    treat = {
        "host_lost": f"Find out what became of {names} "
        f"({subject.command('logs', '--host', first)}{sinfo})",
        "hardware": f"Have {names} repaired, and run `slurmft doctor` there",
        "straggler": f"Have the cooling and the clocks of {names} checked",
    }.get(kind, f"Have {names} tested")
    uncordon = subject.command("uncordon", first)
    if record.domains and first not in record.domains:
        return (
            f"{treat}. It has left the job. Once it is sound, {uncordon} lets a later job use it."
        )
    return f"{treat}. Once it is sound, {uncordon} makes it a spare."


def _hosts_in(state: str, incident: Incident, record: RunRecord) -> list[str]:
    return [id for id in incident.hosts if id in record.hosts and record.hosts[id].state == state]
