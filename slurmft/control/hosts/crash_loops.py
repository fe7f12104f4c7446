"""Telling a bad host from a bug in the job, when crashes or hangs repeat.

A first crash proves nothing. After a repeat on one host its ranks move to a spare, as a trial. If
training then gets past that point the host was at fault, and if the error follows the rank it is
the job's own.
"""

import re
from collections import defaultdict
from typing import NamedTuple

from slurmft.control.context import Context
from slurmft.control.decisions import Decision, Verdict
from slurmft.control.events import StartAgents
from slurmft.control.hosts.membership import Membership
from slurmft.history.entries import Incident

MEMORY_SECONDS = 24 * 3600.0
_REASON = "kept failing"


class Trial(NamedTuple):
    signature: str
    step: int


def _signature(crash: Verdict | Incident) -> str:
    """The rank and the error, without the host, addresses or counts."""
    return f"{crash.ranks[0]} " + re.sub(
        r"0x\w+|[\d.]+", "", crash.summary.replace(crash.hosts[0], "")
    )


class CrashLoopPolicy:
    """Owns the trials: the hosts that were benched for a repeated crash, and await the outcome."""

    def __init__(self, context: Context, hosts: Membership) -> None:
        self._context, self._hosts = context, hosts
        self._trials: dict[str, Trial] = {}

    def judge(self, verdict: Verdict, raised: bool) -> Decision | None:
        """`verdict` is already an incident. `raised` says that no signal ended the culprit."""
        hosts, record = self._hosts, self._context.record
        for host in verdict.hosts:
            hosts.count_error(host, verdict.kind)
        for host in verdict.suspects:
            hosts.count_error(host, "suspected")
        if len(verdict.hosts) != 1 or not hosts.is_member(verdict.hosts[0]):
            return None
        host, signature = verdict.hosts[0], _signature(verdict)
        seen_on = defaultdict(list)  # the host of each recent crash, by its signature
        for crash in record.incidents:
            recent = crash.detected_at > self._context.now - MEMORY_SECONDS
            if recent and crash.kind in ("worker_exit", "hang") and len(crash.hosts) == 1:
                seen_on[_signature(crash)].append(crash.hosts[0])
        if len(set(seen_on[signature])) > 1:
            cleared = [h for h, trial in self._trials.items() if trial.signature == signature]
            for other in cleared:
                del self._trials[other]
                hosts.unbench(other)
            for other in sorted(set(seen_on[signature]) - {host}):
                self._pardon(other)
            # A signal may have come from outside, so that is left to the restart budget.
            if cleared and raised:
                cause = f"it did the same on {cleared[0]}, so the cause is in the job"
                return Decision(fail=f"{verdict.summary}; {cause}")
            return None
        count = sum(len(found) for found in seen_on.values() if set(found) == {host})
        can_move = hosts.ranks(host) and hosts.has_spare() and hosts.may_cordon()
        if can_move and count >= self._context.config.health.max_host_crashes:
            self._trials[host] = Trial(signature, record.step + 1)
            hosts.bench(host, f"{_REASON}, {count} times, last as {verdict.summary}")
        return None

    def acquit(self) -> None:
        """Calls every trial off, because what was taken for a hang was not one."""
        while self._trials:
            self._hosts.unbench(self._trials.popitem()[0])

    def on_progress(self, step: float) -> None:
        """Cordons each benched host whose crash has not come again, now that the run is past it."""
        for host in [host for host, trial in self._trials.items() if step > trial.step]:
            del self._trials[host]
            if self._hosts[host].state == "spare":
                self._hosts.cordon(host, self._hosts[host].reason)

    def _pardon(self, host: str) -> None:
        """Takes back a host that was cordoned for an error that comes slowly, as a leak does."""
        known = self._context.record.hosts.get(host)
        if known is None or known.state != "cordoned" or not known.reason.startswith(_REASON):
            return
        if host in self._hosts.allocation.domains:
            self._hosts.readmit(host, "was not at fault after all")
            self._context.act(StartAgents([host]))
        else:
            self._hosts.forget(host)
