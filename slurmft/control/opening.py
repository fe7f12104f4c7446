"""How a controller takes a run over: from an earlier launch, or from a controller that died."""

from msgspec.structs import replace

from slurmft.config import Config
from slurmft.config.ranks import node_count
from slurmft.control.course import Course, Phase
from slurmft.control.events import Broadcast, Context
from slurmft.control.generation import Generation
from slurmft.control.ledger import Ledger
from slurmft.control.placement import Allocation
from slurmft.control.recovery import Recovery
from slurmft.control.roster import seat_hosts
from slurmft.history.entries import Began, CheckpointRecord
from slurmft.history.record import LIVE_STATES, RunRecord
from slurmft.protocol.messages import Join, Replay, Standing
from slurmft.protocol.overrides import ScheduleOverrides


def _was_to(record: RunRecord) -> str:
    """How the last launch ended, or was about to when Slurm killed it."""
    if record.ending and record.state in LIVE_STATES and record.ending[0] != "completed":
        return record.ending[0]
    return record.state


def close_gap(ledger: Ledger, record: RunRecord) -> None:
    """Accounts for the time since the last launch."""
    ledger.reopen_outage()
    if _was_to(record) == "requeued":
        ledger.charge("queue_wait")
    elif record.ending and record.ending[0] == "recovering":
        ledger.charge("restart")
    elif record.generation and _was_to(record) in LIVE_STATES:
        ledger.open("run_killed", "the whole run was killed", ranks=[], hosts=[], outage=True)
        ledger.charge("downtime")
    else:
        record.restarts_without_progress = 0
        if record.state == "failed":
            ledger.charge("downtime")
        else:
            ledger.skip()


def began(
    context: Context,
    config: Config,
    allocation: Allocation,
    stored: list[CheckpointRecord],
    stored_generation: int,
    stored_detours: ScheduleOverrides,
    total_steps: int | None,
) -> Began:
    record = context.record
    known = {checkpoint.id: checkpoint for checkpoint in record.checkpoints}
    checkpoints = [replace(known.get(found.id, found), uri=found.uri) for found in stored]
    if checkpoints:
        progress = float(max((c.id.step for c in checkpoints if not c.abandoned), default=0))
        progressed = progress != record.launch_progress
    else:  # a script with checkpoints of its own has got somewhere if it ran for long
        progress = record.seconds["useful"] if not record.step else 0.0
        progressed = progress - record.launch_progress > config.health.start_seconds
        if progressed:
            record.restarts_without_progress = 0
    detours = stored_detours if stored and not record.ever_checkpointed else record.detours
    stuck = allocation.requeued and not progressed
    return Began(
        context.now,
        total_steps,
        seat_hosts(config, record, allocation),
        checkpoints,
        max(record.generation, stored_generation),
        node_count(config),
        detours.skipping(config.data.skip_batches),
        allocation.job_id,
        progress,
        record.requeues_without_progress + 1 if stuck else 0,
    )


def check_requeues(course: Course) -> None:
    count, limit = course.record.requeues_without_progress, course.config.slurm.max_requeues
    if count > limit:
        why = f"; the last was because {course.record.last_ending}" * bool(
            course.record.last_ending
        )
        course.end("failed", f"{count} requeues in a row made no progress{why}")
    elif course.allocation.requeue_reason:
        course.end("requeued", course.allocation.requeue_reason)


class Adoption:
    """The journal says who sits where. The agents say what is pinned, and replay their reports."""

    def __init__(self, course: Course, recovery: Recovery) -> None:
        self._course = course
        self._recovery = recovery
        self._standings: dict[str, Standing | None] = {}
        self._missing = course.roster.needed()

    def on_join(self, message: Join) -> None:
        self._standings[message.host] = message.standing
        self._missing.discard(message.host)

    def advance(self) -> None:
        course = self._course
        record, roster = course.record, course.roster
        if self._missing and course.context.now < course.deadline:
            return
        standings = {
            host: standing
            for host, standing in self._standings.items()
            if standing
            and roster.is_member(host)
            and (standing.retain.generation, standing.node_rank)
            == (record.generation, roster[host].seat)
        }
        if not standings.keys() >= set(roster.active()):
            self._recovery.halt()
            return
        retain = max((s.retain for s in standings.values()), key=lambda r: (r.floor, len(r.void)))
        mirrors = [host for host, standing in standings.items() if standing.mirrors]
        course.generation = Generation.adopt(
            course.context, roster, course.uploads, retain, mirrors
        )
        course.uploads.on_adopted()
        course.phase = Phase.TRAINING
        course.allow(course.config.health.start_seconds)
        course.context.act(Broadcast(Replay(record.step, retain.floor)))
