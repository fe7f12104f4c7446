"""What a worker and its agent say to each other, beside the reports that the agent passes on."""

from typing import Literal

from slurmft.checkpoint.ids import SnapshotId
from slurmft.health.hangs import RankState
from slurmft.protocol.messages import FromWorker, Message, Tier, ToWorker, any_of
from slurmft.protocol.overrides import ScheduleOverrides


class Open(FromWorker, frozen=True):
    """Asks for a Source: the first, or the next if the last one was corrupt."""

    corrupt: str = ""


class Loaded(FromWorker, frozen=True):
    unclaimed: bytes


class Reserve(FromWorker, frozen=True):
    """Asks for the slot of the next snapshot, giving back any that was granted and not used."""

    nbytes: int


class Sealed(FromWorker, frozen=True):
    """The granted slot now holds this step's shard."""

    step: int
    nbytes: int


class Skipped(FromWorker, frozen=True):
    step: int


class Stopping(FromWorker, frozen=True):
    """The worker is about to exit because of StopAt, not because its work is done."""

    waits: bool = False  # It does not exit, but waits to be told to Leave.


class Reentrant(FromWorker, frozen=True):
    """Whether the process can now be told to Leave, in place of being killed."""

    is_able: bool


class Left(FromWorker, frozen=True):
    """The process has dropped its step, its groups and its slot, and waits to Rejoin."""


class Claim(FromWorker, frozen=True):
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


class Described(FromWorker, frozen=True):
    """Sent at once, and again when the stacks and the flight record have been written."""

    state: RankState
    done: bool


class Describe(ToWorker, frozen=True):
    stacks_path: str
    flight_record_path: str


class Terminate(ToWorker, frozen=True):
    """Sends SIGTERM to a script that has no Worker, as torchrun would."""


class Leave(ToWorker, frozen=True):
    """Aborts the process groups and the step."""


class Rejoin(ToWorker, frozen=True):
    """Stands for a fork: from here on the process says all that a new one would."""

    generation: int
    env: dict[str, str]


class Source(ToWorker, frozen=True):
    """Where to restore from. A shard in memory comes with its slot's descriptor."""

    generation: int
    snapshot_every_steps: int
    overrides: ScheduleOverrides
    trace_step: int | None
    tier: Tier | Literal["nothing"]
    id: SnapshotId | None
    slot_number: int = 0
    nbytes: int = 0


class Grant(ToWorker, frozen=True):
    """Comes with the slot's descriptor."""

    slot_number: int
    live_slots: list[int]  # The worker unmaps any other.


# What each end of a worker's socket decodes.
FROM_WORKER, TO_WORKER = any_of(FromWorker), any_of(ToWorker)
