"""What a worker and its agent say to each other, beside the reports that the agent passes on."""

from typing import Literal

from slurmft.checkpoint.ids import SnapshotId
from slurmft.health.hangs import RankState
from slurmft.protocol import messages as msg
from slurmft.protocol.messages import Message, Tier
from slurmft.protocol.overrides import ScheduleOverrides


class Open(Message, frozen=True):
    """Asks for a Source: the first, or the next if the last one was corrupt."""

    corrupt: str = ""


class Loaded(Message, frozen=True):
    unclaimed: bytes


class Reserve(Message, frozen=True):
    """Asks for the slot of the next snapshot, giving back any that was granted and not used."""

    nbytes: int


class Sealed(Message, frozen=True):
    """The granted slot now holds this step's shard."""

    step: int
    nbytes: int


class Skipped(Message, frozen=True):
    step: int


class Stopping(Message, frozen=True):
    """The exit that follows is because of StopAt, not because the work is done."""


class Claim(Message, frozen=True):
    """The results of an audited step's products. Comes with the evidence's descriptor, if any."""

    step: int
    last: bool
    chip: str
    checksums: list[int]


class Recomputed(Message, frozen=True):
    """From the process that has repeated another rank's products."""

    checksums: list[int]
    chip: str
    error: str = ""


class Described(Message, frozen=True):
    """Sent at once, and again when the flight record has been written."""

    state: RankState
    done: bool


class Describe(Message, frozen=True):
    flight_record_path: str


class Terminate(Message, frozen=True):
    """For a script with no Worker: it is to get SIGTERM, as from torchrun."""


class Source(Message, frozen=True):
    """Where to restore from. A shard in memory comes with its slot's descriptor."""

    generation: int
    snapshot_every_steps: int
    overrides: ScheduleOverrides
    trace_step: int | None
    tier: Tier | Literal["nothing"]
    id: SnapshotId | None
    slot_number: int = 0
    nbytes: int = 0


class Grant(Message, frozen=True):
    """Comes with the slot's descriptor."""

    slot_number: int
    live_slots: list[int]  # the worker unmaps any other


FromWorker = (
    Open
    | Loaded
    | Reserve
    | Sealed
    | Skipped
    | Stopping
    | Described
    | Claim
    | msg.Found
    | msg.NotFinite
    | msg.Traced
    | msg.Section
    | msg.Reached
    | msg.StepDone
    | msg.CheckpointWanted
    | msg.LoopEnded
    | msg.Paused
    | msg.Rewind
    | msg.Failed
)
ToWorker = (
    Source
    | Grant
    | Describe
    | Terminate
    | msg.Drill
    | msg.Record
    | msg.Cadence
    | msg.Pause
    | msg.StopAt
    | msg.RewindRefused
)
