"""Compares data-parallel replicas with each other: their parameters, and their gradients' norms."""

from slurmft.control.decisions import Decision, RestartNow, Rollback, Verdict
from slurmft.control.policies.audits import AuditPolicy
from slurmft.control.shared_state import Component, ControllerState
from slurmft.health.corruption import NormOutliers, dissenters
from slurmft.history.entries import Compared
from slurmft.protocol.messages import StepDone


class ReplicaPolicy(Component):
    """Owns each rank's usual gradient norm, and the step at which replicas last had no majority."""

    def __init__(self, state: ControllerState, audits: AuditPolicy) -> None:
        super().__init__(state)
        self._audits = audits
        self._outliers = NormOutliers(self._config.parallel.world_size)
        self._generation = 0
        self._tied_at: int | None = None

    def on_step(self, step: StepDone) -> Decision | None:
        if step.grad_norms:
            if step.generation != self._generation:  # Ranks may have moved, or gone back.
                self._generation = step.generation
                self._outliers.forget(range(self._config.parallel.world_size))
            for rank, key, norm in step.grad_norms:
                self._outliers.add(rank, key, norm)
            for host in self._hosts.hosts_of(self._outliers.end_step()):
                self._audits.hurry(host)
        return self._compare(step) if step.checksums else None

    def _compare(self, step: StepDone) -> Decision | None:
        found, agreed = dissenters(step.checksums), self._record.compared_step
        if not found.wrong and not found.tied:
            self._context.journal(Compared(self._context.now, step.step - 1))
            return None
        evidence = f"they last agreed after step {agreed}"
        if len(wrong := self._hosts.hosts_of(found.wrong)) == 1 and not found.tied:
            summary = f"{wrong[0]}'s parameters differ from its replicas' in step {step.step}"
            verdict = Verdict("sdc", summary, wrong, sorted(found.wrong), evidence)
            # Its products before that have been tested at each step, or else only in audits.
            tested = self._config.numerics.self_test
            audited = None if tested else self._audits.audited_step(wrong[0])
            return self._audits.evict(verdict, agreed, audited)
        suspects = tuple(self._hosts.hosts_of([*found.wrong, *found.tied]))
        for host in suspects:
            self._audits.hurry(host)
        summary = f"replicas' parameters differ in step {step.step}"
        again, self._tied_at = self._tied_at == step.step, step.step
        fail = f"{summary}, also after a rollback; it needs a person" if again else ""
        summary += ", with no majority against one host"
        verdict = Verdict("sdc", summary, evidence=evidence, suspects=suspects)
        return RestartNow(verdict, rollback=Rollback(agreed), fail=fail)
