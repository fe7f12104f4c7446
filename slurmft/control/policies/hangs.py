"""Says how long a step may take and, when none is completed in time, which rank is stuck."""

from slurmft.control.decisions import RestartNow, Verdict
from slurmft.control.shared_state import Component, ControllerState
from slurmft.health.deadline import StepDeadline
from slurmft.health.hangs import RankState, blame
from slurmft.health.spikes import SHIFT
from slurmft.protocol.messages import Section, StepDone


class HangPolicy(Component):
    """Owns the usual length of a step, and the longer ones that the script has declared."""

    def __init__(self, state: ControllerState) -> None:
        super().__init__(state)
        health = self._config.health
        self.step_deadline = StepDeadline(health.hang_seconds, health.start_seconds)
        self.sections: dict[int, float] = {}  # until when each declared step may last
        self._last_hang = 0  # its incident

    def on_generation(self) -> None:
        self.sections = {}
        self.step_deadline.on_start()

    def on_section(self, section: Section) -> None:
        until = self._context.now + section.seconds
        self.sections[section.step] = max(until, self.sections.get(section.step, until))

    def on_step(self, step: StepDone) -> bool:
        """Returns True if the step had been taken for a hang, and has proved to be only long."""
        declared = self.sections.pop(step.step, None) is not None
        if step.scalars.get(SHIFT):
            self.step_deadline.on_shift(step.seconds)
        if mistaken := self.step_deadline.on_step(step.step, step.seconds, declared):
            summary = f"step {step.step} was taken for a hang, but only lasts {step.seconds:.0f} s"
            self._context.amend_incident(self._last_hang, ranks=[], hosts=[], summary=summary)
        return mistaken

    def diagnose(
        self, answers: dict[str, list[RankState]], failed: set[int], was_overdue: bool
    ) -> RestartNow:
        """`answers` are the hosts' examinations.

        The `failed` ranks have lost a peer, which led to the examination. If the step `was_overdue`
        instead, they have died since, which does not change the verdict.
        """
        record, hosts, now = self._record, self._hosts, self._context.now
        unheard = [rank for h in hosts.active() if h not in answers for rank in hosts.ranks(h)]
        states = [state for states in answers.values() for state in states]
        ended = failed | {state.rank for state in states if state.process in ("X", "Z")}
        # A rank that has exited with status 0 never failed, and may be what the others wait for.
        died_since = failed if was_overdue else ()
        found = blame(states, unheard, self._config.cluster.ranks_per_host, died_since)
        if not was_overdue:  # It is a hang only if the rank that they lost is alive and stuck.
            if ended.issuperset(found.ranks) or not record.resumed:
                return RestartNow(None, record.accounted_until)
        else:
            self.step_deadline.on_timeout(record.step + 1)
        self._last_hang, seconds = len(record.incidents), now - (record.accounted_until or now)
        verdict = Verdict(
            "hang",
            f"no step was completed for {seconds:.0f} s: {found.summary}",
            hosts.hosts_of(found.ranks),
            list(found.ranks),
            f"{found.evidence}\nstacks and flight records: logs/hang-{record.generation}",
            tuple(hosts.hosts_of(found.suspects)),
        )
        return RestartNow(verdict, record.accounted_until)
