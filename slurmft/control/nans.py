"""After a NaN or an infinity: replays the step to learn whether hardware or the batch made it.

    replay, traced -- finite --------------------------------------> a passing fault: go on
        | again, born on one host
    replay with that host's ranks elsewhere -- finite, or follows --> the host: drain it
        | again
    the batch, or the state: skip it

A traced step only reports where its first bad number arose. It is never kept. Where a step cannot
be traced, a plain replay tells only a passing fault from the rest.
"""

from dataclasses import dataclass

from slurmft.control import rollback
from slurmft.control.course import Course
from slurmft.control.hosts import Hosts
from slurmft.control.recovery import Recovery
from slurmft.control.trouble import Verdict
from slurmft.protocol.messages import NotFinite, Traced


@dataclass
class Inquiry:
    step: int
    incident: int
    summary: str
    moved: Verdict | None = None  # the host that is on trial


class Nans:
    def __init__(self, course: Course, recovery: Recovery, hosts: Hosts) -> None:
        self._course = course
        self._recovery = recovery
        self._hosts = hosts
        self._inquiry: Inquiry | None = None
        self._excused: int | None = None  # the batch whose NaN was last taken for a passing one
        self._passing: list[int] = []  # the steps of all those

    def on_not_finite(self, message: NotFinite) -> None:
        course, step = self._course, message.step
        verdict = Verdict("nan", [], [], f"{message.what} was not finite in step {step}")
        rollback.go_back(course, step - 1)
        inquiry = self._inquiry
        # An operator's restart calls the tracing off, which says nothing about the batch.
        since = course.record.incidents[inquiry.incident :] if inquiry else []
        replayed = inquiry and inquiry.step == step and all(i.kind != "operator" for i in since)
        self._close()
        if replayed or self._excused == course.record.detours.batch_of(step):
            verdict = self._blame_data(verdict, step)
        elif (
            sum(s > step - rollback.FLURRY_STEPS for s in self._passing) >= rollback.MAX_IN_A_FLURRY
        ):
            reason = "passing faults keep coming, and no host can be named; it needs a person"
            course.end("failed", f"{verdict.summary}: {reason}")
        else:
            self._inquiry = Inquiry(step, len(course.record.incidents), verdict.summary)
            course.trace_step = step
        self._recovery.trouble.detected = verdict
        self._recovery.interrupt()

    def on_step(self, step: int) -> None:
        """It was not traced after all, and has come out finite."""
        course = self._course
        if self._inquiry and step >= self._inquiry.step:
            self._passing.append(step)
            self._close()
            course.ledger.end_outage(recovered_at=course.context.now, resumed_step=step - 1)

    def on_traced(self, reports: dict[str, Traced]) -> None:
        course, inquiry = self._course, self._inquiry
        course.ledger.end_phase("replay")
        course.ledger.charge("lost_work")
        if inquiry is None:  # it was an earlier controller's, and the NaN will bring another
            self._recovery.halt()
            return
        course.set_state("recovering", inquiry.summary)
        if verdict := self._weigh(inquiry, reports):
            course.ledger.amend(inquiry.incident, **verdict._asdict())
            self._close()
        self._recovery.halt()

    def _weigh(self, inquiry: Inquiry, reports: dict[str, Traced]) -> Verdict | None:
        """None if another replay is needed."""
        course, summary = self._course, inquiry.summary
        finite = all(report.finite for report in reports.values())
        origins = {host: report.origins for host, report in reports.items() if report.origins}
        evidence = "\n".join(
            f"on {host}, rank {rank} made the first bad number, in {operation}"
            for host, found in list(origins.items())[:8]
            for rank, operation in found.items()
        )
        verdict = Verdict("nan", [], [], summary, evidence)
        # If its spare has been lost meanwhile, the host is back with its own ranks.
        moved = inquiry.moved
        if moved and course.roster.host_of(moved.ranks[0]) != (host := moved.hosts[0]):
            if not finite and list(origins) != [host]:
                verdict = verdict._replace(summary=f"{summary}, also on other hardware")
                return self._blame_data(verdict, inquiry.step)
            how = "not on other hardware" if finite else "with other ranks too"
            self._hosts.condemn(host, summary := f"{summary}: on {host}, and {how}", lasting=False)
            return moved._replace(summary=summary)
        if finite:
            self._excused = course.record.detours.batch_of(inquiry.step)
            self._passing.append(inquiry.step)
            return verdict._replace(summary=f"{summary}, but not in a replay: a passing fault")
        if len(origins) == 1 and course.roster.move_elsewhere(host := next(iter(origins))):
            inquiry.moved = verdict._replace(ranks=sorted(origins[host]), hosts=[host])
            return None
        verdict = verdict._replace(summary=f"{summary}, and again in a replay")
        return self._blame_data(verdict, inquiry.step)

    def _close(self) -> None:
        if self._inquiry and self._inquiry.moved:
            self._course.roster.unbench(self._inquiry.moved.hosts[0])
        self._inquiry = self._course.trace_step = None

    def _blame_data(self, verdict: Verdict, step: int) -> Verdict:
        """If another batch has failed here too, the state that led up to it is suspect as well."""
        course = self._course
        margin = course.config.numerics.rollback_steps if step in course.record.rollbacks else 0
        if not rollback.can_reach(course, step - margin - 1):
            margin = 0
        return rollback.detour(course, verdict, step - margin, step, may_cool=False)
