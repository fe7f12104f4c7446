"""Goodput accounting: every second goes to one cause, and lost seconds also to an incident.

The tracker only observes. It is told of steps and of the recovery's transitions, and no decision
calls it.
"""

import statistics
from collections import OrderedDict, defaultdict, deque

from slurmft.control.context import Context
from slurmft.health.stragglers import Straggler
from slurmft.history.entries import State
from slurmft.protocol.messages import StepDone

LOST_CAUSES = ("lost_work", "detection", "restart", "downtime", "queue_wait", "startup")
REMEMBERED_STEPS = 4096


class GoodputTracker:
    """Owns the record's seconds by cause, and each incident's cost and recovery times."""

    def __init__(self, context: Context) -> None:
        self._context, self._record = context, context.record
        self._useful_at: OrderedDict[int, float] = OrderedDict()
        # The incidents that training is still down for, from an earlier controller's time too.
        incidents = context.record.incidents
        self._outage = [i.number for i in incidents if i.outage and i.recovered_at is None]
        self._unassigned_seconds = 0.0  # lost in the outage, and not yet added to an incident
        self._plain_seconds: deque[float] = deque(maxlen=15)  # of steps with nothing unusual
        self._cold: tuple[int, float] | None = None  # the first step, and its seconds
        self._dragged_until = 0
        self._drag: dict[str, float] = defaultdict(float)  # by straggler, until it has an incident
        self._timed: int | None = None  # the incident whose recovery is being timed
        self._milestones: dict[str, float] = {}  # the seconds that it took to reach each
        self._milestone_at = context.now

    # Transitions.

    def on_launch(self, cause: str | None) -> None:
        """The time since the last launch has this cause. With None, it was not the run's."""
        if cause:
            self.charge(cause)
        else:
            self._record.accounted_until = self._context.now
        self._context.write_progress()

    def on_outage(
        self, number: int, fault_at: float | None, was_training: bool, uses_worker: bool
    ) -> None:
        """Training has stopped for this incident, which bears the lost time until it resumes."""
        if not was_training:
            self._charge_start()
        self._assign()
        self._outage.append(number)
        self._file_milestones()
        self._timed, self._milestone_at = number, fault_at or self._context.now
        self.on_milestone("detect")
        self.charge("lost_work" if uses_worker else "useful", fault_at)
        self.charge("detection")

    def on_second_fault(self, number: int) -> None:
        """The same recovery ends this incident too. The first one bears the lost time."""
        self._outage.insert(0, number)

    def on_milestone(self, name: str) -> None:
        if self._timed is not None:
            seconds = self._context.now - self._milestone_at
            self._milestones[name] = self._milestones.get(name, 0.0) + seconds
            self._milestone_at = self._context.now

    def on_worker_built(self) -> None:
        """The script has turned out to use a Worker, so its time so far was not training."""
        self._record.seconds["startup"] += self._record.seconds["useful"]
        self._record.seconds["useful"] = 0.0

    def on_restored(self, step: int, uses_worker: bool) -> None:
        """The work after `step` is lost after all. A plain script keeps its own work."""
        self._charge_start()
        self.on_milestone("restore")
        undone = max(0.0, self._record.seconds["useful"] - self.useful_at(step)) * uses_worker
        self._add("useful", -undone)
        self._add("lost_work", undone)
        while self._useful_at and next(reversed(self._useful_at)) > step:
            self._useful_at.popitem()
        self._useful_at[step] = self._record.seconds["useful"]
        self._dragged_until = min(self._dragged_until, step)
        if self._cold and self._cold[0] > step:
            self._cold = None
        if not uses_worker:
            self._file_milestones()

    def on_recovered(self, step: int, **outcome: object) -> None:
        """Training goes on from `step`, which ends the outage."""
        self._assign()
        for number in self._outage:
            now = self._context.now
            self._context.amend_incident(number, recovered_at=now, resumed_step=step, **outcome)
        self._outage = []
        self._context.write_progress()

    def on_replay_ended(self) -> None:
        self.on_milestone("replay")
        self.charge("lost_work")

    def on_finished(self, stopped: bool, uses_worker: bool) -> None:
        cause = "restart" if stopped and not self._record.exit_plan else "shutdown"
        self.charge(cause if uses_worker else "useful")

    def on_exit(self, state: State) -> None:
        self.charge("restart" if state in ("requeued", "recovering") else "shutdown")
        self._file_milestones()
        self._assign()
        self._context.write_progress()

    # Steps.

    def on_step(self, step: StepDone, training: bool) -> None:
        """A step may also be reported while the workers are being halted."""
        if training:
            self._charge_step(step)
            self.on_milestone("first_step")
            self._file_milestones()
            for incident in reversed(self._record.incidents) if self._drag else ():
                if incident.kind == "straggler" and (drag := self._drag.pop(incident.hosts[0], 0)):
                    self._add_loss(incident.number, drag)
        self.mark_step(step.step)

    def on_straggler(self, host: str, straggler: Straggler) -> None:
        """The host has made the last few steps longer, so part of them was not useful."""
        last, share = self._record.step, straggler.slowdown / (1 + straggler.slowdown)
        first, self._dragged_until = max(last - straggler.steps, self._dragged_until), last
        if recent := [step for step in range(first, last + 1) if step in self._useful_at]:
            before = self._useful_at[recent[0]]
            for step in recent:
                self._useful_at[step] -= (drag := (self._useful_at[step] - before) * share)
            self._add("useful", -drag)
            self._add("straggler_drag", drag)
            self._drag[host] += drag

    # The accounts.

    def charge(self, cause: str, until: float | None = None) -> None:
        """Puts the time since the last charge down to `cause`."""
        until = self._context.now if until is None else until
        since = self._record.accounted_until
        if since is None or until > since:
            self._add(cause, until - since if since is not None else 0.0)
            self._record.accounted_until = until

    def mark_step(self, step: int) -> None:
        """Remembers the useful seconds at this step, for a rollback to it."""
        self._useful_at[step] = self._record.seconds["useful"]
        if len(self._useful_at) > REMEMBERED_STEPS:
            self._useful_at.popitem(last=False)

    def useful_at(self, step: int) -> float:
        """The useful seconds that had been spent when `step` was completed."""
        if step in self._useful_at:
            return self._useful_at[step]
        for checkpoint in self._record.usable_checkpoints():
            if checkpoint.id.step == step and checkpoint.useful_seconds is not None:
                return checkpoint.useful_seconds
        return self._record.seconds["useful"] * min(1, step / max(1, self._record.step))

    def _charge_start(self) -> None:
        self.charge("restart" if self._record.state == "recovering" else "startup")

    def _charge_step(self, step: StepDone) -> None:
        """What a cold or an audited step takes beyond the usual is not training."""
        now = self._context.now
        left = max(0.0, now - (self._record.accounted_until or now))
        parts = {
            "checkpoint_stall": step.stall_seconds,
            "validation": step.validation_seconds,
            "data_wait": step.data_seconds,
        }
        plain = left - sum(parts.values())
        excess = plain - statistics.median(self._plain_seconds or [plain])
        if not self._plain_seconds and self._cold is None:
            self._cold = (step.step, plain)  # charged once there are usual steps to compare with
        if self._timed is not None:
            parts["restart"] = excess
        elif step.audited:
            parts["audits"] = excess
        elif self._cold != (step.step, plain):
            self._plain_seconds.append(max(0.0, plain))
        for cause, seconds in parts.items():
            parts[cause] = seconds = min(max(0.0, seconds), left)
            self._add(cause, seconds)
            left -= seconds
        self._add("useful", left)
        self._record.accounted_until = now
        if self._timed is not None:
            self._add_loss(self._timed, parts["restart"])
        if self._cold and len(self._plain_seconds) >= 3:
            self._charge_cold(*self._cold)
            self._cold = None

    def _charge_cold(self, step: int, seconds: float) -> None:
        excess = max(0.0, seconds - statistics.median(self._plain_seconds))
        for later in [later for later in self._useful_at if later >= step]:
            self._useful_at[later] -= excess
        self._add("useful", -excess)
        self._add("startup", excess)

    def _add_loss(self, number: int, seconds: float) -> None:
        lost_seconds = self._record.incidents[number].lost_seconds + seconds
        self._context.amend_incident(number, lost_seconds=lost_seconds)

    def _file_milestones(self) -> None:
        if self._timed is not None:
            self._context.amend_incident(self._timed, phases=self._milestones)
        self._timed, self._milestones = None, {}

    def _add(self, cause: str, seconds: float) -> None:
        self._record.seconds[cause] += seconds
        if self._outage and cause in LOST_CAUSES:
            self._unassigned_seconds += seconds

    def _assign(self) -> None:
        if self._outage:
            self._add_loss(self._outage[-1], self._unassigned_seconds)
        self._unassigned_seconds = 0.0
