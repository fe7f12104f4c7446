"""Watches the loss and the gradient norm, and goes back to before a spike."""

import math
from collections import deque
from collections.abc import Iterable

from slurmft.control import rollback
from slurmft.control.course import Course
from slurmft.control.recovery import Recovery
from slurmft.control.trouble import Verdict
from slurmft.health.spikes import HISTORY_STEPS, Spikes
from slurmft.history.entries import Noted
from slurmft.protocol.messages import StepDone

Point = tuple[int, float | None, float | None]  # a step, its loss and its gradient norm
KEPT_STEPS = HISTORY_STEPS + 20_000  # so that there is history before where a rollback lands


def point(step: int, scalars: dict[str, float]) -> Point:
    loss, grad_norm = (scalars.get(name) for name in ("loss", "grad_norm"))
    return step, *(v if v is not None and math.isfinite(v) else None for v in (loss, grad_norm))  # type: ignore[return-value]


class Curves:
    def __init__(self, course: Course, recovery: Recovery, history: Iterable[Point]) -> None:
        self._course = course
        self._recovery = recovery
        self._config = course.config.numerics
        self._history = deque(history, maxlen=KEPT_STEPS)
        self._detector: Spikes | None = None

    def on_step(self, step: StepDone) -> None:
        course, config, history = self._course, self._config, self._history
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
        course.uploads.before_spike = [onset - config.rollback_steps - 1, step.step - HISTORY_STEPS]
        if event is None:
            return
        if event.kind == "blip":
            summary = f"a blip at step {event.onset}: {event.summary}"
            course.context.journal(Noted(course.context.now, "", summary, event.evidence))
            return
        summary = f"a spike from step {event.onset}: {event.summary}"
        if config.on_spike == "record":
            course.ledger.note("loss_spike", summary, [], event.evidence)
            return
        verdict = Verdict("loss_spike", [], [], summary, event.evidence)
        first = event.onset - config.rollback_steps
        if rollback.can_reach(course, first - 1):
            verdict = rollback.detour(course, verdict, first, step.step, may_cool=True)
        else:
            rollback.give_up(course, verdict)
        self._recovery.trouble.detected = verdict
        self._recovery.interrupt()
