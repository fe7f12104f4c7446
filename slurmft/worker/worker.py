"""`Worker`, the public class that makes a training loop fault-tolerant."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from types import TracebackType
from typing import Any, Self, SupportsFloat

import torch
from msgspec.structs import replace
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from slurmft.checkpoint import loaders
from slurmft.config import Config
from slurmft.errors import Error, InputError
from slurmft.health.spikes import SHIFT
from slurmft.history.changes import train_at
from slurmft.worker import link
from slurmft.worker.accumulation import Accumulation
from slurmft.worker.guards.readback import Number, number
from slurmft.worker.repeats import Batch
from slurmft.worker.runtime import runtime_of
from slurmft.worker.session import Session
from slurmft.worker.standalone import StandaloneSession

MAX_SCALARS = 256
MAX_NAME_CHARACTERS = 100
RESERVED_NAMES = frozenset({"step", "step_time_ms", "stall_ms", "lr_factor", "generation", "time"})
log = logging.getLogger(__name__)


class Worker:
    """Restores `state` on entry, and snapshots it between steps. It owns the count of steps.

    Every rank enters a Worker after `init_process_group`, and makes the same calls on it. A script
    may leave it and enter one again with the same models, which restores the newest snapshot.
    Outside `slurmft run` it has no guards. It writes checkpoints to a new folder, which it names,
    and resumes only from one that SLURMFT_CHECKPOINT_URI names.

    With `lazy`, each copy overlaps the next step. That is safe if parameters and other large
    tensors change only inside the `step()` of an optimizer that is in `state`.
    """

    _session: Session | StandaloneSession  # from the first entry on

    def __init__(self, state: dict[str, Any], *, lazy: bool = False) -> None:
        loaders.adopt(state)  # A framework may begin to iterate its loader before the entry.
        self._state = state
        self._lazy = lazy
        self._entered = False
        self._done = 0
        self._current: int | None = None
        self._is_last = self._save_current = False
        self._updated_in: int | None = None  # the last step in which an optimizer stepped
        self._accumulation = Accumulation(state)
        self._is_midway = self._owes_snapshot = False  # while gradients await their optimizer
        self._owes_checkpoint = False
        self._scalars: dict[str, Number] = {}
        self._may_ignore_skips = True  # until the script reads `batch_index`, or is warned

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            if link.current:
                self._session = Session(runtime_of(link.current), self._state, self._lazy)
            else:
                self._session = StandaloneSession(self._state)
            exits.push(lambda _kind, error, _trace: self._session.close(_is_failure(error)))
            self._resume_at(self._session.restore())
            note = torch.compiler.disable(lambda *_: self._note_update())
            exits.enter_context(register_optimizer_step_post_hook(note))
            self._exits = exits.pop_all()
        self._entered = True
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._entered = False
        if _is_failure(error):
            self._current = None
            self._exits.__exit__(kind, error, traceback)
            return
        with self._exits:
            self._finish_broken_step()
            self._session.snapshot(self._done, required=True)
            self._session.end_loop(self._done)

    @property
    def step(self) -> int:
        """The number of steps completed, counting those restored."""
        return self._done

    @property
    def batch_index(self) -> int:
        """The batch that the current step trains on, from 0. Some may have been skipped."""
        self._may_ignore_skips = False
        return self._session.batch_of(self._done + 1) if self._entered or self._done else 0

    def batch_index_of(self, step: int) -> int:
        """What `batch_index` was in an earlier step, or will be unless more batches are skipped."""
        self._check_entered()
        return self._session.batch_of(step)

    def config_at(self, config: Config, step: int) -> Config:
        """The run's `config`, with the schedule and optimizer that the trainer has in `step`."""
        self._check_entered()
        return replace(config, train=train_at(config.train, self._session.changes, step))

    def fetch(self, read: Callable[[int], Batch]) -> Batch:
        """Returns `read(batch_index)`, for data that is a function of the index and has no state.

        After a restore it first reads the last batch again, and raises if that has changed.
        """
        self._check_entered()
        return self._session.fetch(read, self.batch_index)

    def steps(self, total: int) -> Iterator[int]:
        """Yields the steps from 1 to `total` that are not done yet.

        If the run is told to stop, this saves and raises SystemExit(0), so that code after the
        loop runs only when training is really over.
        """
        self._check_entered()
        self._finish_broken_step()
        while self._done < total:
            yield self.begin_step(total)
            self.end_step()
        self._session.end_loop(self._done)

    def begin_step(self, total: int | None = None) -> int:
        """Begins the next step and returns its number, for a loop that a framework runs.

        `total` is the run's last step, if it is known. If the run is told to stop, this saves and
        raises SystemExit(0).
        """
        self._check_entered()
        if self._current is not None:
            raise InputError(f"cannot begin a step during step {self._current}: call end_step()")
        step = self._done + 1
        known_total = int(total) if total and total < 2**63 else None
        # If this step's batch has been taken already, a snapshot of now would lose it.
        resumable = not self._is_midway and self._places == loaders.places()
        self._session.begin_step(step, known_total, resumable)
        self._current, self._is_last = step, step == total
        return step

    def end_step(self) -> None:
        """Checks, reports and snapshots the current step. After a `restore` there is none.

        The next step is then `step + 1`, which is an earlier one if the run has gone back.
        """
        if self._current is not None:
            self._end_step(self._current, self._is_last)

    def report(self, **scalars: SupportsFloat) -> None:
        """Adds numbers to the current step's metrics. Of each, the lowest rank's value is kept."""
        for name, value in scalars.items():
            if name in RESERVED_NAMES or len(name) > MAX_NAME_CHARACTERS:
                raise InputError(f"cannot report {name!r}: the name is reserved or too long")
            if isinstance(value, DTensor):
                value = value.full_tensor()
            self._scalars[name] = number(value)
        if len(self._scalars) > MAX_SCALARS:
            raise InputError(f"a step may report at most {MAX_SCALARS} scalars")

    def expect_shift(self) -> None:
        """Says that the loss is about to move on purpose, so that this is not taken for a spike.

        The current step, or between steps the next one, starts a new baseline. One rank is enough.
        """
        self._scalars[SHIFT] = 1.0

    def section(self, name: str, seconds: float | None = None) -> AbstractContextManager[None]:
        """Declares work that is long but is no hang, such as an evaluation: `with w.section(...)`.

        It is enough that one rank declares it. `seconds` defaults to health.section_seconds.
        """
        self._check_entered()
        if seconds is not None and not seconds > 0:
            raise InputError(f"section {name!r} must be given some seconds, not {seconds}")
        return self._session.section(self._done + 1, str(name)[:MAX_NAME_CHARACTERS], seconds)

    def save(self, step: int) -> None:
        """Has the state after `step` written as a checkpoint, in the background.

        Every save is written. If those that wait for the store fill the slots, this waits for one.
        Inside `steps()`, `step` is the current one, and is saved when it ends. A loop that counts
        for itself calls this after a step, and starts from `worker.step + 1`. Amid an accumulation
        of gradients, the step that ends it is saved instead.
        """
        self._check_entered()
        if self._current is not None:
            if step != self._current:
                raise InputError(f"cannot save step {step} during step {self._current}")
            self._save_current = True
        elif step < self._done:
            raise InputError(f"cannot save step {step}: the state is that of step {self._done}")
        elif step > self._done:
            self._save_current = True
            self._end_step_for_good(step, last=False)
            self._session.begin_step(step + 1)
        elif self._is_midway:
            self._owes_checkpoint = True
        else:
            self._session.checkpoint(step)

    def restore(self, step: int) -> None:
        """Takes the whole run back to `step`, a checkpoint or a snapshot still in memory."""
        self._check_entered()
        self._resume_at(self._session.restore(step))

    def _resume_at(self, step: int) -> None:
        self._done, self._current, self._save_current, self._scalars = step, None, False, {}
        self._updated_in = self._updated_in and 0  # That step's update has been undone.
        self._accumulation.restart(updated=False)
        self._is_midway = self._owes_snapshot = self._owes_checkpoint = False
        self._places = loaders.places()

    def _end_step(self, step: int, last: bool) -> None:
        scalars, self._scalars = self._scalars, {}
        save, self._save_current = self._save_current, False
        self._done, self._current = step, None
        session = self._session
        if self._may_ignore_skips and session.batch_of(step) != step - 1:
            self._may_ignore_skips = False
            log.warning(
                "slurmft: the run is to skip batches before step %d, but the script does not "
                "read worker.batch_index, so it trains on them: see slurmft.Batches",
                step,
            )
        save = save or self._owes_checkpoint or session.is_milestone(step)
        if (restored := session.end_step(step, scalars, last or save)) is not None:
            self._resume_at(restored)
            return
        self._is_midway = self._accumulation.ends_midway()
        self._owes_checkpoint = save and self._is_midway and not last
        self._places = loaders.places()
        if save and not self._owes_checkpoint:
            session.checkpoint(step)
        elif last or session.is_snapshot_due(step) or self._owes_snapshot:
            self._owes_snapshot = self._is_midway and not last
            if not self._owes_snapshot:
                session.snapshot(step, required=last)

    def _end_step_for_good(self, step: int, last: bool) -> None:
        """Ends a step that the script cannot repeat. If it must be, the error restarts the rank."""
        self._end_step(step, last)
        if self._done != step:
            raise Error(f"the run went back to step {self._done}: only worker.steps() can rewind")

    def _note_update(self) -> None:
        self._updated_in = self._current
        self._accumulation.restart(updated=True)

    def _finish_broken_step(self) -> None:
        """Counts a step that was left with `break`, unless its update was still to come."""
        updated = self._updated_in in (None, self._current)
        if self._current is not None and (updated or self._save_current):
            self._end_step_for_good(self._current, last=True)
        self._current = None

    def _check_entered(self) -> None:
        if not self._entered:
            raise InputError("use the Worker inside its block: `with slurmft.Worker(state) as w:`")


def _is_failure(error: BaseException | None) -> bool:
    return error is not None and not (isinstance(error, SystemExit) and not error.code)
