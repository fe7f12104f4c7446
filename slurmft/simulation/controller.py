"""The shell around the controller's state machine, in virtual time."""

import itertools
from collections import deque
from collections.abc import Callable
from typing import Literal

import msgspec

from slurmft.control import events as ev
from slurmft.control import recovery
from slurmft.control.hosts.placement import Allocation
from slurmft.control.launch_journal import is_behind
from slurmft.control.policies.spikes import Point, point
from slurmft.health.spikes import HISTORY_STEPS
from slurmft.history.entries import AnyEntry, Resumed
from slurmft.history.record import RunRecord
from slurmft.simulation.cluster import Cluster
from slurmft.simulation.machine import MergedMachine, SimulatedMachine
from slurmft.simulation.store import Request

Directory = Literal["sound", "full", "missing"]
decode_entry: Callable[[bytes], AnyEntry] = msgspec.json.Decoder(AnyEntry).decode


def _singly(action: ev.Action) -> list[ev.Action]:
    if isinstance(action, ev.SendEach):
        return [ev.Send(host, action.order_for(host)) for host in action.hosts]
    return [action]


class Controller:
    """Owns the current machine, if there is one, and what outlives it in the run directory."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._clock = cluster.clock
        self.record = RunRecord()
        self.machine: SimulatedMachine | None = None
        self.new_machine = SimulatedMachine
        self.builtin = True  # False for a script, which may have no Worker
        # Each listener gets the machine's actions, in runs of one kind.
        self.listeners: list[Callable[[list[ev.Action]], None]] = []
        self.may_die = False  # If so, time passes tick by tick, and each tick writes a summary.
        self.dies_after_actions: int | None = None  # in the next batch that has more than these
        self.on_crash: Callable[[], None] = self.die
        self._summary = msgspec.json.encode(self.record)
        self._unsummarised: list[bytes] = []
        self._unwritten: list[bytes] = []
        self.directory: Directory = "sound"
        self.on_forgetting: Callable[[], None] = lambda: None  # The journal has lost entries.
        self._history: deque[Point] = deque(maxlen=HISTORY_STEPS)
        self._reconciled_at = 0.0
        self._measured = (0, 0)  # the generation and step at which the metrics end

    @property
    def is_running(self) -> bool:
        return self.machine is not None and not isinstance(self.machine.phase, recovery.Done)

    @property
    def is_between_generations(self) -> bool:
        return self.machine is not None and isinstance(
            self.machine.phase, recovery.Halting | recovery.Saving
        )

    def launch(self, allocation: Allocation) -> None:
        store, states = self._cluster.store, self._cluster.states
        generation = max(
            (id.generation for id in (*store.manifests, *store.committed_at, *store.shards)),
            default=0,
        )
        for id in [id for id in states if id.generation > max(generation, self.record.generation)]:
            del states[id]  # Its generation has left no trace, and the number will be used again.
        stored, overrides = store.checkpoints(), self.record.overrides
        usable = [c for c in stored if not c.abandoned and c.id in store.manifests]
        if usable and is_behind(self.record, stored):
            manifest = store.manifests[usable[-1].id]
            overrides, usable[-1].checked = manifest.overrides, manifest.checked
        machine = self._new_machine(allocation)
        self._carry_out(machine.launch(stored, generation, overrides, store.pruned))

    def adopt(self, allocation: Allocation, lost_batch_host: str) -> None:
        machine = self._new_machine(allocation)
        generation, step = self._measured
        step = step if generation == self.record.generation else self.record.resume_step
        self._carry_out(
            machine.rescue(step, lost_batch_host) if lost_batch_host else machine.adopt(step)
        )

    def die(self) -> None:
        """Leaves only the last summary, and the journal since. A successor waits for the disk."""
        self.machine, self.dies_after_actions = None, None
        self.record = msgspec.json.decode(self._summary, type=RunRecord)
        for line in self._unsummarised:
            self.record.apply(decode_entry(line))
        forgotten, self._unwritten = self._unwritten, []
        self.set_directory("sound")
        if forgotten:
            self.on_forgetting()

    def summarise(self) -> None:
        if self.directory == "sound":
            self._summary, self._unsummarised = msgspec.json.encode(self.record), []

    def set_directory(self, directory: Directory) -> None:
        self.directory = directory
        if directory == "sound":
            self._unsummarised += self._unwritten
            self._unwritten = []

    def put_back(self, older: bytes) -> None:
        """Replaces the journal of a run that is not live with one that folds to `older`."""
        self._summary, self._unsummarised = older, []
        self.die()
        self.on_forgetting()

    def post(self, event: ev.Event) -> None:
        if self.machine and (actions := self.machine.handle(event, self._clock.now)):
            self._carry_out(actions)

    def later(self, seconds: float, call: Callable[..., None], *arguments: object) -> None:
        """Makes the call only if the present machine is still the controller by then."""
        machine = self.machine
        self._clock.after(seconds, lambda: call(*arguments) if machine is self.machine else None)

    def _new_machine(self, allocation: Allocation) -> SimulatedMachine:
        config, now, history = self._cluster.fitted, self._clock.now, list(self._history)
        self.machine = self.new_machine(config, self.record, allocation, self.builtin, now, history)
        return self.machine

    def _carry_out(self, actions: list[ev.Action]) -> None:
        if not isinstance(self.machine, MergedMachine):
            actions = [each for action in actions for each in _singly(action)]
        dies = (count := self.dies_after_actions) is not None and count < len(actions)
        if dies:  # The whole batch is in the journal before any of it is carried out.
            done = [action for action in actions[:count] if not isinstance(action, ev.Exit)]
            actions = [*done, *(a for a in actions[count:] if isinstance(a, ev.Journal))]
        for kind, group in itertools.groupby(actions, type):
            alike = list(group)
            for listener in self.listeners:
                listener(alike)
            for action in alike if kind is not ev.Send else ():
                self._carry_out_one(action)
        if dies:
            self.on_crash()

    def _carry_out_one(self, action: ev.Action) -> None:
        match action:
            case ev.Measure():
                self._measured = (action.step.generation, action.step.step)
                self._history.append(point(action.step.step, action.step.scalars))
            case ev.Journal():
                if self.may_die:
                    lines = self._unsummarised if self.directory == "sound" else self._unwritten
                    lines.append(msgspec.json.encode(action.entry))
                if isinstance(action.entry, Resumed):
                    self._measured = (self.record.generation, action.entry.step)
                    while self._history and self._history[-1][0] > action.entry.step:
                        self._history.pop()
            case ev.Exit():  # The real shell waits here until the journal is written.
                self.set_directory("sound")
            case ev.Commit() | ev.Prune() | ev.Discard():
                self.later(self._cluster.jitter(), self._use_store, action)
            case ev.Reconcile():  # These take turns, as in the real shell.
                now = self._clock.now
                self._reconciled_at = max(self._reconciled_at, now) + self._cluster.jitter()
                self.later(self._reconciled_at - now, self._use_store, action)

    def _use_store(self, action: Request) -> None:
        """The store does its part some time before the controller hears so, if it ever does."""
        if self.directory == "missing":  # The lease cannot be confirmed.
            self.later(1, self._use_store, action)
        elif event := self._cluster.store.do(action, self._clock.now):
            self.later(self._cluster.jitter(), self.post, event)
