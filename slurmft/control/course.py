"""Where the run stands: the state that the machine's parts share."""

from enum import Enum, auto

from slurmft.config import Config
from slurmft.control.cadence import Cadences
from slurmft.control.events import Context
from slurmft.control.generation import Generation
from slurmft.control.inventory import Inventory
from slurmft.control.ledger import Ledger
from slurmft.control.placement import Allocation
from slurmft.control.roster import Roster
from slurmft.control.uploads import Uploads
from slurmft.history.entries import EndingChosen, State, StateChanged

# When there are two reasons to end, the later in this list decides how.
_ENDINGS: tuple[State, ...] = ("recovering", "requeued", "failed", "stopped", "completed")


class Phase(Enum):
    ADOPTING = auto()
    HALTING = auto()
    RESTORING = auto()
    TRAINING = auto()
    SAVING = auto()
    DONE = auto()


class Course:
    def __init__(
        self, context: Context, config: Config, allocation: Allocation, ledger: Ledger
    ) -> None:
        self.context = context
        self.record = context.record
        self.config = config
        self.allocation = allocation
        self.ledger = ledger
        self.cadences = Cadences(context, config)
        self.uploads = Uploads(context, config, ledger, self.cadences)
        self.roster = Roster(context, config, allocation)
        self.inventory = Inventory(config.parallel.world_size)
        self.generation: Generation | None = None
        self.phase = Phase.HALTING
        self.deadline = self.started_at = context.now  # the latter is the generation's
        self.trace_step: int | None = None  # workers are to replay it, and say where a NaN arose
        self.uses_worker = False  # a script may be an ordinary one, which reports no steps

    @property
    def workers_run(self) -> bool:
        return self.phase in (Phase.RESTORING, Phase.TRAINING)

    def allow(self, seconds: float) -> None:
        self.deadline = self.context.now + seconds

    def set_state(self, state: State, reason: str) -> None:
        self.context.journal(StateChanged(self.context.now, state, reason))

    def end(self, state: State, reason: str) -> None:
        """Decides that the next halt is this launch's last."""
        ending = self.record.ending
        if ending is None or _ENDINGS.index(state) > _ENDINGS.index(ending[0]):
            self.context.journal(EndingChosen(self.context.now, state, reason))

    def charge_start(self) -> None:
        self.ledger.charge("restart" if self.record.state == "recovering" else "startup")
