"""How often to snapshot and checkpoint: Young and Daly's interval, from the run's own numbers."""

import math
import statistics
from collections import deque

from slurmft.control.context import Context
from slurmft.control.events import Broadcast
from slurmft.protocol.messages import Cadence, StepDone

FAILURE_KINDS = ("worker_exit", "host_lost", "hang", "hardware", "run_killed")
SAMPLES = 9  # their median outvotes the first few snapshots, which meet cold slots
NOTICE_SECONDS = 1.0  # a new interval starts this far ahead, so that every rank hears in time
# A stall this short is paid every few steps, so that a rollback lands close to where it aims.
CHEAP_STALL_SECONDS, CHEAP_EVERY_STEPS, CHEAP_SHARE = 0.01, 12, 0.01


def young_daly_seconds(cost_seconds: float, mtbf_seconds: float) -> float:
    return math.sqrt(2 * cost_seconds * mtbf_seconds)


def snapshot_steps(stall_seconds: float, step_seconds: float, mtbf_seconds: float) -> int:
    steps = young_daly_seconds(stall_seconds, mtbf_seconds) / step_seconds
    if stall_seconds <= CHEAP_STALL_SECONDS:
        steps = min(steps, max(CHEAP_EVERY_STEPS, stall_seconds / CHEAP_SHARE / step_seconds))
    return max(1, round(steps))


def durable_seconds(upload_seconds: float, mtbf_seconds: float) -> float:
    """At least twice an upload, so that the store is idle half of the time."""
    return max(young_daly_seconds(upload_seconds, mtbf_seconds), 2 * upload_seconds)


class Intervals:
    """Owns the recent step times and stalls, and the snapshot interval chosen from them."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._config = context.config.checkpoint
        self._step_seconds: deque[float] = deque(maxlen=SAMPLES)
        self._stalls: deque[float] = deque(maxlen=SAMPLES)
        self._stall_seconds: float | None = None  # a snapshot's stall comes with the next step
        self._from_step = self._failures = 0
        self._counted = (0, 0)
        self._hurried_after: int | None = None
        self.snapshot_every_steps = self._config.snapshot_every_steps or 1

    def mtbf_seconds(self) -> float:
        """The configured MTBF counts as one failure seen in that much time."""
        record = self._context.record
        if self._counted != (key := (len(record.incidents), record.generation)):
            self._counted = key  # An incident's kind is settled before the next generation.
            self._failures = sum(i.outage and i.kind in FAILURE_KINDS for i in record.incidents)
        trained = record.seconds["useful"] + record.seconds["lost_work"]
        return (self._config.mtbf_hours * 3600 + trained) / (1 + self._failures)

    def on_generation(self) -> None:
        self._from_step, self._stall_seconds = 0, None

    def on_step(self, step: StepDone) -> None:
        self._step_seconds.append(step.seconds - step.stall_seconds)
        if self._stall_seconds is not None:
            self._stall_seconds += step.stall_seconds

    def hurry(self, step: int) -> None:
        """Has every step after this one snapshotted, until one of those snapshots is complete."""
        if self.snapshot_every_steps > 1:
            self._hurried_after = step
            self._context.act(Broadcast(Cadence(step + 1, 1)))

    def on_snapshot(self, step: int) -> None:
        if self._hurried_after is not None and step > self._hurried_after:
            self._hurried_after = None
            self._context.act(Broadcast(Cadence(step + 1, self.snapshot_every_steps)))
        if self._stall_seconds is not None:
            self._stalls.append(self._stall_seconds)
        self._stall_seconds = 0.0
        if self._config.snapshot_every_steps or len(self._stalls) < SAMPLES:
            return
        step_seconds = max(statistics.median(self._step_seconds or [0.0]), 1e-6)
        steps = snapshot_steps(statistics.median(self._stalls), step_seconds, self.mtbf_seconds())
        # Waste is flat near the optimum, so small changes are not worth announcing.
        if step >= self._from_step and not 0.75 < steps / self.snapshot_every_steps < 1.33:
            self.snapshot_every_steps = steps
            self._from_step = step + 2 + math.ceil(NOTICE_SECONDS / step_seconds)
            self._context.act(Broadcast(Cadence(self._from_step, steps)))
