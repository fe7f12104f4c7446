"""What agents and the controller say to each other. An agent speaks for all its ranks at once."""

import functools
import operator
from typing import Any, Literal, Union

from msgspec import Struct

from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.manifest import Part
from slurmft.health.blame import Failure
from slurmft.health.findings import Finding
from slurmft.health.hangs import RankState
from slurmft.protocol.overrides import ScheduleOverrides

Tier = Literal["memory", "peer", "store"]
Checksums = dict[int, list[int]]  # by rank
Milestone = Literal["rendezvous", "build"]


class Message(Struct, tag=True, frozen=True):
    """A message's base classes say on which connections it may travel."""


class AgentMessage(Message, frozen=True):
    """From an agent to the controller."""


class Order(Message, frozen=True):
    """From the controller to an agent."""


class FromWorker(Message, frozen=True):
    """From a worker to its agent."""


class ToWorker(Message, frozen=True):
    """From an agent to one of its workers."""


def any_of(base: type[Message]) -> Any:
    """The union of all the messages that derive from `base`, as a decoder needs it."""
    derived = base.__subclasses__()
    return Union[tuple(map(any_of, derived))] if derived else base  # noqa: UP007


class Address(Struct, frozen=True, array_like=True):
    ip: str
    port: int


# From an agent.


class Standing(Struct, frozen=True):
    """An agent's part in the running generation, which a new controller needs to know."""

    node_rank: int | None
    mirrors: bool
    retain: "Retain"


class Join(AgentMessage, frozen=True):
    host: str
    pid: int
    peer_address: Address
    warm: bool = False
    standing: Standing | None = None
    generation: int = 0  # the last that it was told to start


class Heartbeat(AgentMessage, frozen=True):
    pass


class Checked(AgentMessage, frozen=True):
    """The zygote is ready, and a preflight is over."""


class Found(AgentMessage, FromWorker, frozen=True):
    finding: Finding


class Signalled(AgentMessage, frozen=True):
    """The agent got this signal. Slurm sends some of its warnings only to tasks."""

    name: str


class Mirrored(AgentMessage, frozen=True):
    id: SnapshotId
    ok: bool


class HostProbed(AgentMessage, frozen=True):
    host: str
    asked_at: float
    reached: bool


class Persisted(AgentMessage, frozen=True):
    attempt: int
    part: Part | None
    error: str = ""
    corrupt: bool = False


class Report(AgentMessage, frozen=True):
    """News of one generation. It is ignored once the run has moved on to another."""

    generation: int


class Halted(Report, frozen=True):
    holdings: list[tuple[SnapshotId, list[int]]]  # each snapshot, and the ranks held of it
    rendezvous_port: int


class Spawned(Report, frozen=True):
    pids: dict[int, int]


class Reached(Report, FromWorker, frozen=True):
    """All ranks here have a process group, or have built their state and entered a Worker."""

    milestone: Milestone


class Restored(Report, frozen=True):
    tiers: list[Tier]
    unclaimed: bytes = b""


class Unrestorable(Report, frozen=True):
    rank: int
    reason: str


class StepDone(Report, FromWorker, frozen=True):
    step: int
    rank: int  # When reports are merged, the lowest rank's scalars win.
    scalars: dict[str, float]
    seconds: float
    stall_seconds: float
    compute: list[tuple[int, int, float]] = []  # each rank, its kind of work, and its own seconds
    validation_seconds: float = 0.0
    data_seconds: float = 0.0
    audited: bool = False
    checksums: list[tuple[int, int, int]] = []  # each rank, what it is a replica of, and its sum
    grad_norms: list[tuple[int, int, float]] = []  # likewise, before the reduction
    total_steps: int | None = None
    fingerprint: int | None = None  # which batches it asked for, and below that what they held
    deterministic: bool = False  # its kernels give the same numbers each time


PLACE_BITS, CONTENT_BITS = 21, 32  # of a fingerprint, which is exact as a float in the metrics


class NotFinite(Report, FromWorker, frozen=True):
    step: int
    what: str


class Miscomputed(Report, FromWorker, frozen=True):
    """The rank has failed its self-test after this step, and takes no snapshot of it."""

    step: int
    rank: int
    what: str
    clean_step: int  # the last that the fault is unlikely to have touched


class Flipped(Report, FromWorker, frozen=True):
    """A bit of the rank's state changed between two steps of its optimizer."""

    step: int
    rank: int
    what: str  # the tensor
    clean_step: int


class Answered(Report, FromWorker, frozen=True):
    """The rank's first answers in its kernel test. They come ahead of the step's report."""

    step: int
    rank: int
    answers: list[tuple[int, int]]  # each product's key, and its checksum
    clean_step: int | None  # up to which an earlier process has tested these products, if known


class Traced(Report, FromWorker, frozen=True):
    finite: bool
    origins: dict[int, str]  # each rank that turned finite inputs into a NaN, and the operator


class Recorded(Report, frozen=True):
    """The host holds evidence of this step's products, with these results."""

    step: int
    last: bool
    chip: str
    checksums: Checksums


class Repeated(Report, frozen=True):
    host: str
    step: int
    chip: str
    checksums: Checksums
    error: str = ""


class Section(Report, FromWorker, frozen=True):
    """The script has declared that this step may last `seconds` longer."""

    step: int
    seconds: float


class Examined(Report, frozen=True):
    states: list[RankState]


class Snapshotted(Report, frozen=True):
    step: int
    taken: bool


class CheckpointWanted(Report, FromWorker, frozen=True):
    step: int


class LoopEnded(Report, FromWorker, frozen=True):
    step: int


class Paused(Report, FromWorker, frozen=True):
    """The first step after which the ranks here could stop. They wait to hear StopAt."""

    step: int


class Rewind(Report, FromWorker, frozen=True):
    step: int


class Failed(Report, FromWorker, frozen=True):
    failure: Failure


class Finished(Report, frozen=True):
    stopped: bool


def merge_steps(reports: list[StepDone]) -> StepDone:
    """One report for many: the slowest times, and each scalar from the lowest rank that has it."""
    if len(reports) == 1:
        return reports[0]
    reports = sorted(reports, key=lambda report: report.rank)
    scalars: dict[str, float] = {}
    for report in reports:
        for name, value in report.scalars.items():
            scalars.setdefault(name, value)
    fingerprints = [report.fingerprint for report in reports if report.fingerprint is not None]
    return StepDone(
        reports[0].generation,
        reports[0].step,
        reports[0].rank,
        scalars,
        max(report.seconds for report in reports),
        max(report.stall_seconds for report in reports),
        [timed for report in reports for timed in report.compute],
        max(report.validation_seconds for report in reports),
        max(report.data_seconds for report in reports),
        any(report.audited for report in reports),
        [checksum for report in reports for checksum in report.checksums],
        [norm for report in reports for norm in report.grad_norms],
        reports[0].total_steps,
        functools.reduce(operator.xor, fingerprints) if fingerprints else None,
        all(report.deterministic for report in reports),
    )


# From the controller.


class Pulse(Order, frozen=True):
    """An agent that misses these looks for a new controller."""


class Preflight(Order, frozen=True):
    others: list[Address]  # hosts to try to reach


class ProbeHost(Order, frozen=True):
    """Keep trying for this long to connect to a host that has gone quiet."""

    host: str
    asked_at: float
    address: Address
    seconds: float


class Examine(Order, frozen=True):
    generation: int


class Replay(Order, frozen=True):
    """Send again the reports of later steps, and of later snapshots, than these."""

    step: int
    snapshot_step: float

    def wants(self, report: AgentMessage) -> bool:
        if isinstance(report, Snapshotted):
            return report.step > self.snapshot_step
        return not isinstance(report, StepDone) or report.step > self.step


class Halt(Order, frozen=True):
    """End the generation, and say which snapshots are held."""

    generation: int
    kill: bool  # False: the workers wait in Worker.restore, and go on into the next generation
    step: int  # the last that was measured, for an agent that has reports to replay
    grace_seconds: float = 0.0  # workers first get SIGTERM, and this long to end by themselves
    in_place: bool = False  # Workers that can leave their step are spared, but for the `blamed`.
    blamed: list[int] = []


class Retain(Order, frozen=True):
    """What must not be overwritten: `keep`, `on_peers`, and what may yet become complete."""

    generation: int
    floor: int
    void: list[int]
    keep: list[SnapshotId]
    on_peers: list[SnapshotId]
    to_mirror: SnapshotId | None = None  # Also copy this snapshot from the mirrored hosts.
    older: list[SnapshotId] = []  # Also keep these, where their budget has room for them.


class Restore(Struct, frozen=True):
    id: SnapshotId
    sources: dict[int, list[Address]]  # for each rank, the other hosts that hold its shard
    durable: bool


class Start(Order, frozen=True):
    generation: int
    node_rank: int | None  # a spare has none
    fork: bool
    master: Address
    restore: Restore | None
    resume_step: int
    mirrors: list[tuple[Address, list[int]]]  # whose shards this host keeps copies of
    retain: Retain
    snapshot_every_steps: int
    overrides: ScheduleOverrides
    trace_step: int | None
    in_place: bool = False  # Workers that the halt spared go on, and only the others are forked.


class Persist(Order, frozen=True):
    attempt: int
    id: SnapshotId
    ranks: list[int]


class Repeat(Order, frozen=True):
    generation: int
    host: str
    source: Address
    step: int
    ranks: list[int]


class ForWorkers(Order, ToWorker, frozen=True):
    """An order that the agent only passes on to its workers."""


class Record(ForWorkers, frozen=True):
    """Keep evidence of this step's products, or of the next that begins."""

    step: int


class Drill(ForWorkers, frozen=True):
    rank: int
    fault: str


class Cadence(ForWorkers, frozen=True):
    from_step: int
    snapshot_every_steps: int


class Pause(ForWorkers, frozen=True):
    audit: bool = False  # One more step is to be begun, of which every rank keeps evidence.


class StopAt(ForWorkers, frozen=True):
    step: int
    in_place: bool = False  # The run goes on, so a worker that can waits there and does not exit.


class RewindRefused(ForWorkers, frozen=True):
    reason: str


class Dismiss(Order, frozen=True):
    reason: str
