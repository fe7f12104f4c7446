"""Finding the host that computes plausible wrong numbers.

A host records a sample of one step's matrix products, and another repeats them while training goes
on. If the two differ, a third decides which is wrong. Hosts take turns, as many at once as there
are spares or else a fortieth of them, and every host is audited on the last step before it leaves
the run. A host that is lost cannot be, so each also tests itself before every snapshot.
"""

import math
import statistics
from collections import deque
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from slurmft.control.decisions import EvictHost, Rollback, Verdict
from slurmft.control.events import Send
from slurmft.control.shared_state import Component, ControllerState
from slurmft.history.entries import Audited
from slurmft.protocol import messages as msg

MIN_STEPS_BETWEEN, MAX_STEPS_BETWEEN = 10, 200
COST_SHARE = 0.005
# At least one host in this many is audited at a time, however few spares are left.
HOSTS_PER_AUDITOR = 40
CASES_PER_SPARE = 4
CASE_SECONDS = 120.0


class Case(Struct, eq=False):
    """One host's claim about a step's products, and what the hosts that repeated them got."""

    host: str
    claim: msg.Recorded
    opinions: dict[str, msg.Repeated] = {}
    asked: set[str] = set()
    deadline: float = 0.0


class AuditPolicy(Component):
    """Owns whose turn it is to be audited, the open cases, and what audits have cost."""

    def __init__(self, state: ControllerState) -> None:
        super().__init__(state)
        self._numerics = self._config.numerics
        self._turns: deque[int] = deque()  # node ranks
        self._urgent: list[str] = []
        self._last_step = 0  # the step at which audits were last begun
        self._costs: deque[float] = deque(maxlen=3)  # in steps
        self._seconds: deque[float] = deque(maxlen=9)  # of steps with no audit
        self.on_generation()

    def on_generation(self) -> None:
        self._last_step = min(self._last_step, self._record.resume_step)
        self._open: set[str] = set()  # hosts that are recording, or whose case is not closed
        self._waiting: deque[Case] = deque()
        self._working: dict[str, Case] = {}  # by auditor
        self._spares = deque[str]()
        self._helpers = deque(self._hosts.active())
        self._corruptions = sum(incident.kind == "sdc" for incident in self._record.incidents)

    @property
    def are_open(self) -> bool:
        """Whether a host that is about to leave still awaits its verdict."""
        return any(case.claim.last for case in chain(self._working.values(), self._waiting))

    def every_steps(self) -> float:
        """The steps between audits. The interval grows while the run finds no corruption.

        It balances the cost of audits against the work that a wrong host would undo, which is one
        rotation of them.
        """
        # Take the least cost, since an audited step may also have been slow for other reasons.
        cost = max(0.0, min(self._costs, default=0.0))
        rounds = max(1, min(len(self._hosts.by_node_rank), HOSTS_PER_AUDITOR))
        best = math.sqrt(cost * self._record.step / (1 + self._corruptions) / rounds)
        chosen = max(MIN_STEPS_BETWEEN, min(max(cost / COST_SHARE, best), MAX_STEPS_BETWEEN))
        return self._numerics.audit_every_steps or chosen

    def hurry(self, host: str) -> None:
        """Audits a host out of turn. Unusual numbers justify an audit, but never an eviction."""
        if host not in self._urgent:
            self._urgent.append(host)

    def on_step(self, step: msg.StepDone, pausing: bool) -> None:
        seconds = step.seconds - step.validation_seconds - step.stall_seconds - step.data_seconds
        if step.audited and self._seconds:
            self._costs.append(seconds / max(statistics.median(self._seconds), 1e-9) - 1)
        elif not step.audited:
            self._seconds.append(seconds)
        every, since = self.every_steps(), step.step - self._last_step
        due = since >= every or (self._urgent and since >= min(every, MIN_STEPS_BETWEEN))
        if self._numerics.audit and due and not self._open and not pausing:
            self._last_step = step.step
            for host in self._choose():
                self._open.add(host)
                self._context.act(Send(host, msg.Record(step.step + 2)))

    def on_miscomputed(self, host: str, alarm: msg.Miscomputed) -> EvictHost | None:
        evidence = (
            f"after step {alarm.step}, rank {alarm.rank} got {alarm.wrong_elements} elements wrong "
            "in a product whose answer is known"
        )
        summary = f"{host} computes wrong numbers"
        return self.evict(Verdict("sdc", summary, [host], [alarm.rank], evidence))

    def on_recorded(self, host: str, claim: msg.Recorded, pausing: bool) -> None:
        if pausing and claim.last and not self._is_leaving(host, claim.step):
            return
        self._open.add(host)
        if claim.checksums and self._hosts.usable_count() + len(self._hosts.draining) > 1:
            self._waiting.append(Case(host, claim))
        else:  # With nothing to audit, or no host to do it, no checkpoint need be kept for it.
            self._close(Case(host, claim), clean=True)

    def on_repeated(self, host: str, opinion: msg.Repeated) -> EvictHost | None:
        case = self._working.get(host)
        if case is None or (opinion.host, opinion.step) != (case.host, case.claim.step):
            return None
        del self._working[host]
        if opinion.error or opinion.chip != case.claim.chip:
            self._give_up(case, opinion.error or "the hosts have different chips or libraries")
            return None
        case.opinions[host] = opinion
        return self._weigh(case)

    def on_tick(self) -> None:
        for auditor, case in list(self._working.items()):
            if self._context.now > case.deadline or not self._hosts.is_member(auditor):
                del self._working[auditor]
                self._give_up(case, "the auditor did not answer")
        if self._waiting:
            self._spares = deque(self._hosts.warm_spares())
        self.assign()

    def assign(self) -> None:
        """Gives the waiting cases to auditors.

        Active hosts audit only if spares cannot keep up, or if they have finished training.
        """
        if not self._waiting:
            return
        if not self._working:
            self._spares = deque(self._hosts.warm_spares())
        spares = self._spares
        too_few = len(spares) * CASES_PER_SPARE < len(self._hosts.by_node_rank) // HOSTS_PER_AUDITOR
        for case in list(self._waiting):
            barred = {case.host, *case.asked}
            if len(case.opinions) == 2:  # The accused host now repeats its own products.
                auditor, barred = None if case.host in self._working else case.host, set()
            else:
                auditor = self._take(spares, barred)
                if auditor is None and (case.claim.last or too_few or barred.issuperset(spares)):
                    auditor = self._take(self._helpers, barred)
            if auditor:
                self._waiting.remove(case)
                self._working[auditor], case.deadline = case, self._context.now + CASE_SECONDS
                case.asked.add(auditor)
                source, ranks = self._hosts.addresses[case.host], sorted(case.claim.checksums)
                order = msg.Repeat(case.claim.generation, case.host, source, case.claim.step, ranks)
                self._context.act(Send(auditor, order))
            elif len(barred) >= len(spares) + len(self._hosts.by_node_rank):
                self._waiting.remove(case)
                self._leave_unsettled(case)

    def _is_leaving(self, host: str, step: int) -> bool:
        """Whether the host trains no more in this launch. With too few spares, none does."""
        hosts, record = self._hosts, self._record
        all_leave = record.exit_plan or hosts.usable_count() < len(hosts.by_node_rank)
        return bool(all_leave or step == record.total_steps or host in hosts.draining)

    def _take(self, hosts: deque[str], barred: set[str]) -> str | None:
        """The next of these hosts in turn that is free to audit."""
        for _ in range(len(hosts)):
            hosts.rotate(-1)
            free = hosts[-1] not in self._working and hosts[-1] not in barred
            if free and hosts[-1] in self._hosts.warm:
                return hosts[-1]
        return None

    def _choose(self) -> list[str]:
        active = self._hosts.by_node_rank
        count = min(
            max(len(self._hosts.warm_spares()), len(active) // HOSTS_PER_AUDITOR, 1), len(active)
        )
        # A suspect is audited in addition to the host whose turn it is, so that it cannot starve
        # the others.
        chosen = dict.fromkeys(host for host in self._urgent[:count] if self._hosts.ranks(host))
        self._urgent = []
        for _ in range(count):
            if not self._turns:
                clean = self._record.clean_steps
                self._turns.extend(sorted(active, key=lambda node_rank: clean.get(node_rank, 0)))
            chosen[active[self._turns.popleft()]] = None
        return list(chosen)

    def _weigh(self, case: Case) -> EvictHost | None:
        (first, opinion), *more = case.opinions.items()
        claimed, right = case.claim.checksums, opinion.checksums
        if not more and right == claimed:
            self._close(case, clean=True)
        elif not more:
            self._waiting.appendleft(case)
        elif more[0][1].checksums == right:
            # Some products may never come out in a replay as they did in training, on any host.
            # So where no audit of the node rank has ever agreed, the host must also be wrong in a
            # replay of its own.
            proven = self._hosts[case.host].node_rank in self._record.proven_node_ranks
            own = case.opinions.get(case.host)
            if proven or (own and own.checksums != right):
                return self._convict(case.host, claimed, right, case)
            if own:
                self._give_up(case, "its products differ from every replay of them, even its own")
            else:
                self._waiting.appendleft(case)
        elif more[0][1].checksums == claimed:
            self._close(case, clean=True)
            return self._convict(first, right, claimed, case)
        else:
            self._give_up(case, "three hosts gave three answers, so the products do not repeat")
        return None

    def _convict(
        self, host: str, wrong: msg.Checksums, right: msg.Checksums, case: Case
    ) -> EvictHost | None:
        differing = [rank for rank in right if wrong.get(rank) != right[rank]]
        others = " and ".join(sorted({case.host, *case.opinions} - {host}))
        evidence = "\n".join(
            f"rank {rank}'s products of step {case.claim.step}: "
            f"{sum(a != b for a, b in zip(wrong[rank], right[rank], strict=False))} of "
            f"{len(right[rank])} came out differently on {host} than on {others}"
            for rank in differing
        )
        ranks = differing if host == case.host else self._hosts.ranks(host)
        return self.evict(Verdict("sdc", f"{host} computes wrong numbers", [host], ranks, evidence))

    def evict(self, verdict: Verdict, clean_step: int | None = None) -> EvictHost | None:
        """Evicts the host, and rolls back all that it did since it was last seen to be right."""
        record, (host,), fail = self._record, verdict.hosts, ""
        if not self._hosts.is_member(host):
            return None
        if not self._hosts.may_cordon():
            verdict = replace(verdict, summary=f"{verdict.summary}, and no more may be cordoned")
            fail = f"{verdict.summary}; it needs a person"
        bounds = [record.unaudited_hosts.get(host)] if self._numerics.audit else []
        if (node_rank := self._hosts[host].node_rank) is not None:
            bounds += [clean_step, record.clean_step(node_rank) if self._numerics.audit else None]
        known = [bound for bound in bounds if bound is not None]
        return EvictHost(verdict, rollback=Rollback(min(known)) if known else None, fail=fail)

    def _leave_unsettled(self, case: Case) -> None:
        hosts = [case.host, *case.opinions]
        summary = f"{' and '.join(hosts)} compute different numbers, and no third host can decide"
        if all(incident.summary != summary for incident in self._record.incidents[-20:]):
            self._context.note_incident(Verdict("sdc", summary, suspects=tuple(hosts)))
        self._close(case, clean=False)

    def _give_up(self, case: Case, why: str) -> None:
        self._context.note(case.host, "an audit could not be completed", why)
        if 0 < len(case.opinions) < 3:
            self.hurry(case.host)
        self._close(case, clean=False)

    def _close(self, case: Case, clean: bool) -> None:
        self._open.discard(case.host)
        if clean and (node_rank := self._hosts[case.host].node_rank) is not None:
            claimed, step = case.claim.checksums, case.claim.step - 1
            agreed = [host for host, other in case.opinions.items() if other.checksums == claimed]
            cleared = tuple(h for h in (case.host, *agreed) if h in self._record.unaudited_hosts)
            replayed = bool(case.opinions)
            self._context.journal(Audited(self._context.now, node_rank, step, replayed, cleared))
