"""A run's tables, which are a fold of the journal's entries.

The controller applies each entry as it writes it, so its tables and a reader's cannot differ.
Only gauges, which change with every step or heartbeat, are set directly. `step`, `seconds` and
`accounted_until` are journaled now and then, as Progress. `snapshots`, and each host's
`last_heartbeat` and `workers`, reach readers in the summary alone.

The summary stores them: fields may be added with defaults, and none may change its meaning.
"""

from collections.abc import Callable, Iterable

from msgspec import Struct, field
from msgspec.structs import replace

from slurmft.checkpoint.catalog import lineage
from slurmft.checkpoint.ids import SnapshotId
from slurmft.errors import InputError
from slurmft.history.actions import Action, host_action
from slurmft.history.changes import standing
from slurmft.history.entries import (
    AgentJoined,
    AnswersAgreed,
    AnyEntry,
    Audited,
    Began,
    Change,
    CheckpointAdded,
    CheckpointRecord,
    CheckpointsDeleted,
    Compared,
    Disputed,
    ExitPlanned,
    Forked,
    GenerationStarted,
    HostChanged,
    HostForgotten,
    HostRecord,
    HostReleased,
    HostsAdded,
    Incident,
    IncidentChanged,
    Noted,
    Parent,
    PhaseRecord,
    PhasesSet,
    Progress,
    Reconfigured,
    Resumed,
    RollbackChosen,
    RollbackWithdrawn,
    SaveDropped,
    SaveRequested,
    State,
    StateChanged,
)
from slurmft.protocol.overrides import ScheduleOverrides, Span

UNAUDITED_STEPS = 1000  # for which a host that has left still answers for its unaudited work
LIVE_STATES = ("starting", "running", "recovering")
MAX_ATTEMPTS = 16
MAX_ANSWERS = 256
MAX_NOTES, MAX_NOTED_HOSTS = 100, 8
CAUSES = (
    "useful",
    "startup",
    "checkpoint_stall",
    "lost_work",
    "detection",
    "restart",
    "shutdown",
    "downtime",
    "queue_wait",
    "straggler_drag",
    "data_wait",
    "audits",
    "validation",
)


class Note(Struct, kw_only=True):
    """Something that a probe saw, or could not see, and that called for no action."""

    at: float
    evidence: str
    hosts: list[str]  # the first few


class BeforeRollback(Struct, kw_only=True):
    """What a person's rollback has replaced. It is kept until the workers have gone back."""

    rollback_step: int | None = field(name="rewind_step")
    overrides: ScheduleOverrides
    abandoned: list[tuple[SnapshotId, bool]]
    lapses: bool  # It came with a launch, and a launch by hand does not inherit it.


class Attempt(Struct, frozen=True):
    """A rollback that changed the schedule, with what it takes to withdraw that change."""

    bad_step: int
    rollback_step: int = field(name="rewind_step")
    overrides_before: ScheduleOverrides


class RunRecord(Struct, kw_only=True):
    """Owns all that is known of a run: its state, hosts, checkpoints, incidents and time."""

    state: State = "starting"
    reason: str = ""
    step: int = 0
    total_steps: int | None = None
    generation: int = 0
    resume_step: int = 0
    resumed: bool = False  # the generation has restored
    rollback_step: int | None = field(default=None, name="rewind_step")
    rollback_is_exact: bool = field(default=False, name="rewind_is_exact")
    before_rollback: BeforeRollback | None = field(default=None, name="before_rewind")
    launch_has_resumed: bool = False
    overrides: ScheduleOverrides = field(default=ScheduleOverrides(), name="detours")
    rollbacks: list[int] = []  # the bad steps that overrides were added to get around
    attempts: list[Attempt] = []  # the newest of those rollbacks, unless a person has stepped in
    clean_steps: dict[int, int] = {}  # the last step that passed an audit, for each node rank
    # Hosts that left a node rank before an audit, each with that node rank's clean step then.
    unaudited_hosts: dict[str, int] = field(default_factory=dict, name="doubts")
    disputed_hosts: dict[str, int] = {}  # those with no verdict yet, each with its clean step
    # The node ranks whose training a replay has agreed with in this launch.
    proven_node_ranks: set[int] = field(default_factory=set, name="proven_seats")
    unaudited_from: int = 0  # the clean step of a node rank that has had no audit
    answers: dict[int, int] = {}  # of the kernel test, the newest that hosts have agreed on
    compared_step: int = 0
    first_checkpoint_step: int | None = None
    snapshots: dict[str, tuple[int, float]] = {}  # the newest step in each tier, and when
    restarts_without_progress: int = 0
    job_id: str = ""
    launch_progress: float = 0.0
    requeues_without_progress: int = 0
    # The state in which this launch is to end, and why.
    exit_plan: tuple[State, str] | None = field(default=None, name="ending")
    last_exit_reason: str = field(default="", name="last_ending")
    hosts: dict[str, HostRecord] = {}  # also those that are excluded and not in this launch
    domains: dict[str, str] = {}  # this launch's hosts in order, each with its failure domain
    checkpoints: list[CheckpointRecord] = []
    saves: list[SnapshotId] = []  # those that the script has asked for, until they are written
    last_save: SnapshotId | None = None  # its step, and the generation that asked for it
    ever_checkpointed: bool = False
    began_afresh: bool = False  # it went back before its first checkpoint, and has had none since
    incidents: list[Incident] = []
    actions: list[Action] = []
    launched_at: float = 0.0
    changes: list[Change] = []
    phases: list[PhaseRecord] = []
    parent: Parent | None = None
    notes: dict[str, Note] = {}  # this launch's newest, by their summaries
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(CAUSES, 0.0))
    accounted_until: float | None = None

    def apply(self, entry: AnyEntry) -> None:
        match entry:
            case Began():
                self.launched_at = entry.at
                launched = Action("launched", entry.at, len(self.incidents), count=entry.node_count)
                self.actions.append(launched)
                self.total_steps = entry.total_steps
                if entry.checkpoints and (entry.was_behind or not self.ever_checkpointed):
                    self._take_checks_from(entry.checkpoints)
                for host in entry.hosts:
                    self._note_move(host)
                self.clean_steps = {
                    n: c for n, c in self.clean_steps.items() if n < entry.node_count
                }
                self.hosts, self.domains = {host.id: host for host in entry.hosts}, {}
                self.checkpoints, self.saves = list(entry.checkpoints), []
                if self.state == "failed":  # a person has looked, and wants it tried again
                    self.rollbacks = []
                self.ever_checkpointed |= bool(entry.checkpoints)
                self.began_afresh &= all(checkpoint.abandoned for checkpoint in entry.checkpoints)
                self.overrides, self.proven_node_ranks = entry.overrides, set()
                self.generation = entry.generation
                self.job_id, self.launch_progress = entry.job_id, entry.progress
                self.requeues_without_progress = entry.requeues_without_progress
                if entry.resets_restarts:
                    self.restarts_without_progress = 0
                self.last_exit_reason = self.exit_plan[1] if self.exit_plan else ""
                self.exit_plan, self.resumed, self.notes = None, False, {}
                self.launch_has_resumed = False
                if entry.was_behind:  # A later generation has carried the rollback out.
                    self.rollback_step = self.before_rollback = None
            case Reconfigured():
                self.changes = standing([*self.changes, *entry.changes])
            case PhasesSet():
                self.phases = entry.phases
            case Forked():
                self.parent, self.total_steps = entry.parent, entry.total_steps
                self.checkpoints, self.overrides = [entry.checkpoint], entry.overrides
                self._take_checks_from(self.checkpoints)
                self.generation, self.ever_checkpointed = entry.checkpoint.id.generation, True
                self.step = self.resume_step = entry.parent.step
                self.state, self.reason = "stopped", f"forked from {entry.parent.run_dir}"
            case HostsAdded():
                self.domains |= entry.domains
                for name in entry.domains:
                    self.hosts.setdefault(name, HostRecord(id=name, state="spare"))
            case HostReleased():
                del self.domains[entry.host]
            case ExitPlanned():
                self.exit_plan = (entry.state, entry.reason)
                if entry.state == "failed" and self.rollback_is_exact:
                    self._withdraw_rollback()
            case RollbackWithdrawn():
                self._withdraw_rollback()
            case RollbackChosen():
                self.before_rollback = self._before_rollback() if entry.exact else None
                self.rollback_step, self.resumed = entry.step, False
                if entry.bad_step is not None:
                    self.rollbacks.append(entry.bad_step)
                    attempt = Attempt(entry.bad_step, entry.step, self.overrides)
                    self.attempts = [*self.attempts, attempt][-MAX_ATTEMPTS:]
                elif entry.exact or entry.overrides != self.overrides:
                    self.attempts = []
                self.rollback_is_exact, self.overrides = entry.exact, entry.overrides
                named = [c for c in self.checkpoints if c.id.step == entry.step]
                if not entry.exact:
                    self._abandon(lambda id: id.step > entry.step, by_choice=False)
                elif named and all(checkpoint.abandoned for checkpoint in named):
                    chosen = max(named, key=lambda c: c.id)  # A person returns to its branch.
                    self._abandon(lambda id: id.step > entry.step or id > chosen.id, by_choice=True)
                    chosen.abandoned = False
            case Audited():
                self.clean_steps[entry.node_rank] = entry.step
                if entry.replayed:
                    self.proven_node_ranks.add(entry.node_rank)
                for agreed in entry.hosts:
                    self.unaudited_hosts.pop(agreed, None)
            case Disputed(host=name, clean_step=None):
                del self.disputed_hosts[name]
            case Disputed(host=name, clean_step=int(clean_step)):
                self.disputed_hosts[name] = clean_step
            case AnswersAgreed():
                self.answers = dict([*self.answers.items(), *entry.answers][-MAX_ANSWERS:])
            case Compared():
                self.compared_step = entry.step
            case StateChanged():
                if entry.state in ("requeued", "failed"):
                    self.actions.append(Action(entry.state, entry.at, len(self.incidents)))
                self.state, self.reason = entry.state, entry.reason
            case HostChanged():
                if action := host_action(self.hosts, entry.host, entry.at, len(self.incidents)):
                    self.actions.append(action)
                self._note_move(entry.host)
                self.hosts[entry.host.id] = entry.host
            case AgentJoined():
                self.hosts[entry.host].pid = entry.pid
            case HostForgotten():
                del self.hosts[entry.host]
            case GenerationStarted():
                self.resumed = False
                self.generation, self.resume_step = entry.generation, entry.resume_step
                self.restarts_without_progress = entry.restarts_without_progress
                self.saves = [id for id in self.saves if id.step <= entry.resume_step]
            case Resumed():
                self.step, self.resumed, self.rollback_step = entry.step, True, None
                self.before_rollback, self.launch_has_resumed = None, True
                self._abandon(lambda id: id.step > entry.step, entry.by_choice)
                self.clean_steps |= {
                    n: self.step for n, c in self.clean_steps.items() if c > self.step
                }
                self.changes = [
                    c if c.keeps_step else replace(c, step=min(c.step, entry.step))
                    for c in self.changes
                ]
                self.unaudited_from = min(self.unaudited_from, entry.step)
                self.unaudited_hosts = {
                    h: c for h, c in self.unaudited_hosts.items() if c < entry.step
                }
                self.disputed_hosts = {h: min(c, self.step) for h, c in self.disputed_hosts.items()}
                self.compared_step = min(self.compared_step, entry.step)
                is_before_any = entry.step < (self.first_checkpoint_step or 1)
                if is_before_any and not self.usable_checkpoints():
                    self.began_afresh, self.first_checkpoint_step = True, None
            case IncidentChanged():
                number = entry.incident.number
                self.incidents[number : number + 1] = [entry.incident]
            case Noted():
                note = Note(at=entry.at, evidence=entry.evidence, hosts=[])
                self.notes.setdefault(entry.summary, note).hosts.append(entry.host)
                if len(self.notes) > MAX_NOTES:
                    del self.notes[next(iter(self.notes))]
            case SaveRequested():
                self.saves.append(entry.id)
                self.last_save = SnapshotId(self.generation, entry.id.step)
            case SaveDropped():
                self.saves = [id for id in self.saves if id != entry.id]
            case CheckpointAdded():
                self.saves = [id for id in self.saves if id != entry.checkpoint.id]
                self.checkpoints.append(entry.checkpoint)
                self.ever_checkpointed = True
                # Forget cordoned hosts in time, so that one that returns days later cannot force a
                # days-long rollback.
                self.unaudited_hosts = {
                    host: step
                    for host, step in self.unaudited_hosts.items()
                    if entry.checkpoint.id.step - step <= UNAUDITED_STEPS
                    or (host in self.hosts and self.hosts[host].state != "cordoned")
                }
                self.began_afresh &= entry.checkpoint.abandoned
                if (
                    self.first_checkpoint_step is None
                    or entry.checkpoint.id.step < self.first_checkpoint_step
                ):
                    self.first_checkpoint_step = entry.checkpoint.id.step
            case CheckpointsDeleted():
                self.checkpoints = [c for c in self.checkpoints if c.id not in entry.ids]
            case Progress():
                self.step, self.accounted_until = entry.step, entry.at
                self.seconds = self.seconds | entry.seconds
                self.total_steps = entry.total_steps or self.total_steps

    @property
    def has_trained(self) -> bool:
        """Without this, an earlier launch was a false start, or a script that has no Worker."""
        return bool(self.step or self.ever_checkpointed)

    @property
    def is_completing(self) -> bool:
        """Whether the last step is done, and nothing is to take the run back."""
        plan = self.exit_plan
        return plan is not None and plan[0] == "completed" and self.rollback_step is None

    def error_counts(self) -> dict[str, dict[str, int]]:
        """For each host, how many incidents of each kind name it."""
        counts: dict[str, dict[str, int]] = {}
        for incident in self.incidents:
            for host in incident.hosts:
                kinds = counts.setdefault(host, {})
                kinds[incident.kind] = kinds.get(incident.kind, 0) + 1
        return counts

    def clean_step(self, node_rank: int) -> int:
        return self.clean_steps.get(node_rank, self.unaudited_from)

    def _note_move(self, host: HostRecord) -> None:
        old = self.hosts.get(host.id)
        if old and old.node_rank is not None and old.node_rank != host.node_rank:
            step = self.clean_step(old.node_rank)
            self.unaudited_hosts[host.id] = min(step, self.unaudited_hosts.get(host.id, step))

    def _take_checks_from(self, stored: list[CheckpointRecord]) -> None:
        """This journal did not see the newest written. Format 1 did not say how far it is sound."""
        if not self.ever_checkpointed:
            self.unaudited_from = self.compared_step = stored[-1].id.step
            self.first_checkpoint_step = 0
        if checked := next((c.checked for c in reversed(stored) if c.checked), None):
            self.clean_steps, self.unaudited_from = {}, checked.audited_step
            self.compared_step = checked.compared_step
            self.unaudited_hosts = dict.fromkeys(self.unaudited_hosts, checked.audited_step)

    def _before_rollback(self) -> BeforeRollback:
        before = self.before_rollback or BeforeRollback(
            rollback_step=self.rollback_step,
            overrides=self.overrides,
            abandoned=[(checkpoint.id, checkpoint.abandoned) for checkpoint in self.checkpoints],
            lapses=False,
        )
        before.lapses = not self.launch_has_resumed
        return before

    def _withdraw_rollback(self) -> None:
        self.rollback_step, self.rollback_is_exact = None, False
        if before := self.before_rollback:
            self.rollback_step, self.overrides = before.rollback_step, before.overrides
            abandoned = dict(before.abandoned)
            for checkpoint in self.checkpoints:
                checkpoint.abandoned = abandoned.get(checkpoint.id, checkpoint.abandoned)
        self.before_rollback = None

    def _abandon(self, is_beyond: Callable[[SnapshotId], bool], by_choice: bool) -> None:
        beyond = [c for c in self.checkpoints if not c.abandoned and is_beyond(c.id)]
        tip = max((checkpoint.id for checkpoint in beyond), default=None)
        for checkpoint in beyond:
            checkpoint.abandoned, checkpoint.left_as = True, None
            if by_choice:
                checkpoint.left_as = "tip" if checkpoint.id == tip else "left"

    def has_gone_back_before(self, id: SnapshotId) -> bool:
        """Whether a checkpoint that lands only now is abandoned already."""
        is_old = id.generation < self.generation and id.step > self.resume_step
        return is_old or (not self.rollback_is_exact and not self.allows(id.step))

    def allows(self, step: int) -> bool:
        """Whether the run may resume from this step, given where it is to go back to."""
        if self.rollback_step is None:
            return True
        return step == self.rollback_step if self.rollback_is_exact else step <= self.rollback_step

    def may_start_afresh(self) -> bool:
        """The run may start from step 0 only if it never had a checkpoint that it could use."""
        if self.began_afresh:
            return self.allows(0)
        if self.rollback_step is None or self.first_checkpoint_step is None:
            return not self.ever_checkpointed
        return self.allows(0) and self.rollback_step < max(self.first_checkpoint_step, 1)

    def has_room_to_note(self, host: str, summary: str) -> bool:
        hosts = self.notes[summary].hosts if summary in self.notes else []
        return host not in hosts and len(hosts) < MAX_NOTED_HOSTS

    def usable_checkpoints(self) -> list[CheckpointRecord]:
        """The checkpoints of the surviving history, newest first."""
        known = {c.id: c for c in self.checkpoints if not c.abandoned}
        return [known[id] for id in lineage(known)]


def check_rollback(record: RunRecord, step: int, skips: Iterable[Span] = ()) -> None:
    next_batch = record.overrides.batch_of(step + 1)
    if early := [first for first, _ in skips if first < next_batch]:
        raise InputError(
            f"cannot skip batch {early[0]}: after step {step} the next is batch {next_batch}"
        )
    steps = sorted({checkpoint.id.step for checkpoint in record.checkpoints})
    if step and step not in steps:
        known = ", ".join(map(str, steps[-20:])) or "none"
        raise InputError(f"there is no checkpoint of step {step}; the run has: {known}")
