"""Holds data-parallel replicas against each other: their parameters, and their gradients' norms."""

from slurmft.control import rollback
from slurmft.control.audits import Audits
from slurmft.control.course import Course
from slurmft.control.recovery import Recovery
from slurmft.control.trouble import Verdict
from slurmft.health.corruption import NormOutliers, dissenters
from slurmft.history.entries import Compared
from slurmft.protocol.messages import StepDone


class Replicas:
    def __init__(self, course: Course, recovery: Recovery, audits: Audits) -> None:
        self._course = course
        self._recovery = recovery
        self._audits = audits
        self._outliers = NormOutliers(course.config.parallel.world_size)
        self._generation = 0
        self._tied_at: int | None = None

    def on_step(self, step: StepDone) -> None:
        if step.grad_norms:
            self._weigh_norms(step)
        if step.checksums:
            self._compare(step)

    def _weigh_norms(self, step: StepDone) -> None:
        if step.generation != self._generation:  # ranks may have moved, or gone back
            self._generation = step.generation
            self._outliers.forget(range(self._course.config.parallel.world_size))
        for rank, key, norm in step.grad_norms:
            self._outliers.add(rank, key, norm)
        for host in self._hosts(self._outliers.end_step()):
            self._audits.hurry(host)

    def _compare(self, step: StepDone) -> None:
        course, found = self._course, dissenters(step.checksums)
        agreed = course.record.compared_step
        if not found.wrong and not found.tied:
            course.context.journal(Compared(course.context.now, step.step - 1))
            return
        summary = f"replicas' parameters differ in step {step.step}"
        evidence = f"they last agreed after step {agreed}"
        if len(wrong := self._hosts(found.wrong)) == 1 and not found.tied:
            summary = f"{wrong[0]}'s parameters differ from its replicas' in step {step.step}"
            self._audits.condemn(
                Verdict("sdc", sorted(found.wrong), wrong, summary, evidence), agreed
            )
            return
        suspects = self._hosts([*found.wrong, *found.tied])
        for host in suspects:
            course.roster.count_error(host, "suspected")
            self._audits.hurry(host)
        rollback.go_back(course, agreed)
        if self._tied_at == step.step:
            course.end("failed", f"{summary}, also after a rollback; it needs a person")
        self._tied_at = step.step
        summary += ", with no majority against one host"
        self._recovery.trouble.detected = Verdict("sdc", [], [], summary, evidence, tuple(suspects))
        self._recovery.interrupt()

    def _hosts(self, ranks: list[int]) -> list[str]:
        return sorted({host for rank in ranks if (host := self._course.roster.host_of(rank))})
