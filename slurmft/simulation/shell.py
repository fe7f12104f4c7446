"""What `control.controller` does for the state machine, in virtual time."""

import itertools
from collections import deque
from typing import TYPE_CHECKING, Protocol, cast

import msgspec

from slurmft.control import events as ev
from slurmft.control.curves import Point, point
from slurmft.control.machine import Machine
from slurmft.health.spikes import HISTORY_STEPS
from slurmft.history.entries import AnyEntry, Resumed
from slurmft.history.record import RunRecord
from slurmft.protocol.messages import Halt
from slurmft.protocol.overrides import ScheduleOverrides

if TYPE_CHECKING:
    from slurmft.simulation.world import World


class Witness(Protocol):
    """Sees the machine's actions, in runs of one kind, before they are carried out."""

    def __call__(self, actions: list[ev.Action], /) -> None: ...


class Shell:
    def __init__(self, world: "World") -> None:
        self._world = world
        self._clock = world.clock
        self.record = RunRecord()
        self.machine: Machine | None = None
        self.witnesses: list[Witness] = []
        self.dies_after_actions: int | None = None  # in the next batch that is as long
        self._summary = msgspec.json.encode(self.record)
        self._unsummarised: list[AnyEntry] = []
        self._history: deque[Point] = deque(maxlen=HISTORY_STEPS)
        self._measured = (0, 0)  # the generation and step at which the metrics end

    def launch(self) -> None:
        stored = self._world.store.checkpoints()
        generation = max((checkpoint.id.generation for checkpoint in stored), default=0)
        self._carry_out(self._new_machine().launch(stored, generation, ScheduleOverrides()))

    def adopt(self, lost_batch_host: str = "") -> None:
        machine = self._new_machine()
        generation, step = self._measured
        step = step if generation == self.record.generation else self.record.resume_step
        self._carry_out(
            machine.rescue(step, lost_batch_host) if lost_batch_host else machine.adopt(step)
        )

    def die(self) -> None:
        """Only the journal and the last summary are left."""
        self.machine, self.dies_after_actions = None, None
        self.record = msgspec.json.decode(self._summary, type=RunRecord)
        for entry in self._unsummarised:
            self.record.apply(_copy(entry))

    def summarise(self) -> None:
        self._summary, self._unsummarised = msgspec.json.encode(self.record), []

    def post(self, event: ev.Event) -> None:
        if self.machine and (actions := self.machine.handle(event, self._clock.now)):
            self._carry_out(actions)

    def _new_machine(self) -> Machine:
        site = self._world.site
        self.machine = Machine(
            site.fitted, self.record, site.allocation, True, self._clock.now, list(self._history)
        )
        return self.machine

    def _carry_out(self, actions: list[ev.Action]) -> None:
        world = self._world
        if world.kills_controllers:
            self._unsummarised += [_copy(a.entry) for a in actions if isinstance(a, ev.Journal)]
        if (count := self.dies_after_actions) is not None and count < len(actions):
            # The whole batch is in the journal before any of it is carried out.
            journaled = [a for a in actions[count:] if isinstance(a, ev.Journal)]
            self.dies_after_actions = None
            self._carry_out_some([a for a in actions[:count] if not isinstance(a, ev.Exit)])
            self._carry_out_some(list(journaled))
            world.site.lose_controller()
        else:
            self._carry_out_some(actions)

    def _carry_out_some(self, actions: list[ev.Action]) -> None:
        world = self._world
        for kind, group in itertools.groupby(actions, type):
            alike = list(group)
            for witness in self.witnesses:
                witness(alike)
            if kind is ev.Send:
                world.fleet.send(cast(list[ev.Send], alike))
            else:
                for action in alike:
                    self._carry_out_one(action)

    def _carry_out_one(self, action: ev.Action) -> None:
        world, machine = self._world, self.machine
        match action:
            case ev.Journal():
                if isinstance(action.entry, Resumed):
                    self._measured = (self.record.generation, action.entry.step)
                    while self._history and self._history[-1][0] > action.entry.step:
                        self._history.pop()
            case ev.Broadcast():
                world.fleet.broadcast(action.order)
                if isinstance(action.order, Halt):
                    world.watch()
            case ev.Measure():
                self._measured = (action.step.generation, action.step.step)
                self._history.append(point(action.step.step, action.step.scalars))
            case ev.Commit() | ev.Prune() | ev.Discard():
                self._clock.after(world.jitter(), self._use_store, machine, action)
            case ev.Exit() | ev.Relayed():
                self._clock.after(0, world.site.on_action, machine, action)

    def _use_store(self, machine: Machine, action: ev.Commit | ev.Prune | ev.Discard) -> None:
        """The store has done its part some time before the controller hears so, if it ever does."""
        store = self._world.store
        if machine is not self.machine:
            return
        event: ev.Event
        if isinstance(action, ev.Commit):
            event = store.commit(action, self._clock.now)
        elif isinstance(action, ev.Discard):
            store.discard(action.id)
            event = ev.Discarded(action.id)
        elif store.is_up and (gone := store.prune(action)):
            event = ev.Pruned(gone)
        else:
            return
        self._clock.after(self._world.jitter(), self._post_to, machine, event)

    def _post_to(self, machine: Machine, event: ev.Event) -> None:
        if machine is self.machine:
            self.post(event)


def _copy(entry: AnyEntry) -> AnyEntry:
    copied: AnyEntry = msgspec.json.decode(msgspec.json.encode(entry), type=AnyEntry)
    return copied
