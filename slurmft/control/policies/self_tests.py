"""Verdicts on what each rank checks for itself after every step, before any snapshot of it.

A rank repeats training's kinds of product on fixed operands, and must get what it got the first
time. Those first answers come here, and must equal other hosts'. The loss of a host calls for no
audit, so what only an audit or a later test at the full size would have seen in it stays unseen.
"""

from collections.abc import Collection

from slurmft.config.ranks import node_count
from slurmft.control.decisions import (
    CordonHost,
    Decision,
    ReadmitHosts,
    RestartNow,
    Rollback,
    Verdict,
)
from slurmft.control.policies.audits import AuditPolicy
from slurmft.control.policies.rollback import can_reach
from slurmft.control.shared_state import Component, ControllerState
from slurmft.health.corruption import right_answer
from slurmft.history.entries import AnswersAgreed
from slurmft.history.record import UNAUDITED_STEPS
from slurmft.protocol.messages import Answered, Flipped, Miscomputed

MAX_TIES = 3  # in one launch
MAX_KEYS = 4096  # Shapes that differ on every rank would otherwise fill the memory.

Votes = dict[int, dict[str, Answered]]  # each checksum, and the hosts that got it


class SelfTestPolicy(Component):
    """Owns each host's first answers, by the product that they are of, and the ties so far."""

    def __init__(self, state: ControllerState, audits: AuditPolicy) -> None:
        super().__init__(state)
        self._audits = audits
        self._votes: dict[int, Votes] = {}
        self._pending: list[tuple[str, Answered]] = []  # until all hosts have done their step
        self._moved: list[str] = []  # one for each tie

    def on_miscomputed(self, host: str, alarm: Miscomputed) -> Decision | None:
        evidence = f"after step {alarm.step}, rank {alarm.rank} {alarm.what}"
        verdict = Verdict("sdc", f"{host} computes wrong numbers", [host], [alarm.rank], evidence)
        return self._audits.evict(verdict, self._reachable(alarm.clean_step))

    def on_flipped(self, host: str, alarm: Flipped) -> list[Decision | None]:
        """A bit that flips again in the same place and step, on another host, is the script's."""
        evidence = f"in step {alarm.step}, one bit of rank {alarm.rank}'s {alarm.what} changed"
        verdict = Verdict("sdc", f"a bit flipped on {host}", [host], [alarm.rank], evidence)
        step = self._reachable(alarm.clean_step)
        for earlier in self._record.incidents:
            if earlier.evidence == evidence and earlier.hosts and earlier.hosts != [host]:
                summary = f"{evidence} outside the optimizer, on two hosts alike"
                self._context.amend_incident(earlier.number, summary=summary, hosts=[])
                fail = f"{summary}: if the script does that, resume with numerics.check_state=false"
                return [
                    ReadmitHosts(earlier.hosts, "the bit flipped on another host too"),
                    RestartNow(Verdict("sdc", summary), rollback=Rollback(step), fail=fail),
                ]
        return [self._audits.evict(verdict, step)]

    def on_answered(self, host: str, message: Answered) -> None:
        self._pending.append((host, message))

    def judge(self, done_step: int) -> list[Decision | None]:
        """Counts the answers of the steps that all ranks have done. No other can be restored."""
        if not self._pending:
            return []
        pending = [p for p in self._pending if p[1].generation == self._record.generation]
        self._pending = [(host, message) for host, message in pending if message.step > done_step]
        keys: dict[int, None] = {}
        for host, message in pending:
            for key, checksum in message.answers if message.step <= done_step else ():
                if key in self._votes or len(self._votes) < MAX_KEYS:
                    self._votes.setdefault(key, {}).setdefault(checksum, {})[host] = message
                    keys[key] = None
        wrong: dict[str, list[Answered]] = {}
        agreed, tied = [], None
        for key in keys:
            votes, known = self._votes[key], self._record.answers.get(key)
            right, hosts = right_answer(votes, known), {h for side in votes.values() for h in side}
            if right is not None and right != known and len(votes[right]) > 1:
                agreed.append((key, right))
            if right is not None or len(hosts) == 1:  # A host may disagree with itself.
                for checksum in votes.keys() - {right}:
                    for host, message in votes.pop(checksum).items():
                        wrong.setdefault(host, []).append(message)
            elif len(hosts) == 2:
                tied = votes
            else:
                summary = "hosts get many different answers for a product, so they cannot vote"
                self._context.note(min(hosts), summary, "their drivers or libraries may differ")
        if agreed:
            self._context.journal(AnswersAgreed(self._context.now, agreed))
        if tied and not wrong:
            return [self._break_tie(tied)]
        return [made for host in sorted(wrong) for made in self._convict(host, wrong[host])]

    def _convict(self, host: str, messages: list[Answered]) -> list[Decision | None]:
        for votes in self._votes.values():
            for checksum in list(votes):
                votes[checksum].pop(host, None)
                if not votes[checksum]:
                    del votes[checksum]
        for moved in self._moved:
            self._hosts.unbench(moved)
        evidence = (
            f"after step {messages[0].step}, its answers for {len(messages)} of training's kinds "
            "of product differed from those that other chips got"
        )
        ranks = sorted({message.rank for message in messages})
        verdict = Verdict("sdc", f"{host} computes wrong numbers", [host], ranks, evidence)
        step = self._clean_step(host, messages)
        if self._hosts.is_member(host):
            return [self._audits.evict(verdict, step)]
        undo = None if step is None else RestartNow(verdict, rollback=Rollback(step))
        # It has left for another reason, whose exclusion would expire.
        return [undo, CordonHost(host, lasting=True) if host in self._record.hosts else None]

    def _break_tie(self, votes: Votes) -> RestartNow:
        """Goes back, and has the ranks of one of the two hosts run on a third."""
        sides = {host: message for side in votes.values() for host, message in side.items()}
        hosts = sorted(sides)
        summary = f"{' and '.join(hosts)} compute different numbers"
        bounds = [self._clean_step(host, [message]) for host, message in sides.items()]
        step = min((bound for bound in bounds if bound is not None), default=self._record.step)
        active = [host for host in hosts if self._hosts.is_member(host) and self._hosts.ranks(host)]
        fail = ""
        if active and len(self._moved) < MAX_TIES and self._hosts.move_elsewhere(active[-1]):
            self._moved.append(active[-1])
        else:
            fail = (
                f"{summary}, and no third host can decide; it needs a person: give the run a "
                "spare or, if both are sound, resume with numerics.self_test=false"
            )
        verdict = Verdict("sdc", summary, suspects=tuple(hosts))
        return RestartNow(verdict, rollback=Rollback(step), fail=fail)

    def _clean_step(self, host: str, messages: Collection[Answered]) -> int | None:
        """The last step before the host can have used a product that it has now got wrong."""
        if (audited := self._audits.audited_step(host)) is None:
            return None  # It left so long ago that it no longer answers for its work.
        steps = [audited if m.clean_step is None else m.clean_step for m in messages]
        return self._reachable(min(steps))

    def _reachable(self, step: int) -> int:
        """Checkpoints are kept back to the oldest audit. Before that, the next may be days old."""
        record = self._record
        oldest = min(map(record.clean_step, range(node_count(self._config))))
        if step >= oldest or not self._config.numerics.audit:
            return step
        stored = (c.id.step for c in record.usable_checkpoints() if c.id.step <= step)
        is_near = can_reach(record, step) and oldest - max(stored, default=0) <= UNAUDITED_STEPS
        return step if is_near else oldest
