"""What a worker keeps for as long as its process lives, and how it enters each generation.

    process     Runtime      the link, the mapped and pinned slots, and their threads
    generation  Generation   the schedule that the controller gave, and the newest snapshot
    `with`      Session      the guards' hooks in the script's model, and the step's timing

A process may see several generations and several `with Worker(...)` blocks. Each block after the
first starts a generation, and so do `Worker.restore` and a recovery in place.
"""

import atexit
import functools
import os
import time
from dataclasses import dataclass, field
from typing import Any

import torch

from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.repository import Repository
from slurmft.checkpoint.snapshotter import Snapshotter
from slurmft.config import Config
from slurmft.errors import CorruptError, Error, InputError, StoreError
from slurmft.health.findings import Finding
from slurmft.history.rundir import RunDir
from slurmft.protocol import local, unclaimed
from slurmft.protocol import messages as msg
from slurmft.protocol.overrides import ScheduleOverrides
from slurmft.worker.blocks import models_in, tensors_in
from slurmft.worker.drills.drills import Drills
from slurmft.worker.guards.switch import Switch
from slurmft.worker.kept import Kept
from slurmft.worker.link import Link
from slurmft.worker.repeats import Repeats
from slurmft.worker.slots import Slots
from slurmft.worker.verdicts import Verdicts

LAST_SNAPSHOT_SECONDS = 1.0  # how long a failing worker waits for a copy in flight
STORE_RETRY_SECONDS = 2.0


@dataclass
class Generation:
    """Owns this rank's part of one generation. Each restore replaces it."""

    overrides: ScheduleOverrides = field(default_factory=ScheduleOverrides)
    trace_step: int | None = None
    snapshot_every_steps: int = 1
    snapshot_step: int = 0  # the step of the newest snapshot, taken or restored
    has_snapshot: bool = False  # Step 0 has one only if the script has saved it.
    is_entered_with_snapshot: bool = False  # The script runs its code before the loop again.


class Runtime:
    """Owns what outlives a generation: the link, the snapshotter, its slots and the fire drills."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.config = config = Config.load(os.environ["SLURMFT_CONFIG"])
        self.snapshotter = Snapshotter(
            {}, link.rank, config.parallel.world_size, config.checkpoint.copy_threads
        )
        self.slots = Slots(link, self.snapshotter)
        self.verdicts = Verdicts()
        self.drills = Drills(config, link.rank, self.snapshotter.fence)
        self.repeats = Repeats(config, link.rank)
        self.generation = Generation()
        self._trained: list[Any] = []  # the models, or else the tensors, of the first block
        self._entered = self._left_by_error = False
        self._kept: Kept | None = None  # from the first block that may be entered again in place

    def enter(self, state: dict[str, Any]) -> None:
        """Makes `state` the one that is saved and restored, until `leave`."""
        if self._entered:
            raise InputError("a script may be in only one slurmft.Worker; put all state in it")
        self._offer_to_stay(state)
        self.snapshotter.bind(state)
        trained = list(models_in(state)) or tensors_in(state)
        # A second training, as in a sweep, would silently start from the first one's weights.
        if self.link.in_use and set(map(id, trained)) != set(map(id, self._trained)):
            raise InputError(
                "a later slurmft.Worker continues the same run, so its state must have the same "
                "models as the first: start another run to train another model"
            )
        self._trained, self._entered = trained, True
        atexit.unregister(self.snapshotter.close)

    def _offer_to_stay(self, state: dict[str, Any]) -> None:
        mode = self.config.health.in_place
        wanted = mode == "always" or (mode == "auto" and not torch.cuda.is_initialized())
        if self._kept:
            self._kept.enter(state)
        elif self.link.in_place and wanted:
            with Switch("recovery in place"):
                (kept := Kept()).enter(state)
                self._kept = kept
        self.link.set_reentrant(self.link.in_place and self._kept is not None)

    def start_over(self) -> None:
        """Lets go of an aborted generation. The next block is then entered as the first was."""
        assert self._kept
        self._kept.reset()
        self.verdicts.start_over()
        self.slots.start_over()
        self.snapshotter.start_over()
        self.repeats = Repeats(self.config, self.link.rank)
        self.generation, self._trained = Generation(), []
        self._entered = self._left_by_error = False

    def resume(self) -> None:
        """Restores the state as a block begins. A later block gets the newest snapshot."""
        link, step = self.link, self.generation.snapshot_step
        if not link.in_use:
            link.in_use = True
            link.send(msg.Reached(link.generation, "build"))
            link.send(local.Open())
            self.await_restore()
            self.generation.is_entered_with_snapshot = self.generation.has_snapshot
        elif step:
            self.rewind(step)
        elif self._left_by_error:
            raise Error("cannot enter a Worker again: an error came before the first snapshot")

    def leave(self, failing: bool) -> None:
        self._entered, self._left_by_error = False, failing
        self.link.phase = "after the loop"
        self.drills.remove_hooks()
        self.slots.flush(LAST_SNAPSHOT_SECONDS if failing else None)
        if not failing:  # After an error the GPU may be stuck, and unpinning would wait for it.
            atexit.register(self.snapshotter.close)

    def rewind(self, step: int) -> None:
        """Asks for a generation that starts from `step`. Every rank must ask for the same."""
        self.snapshotter.fence()
        self.verdicts.start_over()
        self.slots.flush()
        self.repeats.on_rewind()
        self.link.send(msg.Rewind(self.link.generation, step))
        self.await_restore()

    def await_restore(self, phase: str = "restore") -> None:
        """Waits for the agent to offer a copy of the state, and enters that copy's generation.

        If a copy is corrupt, the agent offers the one in the next tier.
        """
        link = self.link
        link.phase = phase
        self.verdicts.start_over()
        while True:
            source, fd = link.take(link.sources)
            if isinstance(source, msg.RewindRefused):
                raise InputError(f"cannot restore: {source.reason}")
            link.phase = "restore"
            try:
                self.repeats.on_restored(self._load(source, fd))
                break
            except CorruptError as error:
                print(f"slurmft: the copy in {source.tier} is corrupt: {error}", flush=True)
                link.send(local.Open(corrupt=f"{source.tier}: {str(error)[:1000]}"))
        step = source.id.step if source.id else 0
        link.generation, link.cadence = source.generation, None
        self.generation = Generation(
            source.overrides, source.trace_step, source.snapshot_every_steps, step, bool(source.id)
        )
        link.send(local.Loaded(unclaimed.pack(self.snapshotter.unclaimed)))
        self.snapshotter.unclaimed = set()
        if (declared := self.snapshotter.declared) and declared.notice:
            link.send(msg.Found(Finding("restore", "note", declared.notice)))
        self.slots.reserve_ahead()

    def _load(self, source: local.Source, fd: int | None) -> dict[str, Any]:
        """Returns the data state of what it has restored."""
        if fd is not None:
            return self.snapshotter.load(
                self.slots.adopt(source.slot_number, fd).view[: source.nbytes]
            )
        if source.id:
            return self._load_from_store(source.id)
        if source.generation != self.link.generation:
            # Only a new process has the initial weights, and this error brings one about.
            raise Error("the run starts again from step 0, which this process cannot go back to")
        elif uri := os.environ.get("SLURMFT_WARM_START_URI"):
            origin = Repository(uri)
            id = SnapshotId(*map(int, os.environ["SLURMFT_WARM_START_ID"].split()))
            try:
                self.snapshotter.load_checkpoint(origin, id, warm_start=True)
            except CorruptError as error:
                raise InputError(f"checkpoint.warm_start is corrupt: {error}") from None
        elif self.config.checkpoint.warm_start:
            raise InputError(
                "the run is back at step 0, and has no record of which checkpoint of "
                "checkpoint.warm_start it began with: start a new run"
            )
        return {}

    def _load_from_store(self, id: SnapshotId) -> dict[str, Any]:
        """Waits out an outage of the store: a crash would use up restarts and blame the host."""
        run = RunDir(self.config.run.dir)
        uri = run.checkpoint_uri(self.config.checkpoint.uri)
        deadline = time.monotonic() + self.config.health.start_seconds / 2
        while True:
            try:
                try:
                    return self.snapshotter.load_checkpoint(Repository(uri), id)
                except CorruptError:  # A store that is unmounted has lost nothing.
                    Repository(uri, token=run.launch().claim).check_claim()
                    raise
            except StoreError as error:
                if time.monotonic() > deadline:
                    raise
                print(f"slurmft: waiting for the store: {error}", flush=True)
                time.sleep(STORE_RETRY_SECONDS)


runtime_of = functools.cache(Runtime)  # A process has one link, and so one runtime.
