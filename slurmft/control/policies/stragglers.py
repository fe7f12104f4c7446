"""Decides whether a host that computes more slowly than the others is worth replacing."""

from slurmft.control.decisions import DrainHost, Verdict
from slurmft.control.shared_state import Component, ControllerState
from slurmft.health.stragglers import Straggler, Stragglers, SustainedSlowdowns
from slurmft.protocol.messages import StepDone


class StragglerPolicy(Component):
    """Owns the straggler detector, and which host had each node rank when it was last timed."""

    def __init__(self, state: ControllerState) -> None:
        super().__init__(state)
        config, self._detector = self._config, None
        if slowdown := config.health.straggler_slowdown:
            world_size = config.parallel.world_size
            self._detector = Stragglers(world_size, config.cluster.ranks_per_host, slowdown)
        self._sustained = SustainedSlowdowns(config.health.straggler_seconds)
        self._timed_hosts: dict[int, str] = {}
        self._generation = 0

    def on_step(self, step: StepDone) -> list[tuple[str, Straggler]]:
        """Returns the hosts that have been slow for long enough to be judged."""
        if self._detector is None:
            return []
        if self._generation != step.generation:  # Its first step is cold, and is not timed.
            for node_rank, host in self._hosts.by_node_rank.items():
                if self._timed_hosts.get(node_rank, host) != host:
                    self._detector.forget(self._hosts.ranks(host))
            self._generation, self._timed_hosts = step.generation, dict(self._hosts.by_node_rank)
            return []
        if not step.compute:
            return []
        for rank, work, seconds in step.compute:
            self._detector.add(rank, work, seconds)
        self._sustained.on_step(step.seconds)
        found = []
        for named in self._detector.end_step():
            slow = self._hosts.host_of(named.ranks[0])
            if slow and (straggler := self._sustained.confirm(slow, named)):
                found.append((slow, straggler))
        return [] if self._record.exit_plan else found

    def judge(self, host: str, straggler: Straggler, step_seconds: float) -> DrainHost | None:
        hosts = self._hosts
        summary = f"{host} computes {straggler.slowdown:.0%} more slowly than others"
        verdict = Verdict("straggler", summary, [host], list(straggler.ranks), straggler.evidence)
        # With no spare, the next failure brings a requeue in any case.
        horizon = self._state.intervals.mtbf_seconds()
        if total := self._record.total_steps:
            horizon = min(horizon, (total - self._record.step) * step_seconds)
        drag = horizon * straggler.slowdown / (1 + straggler.slowdown)
        pays = hosts.allocation.can_requeue and drag > self._config.slurm.requeue_seconds
        if not hosts.may_cordon(host, summary):
            hosts.tolerate(verdict, "too many hosts have been cordoned in the last hour")
        elif hosts.has_spare() or pays:
            return DrainHost(verdict)
        else:
            hosts.tolerate(
                verdict, f"there is no spare, and a requeue would save only {drag:.0f} s"
            )
        return None
