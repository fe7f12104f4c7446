"""What goes into the state machine, and what comes out."""

from collections.abc import Callable, Collection

from msgspec import Struct

from slurmft.checkpoint.ids import Branch, SnapshotId
from slurmft.checkpoint.manifest import Part
from slurmft.history.entries import AnyEntry, Checked, HostRecord, Sample, State
from slurmft.history.requests import Request
from slurmft.protocol.messages import AgentMessage, Order, StepDone
from slurmft.protocol.overrides import ScheduleOverrides


class Tick(Struct, frozen=True):
    """Time has passed. The shell sends several a second."""


class Received(Struct, frozen=True, gc=False):
    """A message that is merged over several hosts lists them all in `hosts`, the sender too."""

    host: str
    message: AgentMessage
    hosts: Collection[str] = ()


class Disconnected(Struct, frozen=True):
    host: str


class Asked(Struct, frozen=True):
    """An operator has made this request, which gets an Answer under the same name."""

    name: str
    request: Request


class Relayed(Struct, tag=True, frozen=True):
    """Passes between the controller and its supervisor, which deals with Slurm."""


class HostsAllocated(Relayed, frozen=True):
    """An extra job has these hosts, each with its failure domain. It may be old news."""

    job_id: str
    domains: dict[str, str]


class HostsLeaving(Relayed, frozen=True):
    """An extra job is about to end, or has ended. It may be old news."""

    job_id: str
    hosts: list[str]
    reason: str


class HostsExpected(Relayed, frozen=True):
    queued: int  # the hosts that extra jobs are waiting for
    refills: bool  # more will be asked for when they are needed


class HostGone(Relayed, frozen=True):
    """The host's agent has ended, and will not be started again."""

    host: str
    reason: str
    evidence: str = ""


class SlurmStepLost(Relayed, frozen=True):
    """Slurm has ended the Slurm step in which these hosts' agents ran."""

    hosts: list[str]
    evidence: str = ""


class NetworkChecked(Relayed, frozen=True):
    interrupted: bool


class StopRequested(Relayed, frozen=True):
    reason: str
    state: State = "stopped"


class Committed(Struct, frozen=True):
    attempt: int
    id: SnapshotId
    uri: str


class CommitFailed(Struct, frozen=True):
    attempt: int
    error: str


class Reconciled(Struct, frozen=True):
    number: int
    deleted: list[SnapshotId]  # by retention or by a person
    missing: list[SnapshotId]


class ReconcileFailed(Struct, frozen=True):
    number: int
    error: str
    taken_over: bool


class Pruned(Struct, frozen=True):
    ids: list[SnapshotId]


class Discarded(Struct, frozen=True):
    id: SnapshotId


class Remarked(Struct, frozen=True):
    """The shell has met something that calls for a note, and for no action."""

    summary: str
    evidence: str


class Located(Struct, frozen=True):
    """The samples that an incident skipped have been found in the data files."""

    incident: int
    samples: list[Sample]


FromSupervisor = (
    HostsAllocated
    | HostsLeaving
    | HostsExpected
    | HostGone
    | SlurmStepLost
    | NetworkChecked
    | StopRequested
)
Event = (
    Tick
    | Received
    | Disconnected
    | Asked
    | FromSupervisor
    | Committed
    | CommitFailed
    | Reconciled
    | ReconcileFailed
    | Pruned
    | Discarded
    | Located
    | Remarked
)


class Journal(Struct, frozen=True):
    """The shell makes a batch's entries durable before it acts, except for audits and joins."""

    entry: AnyEntry


class Send(Struct, frozen=True, gc=False):
    host: str
    order: Order


class SendEach(Struct, frozen=True):
    """An order for each of these hosts. The shell makes each as it sends it, and keeps none."""

    hosts: Collection[str]
    order_for: Callable[[str], Order]


class Broadcast(Struct, frozen=True):
    order: Order


class Measure(Struct, frozen=True):
    """A step that every rank has completed, for the metrics."""

    step: StepDone


class Commit(Struct, frozen=True):
    attempt: int
    id: SnapshotId
    parts: list[Part]
    overrides: ScheduleOverrides  # those that the snapshot was trained with
    checked: Checked


class Reconcile(Struct, frozen=True):
    """Mark these branches in the store, and look for what is `known`. The shell keeps the order."""

    number: int
    branches: dict[SnapshotId, Branch | None]
    known: list[SnapshotId]
    last: SnapshotId | None  # look for each of its shards too


class Prune(Struct, frozen=True):
    protect: list[SnapshotId]
    unusable: list[SnapshotId]


class Discard(Struct, frozen=True):
    """Free the shards of a failed upload: on a full disk they would keep the next from fitting."""

    id: SnapshotId


class Answer(Struct, frozen=True):
    name: str
    accepted: bool
    text: str


class Exit(Struct, frozen=True):
    pass


class StartAgents(Relayed, frozen=True):
    hosts: list[str]


class Draining(Relayed, frozen=True):
    """The host will train no more, and is cordoned once others have restored its shards."""

    host: str


class Cordoned(Relayed, frozen=True):
    host: HostRecord


class Readmitted(Relayed, frozen=True):
    """The host is not a bad one. If it `is_member`, it is a spare now."""

    host: str
    is_member: bool = True


class GiveBack(Relayed, frozen=True):
    """The run has no more use for this host, which Slurm may give to others, or have repaired."""

    host: str
    job_id: str  # empty for the run's own job


class FindExtraJobs(Relayed, frozen=True):
    """A person has submitted a job for more spares."""


class CheckNetwork(Relayed, frozen=True):
    """Asks for NetworkChecked, once this host can reach the rest of the cluster."""


class Signalled(Relayed, frozen=True):
    name: str


class Alive(Relayed, frozen=True):
    """The shell sends this to the supervisor every second."""

    url: str


ToSupervisor = (
    StartAgents
    | Draining
    | Cordoned
    | Readmitted
    | GiveBack
    | FindExtraJobs
    | CheckNetwork
    | Signalled
    | Alive
)
Action = (
    Journal
    | Send
    | SendEach
    | Broadcast
    | Measure
    | Commit
    | Reconcile
    | Prune
    | Discard
    | Answer
    | Exit
    | ToSupervisor
)
