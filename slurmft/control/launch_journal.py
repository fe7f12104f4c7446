"""Writes a launch's first journal entries, from how the last ended and what the store has."""

from msgspec.structs import replace

from slurmft.config import Config
from slurmft.config.phases import named_values
from slurmft.config.ranks import node_count
from slurmft.control.context import Context
from slurmft.control.decisions import Verdict
from slurmft.control.hosts.placement import Allocation
from slurmft.history.entries import (
    Began,
    Change,
    CheckpointRecord,
    HostRecord,
    PhaseRecord,
    PhasesSet,
    Reconfigured,
    RollbackWithdrawn,
    State,
)
from slurmft.history.record import LIVE_STATES, RunRecord
from slurmft.protocol.overrides import ScheduleOverrides


def begin(
    context: Context,
    allocation: Allocation,
    stored: list[CheckpointRecord],
    stored_generation: int,
    stored_overrides: ScheduleOverrides,
    total_steps: int | None,
) -> str | None:
    """Returns the cause of the time since the last launch, or None if a person chose to wait."""
    record, config = context.record, context.config
    ended_as, by_hand = record.state, False
    if record.exit_plan and ended_as in LIVE_STATES and record.exit_plan[0] != "completed":
        ended_as = record.exit_plan[0]  # Slurm killed the launch before it could end that way
    # The last job may have been killed before its first generation reached the journal.
    has_begun = record.generation or (allocation.requeued and record.accounted_until is not None)
    cause: str | None
    if ended_as == "requeued":
        cause = "queue_wait"
    elif record.exit_plan and record.exit_plan[0] == "recovering":
        cause = "restart"
    elif has_begun and ended_as in LIVE_STATES:
        context.open_incident(Verdict("run_killed", "the whole run was killed"), outage=True)
        cause = "downtime"
    else:
        cause, by_hand = "downtime" if ended_as == "failed" else None, True

    behind, before = is_behind(record, stored), record.before_rollback
    forgetful = behind and stored[-1].id.generation > record.generation
    if forgetful and record.generation:
        summary = "the journal is older than the checkpoints, so the skipped batches are theirs"
        context.note_incident(Verdict("storage", summary))
    elif before and before.lapses and not allocation.requeued and cause != "restart":
        summary = f"the restart from step {record.rollback_step} was interrupted, and is withdrawn"
        context.note_incident(Verdict("operator", summary))
        context.journal(RollbackWithdrawn(context.now))

    known = {checkpoint.id: checkpoint for checkpoint in record.checkpoints}
    checkpoints = [_merge(record, known.get(found.id, found), found) for found in stored]
    for found in checkpoints if not behind else ():
        if found.id not in known:  # Its commit landed unrecorded, and the run may have gone back.
            older = found.id.generation < record.generation
            found.abandoned |= older and found.id.step > record.resume_step
    if checkpoints:
        progress = float(max((c.id.step for c in checkpoints if not c.abandoned), default=0))
        progressed = progress != record.launch_progress
    else:  # A script that keeps its own checkpoints has made progress if it ran for long.
        progress = record.seconds["useful"] if not record.step else 0.0
        progressed = progress - record.launch_progress > config.health.start_seconds
    overrides = stored_overrides if behind else record.overrides
    stuck = allocation.requeued and not progressed
    began = Began(
        context.now,
        total_steps,
        _place_hosts(context, allocation),
        checkpoints,
        max(record.generation, stored_generation),
        node_count(config),
        overrides.skipping(config.data.skip_batches),
        allocation.job_id,
        progress,
        record.requeues_without_progress + 1 if stuck else 0,
        resets_restarts=by_hand or (progressed and not checkpoints),
        was_behind=forgetful,
    )
    context.journal(began)
    # A script has no total yet, and no phases.
    if total_steps and (phases := phase_records(config)) != record.phases:
        context.journal(PhasesSet(context.now, phases))
    return cause


def phase_records(config: Config) -> list[PhaseRecord]:
    return [PhaseRecord(start_step=p.start_step, values=named_values(p)) for p in config.phases]


def journal_changes(context: Context, changes: list[Change]) -> None:
    """Those with no step of their own hold from the newest that the run could resume at."""
    record = context.record
    step = max([record.step, *(checkpoint.id.step for checkpoint in record.checkpoints)])
    journaled = {change.at for change in record.changes}
    new = [c if c.keeps_step else replace(c, step=step) for c in changes if c.at not in journaled]
    if new:
        context.journal(Reconfigured(context.now, new))


def is_behind(record: RunRecord, stored: list[CheckpointRecord]) -> bool:
    """Whether the store has a history that the journal lacks.

    The journal may be an older copy, or new, or may have had no room for its last entries.
    """
    newest = max((checkpoint.id.generation for checkpoint in stored), default=0)
    return bool(stored) and (newest > record.generation or not record.ever_checkpointed)


def reason_not_to_start(context: Context, allocation: Allocation) -> tuple[State, str] | None:
    """How a launch that has just begun must end, if it is not to start any workers."""
    count, last = context.record.requeues_without_progress, context.record.last_exit_reason
    if count > context.config.slurm.max_requeues:
        why = f"; the last was because {last}" if last else ""
        return "failed", f"{count} requeues in a row made no progress{why}"
    return ("requeued", allocation.requeue_reason) if allocation.requeue_reason else None


def _merge(record: RunRecord, known: CheckpointRecord, found: CheckpointRecord) -> CheckpointRecord:
    """Either may be the first to know that a checkpoint is abandoned."""
    returning = record.rollback_is_exact and record.rollback_step == found.id.step
    if found.abandoned and not known.abandoned and not returning:
        known = replace(known, abandoned=True, left_as=found.left_as)
    return replace(known, uri=found.uri, checked=found.checked)


def _place_hosts(context: Context, allocation: Allocation) -> list[HostRecord]:
    """The usable hosts take the node ranks in order, and the excluded ones start cordoned."""
    count, table = node_count(context.config), []
    usable = [host for host in allocation.domains if host not in allocation.excluded]
    for index, host in enumerate([*usable, *allocation.excluded]):
        old = context.record.hosts.get(host) or HostRecord(id=host, state="spare")
        new = HostRecord(id=host, state="spare", job_id=allocation.extra_jobs.get(host, ""))
        new.probations = old.probations
        if host in allocation.excluded:
            new.state, new.reason = "cordoned", allocation.excluded[host]
            new.cordoned_at, new.exclusion = old.cordoned_at, old.exclusion
            # With another reason, a person or another run has listed the host since.
            if new.reason == old.reason and host in allocation.domains:
                new.review_at = context.now if old.state != "cordoned" else old.review_at
        elif index < count:
            new.state, new.node_rank = "active", index
        table.append(new)
    return table
