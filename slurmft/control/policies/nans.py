"""After a NaN or an infinity: replays the step to learn whether hardware or the batch made it.

    replay, traced -- finite --------------------------------------> a passing fault: go on
        | again, born on one host
    replay with that host's ranks elsewhere -- finite, or follows --> the host: drain it
        | again
    the batch, or the state: skip it

A traced step only reports where its first bad number arose. It is never kept. Where a step cannot
be traced, a plain replay tells only a passing fault from the rest.
"""

from msgspec import Struct
from msgspec.structs import asdict, replace

from slurmft.control.decisions import EndReplay, RestartNow, Rollback, Verdict
from slurmft.control.policies import rollback
from slurmft.control.shared_state import Component, ControllerState
from slurmft.protocol.messages import NotFinite, Traced


class Inquiry(Struct):
    step: int
    incident: int
    summary: str
    moved: Verdict | None = None  # against the host whose ranks are replayed elsewhere


class NanPolicy(Component):
    """Owns the inquiry into the current NaN, and the earlier ones that were found to be passing."""

    def __init__(self, state: ControllerState) -> None:
        super().__init__(state)
        self._inquiry: Inquiry | None = None
        # The batch whose NaN was last taken for a passing one, and the hosts that replayed it.
        self._excused: tuple[int, set[str]] | None = None
        self._passing: list[int] = []  # the steps of all passing NaNs

    def on_not_finite(self, message: NotFinite) -> RestartNow:
        record, inquiry, step = self._record, self._inquiry, message.step
        verdict = Verdict("nan", f"{message.what} was not finite in step {step}")
        # An operator's restart calls the tracing off, which says nothing about the batch.
        since = record.incidents[inquiry.incident :] if inquiry else []
        replayed = inquiry and inquiry.step == step and all(i.kind != "operator" for i in since)
        self._close()
        if replayed or self._excused == self._circumstances(step):
            return self._blame_data(verdict, step)
        if sum(s > step - rollback.BURST_STEPS for s in self._passing) >= rollback.MAX_IN_A_BURST:
            why = "passing faults keep coming, and no host can be named; it needs a person"
            return RestartNow(
                verdict, rollback=Rollback(step - 1), fail=f"{verdict.summary}: {why}"
            )
        self._inquiry = Inquiry(step, len(record.incidents), verdict.summary)
        return RestartNow(verdict, rollback=Rollback(step - 1), trace_step=step)

    def on_step(self, step: int) -> bool:
        """Returns True if this is the step in question, replayed with no trace and now finite."""
        if not self._inquiry or step < self._inquiry.step:
            return False
        self._passing.append(step)
        self._close()
        return True

    def on_traced(self, reports: dict[str, Traced]) -> EndReplay:
        inquiry = self._inquiry
        if inquiry is None:  # An earlier controller ordered the trace. The NaN will bring another.
            return EndReplay("")
        outcome = self._weigh(inquiry, reports)
        if verdict := outcome.verdict:
            self._context.amend_incident(inquiry.incident, **asdict(verdict))
            self._close()
        return EndReplay(inquiry.summary, verdict, rollback=outcome.rollback, fail=outcome.fail)

    def _weigh(self, inquiry: Inquiry, reports: dict[str, Traced]) -> RestartNow:
        """The outcome has no verdict if another replay is needed."""
        hosts, summary, step = self._hosts, inquiry.summary, inquiry.step
        finite = all(report.finite for report in reports.values())
        origins = {host: report.origins for host, report in reports.items() if report.origins}
        evidence = "\n".join(
            f"on {host}, rank {rank} made the first bad number, in {operation}"
            for host, found in list(origins.items())[:8]
            for rank, operation in found.items()
        )

        def verdict(finding: str) -> Verdict:
            return Verdict("nan", f"{summary}, {finding}", evidence=evidence)

        # If its spare has been lost meanwhile, the suspect is back with its own ranks.
        moved = inquiry.moved
        if moved and hosts.host_of(moved.ranks[0]) != (host := moved.hosts[0]):
            if not finite and list(origins) != [host]:
                return self._blame_data(verdict("also on other hardware"), step)
            how = "not on other hardware" if finite else "with other ranks too"
            return RestartNow(replace(moved, summary=f"{summary}: on {host}, and {how}"))
        if finite:
            self._excused = self._circumstances(step)
            self._passing.append(step)
            return RestartNow(verdict("but not in a replay: a passing fault"))
        if len(origins) == 1 and hosts.move_elsewhere(host := next(iter(origins))):
            inquiry.moved = Verdict("nan", summary, [host], sorted(origins[host]), evidence)
            return RestartNow(None)
        return self._blame_data(verdict("and again in a replay"), step)

    def _circumstances(self, step: int) -> tuple[int, set[str]]:
        return self._record.overrides.batch_of(step), set(self._hosts.active())

    def _close(self) -> None:
        if self._inquiry and self._inquiry.moved:
            self._hosts.unbench(self._inquiry.moved.hosts[0])
        self._inquiry = None

    def _blame_data(self, verdict: Verdict, step: int) -> RestartNow:
        """If another batch has failed here too, the state that led up to it is suspect as well."""
        margin = self._config.numerics.rollback_steps if step in self._record.rollbacks else 0
        if not rollback.can_reach(self._record, step - margin - 1):
            margin = 0
        return rollback.go_around(self._context, verdict, step - margin, step, may_cool=False)
