"""Finding the host that computes plausible wrong numbers.

A host records a sample of one step's matrix products, and another repeats them while training goes
on. If the two differ, more are asked until two agree. An audited step is slower however many hosts
record it, so a quarter of them do at once. A host is also audited when it has taken over a node
rank, and on the last step before it leaves the run. One that is lost has passed the self-test up
to its last snapshot, so its work is kept, unless an auditor had begun to disagree with it.
"""

import math
import statistics
from collections import deque
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from slurmft.control.decisions import EvictHost, RestartNow, Rollback, Verdict
from slurmft.control.events import Send
from slurmft.control.shared_state import Component, ControllerState
from slurmft.history.entries import Audited, Disputed
from slurmft.history.record import UNAUDITED_STEPS
from slurmft.protocol import messages as msg

MIN_STEPS_BETWEEN, MAX_STEPS_BETWEEN = 10, 250
COST_SHARE = 0.0002
ROUNDS = 4  # of audits, in which every host has had its turn
MAX_SECONDS_BETWEEN = 1800.0  # so that a failed audit undoes about two hours at most
CASES_PER_SPARE = 32  # in one round; with more, the active hosts help
CASE_SECONDS = 120.0
MAX_OPINIONS = 4  # If these all differ too, it is the products that do not repeat.
ALL_DIFFER = "each host gave another answer, so the products do not repeat"
VETTING_ERRORS = 3  # after which a host is taken to be unable to audit, as one with other chips is


class Case(Struct, eq=False):
    """One host's claim about a step's products, and what the hosts that repeated them got."""

    host: str
    claim: msg.Recorded
    opinions: dict[str, msg.Repeated] = {}
    asked: set[str] = set()
    deadline: float = 0.0

    def hosts_with(self, checksums: msg.Checksums) -> list[str]:
        """The other hosts that got these."""
        opinions = self.opinions.items()
        return [h for h, other in opinions if other.checksums == checksums and h != self.host]

    def majority(self) -> msg.Checksums | None:
        """What two other hosts got."""
        answers = (opinion.checksums for opinion in self.opinions.values())
        return next((each for each in answers if len(self.hosts_with(each)) > 1), None)


class AuditPolicy(Component):
    """Owns whose turn it is to be audited, the open cases, their cost, and who has judged well."""

    def __init__(self, state: ControllerState) -> None:
        super().__init__(state)
        self._numerics = self._config.numerics
        self._turns: deque[int] = deque()  # node ranks
        self._urgent: dict[str, None] = {}
        self._last_step = 0  # the step at which audits were last begun
        self._costs: deque[float] = deque(maxlen=3)  # in steps
        self._seconds: deque[float] = deque(maxlen=9)  # of steps with no audit
        self._open: set[str] = set()  # hosts that are recording, or whose case is not closed
        self._helpers = deque[str]()
        self._vetted: set[str] = set()  # hosts that have repeated a case, and agreed
        self._candidates: dict[str, int] = {}  # those that wait to, each with its errors so far
        self._has_products = True
        self._products_repeat = True  # until a case shows otherwise
        self._tie: RestartNow | None = None  # It waits for `undo_disputed`.
        self._has_tied = False
        self.on_generation()

    def on_generation(self) -> None:
        """Hosts that are new to training, and those whose audit was cut short, go first."""
        self._last_step = min(self._last_step, self._record.resume_step)
        active, disputed = self._hosts.active(), self._record.disputed_hosts
        newcomers = set(active).difference(self._helpers or active)
        self._urgent |= dict.fromkeys(sorted({*newcomers, *self._open, *disputed}))
        self._forget_departed()
        self._open = set()
        self._waiting: deque[Case] = deque()
        self._working: dict[str, Case] = {}  # by auditor
        self._spares = deque[str]()
        self._helpers = deque(active)

    @property
    def are_open(self) -> bool:
        """Whether a host that is about to leave still awaits its verdict."""
        return any(case.claim.last for case in chain(self._working.values(), self._waiting))

    def every_steps(self) -> float:
        """The steps between audits: as many as their cost calls for, within limits."""
        # Take the least cost, since an audited step may also have been slow for other reasons.
        steps = min(min(self._costs, default=0.0) / COST_SHARE, MAX_STEPS_BETWEEN)
        if self._seconds:
            steps = min(steps, MAX_SECONDS_BETWEEN / max(min(self._seconds), 1e-9))
        return self._numerics.audit_every_steps or max(MIN_STEPS_BETWEEN, steps)

    def hosts_at_once(self) -> int:
        active = len(self._hosts.by_node_rank)
        return min(max(len(self._hosts.warm_spares()), math.ceil(active / ROUNDS)), active)

    def hurry(self, host: str) -> None:
        """Audits a host out of turn. Unusual numbers justify an audit, but never an eviction."""
        self._urgent[host] = None

    def vet(self, host: str) -> bool:
        """Whether a host with no ranks has repeated another's products and agreed, or cannot.

        Until it has, it gets the next case, which then comes soon. If it is wrong it is evicted.
        """
        has_cases = self._numerics.audit and self._state.uses_worker and self._has_products
        if host in self._vetted or not has_cases or self._candidates.get(host) == VETTING_ERRORS:
            return True
        self._candidates.setdefault(host, 0)
        return False

    def on_step(self, step: msg.StepDone, pausing: bool) -> None:
        seconds = step.seconds - step.validation_seconds - step.stall_seconds - step.data_seconds
        if step.audited and self._seconds:
            self._costs.append(seconds / max(statistics.median(self._seconds), 1e-9) - 1)
        elif not step.audited:
            self._seconds.append(seconds)
        every, since = self.every_steps(), step.step - self._last_step
        if self._urgent or self._unvetted():
            every = min(every, MIN_STEPS_BETWEEN)
        if self._numerics.audit and since >= every and not self._open and not pausing:
            self._last_step = step.step
            for host in self._choose():
                self._open.add(host)
                self._context.act(Send(host, msg.Record(step.step + 2)))

    def on_recorded(self, host: str, claim: msg.Recorded, pausing: bool) -> None:
        if claim.last and host in self._open:  # Its earlier evidence has been replaced.
            self._waiting = deque(case for case in self._waiting if case.host != host)
        if pausing and claim.last and not self._is_leaving(host, claim.step):
            return
        self._open.add(host)
        self._has_products = bool(claim.checksums or self._waiting or self._working)
        others = self._hosts.usable_count() + len(self._hosts.draining) - 1
        if claim.checksums and (others > 0 or self._unvetted()):
            (self._waiting.appendleft if claim.last else self._waiting.append)(Case(host, claim))
        else:  # With nothing to audit, or no host to do it, no checkpoint need be kept for it.
            self._close(Case(host, claim), clean=True)

    def on_repeated(self, host: str, opinion: msg.Repeated) -> EvictHost | None:
        case = self._working.get(host)
        if case is None or (opinion.host, opinion.step) != (case.host, case.claim.step):
            return None
        del self._working[host]
        if opinion.error or opinion.chip != case.claim.chip:
            self._count_error(host)
            self._give_up(case, opinion.error or "the hosts have different chips or libraries")
            return None
        case.opinions[host] = opinion
        if opinion.checksums != case.claim.checksums:
            self._hosts.dissenters.add(host)
        return self._weigh(case)

    def on_tick(self) -> None:
        for auditor, case in list(self._working.items()):
            if self._context.now > case.deadline or not self._hosts.is_member(auditor):
                del self._working[auditor]
                self._count_error(auditor)
                self._give_up(case, "the auditor did not answer")
        self._forget_departed()
        if self._waiting:
            self._spares = deque(self._hosts.warm_spares())
        self.assign()

    def undo_disputed(self, halted: bool) -> RestartNow | None:
        """Goes back to the last clean audit of a disputed host that will train no more.

        No later audit could clear it. The doubt stays in the journal until the rollback is there.
        """
        if tie := self._tie:
            self._tie = None
            return tie
        hosts, record, steps = self._hosts, self._record, []
        for host, step in sorted(record.disputed_hosts.items()):
            is_leaving = halted and (host in hosts.draining or record.exit_plan)
            if hosts.is_member(host) and hosts.ranks(host) and not is_leaving:
                continue
            if record.rollback_step is not None and record.rollback_step <= step:
                self._end_dispute(host)
            else:
                summary = f"an auditor differed from {host}, which left before a third could decide"
                self._context.note_incident(Verdict("sdc", summary, suspects=(host,)))
                steps.append(step)
        return RestartNow(None, rollback=Rollback(min(steps))) if steps else None

    def assign(self) -> None:
        """Gives the waiting cases to auditors.

        Active hosts audit only if spares cannot keep up, or if they have finished training.
        """
        if not self._waiting:
            return
        if not self._working:
            self._spares = deque(self._hosts.warm_spares())
        spares, active, candidates = self._spares, self._hosts.by_node_rank, self._unvetted()
        too_few = len(spares) * CASES_PER_SPARE < len(active) // ROUNDS
        for case in list(self._waiting):
            barred = {case.host, *case.asked}
            if case.majority() is not None:  # The accused host now repeats its own products.
                auditor, barred = None if case.host in self._working else case.host, set()
            else:
                # Two new spares may be wrong alike, so they must not outvote a host that trains.
                if len(active) > 1 and any(map(self._is_untried, case.opinions)):
                    barred.update(filter(self._is_untried, spares))
                auditor = None if case.asked else self._take(candidates, barred)
                auditor = auditor or self._take(spares, barred)
                if auditor is None and (case.claim.last or too_few or barred.issuperset(spares)):
                    auditor = self._take(self._helpers, barred)
            if auditor:
                self._waiting.remove(case)
                self._working[auditor], case.deadline = case, self._context.now + CASE_SECONDS
                case.asked.add(auditor)
                source, ranks = self._hosts.addresses[case.host], sorted(case.claim.checksums)
                order = msg.Repeat(case.claim.generation, case.host, source, case.claim.step, ranks)
                self._context.act(Send(auditor, order))
            elif barred.issuperset(chain(spares, active.values())):
                self._waiting.remove(case)
                self._leave_unsettled(case)
            elif not case.asked and not case.claim.last:
                return  # Every auditor is busy, and the cases behind this one are like it.

    def _is_untried(self, host: str) -> bool:
        return host not in self._vetted and not self._hosts.ranks(host)

    def _unvetted(self) -> deque[str]:
        return deque(host for host, errors in self._candidates.items() if errors < VETTING_ERRORS)

    def _count_error(self, auditor: str) -> None:
        if auditor in self._candidates:
            self._candidates[auditor] = min(self._candidates[auditor] + 1, VETTING_ERRORS)

    def _forget_departed(self) -> None:
        """A host that comes back is tried again. One that has been given ranks need not be."""
        hosts = self._hosts
        self._vetted &= hosts.warm
        self._candidates = {
            h: n for h, n in self._candidates.items() if h in hosts.warm and not hosts.ranks(h)
        }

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
        hosts, active, count = self._hosts, self._hosts.by_node_rank, self.hosts_at_once()
        # A suspect is audited in addition to the host whose turn it is, so that it cannot starve
        # the others.
        chosen = dict.fromkeys(h for h in self._urgent if hosts.is_member(h) and hosts.ranks(h))
        self._urgent = {}
        for _ in range(count):
            if not self._turns:
                clean = self._record.clean_steps
                self._turns.extend(sorted(active, key=lambda node_rank: clean.get(node_rank, 0)))
            chosen[active[self._turns.popleft()]] = None
        return list(chosen)

    def _weigh(self, case: Case) -> EvictHost | None:
        (first, opinion), *_ = case.opinions.items()
        claimed, is_proven = case.claim.checksums, self._is_proven(case.host)
        if case.hosts_with(claimed):
            self._close(case, clean=True)
            if opinion.checksums != claimed:
                return self._convict(first, opinion.checksums, claimed, case)
        elif (right := case.majority()) is not None:
            # Some products may never come out in a replay as they did in training, on any host.
            # So where no audit of the node rank has ever agreed, the host must also be wrong in a
            # replay of its own.
            own = case.opinions.get(case.host)
            if is_proven or (own and own.checksums != right):
                return self._convict(case.host, claimed, right, case)
            if own:
                self._excuse(case, "its products differ from every replay of them, even its own")
            else:
                self._waiting.appendleft(case)
        elif len(case.opinions) < (MAX_OPINIONS if is_proven or self._products_repeat else 2):
            self._dispute(case.host)
            self._waiting.appendleft(case)
        else:
            self._excuse(case, ALL_DIFFER)
        return None

    def _is_proven(self, host: str) -> bool:
        return self._hosts[host].node_rank in self._record.proven_node_ranks

    def _dispute(self, host: str) -> None:
        """A difference says nothing if products do not repeat, as when none has agreed for long."""
        record, step = self._record, self.audited_step(host)
        if step is None or host in record.disputed_hosts:
            return
        is_recent = record.step - step <= 2 * UNAUDITED_STEPS
        if self._is_proven(host) or (self._products_repeat and is_recent):
            self._context.journal(Disputed(self._context.now, host, step))

    def _excuse(self, case: Case, why: str) -> None:
        self._products_repeat = False
        self._end_dispute(case.host)
        self._give_up(case, why)

    def _end_dispute(self, host: str) -> None:
        if host in self._record.disputed_hosts:
            self._context.journal(Disputed(self._context.now, host, None))

    def _convict(
        self, host: str, wrong: msg.Checksums, right: msg.Checksums, case: Case
    ) -> EvictHost | None:
        differing = [rank for rank in right if wrong.get(rank) != right[rank]]
        sound = {case.host, *case.hosts_with(right)} - {host}
        self._hosts.dissenters -= sound
        others = " and ".join(sorted(sound))
        evidence = "\n".join(
            f"rank {rank}'s products of step {case.claim.step}: "
            f"{sum(a != b for a, b in zip(wrong[rank], right[rank], strict=False))} of "
            f"{len(right[rank])} came out differently on {host} than on {others}"
            for rank in differing
        )
        ranks = differing if host == case.host else self._hosts.ranks(host)
        verdict = Verdict("sdc", f"{host} computes wrong numbers", [host], ranks, evidence)
        return self.evict(verdict, self.audited_step(host))

    def audited_step(self, host: str) -> int | None:
        """The step up to which the host's work has passed an audit. None if it answers for none."""
        if not self._numerics.audit:
            return None
        bounds = [self._record.unaudited_hosts.get(host)]
        if self._hosts.is_member(host) and (node_rank := self._hosts[host].node_rank) is not None:
            bounds.append(self._record.clean_step(node_rank))
        return min((bound for bound in bounds if bound is not None), default=None)

    def evict(self, verdict: Verdict, *clean_steps: int | None) -> EvictHost | None:
        """Evicts the host, and takes the run back to the earliest of these steps, if any."""
        (host,), fail = verdict.hosts, ""
        if not self._hosts.is_member(host):
            return None
        if not self._hosts.may_cordon(host, verdict.summary):
            verdict = replace(verdict, summary=f"{verdict.summary}, and no more may be cordoned")
            fail = f"{verdict.summary}; it needs a person"
        disputed = self._record.disputed_hosts.get(host)  # A self-test may have passed since then.
        known = [step for step in (*clean_steps, disputed) if step is not None]
        return EvictHost(verdict, rollback=Rollback(min(known)) if known else None, fail=fail)

    def _leave_unsettled(self, case: Case) -> None:
        """If the products have repeated before, some of the hosts are wrong, so none is trusted."""
        hosts = [case.host, *case.opinions]
        summary = f"{' and '.join(hosts)} compute different numbers, and no third host can decide"
        verdict, record = Verdict("sdc", summary, suspects=tuple(hosts)), self._record
        if case.opinions and self._is_proven(case.host):
            step = min(step for step in map(self.audited_step, hosts) if step is not None)
            advice = "give the run a spare or, if both are sound, resume with numerics.audit=false"
            fail = f"{summary}; it needs a person: {advice}" if self._has_tied else ""
            self._tie = RestartNow(verdict, rollback=Rollback(step), fail=fail)
            self._has_tied = True
        elif len(case.opinions) > 1:
            self._excuse(case, ALL_DIFFER)
        elif case.opinions:
            self._end_dispute(case.host)
            if all(incident.summary != summary for incident in record.incidents[-20:]):
                self._context.note_incident(verdict)
        self._close(case, clean=False)

    def _give_up(self, case: Case, why: str) -> None:
        self._context.note(case.host, "an audit could not be completed", why)
        if case.opinions and case.host not in case.opinions:
            self.hurry(case.host)
        self._close(case, clean=False)

    def _close(self, case: Case, clean: bool) -> None:
        self._open.discard(case.host)
        if clean:
            self._end_dispute(case.host)
        claimed, step = case.claim.checksums, case.claim.step - 1
        agreed = [host for host, other in case.opinions.items() if other.checksums == claimed]
        for host in agreed:
            self._vetted.add(host)
            self._hosts.dissenters.discard(host)
            self._candidates.pop(host, None)
        if clean and (node_rank := self._hosts[case.host].node_rank) is not None:
            cleared = tuple(h for h in (case.host, *agreed) if h in self._record.unaudited_hosts)
            replayed = bool(case.opinions)
            self._context.journal(Audited(self._context.now, node_rank, step, replayed, cleared))
