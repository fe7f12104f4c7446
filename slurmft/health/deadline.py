"""How long a step may take before the run counts as hung."""

import statistics
from collections import deque

MIN_SECONDS, MIN_SHORT_SECONDS = 30.0, 10.0
MEDIANS = 5.0
LONGEST = 2.0
COLD_STEPS = 2  # the first compiles, and the second may again, now that the optimizer has state


class StepDeadline:
    """Owns the times of recent steps, and what past false alarms have shown a step may take."""

    def __init__(self, fixed_seconds: float, start_seconds: float) -> None:
        """With no fixed deadline, it learns from the steps that are warm and have no section."""
        self._fixed_seconds = fixed_seconds
        self._start_seconds = start_seconds
        self._recent: deque[float] = deque(maxlen=1000)
        self._learnt_seconds = self._cold_seconds = 0.0
        self._steps_done = 0
        self._timed_out: tuple[int, float] | None = None

    def on_start(self) -> None:
        self._steps_done = 0

    def on_shift(self, seconds: float) -> None:
        """The first step of another kind shows how long its like may take, even if it was cold."""
        self._recent.append(seconds)

    def on_timeout(self, step: int) -> None:
        self._timed_out = (step, self.seconds())

    def on_step(self, step: int, seconds: float, declared: bool) -> bool:
        """Returns True if this step had timed out, and has now proved to be merely long."""
        cold = self._steps_done < COLD_STEPS
        self._steps_done += 1
        if self._timed_out and step >= self._timed_out[0]:
            allowed, self._timed_out = self._timed_out[1], None
            if not declared and seconds - self._cold_seconds > allowed:
                self._learnt_seconds = LONGEST * seconds
                return True
        if cold and not declared:
            self._cold_seconds = max(self._cold_seconds, seconds)
        elif not declared:
            self._recent.append(seconds)
        return False

    def short_seconds(self) -> float:
        """The deadline while a host is known to be broken, which explains a step that is late."""
        if self._fixed_seconds or self._steps_done < COLD_STEPS:
            return self.seconds()
        longest = LONGEST * max(self._recent or [self._cold_seconds])
        return max(MIN_SHORT_SECONDS, longest, self._learnt_seconds)

    def seconds(self) -> float:
        if self._steps_done < (1 if self._fixed_seconds else COLD_STEPS):
            return self._start_seconds
        if self._fixed_seconds:
            return self._fixed_seconds
        recent = self._recent or [self._cold_seconds]
        usual = max(MEDIANS * statistics.median(recent), LONGEST * max(recent))
        return max(MIN_SECONDS, usual, self._learnt_seconds)
