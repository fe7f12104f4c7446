"""What to do about a host that still answers, but is slow or has a fault in its hardware."""

from collections import defaultdict

from slurmft.control.course import Course, Phase
from slurmft.control.events import Send
from slurmft.control.hosts import Hosts
from slurmft.control.recovery import Recovery
from slurmft.control.trouble import Verdict
from slurmft.health.findings import Finding
from slurmft.health.spells import Spells
from slurmft.health.stragglers import Straggler, Stragglers
from slurmft.history.entries import Noted
from slurmft.protocol.messages import Preflight, StepDone


class Triage:
    def __init__(self, course: Course, recovery: Recovery, hosts: Hosts) -> None:
        self._course = course
        self._recovery = recovery
        self._hosts = hosts
        config = course.config
        self._stragglers = None
        if slowdown := config.health.straggler_slowdown:
            self._stragglers = Stragglers(
                config.parallel.world_size, config.cluster.ranks_per_host, slowdown
            )
        self._spells = Spells(config.health.straggler_seconds)
        self._seats: dict[int, str] = {}
        self._timed_generation = 0
        self._drag: dict[str, float] = defaultdict(float)
        self._kept: set[str] = set()
        self._failed: dict[str, set[str]] = defaultdict(set)  # the hosts with each fault
        self._checked_at = course.context.now

    def on_tick(self) -> None:
        """A spare may rot while it waits."""
        course, now = self._course, self._course.context.now
        due = now - self._checked_at > course.config.health.preflight_every_seconds
        if due and course.phase is Phase.TRAINING:
            self._checked_at = now
            for host in course.roster.warm_spares():
                course.context.act(Send(host, Preflight(course.roster.others(host))))

    def on_finding(self, host: str, finding: Finding) -> None:
        course, roster = self._course, self._course.roster
        summary = f"{host}: {finding.summary}"
        verdict = Verdict("hardware", roster.ranks(host), [host], summary, finding.evidence)
        # An Xid from a crash or a kill comes up to a poll late, and has had its restart.
        settled = course.context.now - course.started_at > 2 * course.config.hardware.poll_seconds
        if finding.action == "drain":
            self._on_fault(host, finding, verdict)
        elif finding.action == "restart" and verdict.ranks and course.workers_run and settled:
            self._recovery.trouble.detected = verdict
            self._recovery.interrupt()
        else:
            self._note(host, finding)

    def on_step(self, step: StepDone) -> None:
        course, roster = self._course, self._course.roster
        if self._stragglers is None:
            return
        # A drain's incident comes later.
        for incident in reversed(course.record.incidents) if self._drag else ():
            if incident.kind == "straggler" and (drag := self._drag.pop(incident.hosts[0], 0.0)):
                course.ledger.add_loss(incident.number, drag)
        if self._timed_generation != course.record.generation:  # whose first step is cold
            for seat, host in roster.seats.items():
                if self._seats.get(seat, host) != host:
                    self._stragglers.forget(roster.ranks(host))
            self._timed_generation, self._seats = course.record.generation, dict(roster.seats)
            return
        if not step.compute:
            return
        for rank, work, seconds in step.compute:
            self._stragglers.add(rank, work, seconds)
        self._spells.on_step(step.seconds)
        for named in self._stragglers.end_step():
            slow = roster.host_of(named.ranks[0])
            straggler = self._spells.confirm(slow, named) if slow else None
            if slow and straggler and not course.record.ending:
                self._on_straggler(slow, straggler, step.seconds)

    def _on_fault(self, host: str, finding: Finding, verdict: Verdict) -> None:
        course, roster = self._course, self._course.roster
        self._failed[finding.summary].add(host)
        count = len(self._failed[finding.summary])
        everywhere = count > 1 and (count == roster.size or count > roster.cordon_limit)
        if everywhere and not course.generation:
            roster.leaving.clear()
            course.end("failed", f"on {count} hosts, too many to be at fault: {finding.summary}")
            self._note(host, finding)
            self._recovery.interrupt()
        elif roster.may_cordon() and not course.record.ending:
            self._hosts.drain(verdict)
        else:
            self._keep(verdict, "too many hosts have been cordoned in the last hour")

    def _on_straggler(self, host: str, straggler: Straggler, step_seconds: float) -> None:
        course, roster = self._course, self._course.roster
        summary = f"{host} computes {straggler.slowdown:.0%} more slowly than others"
        verdict = Verdict("straggler", list(straggler.ranks), [host], summary, straggler.evidence)
        self._drag[host] += course.ledger.charge_drag(straggler.steps, straggler.slowdown)
        # With no spare, the next failure brings a requeue in any case.
        horizon = course.cadences.mtbf_seconds()
        if total := course.record.total_steps:
            horizon = min(horizon, (total - course.record.step) * step_seconds)
        drag = horizon * straggler.slowdown / (1 + straggler.slowdown)
        pays = course.allocation.can_requeue and drag > course.config.slurm.requeue_seconds
        if not roster.may_cordon():
            self._keep(verdict, "too many hosts have been cordoned in the last hour")
        elif roster.has_spare() or pays:
            self._hosts.drain(verdict)
        else:
            self._keep(verdict, f"there is no spare, and a requeue would save only {drag:.0f} s")

    def _keep(self, verdict: Verdict, why: str) -> None:
        (host,) = verdict.hosts
        if host not in self._kept and not self._course.record.ending:
            self._kept.add(host)
            self._course.roster.count_error(host, verdict.kind)
            summary = f"{verdict.summary}; it stays, since {why}"
            self._course.ledger.note(verdict.kind, summary, [host], verdict.evidence, verdict.ranks)

    def _note(self, host: str, finding: Finding) -> None:
        context = self._course.context
        if context.record.has_room_to_note(host, finding.summary):
            context.journal(Noted(context.now, host, finding.summary, finding.evidence))
