"""What goes into the agent's state machine, and what comes out."""

from msgspec import Struct

from slurmft.checkpoint.ids import SnapshotId
from slurmft.protocol import messages as msg


class Send(Struct, frozen=True, gc=False):
    """Send this to the controller."""

    message: msg.AgentMessage


class ToWorker(Struct, frozen=True, gc=False):
    rank: int
    message: msg.ToWorker
    fd: int | None = None


class StartWorkers(Struct, frozen=True):
    """Fork these ranks. Each answers with WorkerForked, and in the end with WorkerExited.

    Those that are `kept` have a process, which rejoins. Any other that Stop spared is killed first.
    """

    start: msg.Start
    ranks: list[int]
    kept: list[int] = []


class Stop(Struct, frozen=True):
    """Open a new rendezvous port, and answer with Stopped.

    With `kill`, first end every child process. Workers get `grace_seconds` to exit by themselves.
    The ranks to `spare` are told to leave their step, and are killed only if they are late.
    """

    kill: bool
    grace_seconds: float
    spare: list[int] = []


class Fetch(Struct, frozen=True):
    """Copy each rank's shard from its holder into the snapshot cache, and answer with Fetched."""

    id: SnapshotId
    shards: list[tuple[msg.Address, int]]
    is_mirror: bool  # a copy of another host's ranks; otherwise one to restore from


class OfferEvidence(Struct, frozen=True):
    """Serve auditors the files that came with the workers' latest claims."""

    id: SnapshotId


class ExplainExit(Struct, frozen=True):
    """A worker died without saying why. Read its log, and answer with Failed."""

    generation: int
    rank: int
    status: int


# The machine passes these orders on as they are. The shell answers the first five with Checked,
# Persisted, Repeated, Examined and HostProbed.
Task = msg.Preflight | msg.Persist | msg.Repeat | msg.Examine | msg.ProbeHost | msg.Dismiss
Action = Send | ToWorker | StartWorkers | Stop | Fetch | OfferEvidence | ExplainExit | Task


class Connection(Struct, frozen=True):
    """A connection to a controller has opened or closed."""

    is_open: bool


class FromWorker(Struct, frozen=True, gc=False):
    rank: int
    message: msg.FromWorker


class WorkerForked(Struct, frozen=True):
    rank: int
    pid: int


class WorkerExited(Struct, frozen=True):
    """Comes after all that the worker sent. A negative status is the signal that ended it."""

    rank: int
    status: int


class Stopped(Struct, frozen=True):
    rendezvous_port: int
    survivors: list[int] = []


class Fetched(Struct, frozen=True):
    fetch: Fetch
    ok: bool


class SlotReleased(Struct, frozen=True):
    """A transfer has finished reading a slot."""


Result = WorkerForked | WorkerExited | Stopped | Fetched | SlotReleased
# An AgentMessage is the answer to a task, a probe's finding or a signal, for the controller.
Event = msg.Order | Connection | FromWorker | Result | msg.AgentMessage
