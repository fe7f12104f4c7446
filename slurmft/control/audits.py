"""Finding the host that computes plausible wrong numbers.

A host records a sample of one step's matrix products, and another repeats them while training goes
on. If the two differ, a third decides which is wrong. Hosts take turns, as many at once as there
are spares or else a fortieth of them, and every host is audited on the run's last step.
"""

import math
import statistics
from collections import deque
from dataclasses import dataclass, field

from slurmft.control import rollback
from slurmft.control.course import Course, Phase
from slurmft.control.events import Send
from slurmft.control.hosts import Hosts
from slurmft.control.recovery import Recovery
from slurmft.control.trouble import Verdict
from slurmft.history.entries import Audited, Noted
from slurmft.protocol import messages as msg

MIN_STEPS_BETWEEN, MAX_STEPS_BETWEEN = 10, 200
COST_SHARE = 0.005
HOSTS_PER_AUDITOR = 40  # however few spares are left, so many audits make a rotation
CASES_PER_SPARE = 4
CASE_SECONDS = 120.0


@dataclass
class Case:
    host: str
    claim: msg.Recorded
    opinions: dict[str, msg.Repeated] = field(default_factory=dict)
    asked: set[str] = field(default_factory=set)
    deadline: float = 0.0


class Audits:
    def __init__(self, course: Course, recovery: Recovery, hosts: Hosts) -> None:
        self._course = course
        self._recovery = recovery
        self._hosts = hosts
        self._config = course.config.numerics
        self._generation = 0
        self._turns: deque[int] = deque()  # seats
        self._urgent: list[str] = []
        self.last_step = 0
        self._costs: deque[float] = deque(maxlen=3)  # in steps
        self._seconds: deque[float] = deque(maxlen=9)
        self._reset()

    @property
    def are_open(self) -> bool:
        self._follow_generation()
        return bool(self._waiting or self._working)

    def every_steps(self) -> float:
        """A wrong host costs one rotation, so audits thin out while the run meets none."""
        # The least, since an audited step may also have been slow for other reasons.
        cost, record = max(0.0, min(self._costs, default=0.0)), self._course.record
        rounds = max(1, min(len(self._course.roster.seats), HOSTS_PER_AUDITOR))
        best = math.sqrt(cost * record.step / (1 + self._corruptions) / rounds)
        chosen = max(MIN_STEPS_BETWEEN, min(max(cost / COST_SHARE, best), MAX_STEPS_BETWEEN))
        return self._config.audit_every_steps or chosen

    def hurry(self, host: str) -> None:
        """Its numbers look odd, which is a reason to audit it and no more."""
        if host not in self._urgent:
            self._urgent.append(host)

    def on_step(self, step: msg.StepDone) -> None:
        self._follow_generation()
        seconds = step.seconds - step.validation_seconds - step.stall_seconds - step.data_seconds
        if step.audited and self._seconds:
            self._costs.append(seconds / max(statistics.median(self._seconds), 1e-9) - 1)
        elif not step.audited:
            self._seconds.append(seconds)
        every, since = self.every_steps(), step.step - self.last_step
        due = since >= every or (self._urgent and since >= min(every, MIN_STEPS_BETWEEN))
        if self._config.audit and due and not self._open and not self._recovery.pausing:
            self.last_step = step.step
            for host in self._choose():
                self._open.add(host)
                self._course.context.act(Send(host, msg.Record(step.step + 2)))

    def on_recorded(self, host: str, claim: msg.Recorded) -> None:
        self._follow_generation()
        self._open.add(host)
        if claim.checksums and self._course.roster.usable_count() > 1:
            self._waiting.append(Case(host, claim))
            self.assign()
        else:  # there is nothing to audit, or nobody to, and so no checkpoint to keep for it
            self._close(Case(host, claim), clean=True)

    def on_repeated(self, host: str, opinion: msg.Repeated) -> None:
        self._follow_generation()
        case = self._working.get(host)
        if case is None or (opinion.host, opinion.step) != (case.host, case.claim.step):
            return
        del self._working[host]
        if opinion.error or opinion.chip != case.claim.chip:
            self._give_up(case, opinion.error or "the hosts have different chips or libraries")
        else:
            case.opinions[host] = opinion
            self._weigh(case)
        self.assign()

    def on_tick(self) -> None:
        self._follow_generation()
        now, roster = self._course.context.now, self._course.roster
        for auditor, case in list(self._working.items()):
            if now > case.deadline or not roster.is_member(auditor):
                del self._working[auditor]
                self._give_up(case, "the auditor did not answer")
        if self._waiting:
            self._spares = deque(roster.warm_spares())
        self.assign()

    def assign(self) -> None:
        """Active hosts audit only if spares cannot keep up, or if they have finished training."""
        course, roster = self._course, self._course.roster
        if not self._waiting or course.phase is not Phase.TRAINING:
            return
        if not self._working:
            self._spares = deque(roster.warm_spares())
        spares = self._spares
        too_few = len(spares) * CASES_PER_SPARE < len(roster.seats) // HOSTS_PER_AUDITOR
        for case in list(self._waiting):
            barred = {case.host, *case.asked}
            if len(case.opinions) == 2:  # its own turn
                auditor, barred = None if case.host in self._working else case.host, set()
            else:
                auditor = self._take(spares, barred)
                if auditor is None and (case.claim.last or too_few or barred.issuperset(spares)):
                    auditor = self._take(self._helpers, barred)
            if auditor:
                self._waiting.remove(case)
                self._working[auditor], case.deadline = case, course.context.now + CASE_SECONDS
                case.asked.add(auditor)
                source, ranks = roster.addresses[case.host], sorted(case.claim.checksums)
                order = msg.Repeat(self._generation, case.host, source, case.claim.step, ranks)
                course.context.act(Send(auditor, order))
            elif len(barred) >= len(spares) + len(roster.seats):
                self._waiting.remove(case)
                self._leave_unsettled(case)

    def _take(self, hosts: deque[str], barred: set[str]) -> str | None:
        """The next in turn that is free."""
        for _ in range(len(hosts)):
            hosts.rotate(-1)
            free = hosts[-1] not in self._working and hosts[-1] not in barred
            if free and hosts[-1] in self._course.roster.warm:
                return hosts[-1]
        return None

    def _choose(self) -> list[str]:
        roster, seats = self._course.roster, len(self._course.roster.seats)
        count = min(max(len(roster.warm_spares()), seats // HOSTS_PER_AUDITOR, 1), seats)
        # An odd host goes beside the one whose turn it is, so that it cannot starve the others.
        chosen = dict.fromkeys(host for host in self._urgent[:count] if roster.ranks(host))
        self._urgent = []
        for _ in range(count):
            if not self._turns:
                clean = self._course.record.clean_steps
                self._turns.extend(sorted(roster.seats, key=lambda seat: clean.get(seat, 0)))
            chosen[roster.seats[self._turns.popleft()]] = None
        return list(chosen)

    def _weigh(self, case: Case) -> None:
        (first, opinion), *more = case.opinions.items()
        if not more and opinion.checksums == case.claim.checksums:
            self._close(case, clean=True)
        elif not more:
            self._waiting.appendleft(case)
        elif more[0][1].checksums == opinion.checksums:
            self._weigh_outvoted(case, opinion.checksums)
        elif more[0][1].checksums == case.claim.checksums:
            self._close(case, clean=True)
            self._convict(first, opinion.checksums, case.claim.checksums, case)
        else:
            self._give_up(case, "three hosts gave three answers, so the products do not repeat")

    def _weigh_outvoted(self, case: Case, right: msg.Checksums) -> None:
        """Some products may never come out in a replay as they did in training, on any host.

        So where no audit of the seat has ever agreed, the host must also be wrong in a replay.
        """
        own, seat = case.opinions.get(case.host), self._course.roster[case.host].seat
        if seat in self._course.record.proven_seats or (own and own.checksums != right):
            self._convict(case.host, case.claim.checksums, right, case)
        elif own:
            self._give_up(case, "its products differ from every replay of them, even its own")
        else:
            self._waiting.appendleft(case)

    def _convict(self, host: str, wrong: msg.Checksums, right: msg.Checksums, case: Case) -> None:
        roster = self._course.roster
        differing = [rank for rank in right if wrong.get(rank) != right[rank]]
        others = " and ".join(sorted({case.host, *case.opinions} - {host}))
        evidence = "\n".join(
            f"rank {rank}'s products of step {case.claim.step}: "
            f"{sum(a != b for a, b in zip(wrong[rank], right[rank], strict=False))} of "
            f"{len(right[rank])} came out differently on {host} than on {others}"
            for rank in differing
        )
        ranks = differing if host == case.host else roster.ranks(host)
        self.condemn(Verdict("sdc", ranks, [host], f"{host} computes wrong numbers", evidence))

    def condemn(self, verdict: Verdict, clean_step: int | None = None) -> None:
        """All that a host has touched since it was last seen to be right is suspect."""
        course, roster, (host,) = self._course, self._course.roster, verdict.hosts
        if not roster.is_member(host):
            return
        if not roster.may_cordon():
            verdict = verdict._replace(summary=f"{verdict.summary}, as do too many others")
            course.end("failed", f"{verdict.summary}; it needs a person")
        record, seat = course.record, roster[host].seat
        audited = (None if seat is None else record.clean_step(seat), record.doubts.get(host))
        bounds = (*(audited if self._config.audit else ()), None if seat is None else clean_step)
        if known := [bound for bound in bounds if bound is not None]:
            rollback.go_back(course, min(known))
        self._hosts.remove(
            verdict, verdict.summary, lasting=True, outage=bool(known or record.ending)
        )

    def _leave_unsettled(self, case: Case) -> None:
        hosts = [case.host, *case.opinions]
        summary = f"{' and '.join(hosts)} compute different numbers, and no third host can decide"
        if all(incident.summary != summary for incident in self._course.record.incidents[-20:]):
            self._course.ledger.note("sdc", summary, [], suspects=tuple(hosts))
        self._close(case, clean=False)

    def _give_up(self, case: Case, why: str) -> None:
        context, summary = self._course.context, "an audit could not be completed"
        if context.record.has_room_to_note(case.host, summary):
            context.journal(Noted(context.now, case.host, summary, why))
        if 0 < len(case.opinions) < 3:
            self.hurry(case.host)
        self._close(case, clean=False)

    def _close(self, case: Case, clean: bool) -> None:
        self._open.discard(case.host)
        if clean and (seat := self._course.roster[case.host].seat) is not None:
            context = self._course.context
            claimed = case.claim.checksums
            agreed = [host for host, other in case.opinions.items() if other.checksums == claimed]
            doubted = tuple(host for host in (case.host, *agreed) if host in context.record.doubts)
            step = case.claim.step - 1
            context.journal(Audited(context.now, seat, step, bool(case.opinions), doubted))

    def _follow_generation(self) -> None:
        if self._generation != self._course.record.generation:
            self._generation = self._course.record.generation
            self.last_step = min(self.last_step, self._course.record.resume_step)
            self._reset()

    def _reset(self) -> None:
        self._open: set[str] = set()  # hosts that are recording, or whose case is not closed
        self._waiting: deque[Case] = deque()
        self._working: dict[str, Case] = {}  # by auditor
        self._spares = deque[str]()
        self._corruptions = sum(i.kind == "sdc" for i in self._course.record.incidents)
        self._helpers = deque(self._course.roster.active())
