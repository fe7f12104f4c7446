"""Watches the loss and the gradient norm, and goes back to before a spike."""

import math
from collections import deque
from collections.abc import Iterable

from slurmft.control.decisions import RestartNow, Verdict
from slurmft.control.policies import rollback
from slurmft.control.shared_state import Component, ControllerState
from slurmft.health.spikes import HISTORY_STEPS, SHIFT, Spikes
from slurmft.history.entries import Noted
from slurmft.protocol.messages import StepDone

# A step, its loss, its gradient norm, and whether they move on purpose there.
Point = tuple[int, float | None, float | None, bool]
KEPT_STEPS = HISTORY_STEPS + 20_000  # so that there is history before where a rollback lands


def point(step: int, scalars: dict[str, float]) -> Point:
    found = (scalars.get(name) for name in ("loss", "grad_norm"))
    loss, grad_norm = (v if v is not None and math.isfinite(v) else None for v in found)
    return step, loss, grad_norm, bool(scalars.get(SHIFT))


class SpikePolicy(Component):
    """Owns the recent losses and norms, and a detector that is rebuilt from them on a rollback."""

    def __init__(self, state: ControllerState, history: Iterable[Point]) -> None:
        super().__init__(state)
        self._history = deque(history, maxlen=KEPT_STEPS)
        self._detector: Spikes | None = None

    def on_step(self, step: StepDone) -> RestartNow | None:
        config, history = self._config.numerics, self._history
        while history and history[-1][0] >= step.step:
            history.pop()
            self._detector = None
        if self._detector is None:
            self._detector = Spikes(config.spike_patience_steps, config.spike_sensitivity)
            for earlier in list(history)[-HISTORY_STEPS:]:
                self._detector.add(*earlier)
        history.append(point(step.step, step.scalars))
        event = self._detector.add(*history[-1])
        # A spike's onset is found by looking back, so it may lie before anything has been seen.
        onset = min(self._detector.onset or step.step, step.step - config.spike_patience_steps)
        self._state.pins.before_spike = [
            onset - config.rollback_steps - 1,
            step.step - HISTORY_STEPS,
        ]
        if event is None:
            return None
        if event.kind == "blip":
            summary = f"a blip at step {event.onset}: {event.summary}"
            self._context.journal(Noted(self._context.now, "", summary, event.evidence))
            return None
        summary = f"a spike from step {event.onset}: {event.summary}"
        verdict = Verdict("loss_spike", summary, evidence=event.evidence)
        if config.on_spike == "record":
            self._context.note_incident(verdict)
            return None
        # The batches before a shift or a fork belong to another curve, and are not blamed.
        since = [shifted for shifted, _, _, shifts in history if shifts]
        since += [self._record.parent.step + 1] if self._record.parent else []
        first = max([event.onset - config.rollback_steps, *(s for s in since if s <= event.onset)])
        if rollback.can_reach(self._record, first - 1):
            decision = rollback.go_around(self._context, verdict, first, step.step, may_cool=True)
        else:  # With no rollback, no checkpoint is abandoned and a person can still choose.
            fail = f"{summary}, and no checkpoint from before that is left"
            decision = RestartNow(verdict, fail=fail)
        return rollback.withdraw(self._context, decision, step.step) if decision.fail else decision
