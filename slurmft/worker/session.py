"""A Worker's dealings with the run that launched it: restoring, snapshots and reports."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.repository import Repository
from slurmft.checkpoint.snapshotter import Snapshotter
from slurmft.config import Config
from slurmft.errors import CorruptError, InputError, StoreError
from slurmft.history.rundir import RunDir
from slurmft.protocol import local, unclaimed
from slurmft.protocol import messages as msg
from slurmft.protocol.overrides import ScheduleOverrides
from slurmft.worker.drills.drills import Drills
from slurmft.worker.guards.checks import Checks
from slurmft.worker.guards.timing import ComputeTimer
from slurmft.worker.link import Link
from slurmft.worker.slots import Slots

LAST_SNAPSHOT_SECONDS = 1.0  # how long a failing worker waits for a copy in flight
STORE_RETRY_SECONDS = 2.0


class Session:
    def __init__(self, link: Link, state: dict[str, Any], lazy: bool) -> None:
        if link.in_use:
            raise InputError("a script may enter only one slurmft.Worker; put all state in it")
        self._link = link
        self._lazy = lazy
        self._rank = int(os.environ["RANK"])
        config = Config.load(os.environ["SLURMFT_CONFIG"])
        self._config = config.checkpoint
        self._store_patience_seconds = config.health.start_seconds / 2
        self._uri = RunDir(config.run.dir).checkpoint_uri(config.checkpoint.uri)
        self._snapshotter = Snapshotter(
            state, self._rank, config.parallel.world_size, config.checkpoint.copy_threads
        )
        self._slots = Slots(link, self._snapshotter)
        self._timer = ComputeTimer(state if config.health.straggler_slowdown else {})
        self._drills = Drills(config, self._rank, state, self._snapshotter.fence)
        self._checks = Checks(link, config.numerics, state, self._rank)
        self.detours = ScheduleOverrides()
        self._trace_step: int | None = None
        self._total: int | None = None
        self._validation_seconds = 0.0
        self._section_seconds = config.health.section_seconds
        self._every_steps = 1
        self._snapshot_step = 0
        self._stall_seconds = self._fence_seconds = 0.0
        self._step_began_at = time.perf_counter()
        link.in_use = True
        link.send(msg.Reached(link.generation, "build"))

    def restore(self, step: int | None = None) -> int:
        """Fills the state from the best tier that verifies, and returns its step."""
        self._link.phase = "restore"
        if step is None:
            self._link.send(local.Open())
        else:
            self._checks.abandon_step()
            self._snapshotter.fence()
            self._slots.flush()
            self._link.send(msg.Rewind(self._link.generation, step))
        while True:
            source, fd = self._link.sources.get()
            if isinstance(source, msg.RewindRefused):
                raise InputError(f"cannot restore: {source.reason}")
            try:
                self._load(source, fd)
                break
            except CorruptError as error:
                print(f"slurmft: the copy in {source.tier} is corrupt: {error}", flush=True)
                self._link.send(local.Open(corrupt=f"{source.tier}: {str(error)[:1000]}"))
        self._link.generation, self._link.cadence = source.generation, None
        self._every_steps = source.snapshot_every_steps
        self.detours, self._trace_step = source.overrides, source.trace_step
        self._snapshot_step = source.id.step if source.id else 0
        self._link.send(local.Loaded(unclaimed.pack(self._snapshotter.unclaimed)))
        self._snapshotter.unclaimed = set()
        self._slots.reserve_ahead()
        self._step_began_at = time.perf_counter()
        return self._snapshot_step

    def _load(self, source: local.Source, fd: int | None) -> None:
        if fd is not None:
            self._snapshotter.load(self._slots.adopt(source.slot_number, fd).view[: source.nbytes])
        elif source.id:
            self._load_from_store(source.id)
        elif self._config.warm_start:
            origin = Repository(os.environ["SLURMFT_WARM_START_URI"])
            id = SnapshotId(*map(int, os.environ["SLURMFT_WARM_START_ID"].split()))
            try:
                self._snapshotter.load_checkpoint(origin, id, warm_start=True)
            except CorruptError as error:
                raise InputError(f"checkpoint.warm_start is corrupt: {error}") from None

    def _load_from_store(self, id: SnapshotId) -> None:
        """Waits out an outage, which as a crash would use up restarts and be held against hosts."""
        deadline = time.monotonic() + self._store_patience_seconds
        while True:
            try:
                self._snapshotter.load_checkpoint(Repository(self._uri), id)
                return
            except StoreError as error:
                if time.monotonic() > deadline:
                    raise
                print(f"slurmft: waiting for the store: {error}", flush=True)
                time.sleep(STORE_RETRY_SECONDS)

    def begin_step(self, step: int, total: int | None = None) -> None:
        """Raises SystemExit, with the state safe, if the run stops here."""
        self._link.phase = "pause"
        if not self._link.may_begin(step):
            self.snapshot(step - 1, required=True)
            self._link.send(local.Stopping())
            raise SystemExit(0)
        self._link.phase = "step"
        self._checks.begin_step(
            step, self.detours.lr_factor(step), step == self._trace_step, step == total
        )
        self._total = total
        self._drills.before(step, self.detours.batch_of(step), self._link.take_drills())

    def end_step(self, step: int, scalars: dict[str, float]) -> None:
        """Never returns if the step's numbers are bad: the controller will end this process."""
        self._drills.after(step)
        outcome = self._checks.end_step(step, scalars)
        if outcome.alarm:
            self._slots.flush()
            self._link.send(outcome.alarm)
            self._link.phase = "held"
            threading.Event().wait()
        if (factor := self.detours.lr_factor(step)) != 1:
            scalars["lr_factor"] = factor
        now, fenced = time.perf_counter(), self._snapshotter.fence_seconds
        stall = self._stall_seconds + fenced - self._fence_seconds
        seconds = now - self._step_began_at
        self._stall_seconds, self._fence_seconds, self._step_began_at = 0.0, fenced, now
        timed = self._timer.take()
        compute = [(self._rank, self._timer.work, timed)] if timed and not outcome.audited else []
        validation, self._validation_seconds = self._validation_seconds, 0.0
        self._link.send(
            msg.StepDone(
                self._link.generation,
                step,
                self._rank,
                scalars,
                seconds,
                stall,
                compute,
                validation,
                max(0.0, scalars.get("data_wait_ms", 0.0)) / 1e3,
                outcome.audited,
                outcome.checksums,
                outcome.grad_norms,
                self._total,
            )
        )
        self._link.phase = "snapshot"

    @contextmanager
    def section(self, step: int, name: str, seconds: float | None) -> Iterator[None]:
        link, outer = self._link, self._link.phase
        link.send(msg.Section(link.generation, step, seconds or self._section_seconds))
        link.phase, began_at = name, time.perf_counter()
        try:
            yield
        finally:
            link.phase = outer
            if name == "validation":
                self._validation_seconds += time.perf_counter() - began_at

    def is_due(self, step: int) -> bool:
        if (cadence := self._link.cadence) and step >= cadence.from_step:
            self._every_steps = cadence.snapshot_every_steps
        durable_every = self._config.durable_every_steps
        return step % self._every_steps == 0 or bool(durable_every and step % durable_every == 0)

    def snapshot(self, step: int, *, required: bool) -> None:
        """A required snapshot waits for a slot, and blocks, since anything may follow it."""
        began_at, fenced = time.perf_counter(), self._snapshotter.fence_seconds
        id = SnapshotId(self._link.generation, step)
        if step <= self._snapshot_step:
            self._snapshotter.fence()
        elif self._slots.take(
            id, self.detours.batch_of(step + 1), lazy=self._lazy and not required, required=required
        ):
            self._snapshot_step = step
        counted = self._snapshotter.fence_seconds - fenced
        self._stall_seconds += time.perf_counter() - began_at - counted

    def checkpoint(self, step: int) -> None:
        self._link.send(msg.CheckpointWanted(self._link.generation, step))
        self.snapshot(step, required=True)

    def end_loop(self, step: int) -> None:
        self._checks.abandon_step()
        self._link.send(msg.LoopEnded(self._link.generation, step))

    def close(self, failing: bool) -> None:
        self._link.phase = "after the loop"
        self._checks.close()
        self._timer.close()
        self._slots.flush(LAST_SNAPSHOT_SECONDS if failing else None)
        if not failing:
            self._snapshotter.close()
