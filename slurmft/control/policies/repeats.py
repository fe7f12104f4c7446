"""Compares each step that is done again with the first time: its batches, and its loss."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from slurmft.control.decisions import RestartNow, Rollback, Verdict
from slurmft.control.shared_state import Component, ControllerState
from slurmft.protocol.messages import CONTENT_BITS, StepDone

KEPT_STEPS = 20_000
_WRONG_NUMBERS = ("nan", "loss_spike", "sdc")  # Steps that were undone for these may differ.


class Seen(NamedTuple):
    step: int
    fingerprint: int
    loss: float | None


class RepeatPolicy(Component):
    """Owns the recent steps, and those that were undone and have yet to be done again."""

    def __init__(self, state: ControllerState, history: Iterable[Seen]) -> None:
        super().__init__(state)
        record = self._record
        if record.rollback_step is not None and "data" in self._recent_causes():
            # The steps that were stopped had the wrong batches, and are no measure for the next.
            history = [seen for seen in history if seen.step <= record.rollback_step]
        self._done = deque(history, maxlen=KEPT_STEPS)
        self._undone: deque[Seen] = deque()
        self._compares_losses = True

    def on_step(self, step: StepDone) -> RestartNow | None:
        if step.fingerprint is None:
            return None
        if self._done and self._done[-1].step >= step.step:
            self._go_back(step.step)
        while self._undone and self._undone[0].step < step.step:
            self._undone.popleft()
        now = Seen(step.step, step.fingerprint, step.scalars.get("loss"))
        self._done.append(now)
        if not self._undone or self._undone[0].step != step.step:
            return None
        before = self._undone.popleft()
        if before.fingerprint != now.fingerprint:
            self._undone.clear()  # From here on, it is another run.
            same_place = before.fingerprint >> CONTENT_BITS == now.fingerprint >> CONTENT_BITS
            return self._stop(step.step) if same_place else None
        if self._compares_losses and step.deterministic:
            self._compare_losses(before, now)
        return None

    def _go_back(self, step: int) -> None:
        while self._done and self._done[-1].step >= step:
            self._undone.appendleft(self._done.pop())
        self._compares_losses = self._recent_causes().isdisjoint(_WRONG_NUMBERS)
        # Nothing was restored at the first step, so a script with no seed rightly begins anew.
        if step == 1:
            self._undone.clear()

    def _recent_causes(self) -> set[str]:
        """One recovery may take several incidents, as when a host is lost during a rollback."""
        return {incident.kind for incident in self._record.incidents[-3:]}

    def _stop(self, step: int) -> RestartNow:
        summary = f"step {step} got another batch than it did before the restore"
        reason = (
            f"{summary}, so the data has changed or the loader depends on something that is not "
            "saved. The step is undone. If the change is not meant, put the data back as it was "
            "before you start the run again"
        )
        return RestartNow(Verdict("data", summary), rollback=Rollback(step - 1), fail=reason)

    def _compare_losses(self, before: Seen, now: Seen) -> None:
        if before.loss is None or now.loss is None or repr(before.loss) == repr(now.loss):
            return
        self._compares_losses = False
        self._context.note(
            "",
            "a step that was done again had another loss, so something that the training depends "
            "on is not in its state",
            f"step {now.step} had the loss {before.loss!r} at first, and then {now.loss!r}",
        )
