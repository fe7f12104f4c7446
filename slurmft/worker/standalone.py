"""One `with Worker(...)` block outside `slurmft run`: checkpoints, with no controller or guards.

Each training gets a new folder, so that running a script again never takes up an earlier one.
"""

import logging
import os
import secrets
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

from slurmft.checkpoint.capture import Capture
from slurmft.checkpoint.checkpointer import StepCheckpointer
from slurmft.checkpoint.coordinator import Coordinator
from slurmft.checkpoint.writer import SaveRef
from slurmft.errors import Error, InputError
from slurmft.worker.blocks import models_in, tensors_in
from slurmft.worker.guards.readback import Number
from slurmft.worker.repeats import Batch

URI_VARIABLE = "SLURMFT_CHECKPOINT_URI"
CHECKPOINT_SECONDS = 300.0
log = logging.getLogger(__name__)

# For each place that this process has used, the models that were trained there.
_trained: dict[str, list[weakref.ref[Any]]] = {}


class StandaloneSession:
    """Owns a Checkpointer, and the step at which the ranks next agree whether one is due."""

    changes = ()  # Only a run has a history of its keys.

    def __init__(self, state: dict[str, Any]) -> None:
        Capture(state)  # This refuses a state that cannot be saved now, and not minutes later.
        with ExitStack() as self._resources:
            self._coordinator = Coordinator()
            self._resources.callback(self._coordinator.leave)
            self._uri = self._choose_place(list(models_in(state)) or tensors_in(state))
            self._checkpointer = self._resources.enter_context(StepCheckpointer(self._uri, state))
            self._resources = self._resources.pop_all()
        self._last: SaveRef | None = None
        self._saved_step: int | None = None
        self._is_entered_with_step_0 = False

    def _choose_place(self, models: list[Any]) -> str:
        """As under `slurmft run`, a later block with the same models continues the training."""
        given, ids = os.environ.get(URI_VARIABLE), set(map(id, models))
        same = [uri for uri, refs in _trained.items() if {id(ref()) for ref in refs} == ids]
        if given in _trained and given not in same:
            raise InputError(
                f"an earlier slurmft.Worker trained other models in {given}: unset {URI_VARIABLE}, "
                "or set it to another place for each model"
            )
        uri = given or self._coordinator.ask(
            lambda: same[-1] if ids and same else _new_folder(), str
        )
        _trained[uri] = [weakref.ref(model) for model in models]
        return uri

    def batch_of(self, step: int) -> int:
        return step - 1

    def fetch(self, read: Callable[[int], Batch], index: int) -> Batch:
        return read(index)

    def restore(self, step: int | None = None) -> int:
        """Restores `step`, or with None the newest checkpoint if there is one, and returns it."""
        self._saved_step = restored = self._checkpointer.restore(step)
        self._is_entered_with_step_0 = step is None and restored == 0
        if step is not None and restored is None:
            raise InputError(f"cannot restore: {self._uri} has no checkpoint of step {step}")
        if step is None and self._coordinator.rank == 0:
            log.warning(
                "slurmft: training %s; checkpoints go to %s. To resume from them, set %s to that",
                f"resumes after step {restored}" if restored else "starts at step 0",
                self._uri,
                URI_VARIABLE,
            )
        self._saved_at = self._looked_at = time.monotonic()
        self._looked_step = restored or 0
        self._next_look = self._looked_step + 1
        return restored or 0

    def begin_step(self, step: int, total: int | None = None, resumable: bool = True) -> None:
        pass

    def end_step(self, step: int, scalars: dict[str, Number], final: bool) -> int | None:
        return None

    def section(self, step: int, name: str, seconds: float | None) -> AbstractContextManager[None]:
        return nullcontext()

    def is_milestone(self, step: int) -> bool:
        return False

    def is_snapshot_due(self, step: int) -> bool:
        """The ranks' clocks differ, so rank 0 decides, and says when to ask again."""
        if step < self._next_look:
            return False

        def decide() -> tuple[bool, int]:
            now, steps = time.monotonic(), step - self._looked_step
            left = self._saved_at + CHECKPOINT_SECONDS - now
            steps_left = int(left * steps / max(now - self._looked_at, 1e-6))
            self._looked_at, self._looked_step = now, step
            # The gap at most doubles, in case the first steps were quicker than the rest.
            return left <= 0, step + max(1, min(steps_left, 2 * steps))

        due, self._next_look = self._coordinator.ask(decide, tuple[bool, int])
        return due

    def snapshot(self, step: int, *, required: bool) -> None:
        if step:
            self.checkpoint(step)

    def checkpoint(self, step: int) -> None:
        if not step and self._is_entered_with_step_0:
            # What the script does `if worker.step == 0` was in the restored state already.
            self.restore(0)
        if step == self._saved_step:
            return
        if self._last:
            self._last.wait()  # No save is overtaken, and one that failed is not passed over.
        self._last = self._checkpointer.save(step)
        self._saved_step, self._saved_at = step, time.monotonic()

    def end_loop(self, step: int) -> None:
        pass

    def close(self, failing: bool) -> None:
        """After a failure the Checkpointer waits only briefly, since other ranks may not close."""
        error = Error("the block failed") if failing else None
        self._resources.__exit__(Error if failing else None, error, None)


def _new_folder() -> str:
    script = Path(sys.argv[0]).stem.strip("-_") if sys.argv else ""
    name = f"{script or 'worker'}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    return str(Path("runs", name).absolute())
