"""The run's books: every second goes to one cause, and lost seconds also to an incident."""

import statistics
from collections import OrderedDict, deque
from collections.abc import Sequence

from msgspec.structs import replace

from slurmft.control.events import Context
from slurmft.history.entries import Incident, IncidentChanged, Progress, Resumed
from slurmft.protocol.messages import StepDone

LOST_CAUSES = ("lost_work", "detection", "restart", "downtime", "queue_wait", "startup")
REMEMBERED_STEPS = 4096


class Ledger:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._record = context.record
        self._useful_at: OrderedDict[int, float] = OrderedDict()
        self._outage: list[int] = []  # the incidents that training is still down for
        self._unassigned_seconds = 0.0
        self._plain_seconds: deque[float] = deque(maxlen=15)
        self._cold: tuple[int, float] | None = None
        self._dragged_until = 0
        self._timed: int | None = None  # the incident whose recovery is being timed
        self._phases: dict[str, float] = {}
        self._phase_began_at = context.now

    def charge(self, cause: str, until: float | None = None) -> None:
        """Puts the time since the last charge down to `cause`."""
        until = self._context.now if until is None else until
        since = self._record.accounted_until
        if since is None or until > since:
            self._add(cause, until - since if since is not None else 0.0)
            self._record.accounted_until = until

    def skip(self) -> None:
        """The time since the last charge was not the run's: its owner had stopped it."""
        self._record.accounted_until = self._context.now

    def reassign(self, cause: str, to: str) -> None:
        self._record.seconds[to] += self._record.seconds[cause]
        self._record.seconds[cause] = 0.0

    def on_step(self, step: StepDone, training: bool) -> None:
        if training:
            self._charge_step(step)
            self.end_phase("first_step")
            self.file_phases()
        self.reach(step.step)

    def reach(self, step: int) -> None:
        self._record.step = step
        self._useful_at[step] = self._record.seconds["useful"]
        if len(self._useful_at) > REMEMBERED_STEPS:
            self._useful_at.popitem(last=False)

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
            self._cold = (step.step, plain)  # until there is a usual step to hold it against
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
            self.add_loss(self._timed, parts["restart"])
        if self._cold and len(self._plain_seconds) >= 3:
            self._charge_cold(*self._cold)
            self._cold = None

    def _charge_cold(self, step: int, seconds: float) -> None:
        excess = max(0.0, seconds - statistics.median(self._plain_seconds))
        for later in [later for later in self._useful_at if later >= step]:
            self._useful_at[later] -= excess
        self._add("useful", -excess)
        self._add("startup", excess)

    def add_loss(self, number: int, seconds: float) -> None:
        self.amend(number, lost_seconds=self._record.incidents[number].lost_seconds + seconds)

    def charge_drag(self, steps: int, slowdown: float) -> float:
        """A straggler has made the last few steps longer by this share. Returns the seconds."""
        first, share = (
            max(self._record.step - steps, self._dragged_until),
            slowdown / (1 + slowdown),
        )
        self._dragged_until = self._record.step
        recent = [step for step in range(first, self._record.step + 1) if step in self._useful_at]
        if not recent:
            return 0.0
        before = self._useful_at[recent[0]]
        for step in recent:
            self._useful_at[step] -= (drag := (self._useful_at[step] - before) * share)
        self._add("useful", -drag)
        self._add("straggler_drag", drag)
        return drag

    def useful_at(self, step: int) -> float:
        """The useful seconds that had been spent when `step` was completed."""
        if step in self._useful_at:
            return self._useful_at[step]
        for checkpoint in self._record.usable_checkpoints():
            if checkpoint.id.step == step and checkpoint.useful_seconds is not None:
                return checkpoint.useful_seconds
        return self._record.seconds["useful"] * min(1, step / max(1, self._record.step))

    def write_progress(self) -> None:
        record = self._record
        at = record.accounted_until
        self._context.journal(Progress(at or 0.0, record.step, dict(record.seconds)))

    def open(
        self,
        kind: str,
        summary: str,
        *,
        ranks: list[int],
        hosts: list[str],
        evidence: str = "",
        suspects: tuple[str, ...] = (),
        skipped: tuple[tuple[int, int], ...] = (),
        outage: bool,
        recovered_at: float | None = None,
    ) -> int:
        """Starts an incident. If it is an outage, lost time is its own until training resumes."""
        number = len(self._record.incidents)
        if outage:
            self._assign()
            self._outage.append(number)
        incident = Incident(
            number=number,
            step=self._record.step,
            kind=kind,
            ranks=ranks,
            hosts=hosts,
            detected_at=self._context.now,
            summary=summary,
            evidence=evidence,
            suspects=suspects,
            skipped=skipped,
            outage=outage,
            recovered_at=recovered_at,
        )
        self._context.journal(IncidentChanged(self._context.now, incident))
        return number

    def note(
        self,
        kind: str,
        summary: str,
        hosts: list[str],
        evidence: str = "",
        ranks: Sequence[int] = (),
        suspects: tuple[str, ...] = (),
    ) -> None:
        """An incident that training did not stop for, and that is over already."""
        self.open(
            kind,
            summary,
            ranks=list(ranks),
            hosts=hosts,
            evidence=evidence,
            suspects=suspects,
            outage=False,
            recovered_at=self._context.now,
        )

    def reopen_outage(self) -> None:
        """Takes up the incidents that an earlier controller did not see the end of."""
        incidents = self._record.incidents
        self._outage = [i.number for i in incidents if i.outage and i.recovered_at is None]

    def begin_phases(self, fault_at: float | None) -> None:
        """Starts to time the recovery from the newest incident."""
        self.file_phases()
        self._timed, self._phase_began_at = self._outage[-1], fault_at or self._context.now
        self.end_phase("detect")

    def end_phase(self, name: str) -> None:
        if self._timed is not None:
            seconds = self._context.now - self._phase_began_at
            self._phases[name] = self._phases.get(name, 0.0) + seconds
            self._phase_began_at = self._context.now

    def amend(self, number: int, **changes: object) -> None:
        incident = replace(self._record.incidents[number], **changes)
        if incident != self._record.incidents[number]:
            self._context.journal(IncidentChanged(self._context.now, incident))

    def on_resumed(self, step: int, tiers: list[str], counted: bool, for_good: bool) -> None:
        """Training goes on from `step`, so later work is lost after all.

        A script whose steps are not `counted` keeps its own work. A replay ends no outage.
        """
        undone = max(0.0, self._record.seconds["useful"] - self.useful_at(step)) * counted
        self._add("useful", -undone)
        self._add("lost_work", undone)
        while self._useful_at and next(reversed(self._useful_at)) > step:
            self._useful_at.popitem()
        self._useful_at[step] = self._record.seconds["useful"]
        self._dragged_until = min(self._dragged_until, step)
        if self._cold and self._cold[0] > step:
            self._cold = None
        self._context.journal(Resumed(self._context.now, step, tiers))
        if for_good:
            self.end_outage(recovered_at=self._context.now, resumed_step=step, restored_from=tiers)
        if not counted:
            self.file_phases()

    def end_outage(self, **outcome: object) -> None:
        self._assign()
        for number in self._outage:
            self.amend(number, **outcome)
        self._outage = []
        self.write_progress()

    def file_phases(self) -> None:
        if self._timed is not None:
            self.amend(self._timed, phases=self._phases)
        self._timed, self._phases = None, {}

    def _add(self, cause: str, seconds: float) -> None:
        self._record.seconds[cause] += seconds
        if self._outage and cause in LOST_CAUSES:
            self._unassigned_seconds += seconds

    def _assign(self) -> None:
        if self._outage:
            self.add_loss(self._outage[-1], self._unassigned_seconds)
        self._unassigned_seconds = 0.0
