"""Telling a bad host from a bug in the job, when crashes or hangs repeat.

A first crash proves nothing. After a repeat on one host its ranks move to a spare, as a trial. If
training then gets past that point the host was at fault, and if the error follows the rank it is
the job's own. So is an error that several hosts meet at once, which is tried only once more.
"""

from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from slurmft.control.context import Context
from slurmft.control.decisions import CordonHost, Decision, ReadmitHosts, Verdict
from slurmft.control.hosts.membership import Membership
from slurmft.health.blame import Failure, culprits, without_numbers
from slurmft.history.entries import Incident

MEMORY_SECONDS = 24 * 3600.0
BURST_KINDS = ("host_lost", "hardware")
BURST_FACTOR = 4  # times health.max_restarts: so many different hosts may fail with no progress
_REASON = "kept failing"


class Trial(NamedTuple):
    signature: str
    step: int


def _signature(crash: Verdict | Incident) -> str:
    """The rank and the error, without the host, addresses or counts."""
    host = [*crash.hosts, *crash.suspects][0]
    return f"{crash.ranks[0]} {without_numbers(crash.summary.replace(host, ''))}"


class CrashLoopPolicy:
    """Owns the trials: the hosts that were benched for a repeated crash, and await the outcome."""

    def __init__(self, context: Context, hosts: Membership) -> None:
        self._context, self._hosts = context, hosts
        self._trials: dict[str, Trial] = {}

    def explain(self, failures: dict[Failure, str]) -> Verdict:
        """Reads a generation's failures, each with its host, as one incident."""
        found, alike = culprits(list(failures)), defaultdict(list)
        for failure in found:
            if failure.is_own:
                alike[without_numbers(failure.summary)].append(failure)
        # The ranks of a run on one host may all fail for that host's sake. A spare can tell.
        everyone = self._context.config.parallel.world_size * (not self._hosts.has_spare())
        shared = {
            failure
            for some in alike.values()
            if len({failures[f] for f in some}) > 1 or 1 < len({f.rank for f in some}) == everyone
            for failure in some
        }
        found = [failure for failure in found if failure not in shared] or found
        first, ranks = found[0], sorted({failure.rank for failure in found})
        summary = f"rank {first.rank} on {failures[first]} {first.summary}"
        if first in shared:
            summary = f"{len(ranks)} ranks {first.summary}"
        hosts = {failures[f] for f in found if f not in shared and not f.fatal}
        return Verdict("worker_exit", summary, sorted(hosts), ranks, first.evidence)

    def judge(self, verdict: Verdict, culprit: Failure | None) -> Decision | None:
        """`verdict` is already an incident. A hang may have no `culprit`."""
        hosts, record = self._hosts, self._context.record
        if culprit and verdict.kind == "worker_exit" and not verdict.hosts:
            return self._judge_shared(verdict, culprit)
        if len(verdict.hosts) != 1 or not hosts.is_member(verdict.hosts[0]):
            return None
        host, signature = verdict.hosts[0], _signature(verdict)
        crashes = defaultdict(list)  # the recent ones of one host, by their signature
        for crash in self._recent(MEMORY_SECONDS):
            if crash.ranks and len(crash.hosts or crash.suspects) == 1:
                crashes[_signature(crash)].append(crash)
        seen_on = {s: [(c.hosts or c.suspects)[0] for c in some] for s, some in crashes.items()}
        if others := set(seen_on.get(signature, ())) - {host}:
            cleared = [h for h, trial in self._trials.items() if trial.signature == signature]
            for other in cleared:
                del self._trials[other]
                hosts.unbench(other)
            pardoned = [other for other in sorted(others) if self._was_convicted(other)]
            # A signal may have come from outside, so that is left to the restart budget.
            is_the_jobs = culprit and culprit.is_own and verdict.kind == "worker_exit"
            if is_the_jobs and (cleared or pardoned):
                for crash in crashes[signature]:
                    suspects = tuple(crash.hosts or crash.suspects)
                    self._context.amend_incident(crash.number, hosts=[], suspects=suspects)
            readmit = ReadmitHosts(pardoned, "was not at fault after all")
            if is_the_jobs and cleared:
                cause = f"it did the same on {cleared[0]}, so the cause is in the job"
                return replace(readmit, fail=f"{verdict.summary}; {cause}")
            return readmit
        count = sum(len(found) for found in seen_on.values() if set(found) == {host})
        can_move = hosts.ranks(host) and hosts.has_spare() and hosts.may_cordon(host, _REASON)
        if can_move and count >= self._context.config.health.max_host_crashes:
            self._trials[host] = Trial(signature, record.step + 1)
            hosts.bench(host, f"{_REASON}, {count} times, last as {verdict.summary}")
        return None

    def _judge_shared(self, verdict: Verdict, culprit: Failure) -> Decision | None:
        """Clears any host that met this error first, and ends the run if the error has repeated."""
        step, error = self._context.record.step, without_numbers(culprit.summary)
        # A script with no Worker is always at step 0, so there only time can tell of progress.
        recent = self._recent(MEMORY_SECONDS if step else self._context.config.health.start_seconds)
        same = [c for c in recent if c.step == step and without_numbers(c.summary).endswith(error)]
        for crash in same:
            for host in crash.hosts:
                if self._trials.pop(host, None):
                    self._hosts.unbench(host)
            self._context.amend_incident(crash.number, hosts=[])
        if len(same) < 2 or culprit.transient:
            return None
        return Decision(
            fail=f"{verdict.summary}; a restart did the same, so the cause is in the job"
        )

    def is_in_a_burst(self, verdict: Verdict) -> bool:
        """Whether yet another host has broken. That is bad luck rather than a loop, for a while."""
        record = self._context.record
        # A script with no Worker is always at step 0, so there only time can end a burst.
        since = 0.0 if record.step else self._context.now - MEMORY_SECONDS
        burst = [
            i
            for i in record.incidents
            if i.outage and i.step >= record.resume_step and i.detected_at > since
        ]
        is_new = sum(not {*verdict.hosts}.isdisjoint(i.hosts) for i in burst) <= 1
        limit = BURST_FACTOR * self._context.config.health.max_restarts
        return verdict.kind in BURST_KINDS and is_new and len(burst) <= limit

    def _recent(self, seconds: float) -> list[Incident]:
        since, incidents = self._context.now - seconds, self._context.record.incidents
        return [i for i in incidents if i.detected_at > since and i.kind in ("worker_exit", "hang")]

    def acquit(self) -> None:
        """Calls every trial off, because what was taken for a hang was not one."""
        while self._trials:
            self._hosts.unbench(self._trials.popitem()[0])

    def on_progress(self, step: float) -> list[CordonHost]:
        """Convicts each benched host whose crash has not recurred, now that the run is past it."""
        passed = [host for host, trial in self._trials.items() if step > trial.step]
        for host in passed:
            del self._trials[host]
        return [CordonHost(host) for host in passed if self._hosts[host].state == "spare"]

    def _was_convicted(self, host: str) -> bool:
        """Whether a trial cordoned the host. An error that comes slowly can mislead a trial."""
        known = self._context.record.hosts.get(host)
        return bool(known and known.state == "cordoned" and known.reason.startswith(_REASON))
