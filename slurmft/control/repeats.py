"""Telling a bad host from a bug in the job, when crashes or hangs repeat.

A first crash proves nothing. After a repeat on one host its ranks move to a spare, as a trial. If
training then gets past that point the host was at fault, and if the error follows the rank it is
the job's own.
"""

import re
from typing import NamedTuple

from slurmft.control.course import Course
from slurmft.control.events import StartAgents
from slurmft.control.trouble import Verdict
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


class Repeats:
    def __init__(self, course: Course) -> None:
        self._course = course
        self._trials: dict[str, Trial] = {}

    def judge(self, verdict: Verdict, raised: bool) -> None:
        """`verdict` is already among the incidents."""
        course, roster = self._course, self._course.roster
        for host in verdict.hosts:
            roster.count_error(host, verdict.kind)
        for host in verdict.suspects:
            roster.count_error(host, "suspected")
        if len(verdict.hosts) != 1 or not roster.is_member(verdict.hosts[0]):
            return
        host, signature = verdict.hosts[0], _signature(verdict)
        hosts_of: dict[str, list[str]] = {}
        for crash in self._recent_crashes():
            hosts_of.setdefault(_signature(crash), []).append(crash.hosts[0])
        if len(set(hosts_of[signature])) > 1:
            cleared = [h for h, trial in self._trials.items() if trial.signature == signature]
            for other in cleared:
                del self._trials[other]
                roster.unbench(other)
            for other in sorted(set(hosts_of[signature]) - {host}):
                self._pardon(other)
            # A signal may have come from outside, so that is left to the restart budget.
            if cleared and raised:
                cause = f"it did the same on {cleared[0]}, so the cause is in the job"
                course.end("failed", f"{verdict.summary}; {cause}")
            return
        count = sum(len(hosts) for hosts in hosts_of.values() if set(hosts) == {host})
        can_move = roster[host].seat is not None and roster.has_spare() and roster.may_cordon()
        if can_move and count >= course.config.health.max_host_crashes:
            self._trials[host] = Trial(signature, course.record.step + 1)
            roster.bench(host, f"{_REASON}, {count} times, last as {verdict.summary}")

    def acquit(self) -> None:
        """What was taken for a hang was not one."""
        while self._trials:
            self._course.roster.unbench(self._trials.popitem()[0])

    def on_step(self, step: int) -> None:
        self._convict([host for host, trial in self._trials.items() if step > trial.step])

    def on_lasted(self) -> None:
        """A script that reports no steps has run for long, which is all its progress."""
        self._convict(list(self._trials))

    def _convict(self, hosts: list[str]) -> None:
        roster = self._course.roster
        for host in hosts:
            del self._trials[host]
            if roster[host].state == "spare":
                roster.cordon(host, roster[host].reason)

    def _pardon(self, host: str) -> None:
        """It was cordoned for an error that has turned out to take its time, as a leak does."""
        course, known = self._course, self._course.record.hosts.get(host)
        if known is None or known.state != "cordoned" or not known.reason.startswith(_REASON):
            return
        if host in course.allocation.domains:
            course.roster.readmit(host, "was not at fault after all")
            course.context.act(StartAgents([host]))
        else:
            course.roster.forget(host)

    def _recent_crashes(self) -> list[Incident]:
        since = self._course.context.now - MEMORY_SECONDS
        return [
            incident
            for incident in self._course.record.incidents
            if incident.detected_at > since
            and incident.kind in ("worker_exit", "hang")
            and len(incident.hosts) == 1
        ]
