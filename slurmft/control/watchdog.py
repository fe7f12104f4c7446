"""When no step is completed in time: has every rank examined, and names the one that is stuck."""

from slurmft.control.course import Course
from slurmft.control.events import Broadcast
from slurmft.control.recovery import Recovery
from slurmft.control.trouble import Verdict
from slurmft.health.deadline import StepDeadline
from slurmft.health.hangs import RankState, blame
from slurmft.protocol.messages import Examine, Examined, Section, StepDone

EXAMINE_SECONDS = 6.0


class Watchdog:
    def __init__(self, course: Course, recovery: Recovery) -> None:
        self._course = course
        self._recovery = recovery
        self._health = health = course.config.health
        self._deadline = StepDeadline(health.hang_seconds, health.start_seconds)
        self._generation = 0
        self._sections: dict[int, float] = {}  # for each step, until when it may last
        self._answers: dict[str, list[RankState]] | None = None
        self._last_hang = 0

    def on_step(self, step: StepDone) -> None:
        self._follow_generation()
        course, declared = self._course, self._sections.pop(step.step, None) is not None
        if self._deadline.on_step(step.step, step.seconds, declared):
            summary = f"step {step.step} was taken for a hang, but only lasts {step.seconds:.0f} s"
            course.ledger.amend(self._last_hang, ranks=[], hosts=[], summary=summary)
            self._recovery.repeats.acquit()
        pausing = self._recovery.pausing
        self.allow(self._health.stop_seconds if pausing else self._deadline.seconds())

    def on_section(self, section: Section) -> None:
        self._follow_generation()
        now = self._course.context.now
        if section.step > self._course.record.step:
            until = max(now + section.seconds, self._sections.get(section.step, now))
            self._sections[section.step] = until
            self.allow(self._course.deadline - now)

    def allow(self, seconds: float) -> None:
        """Progress has been made. Neither a failure nor a stop waits any longer for that."""
        self._follow_generation()
        course = self._course
        if not self._recovery.trouble.failures:
            self._answers = None
            sections = () if course.record.ending else self._sections.values()
            course.deadline = max([course.context.now + seconds, *sections])

    def on_deadline(self) -> None:
        self._follow_generation()
        course = self._course
        if self._recovery.trouble.failures and not course.uses_worker:
            self._recovery.interrupt(fault_at=course.record.accounted_until)
        elif self._answers is None:
            self._answers = {}
            course.context.act(Broadcast(Examine(course.record.generation)))
            course.allow(EXAMINE_SECONDS)
        else:
            self._conclude(self._answers)

    def on_examined(self, host: str, message: Examined) -> None:
        if self._answers is not None:
            self._answers[host] = message.states
            if len(self._answers) == len(self._course.roster.seats):
                self._conclude(self._answers)

    def _conclude(self, answers: dict[str, list[RankState]]) -> None:
        course, record, roster = self._course, self._course.record, self._course.roster
        unheard = [rank for h in roster.active() if h not in answers for rank in roster.ranks(h)]
        states = [state for states in answers.values() for state in states]
        found = blame(states, unheard, course.config.cluster.ranks_per_host)

        # Some could not reach another rank, which may be stuck, and be the true culprit.
        if failed := {failure.rank for failure in self._recovery.trouble.failures}:
            ended = failed | {state.rank for state in states if state.process in ("X", "Z")}
            if ended.issuperset(found.ranks) or not record.resumed:
                self._recovery.interrupt(fault_at=record.accounted_until)
                return

        def hosts(ranks: tuple[int, ...]) -> list[str]:
            return sorted({host for rank in ranks if (host := roster.host_of(rank))})

        seconds = course.context.now - (record.accounted_until or course.context.now)
        self._recovery.trouble.detected = Verdict(
            "hang",
            list(found.ranks),
            hosts(found.ranks),
            f"no step was completed for {seconds:.0f} s: {found.summary}",
            f"{found.evidence}\nstacks and flight records: logs/hang-{record.generation}",
            tuple(hosts(found.suspects)),
        )
        self._answers, self._last_hang = None, len(record.incidents)
        if not failed:
            self._deadline.on_timeout(record.step + 1)
        self._recovery.interrupt(fault_at=record.accounted_until)

    def _follow_generation(self) -> None:
        if self._generation != self._course.record.generation:
            self._generation, self._sections = self._course.record.generation, {}
            self._answers = None
            self._deadline.on_start()
