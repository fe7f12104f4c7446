"""The journal's entries, and the rows that they carry.

These are a stored format: fields may be added with defaults, and none may change its meaning.
Where `field(name=...)` is given, that is the name in the file.
"""

from typing import Any, Literal, Self

from msgspec import Struct, field

from slurmft.checkpoint.ids import Branch, SnapshotId
from slurmft.protocol.overrides import ScheduleOverrides, Span

State = Literal["starting", "running", "recovering", "requeued", "stopped", "completed", "failed"]


class HostRecord(Struct, kw_only=True):
    id: str
    state: Literal["active", "spare", "cordoned"]
    node_rank: int | None = field(default=None, name="seat")
    reason: str = ""
    exclusion: Literal["none", "expiring", "lasting"] = "none"  # from later launches
    cordoned_at: float | None = None  # if it counts towards the cap on cordons
    pid: int | None = None  # its agent's, once that has joined
    job_id: str = ""  # the extra Slurm job that it came with; empty for the run's own
    # A spare that is still being tested, or a cordoned host that has failed those tests.
    on_probation: bool = False
    probations: int = 0  # the chances to come back that it has used up
    review_at: float | None = None  # when a cordoned host is tested again, or given back to Slurm
    # These two change too often to journal; they reach readers in the summary.
    last_heartbeat: float | None = None
    workers: dict[int, int] = {}


class Checked(Struct, frozen=True):
    """How far a run had been found sound when it wrote a checkpoint. The manifest keeps this."""

    audited_step: int
    compared_step: int


class CheckpointRecord(Struct, kw_only=True):
    id: SnapshotId
    uri: str
    created_at: float
    useful_seconds: float | None = None
    abandoned: bool = False  # the run went back to before it
    left_as: Literal["left", "tip"] | None = None  # if a person or a script chose to go back
    checked: Checked | None = None  # read from the manifest, if the journal was behind the store

    @classmethod
    def of(cls, id: SnapshotId, uri: str, created_at: float, branch: Branch | None) -> Self:
        """As a store has it."""
        left_as = None if branch == "abandoned" else branch
        return cls(id=id, uri=uri, created_at=created_at, abandoned=bool(branch), left_as=left_as)

    @property
    def branch(self) -> Branch | None:
        """Its mark in the store."""
        return self.left_as or "abandoned" if self.abandoned else None


class Sample(Struct, frozen=True):
    batch: int
    path: str
    token_offset: int
    tokens: int


class Incident(Struct, kw_only=True):
    number: int
    step: int
    kind: str
    ranks: list[int]
    hosts: list[str]
    detected_at: float
    summary: str
    evidence: str = ""
    suspects: tuple[str, ...] = ()
    skipped: tuple[Span, ...] = ()  # batches
    skipped_samples: list[Sample] = []  # the first few; logs/skipped-NUMBER.tsv has them all
    outage: bool = False  # training stopped for it
    phases: dict[str, float] = {}  # the recovery's seconds, in order
    recovered_at: float | None = None
    lost_seconds: float = 0.0
    resumed_step: int | None = None
    restored_from: list[str] = []


class Change(Struct, kw_only=True):
    """A config key, or "script" for the script and its arguments, that was given a new value."""

    key: str
    old: Any
    new: Any
    at: float
    step: int = 0  # the steps after this one have the new value
    keeps_step: bool = False  # If the run goes back, the earlier steps get the old value again.


class PhaseRecord(Struct, kw_only=True):
    """One of the built-in trainer's [[phases]]. It may lie in the future."""

    start_step: int  # the first step that has these values
    values: dict[str, Any]  # by dotted key


class Parent(Struct, kw_only=True):
    """The run that a fork came from. It may have been moved or deleted since."""

    run_dir: str
    run_id: str
    step: int  # the last step that the two have in common
    job_id: str = ""  # the parent's last Slurm job, whose options `restart` gives to the fork


class Entry(Struct, tag=True):
    at: float


class Began(Entry):
    """A launch began, with these hosts and with what it found in the store."""

    total_steps: int | None
    hosts: list[HostRecord]
    checkpoints: list[CheckpointRecord]
    generation: int  # the highest so far, here or in the store
    node_count: int = field(name="seats")
    overrides: ScheduleOverrides = field(name="detours")
    job_id: str
    progress: float  # a measure that the next launch compares its own with
    requeues_without_progress: int
    resets_restarts: bool = False  # the count of restarts without progress begins again at 0
    was_behind: bool = False  # the store had generations that the journal did not know of


class Reconfigured(Entry):
    """This launch has other settings than the last."""

    changes: list[Change]


class PhasesSet(Entry):
    """These replace the run's phases. Those that have begun are the same as before."""

    phases: list[PhaseRecord]


class Forked(Entry):
    """The first entry of a fork, which has a copy of one of its parent's checkpoints."""

    parent: Parent
    checkpoint: CheckpointRecord
    overrides: ScheduleOverrides
    total_steps: int | None


class HostsAdded(Entry):
    """These hosts, each with its failure domain, now belong to this launch.

    The allocation is the first such batch. A host that the run has not seen before is a spare.
    """

    domains: dict[str, str]


class HostReleased(Entry):
    """This cordoned host has been given back to Slurm, and no longer belongs to this launch."""

    host: str


class ExitPlanned(Entry, tag="EndingChosen"):
    """The launch is to end in this state, once it has saved. "recovering" is a shrink or growth."""

    state: State
    reason: str


class RollbackChosen(Entry, tag="RewindChosen"):
    """The run is to go back to this step or, unless `exact`, to any before it."""

    step: int
    exact: bool
    overrides: ScheduleOverrides = field(name="detours")
    bad_step: int | None = None  # the step that the new overrides are to get around


class RollbackWithdrawn(Entry, tag="RewindWithdrawn"):
    """A person's rollback was never carried out, and the run is as it was before."""


class Audited(Entry):
    """Whatever this node rank has computed up to this step is taken to be right."""

    node_rank: int = field(name="seat")
    step: int
    replayed: bool  # False if there was nothing to audit
    hosts: tuple[str, ...] = ()  # those that agreed, and so are sound


class Disputed(Entry):
    """An auditor differs from this host, which puts its work after `clean_step` in doubt."""

    host: str
    clean_step: int | None  # None once the doubt is over


class AnswersAgreed(Entry):
    """Several hosts got these checksums for the products of the kernel test, each with its key."""

    answers: list[tuple[int, int]]


class Compared(Entry):
    """Replicas agreed about the state after this step."""

    step: int


class StateChanged(Entry):
    state: State
    reason: str


class HostChanged(Entry):
    host: HostRecord


class AgentJoined(Entry):
    """A host's agent has joined this launch, so a later controller expects to hear from it."""

    host: str
    pid: int


class HostForgotten(Entry):
    host: str


class GenerationStarted(Entry):
    generation: int
    resume_step: int
    restarts_without_progress: int
    reason: str


class Resumed(Entry):
    """Every rank has restored this step, so what came after it is no longer the run's history."""

    step: int
    tiers: list[str]
    by_choice: bool = False  # a person or the script chose the step


class IncidentChanged(Entry):
    incident: Incident


class Noted(Entry):
    host: str
    summary: str
    evidence: str


class SaveRequested(Entry):
    """The script has asked for this snapshot to become a checkpoint."""

    id: SnapshotId


class SaveDropped(Entry):
    id: SnapshotId


class CheckpointAdded(Entry):
    checkpoint: CheckpointRecord


class CheckpointsDeleted(Entry):
    ids: list[SnapshotId]


class Progress(Entry):
    """Every second up to `at` is in one of `seconds`."""

    step: int
    seconds: dict[str, float]
    total_steps: int | None = None  # set when a script has announced a new total


AnyEntry = (
    Began
    | Reconfigured
    | PhasesSet
    | Forked
    | HostsAdded
    | HostReleased
    | ExitPlanned
    | RollbackChosen
    | RollbackWithdrawn
    | Audited
    | Disputed
    | AnswersAgreed
    | Compared
    | StateChanged
    | HostChanged
    | AgentJoined
    | HostForgotten
    | GenerationStarted
    | Resumed
    | IncidentChanged
    | Noted
    | SaveRequested
    | SaveDropped
    | CheckpointAdded
    | CheckpointsDeleted
    | Progress
)
