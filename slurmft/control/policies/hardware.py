"""Decides what to do about a fault that a probe or a preflight has found on a host."""

from collections import defaultdict

from slurmft.control.decisions import AbortLaunch, Decision, DrainHost, RestartNow, Verdict
from slurmft.control.events import Send
from slurmft.control.shared_state import Component, ControllerState
from slurmft.health.findings import Finding
from slurmft.protocol.messages import Preflight


class HardwarePolicy(Component):
    """Owns which hosts have reported each fault, and when the spares were last checked."""

    def __init__(self, state: ControllerState) -> None:
        super().__init__(state)
        self._faulty: dict[str, set[str]] = defaultdict(set)
        self._checked_at = self._context.now

    def check_spares(self) -> None:
        """Repeats the spares' preflight now and then, since a spare can break while it waits."""
        if self._context.now - self._checked_at > self._config.health.preflight_every_seconds:
            self._checked_at = self._context.now
            for host in self._hosts.warm_spares():
                self._context.act(Send(host, Preflight(self._hosts.others(host))))

    def on_finding(self, host: str, finding: Finding, workers_run: bool) -> Decision | None:
        hosts, summary = self._hosts, f"{host}: {finding.summary}"
        verdict = Verdict("hardware", summary, [host], hosts.ranks(host), finding.evidence)
        # An Xid from a crash or a kill is reported up to one poll late. Do not restart a new
        # generation for it.
        settled = (
            self._context.now - self._state.started_at > 2 * self._config.hardware.poll_seconds
        )
        if finding.action == "restart" and verdict.ranks and workers_run and settled:
            return RestartNow(verdict)
        if finding.action != "drain":
            self._context.note(host, finding.summary, finding.evidence)
            return None
        if host in hosts.on_probation:
            return DrainHost(verdict)
        self._faulty[finding.summary].add(host)
        count = len(self._faulty[finding.summary])
        everywhere = count > 1 and (count == hosts.size or count > hosts.cordon_limit)
        if everywhere and not self._state.generation:
            self._context.note(host, finding.summary, finding.evidence)
            fail = f"{count} hosts fail the same check, so the cause is shared: {finding.summary}"
            return AbortLaunch(fail=fail)
        if hosts.may_cordon(host, summary) and not self._record.exit_plan:
            return DrainHost(verdict)
        hosts.tolerate(verdict, "too many hosts have been cordoned in the last hour")
        return None
