"""One `with Worker(...)` block under `slurmft run`: each step's checks, report and snapshot."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from slurmft.checkpoint.ids import SnapshotId
from slurmft.errors import Error
from slurmft.history.entries import Change
from slurmft.history.rundir import RunDir
from slurmft.protocol import local
from slurmft.protocol import messages as msg
from slurmft.worker.guards.checks import Checks, Measured
from slurmft.worker.guards.readback import Number
from slurmft.worker.guards.timing import ComputeTimer
from slurmft.worker.repeats import Batch, kernels_are_deterministic
from slurmft.worker.runtime import Runtime


class Session:
    """Owns the guards that are hooked into the script's state, and the current step's timing."""

    def __init__(self, runtime: Runtime, state: dict[str, Any], lazy: bool) -> None:
        runtime.enter(state)
        self._runtime, self._link, self._config = runtime, runtime.link, runtime.config
        self._snapshotter = runtime.snapshotter
        self._state = state
        self._lazy = lazy
        self._timer = ComputeTimer(state if self._config.health.straggler_slowdown else {})
        self._checks = Checks(self._link, self._config.numerics, state, self._snapshotter.engine)
        self._total: int | None = None
        self._unresumable_step: int | None = None  # The run stopped there, amid an accumulation.

    @cached_property
    def changes(self) -> Sequence[Change]:
        return RunDir(self._config.run.dir).changes()

    def batch_of(self, step: int) -> int:
        return self._runtime.generation.overrides.batch_of(step)

    def fetch(self, read: Callable[[int], Batch], index: int) -> Batch:
        return self._runtime.repeats.fetch(read, index)

    def restore(self, step: int | None = None) -> int:
        """Restores `step`, or with None the step that the block starts from, and returns it."""
        self._checks.abandon_step()
        if step is None:
            self._runtime.resume()
        else:
            self._runtime.rewind(step)
        return self._start_timing()

    def _start_timing(self) -> int:
        """Starts the clocks anew after a restore, and returns the restored step."""
        self._stall_seconds = self._validation_seconds = 0.0
        self._fence_seconds = self._snapshotter.fence_seconds
        self._step_began_at = time.perf_counter()
        return self._runtime.generation.snapshot_step

    def begin_step(self, step: int, total: int | None = None, resumable: bool = True) -> None:
        """If the run stops here, this takes a snapshot, if `resumable`, and raises SystemExit."""
        link, generation = self._link, self._runtime.generation
        link.phase = "pause"
        if not link.may_begin(step):
            self._unresumable_step = None if resumable else step - 1
            self.snapshot(step - 1, required=True)
            if link.stops_in_place and link.reentrant:
                self._runtime.slots.flush()
                link.send(local.Stopping(waits=True))
                link.leaving.wait()
                link.check()
            link.send(local.Stopping())
            raise SystemExit(0)
        link.phase, self._total = "step", total
        lr_factor = generation.overrides.lr_factor(step)
        self._checks.begin_step(step, lr_factor, step == generation.trace_step, step == total)
        self._runtime.drills.before(self._state, step, self.batch_of(step), link.take_drills())

    def end_step(self, step: int, scalars: dict[str, Number], final: bool) -> int | None:
        """Checks and reports the step, and returns None unless an alarm has been raised.

        The alarm for a step on a GPU shows here a step later, unless the step is `final`. The rank
        is then held until the controller ends its process or orders a restore, whose step is
        returned.
        """
        runtime, link, verdicts = self._runtime, self._link, self._runtime.verdicts
        if not verdicts.last.result():
            return self._hold()
        runtime.drills.after(step)
        if (factor := runtime.generation.overrides.lr_factor(step)) != 1:
            scalars["lr_factor"] = factor
        measured = self._checks.end_step(step, scalars)
        link.check()
        if step == 1:  # What cannot be saved is refused now, however far off a snapshot is.
            self._snapshotter.nbytes()
        late = measured.may_be_judged_late and not final
        verdicts.give(self._report_of(measured, factor), late)
        if not late and not verdicts.last.result():
            return self._hold()
        link.phase = "snapshot"
        return None

    def _report_of(self, measured: Measured, lr_factor: float) -> Callable[[], bool]:
        """Stops the step's clocks. Returns what sends its report or its alarm, from any thread."""
        link, step, timed = self._link, measured.step, self._timer.take()
        now, fenced = time.perf_counter(), self._snapshotter.fence_seconds
        stall = self._stall_seconds + fenced - self._fence_seconds
        seconds = now - self._step_began_at
        self._stall_seconds, self._fence_seconds, self._step_began_at = 0.0, fenced, now
        compute = [(link.rank, self._timer.work, timed)] if timed and not measured.audited else []
        validation, self._validation_seconds = self._validation_seconds, 0.0
        fingerprint = self._runtime.repeats.end_step(self.batch_of(step), lr_factor)
        total, deterministic = self._total, kernels_are_deterministic()
        earlier_snapshot = self._runtime.slots.sealed

        def report() -> bool:
            outcome = self._checks.judge(measured)
            if outcome.alarm:
                earlier_snapshot.wait()
                link.send(outcome.alarm)
                return False
            scalars = measured.numbers.wait()[0]
            link.send(
                msg.StepDone(
                    measured.generation,
                    step,
                    link.rank,
                    scalars,
                    seconds,
                    stall,
                    compute,
                    validation,
                    max(0.0, scalars.get("data_wait_ms", 0.0)) / 1e3,
                    outcome.audited,
                    outcome.checksums,
                    outcome.grad_norms,
                    total,
                    fingerprint,
                    deterministic,
                )
            )
            return True

        return report

    def _hold(self) -> int:
        self._checks.abandon_step()
        self._timer.take()
        self._runtime.slots.flush()
        self._runtime.await_restore(phase="held")
        return self._start_timing()

    def _settle(self) -> None:
        """Waits for the last verdict, where the script could not repeat the step."""
        if not self._runtime.verdicts.last.result():
            raise Error(f"the run went back to step {self._hold()}: only worker.steps() can rewind")

    @contextmanager
    def section(self, step: int, name: str, seconds: float | None) -> Iterator[None]:
        link, outer = self._link, self._link.phase
        seconds = seconds or self._config.health.section_seconds
        link.send(msg.Section(link.generation, step, seconds))
        link.phase, began_at = name, time.perf_counter()
        try:
            yield
        finally:
            link.phase = outer
            if name == "validation":
                self._validation_seconds += time.perf_counter() - began_at

    def is_milestone(self, step: int) -> bool:
        every = self._config.checkpoint.keep_every_steps
        return bool(every) and step % every == 0

    def is_snapshot_due(self, step: int) -> bool:
        generation = self._runtime.generation
        if (cadence := self._link.cadence) and step >= cadence.from_step:
            generation.snapshot_every_steps = cadence.snapshot_every_steps
        intervals = (generation.snapshot_every_steps, self._config.checkpoint.durable_every_steps)
        return any(every and step % every == 0 for every in intervals)

    def snapshot(self, step: int, *, required: bool) -> None:
        """A required snapshot waits for a slot. It is never lazy, since any code may follow it."""
        if required:
            self._settle()
        self._snapshot(step, required, is_new=step > self._runtime.generation.snapshot_step)

    def checkpoint(self, step: int) -> None:
        self._settle()
        if not step and self._runtime.generation.is_entered_with_snapshot:
            # What the script does `if worker.step == 0` was in the restored state already.
            self.restore(0)
        self._link.send(msg.CheckpointWanted(self._link.generation, step))
        generation = self._runtime.generation
        is_new = step > generation.snapshot_step or not generation.has_snapshot
        self._snapshot(step, required=True, is_new=is_new)

    def _snapshot(self, step: int, required: bool, is_new: bool) -> None:
        began_at, fenced = time.perf_counter(), self._snapshotter.fence_seconds
        generation, id = self._runtime.generation, SnapshotId(self._link.generation, step)
        data_state = {"next_batch": self.batch_of(step + 1)} | self._runtime.repeats.data_state()
        kept, lazy = self._runtime.verdicts.last, self._lazy and not required
        if not is_new or step == self._unresumable_step:
            self._snapshotter.fence()
        elif self._runtime.slots.take(id, data_state, kept, lazy=lazy, required=required):
            generation.snapshot_step, generation.has_snapshot = step, True
        counted = self._snapshotter.fence_seconds - fenced
        self._stall_seconds += time.perf_counter() - began_at - counted

    def end_loop(self, step: int) -> None:
        self._checks.abandon_step()
        self._settle()
        self._link.send(msg.LoopEnded(self._link.generation, step))

    def close(self, failing: bool) -> None:
        self._checks.close()
        self._timer.close()
        self._runtime.leave(failing)
