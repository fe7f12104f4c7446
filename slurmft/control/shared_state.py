"""The parts that the recovery and the policies both work on. The phase is not among them."""

from collections.abc import Callable

from slurmft.control.context import Context
from slurmft.control.generation import Generation
from slurmft.control.hosts.membership import Membership
from slurmft.control.hosts.monitor import HostMonitor
from slurmft.control.hosts.placement import Allocation
from slurmft.control.snapshots.intervals import Intervals
from slurmft.control.snapshots.pins import Pins
from slurmft.control.snapshots.reconciler import Reconciler
from slurmft.control.snapshots.uploads import Uploads


class ControllerState:
    """Owns what outlasts a phase: the hosts, the pins, the uploads and the newest generation."""

    def __init__(
        self, context: Context, allocation: Allocation, useful_at: Callable[[int], float]
    ) -> None:
        self.context = context
        self.hosts = Membership(context, allocation)
        self.monitor = HostMonitor(context, self.hosts)
        self.pins = Pins(context)
        self.intervals = Intervals(context)
        self.uploads = Uploads(context, self.pins, self.intervals, useful_at)
        self.reconciler = Reconciler(context, self.uploads)
        self.generation: Generation | None = None  # None until this launch has started workers
        self.started_at = context.now  # when the generation began, or else this controller
        self.uses_worker = False  # a plain script has no Worker, and reports no steps


class Component:
    """A part of the machine that works on the shared state, with short names for it."""

    def __init__(self, state: ControllerState) -> None:
        self._state, self._context, self._hosts = state, state.context, state.hosts
        self._record, self._config = state.context.record, state.context.config
