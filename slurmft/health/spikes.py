"""Tells a loss spike from noise, by size and by persistence.

The loss and the logarithm of the gradient norm are each set against the median of their recent
past. A rise counts only if it is large beside the series' own noise and also large in itself.
Such a rise opens an excursion, during which the baseline stands still. One that calms down in
time is a blip, and one that stays high for the whole patience is a spike.

Only rises count, so whatever lowers the loss or the noise passes: warm-up, a growing batch, a new
epoch. The curves do not show causes: harder data or a restarted learning rate that lifts the loss
by a tenth for longer than the patience looks just like damage, unless it is announced.
"""

import math
from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

HISTORY_STEPS = 1024
"""A new detector that is fed this many steps has nearly the baseline of one that saw all."""

SHIFT = "expected_shift"
"""A step that reports this number starts a new baseline."""

MIN_REPORTS = 10  # nothing is judged before a series has this many
LEVEL_REPORTS = 128  # a dip shorter than half of this leaves the level alone
NOISE_REPORTS = 512

# Rises that matter in themselves. Half of one keeps an excursion going.
LOSS_RISE = 0.1
NORM_RISE = math.log(8)  # a healthy run's norm moves far more than its loss
LONE_NORM_RISE = math.log(4)  # where there is no loss to consult
DRIFT_RISE = 0.25  # of the level itself, over its lowest in the last DRIFT_MARKS * MARK_REPORTS
DRIFT_MARKS, MARK_REPORTS = 24, 32

# The standard deviations that open an excursion at once, open it by a streak, and keep it open.
JUMP_SIGMAS, STREAK_SIGMAS, HIGH_SIGMAS = 6.0, 4.5, 3.0
STREAK_REPORTS = 4
CALM_REPORTS = 3  # a diverging run swings, so one good step does not end an excursion
RECOVERY_REPORTS = 16  # after a spike it takes longer, so that its tail is not a second spike
GRAVE_SHARE = 0.75  # of a spike's high steps; a mildly high norm may fill in the others
SPARSE_REPORTS = 3  # the fewest that make a spike, however many steps lie between them
GIVE_UP_STEPS = 256  # this long after the patience ran out, the new level is taken as normal


class Event(Struct, frozen=True):
    kind: Literal["blip", "spike"]
    onset: int  # the first step that showed anything
    summary: str
    evidence: str


class _Window:
    """Owns the latest values, and gives their quantiles."""

    def __init__(self) -> None:
        self._arrivals: deque[float] = deque()
        self._sorted: list[float] = []

    def add(self, value: float, keep: int) -> None:
        self._arrivals.append(value)
        insort(self._sorted, value)
        if len(self._sorted) > keep:
            del self._sorted[bisect_left(self._sorted, self._arrivals.popleft())]

    def quantile(self, share: float) -> float:
        return self._sorted[int(share * (len(self._sorted) - 1) + 0.5)] if self._sorted else 0.0


class _Series:
    """Owns one series' baseline: its level, its noise, and the rises that count as abnormal."""

    def __init__(self, is_norm: bool, sensitivity: float) -> None:
        self.is_norm = is_norm
        self.norm_rise = LONE_NORM_RISE
        self._sensitivity = sensitivity
        self.reports = 0
        self.level = self.noise = 0.0
        self.jump = self.steep = self.high = math.inf
        self.streak: list[tuple[int, float]] = []  # steep rises, kept out of the baseline for now
        self.high_at: int | None = None  # the step of its latest report, if that was high
        self._values, self._bends, self._rises = _Window(), _Window(), _Window()
        self._previous = (0.0, 0.0)
        self._marks: deque[tuple[int, float]] = deque(maxlen=DRIFT_MARKS)

    def accept(self, step: int, value: float) -> None:
        self.streak.append((step, value))
        if value - self.level <= self.steep:
            for report in self.streak:
                self._learn(*report)
            self.streak.clear()

    def _learn(self, step: int, value: float) -> None:
        if self.reports >= 2:
            bend = value - 2 * self._previous[1] + self._previous[0]
            self._bends.add(abs(bend), LEVEL_REPORTS)
            self.learn_rise(value)
        self._previous = self._previous[1], value
        self.reports += 1
        # A young curve falls fast, so it is compared with a shorter past.
        self._values.add(value, min(LEVEL_REPORTS, max(5, self.reports // 3)))
        self.level = self._values.quantile(0.5)
        if self.reports % MARK_REPORTS == 0:
            self._marks.append((step, self.level))
        # Second differences see through a slope. Past rises add what they miss: skew, slow
        # wandering and a steady climb. Both are scaled to a normal distribution's deviation.
        self.noise = max(self._bends.quantile(0.5) / 1.652, self._rises.quantile(0.9) / 1.282)
        if self.reports >= MIN_REPORTS:
            self._set_bars()

    def learn_rise(self, value: float) -> None:
        self._rises.add(min(value - self.level, self.jump), NOISE_REPORTS)

    def _set_bars(self) -> None:
        size = self.norm_rise if self.is_norm else LOSS_RISE * abs(self.level)
        if self.noise and not self.is_norm:
            # A share of the loss means little if the loss has an offset, as a negative one must.
            size = min(size, (100 if self.level > 0 else 12) * self.noise)
        if not size and not self.noise:
            size = math.inf  # all zeros give no scale to judge by
        tail = 2 * self._rises.quantile(0.99)  # tiny batches throw outliers all the time
        doubt = 1 + 10 / self.reports  # few reports may be quiet by chance
        self.jump = max(size, JUMP_SIGMAS * self.noise * doubt, tail) / self._sensitivity
        self.steep = max(size, STREAK_SIGMAS * self.noise) / self._sensitivity
        self.high = max(size / 2, HIGH_SIGMAS * self.noise) / self._sensitivity

    def drift(self) -> tuple[int, float] | None:
        """The step and level from which the loss has crept up, too slowly to leave its median."""
        if self.is_norm or self.reports % MARK_REPORTS or not self._marks:
            return None
        lowest = min(level for _, level in self._marks)
        bar = max(DRIFT_RISE * lowest, HIGH_SIGMAS * self.noise) / self._sensitivity
        if lowest <= JUMP_SIGMAS * self._bends.quantile(0.5) or self.level - lowest <= bar:
            return None
        last = max(i for i, (_, level) in enumerate(self._marks) if level <= lowest + bar / 16)
        lag = LEVEL_REPORTS // 2 // MARK_REPORTS  # of a median behind its series
        return self._marks[max(0, last - lag)][0], lowest

    def show(self, value: float) -> str:
        return f"{math.exp(min(value, 709)) if self.is_norm else value:.4g}"

    @property
    def name(self) -> str:
        return "gradient norm" if self.is_norm else "loss"


@dataclass
class _Excursion:
    onset: int
    opened: int
    high_steps: int
    high_reports: int = 0
    grave_reports: int = 0  # of those, the ones with a high loss or with a norm past its top bar
    last_high: int = 0
    calm_reports: int = 0
    is_reported: bool = False
    peaks: dict[_Series, tuple[float, int]] = field(default_factory=dict)


class Spikes:
    """Owns the baselines of the loss and the gradient norm, and any open excursion.

    `sensitivity` divides every bar: at 2, a rise of half the size is enough.
    """

    def __init__(self, patience_steps: int = 8, sensitivity: float = 1.0) -> None:
        if patience_steps < 1 or not 0 < sensitivity < math.inf:
            raise ValueError("needs patience_steps >= 1 and a finite sensitivity > 0")
        self._patience_steps = patience_steps
        self._sensitivity = sensitivity
        self._forget()

    def _forget(self) -> None:
        self._loss = _Series(False, self._sensitivity)
        self._norm = _Series(True, self._sensitivity)
        self._excursion: _Excursion | None = None
        # Each step's rise in standard deviations, and whether it was high.
        self._trail: deque[tuple[int, float, bool]] = deque(maxlen=LEVEL_REPORTS)

    @property
    def onset(self) -> int | None:
        """The first step of the excursion now under way."""
        return self._excursion.onset if self._excursion else None

    def add(
        self, step: int, loss: float | None, grad_norm: float | None, shifts: bool = False
    ) -> Event | None:
        """Takes finite values, with steps in order. Steps may be left out.

        If the curves move on purpose, `shifts` starts new baselines with this step.
        """
        if shifts:
            self._forget()
        values: dict[_Series, float] = {}
        if loss is not None:
            values[self._loss] = max(-1e150, min(loss, 1e150))  # so that no sum overflows
            self._norm.norm_rise = NORM_RISE
        if grad_norm is not None and grad_norm > 0:  # zero is what a skipped step reports
            values[self._norm] = math.log(grad_norm)
        if not values:
            return None

        opens = is_high = is_grave = False
        sigmas = 0.0
        for series, value in values.items():
            rise = value - series.level
            series.high_at = step if rise > series.high else None
            is_high |= rise > series.high
            is_grave |= rise > (series.steep if series.is_norm else series.high)
            opens |= rise > (
                series.steep if len(series.streak) == STREAK_REPORTS - 1 else series.jump
            )
            if series.high < math.inf:
                sigmas = max(sigmas, rise / max(series.noise, series.high / 20))

        if opens and not self._excursion:
            self._excursion = self._look_back(step)
        self._trail.append((step, sigmas, is_high))
        if self._excursion:
            self._record(self._excursion, step, values)
            if is_high:
                return self._stay_high(self._excursion, step, is_grave)
            return self._calm_down(self._excursion, step)

        for series, value in values.items():
            series.accept(step, value)
            if drift := series.drift():
                onset, series.level = drift
                self._excursion = _Excursion(onset, step, 0, last_high=step)
        return None

    def _look_back(self, step: int) -> _Excursion:
        """Opens an excursion, with its onset where the summed rises since then are the largest."""
        onset, total, best = step, 0.0, 2.5
        for earlier, sigmas, _ in reversed(self._trail):
            total += min(sigmas, 4.0) - 1
            if total > best:
                onset, best = earlier, total
            elif total < best - 6:
                break
        high_steps = 0
        for earlier, _, was_high in reversed(self._trail):
            # Count at most half of the patience as spent, so that `onset` is visible for the other
            # half before the spike is declared.
            if not was_high or high_steps == self._patience_steps // 2:
                break
            onset, high_steps = min(onset, earlier), high_steps + 1
        return _Excursion(onset, step, high_steps)

    def _record(self, excursion: _Excursion, step: int, values: dict[_Series, float]) -> None:
        for series, value in values.items():
            series.streak.clear()
            if series not in excursion.peaks:
                series.learn_rise(value)  # Otherwise recurring outliers would always be flagged.
            if series not in excursion.peaks or value > excursion.peaks[series][0]:
                excursion.peaks[series] = value, step

    def _stay_high(self, excursion: _Excursion, step: int, is_grave: bool) -> Event | None:
        unbroken = excursion.high_reports and not excursion.calm_reports
        excursion.high_steps += step - excursion.last_high if unbroken else 1
        excursion.high_reports += 1
        excursion.grave_reports += is_grave
        excursion.last_high, excursion.calm_reports = step, 0
        if excursion.is_reported:
            if step - excursion.opened > self._patience_steps + GIVE_UP_STEPS:
                self._forget()
            return None
        fewest = min(SPARSE_REPORTS, (self._patience_steps + 1) // 2)
        if excursion.high_steps < self._patience_steps or excursion.high_reports < fewest:
            return None
        if excursion.grave_reports >= GRAVE_SHARE * excursion.high_reports:
            excursion.is_reported = True
            return self._event("spike", excursion)
        if is_grave:
            return None
        # The loss is back and the norm is only somewhat higher, as with a smaller batch. The
        # trail is kept, so if this does lead to a spike, the onset reaches back here.
        self._excursion = None
        return self._event("blip", excursion)

    def _calm_down(self, excursion: _Excursion, step: int) -> Event | None:
        # Wait for a series that is reported less often than the other.
        for series in (self._loss, self._norm):
            if series.high_at is not None and step - series.high_at < GIVE_UP_STEPS:
                return None
        excursion.calm_reports += 1
        if excursion.calm_reports < (RECOVERY_REPORTS if excursion.is_reported else CALM_REPORTS):
            return None
        self._excursion = None
        self._trail.clear()
        return None if excursion.is_reported else self._event("blip", excursion)

    def _event(self, kind: Literal["blip", "spike"], excursion: _Excursion) -> Event:
        risen, evidence = [], []
        for series, (peak, step) in excursion.peaks.items():
            if series.high == math.inf:
                continue
            level, top = series.show(series.level), series.show(peak)
            if peak - series.level > series.high:
                risen.append(f"the {series.name} rose from {level} to {top}")
            bar = series.show(series.level + series.high)
            evidence.append(
                f"{series.name}: usually {level}, high above {bar}, peak {top} at step {step}"
            )
        first, last = excursion.onset, excursion.last_high
        span = f"at step {first}" if first == last else f"over steps {first} to {last}"
        summary = f"{' and '.join(sorted(risen, reverse=True)) or 'the loss crept up'} {span}"
        evidence.append(f"high steps: {excursion.high_steps}, patience: {self._patience_steps}")
        return Event(kind, first, summary, "; ".join(evidence))
