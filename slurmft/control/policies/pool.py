"""Decides which hosts enter and leave the pool of spares, and when a shrunk run grows back.

    another job's host ----------------> on probation --preflight, audit--> spare --> active
                                           ^    |                             |         |
    given back to Slurm <-- reviewed ------+    +---------> cordoned <--------+---------+
                               ^                               |
                               +-------------------------------+

A host on probation has an agent, but runs no ranks, keeps no copies and judges no other host.
"""

from slurmft.control import decisions
from slurmft.control.decisions import Decision, Verdict
from slurmft.control.events import HostsLeaving
from slurmft.control.hosts.membership import MAX_PROBATIONS
from slurmft.control.hosts.monitor import SILENT
from slurmft.control.policies.audits import AuditPolicy
from slurmft.control.shared_state import Component, ControllerState
from slurmft.protocol.messages import Join

# These faults show only in training, so a probation could not tell that they are over.
FINAL_KINDS = ("sdc", "nan", "straggler")
CRASH_KINDS = ("worker_exit", "hang")
JOB_END_SECONDS = 60.0  # A host that hung up this long before its job was seen to end is blameless.


class PoolPolicy(Component):
    """Owns no state. The membership has the hosts on probation, and when each review is due."""

    def __init__(self, state: ControllerState, audits: AuditPolicy) -> None:
        super().__init__(state)
        self._audits = audits

    def on_tick(self) -> list[Decision]:
        """Reviews the cordoned hosts that are due, and ends the probations that have stalled."""
        hosts, now = self._hosts, self._context.now
        if self._record.exit_plan:
            return []
        made: list[Decision] = []
        for host, at in hosts.reviews.items():
            if self._endangers_its_slurm_step(host):
                made.append(decisions.GiveBackHost(host))
            elif at <= now:
                made.append(self._review(host))
        for host, since in hosts.on_probation.items():
            if host not in hosts.warm and now - since > self._config.health.start_seconds:
                task = "pass its preflight in time" if host in hosts.addresses else "join"
                made.append(decisions.LoseHost(host, f"did not {task}"))
        return made

    def admissions(self) -> list[decisions.AdmitHost]:
        """The hosts that have passed their preflight and an audit. An audit needs training."""
        checked = [host for host in self._hosts.on_probation if host in self._hosts.warm]
        return [decisions.AdmitHost(host) for host in checked if self._audits.vet(host)]

    def growth(self) -> decisions.StopRun | None:
        """Ends a shrunk launch once a larger layout fits, unless more hosts are about to join."""
        hosts, record = self._hosts, self._record
        if not 0 < hosts.allocation.grow_at_hosts <= hosts.usable_count() or hosts.newcomers():
            return None
        if record.exit_plan or hosts.draining or record.step == record.resume_step:
            return None
        count = len(hosts.by_node_rank) + len(hosts.warm_spares())
        # The larger layout starts from a checkpoint, so a failing store would lose work.
        if count < hosts.allocation.grow_at_hosts or self._state.uploads.failures:
            return None
        if record.total_steps and record.step + 2 >= record.total_steps:
            return None
        reason = f"{count:,} hosts are usable again; going on with more replicas"
        return decisions.StopRun("recovering", reason)

    def is_stale(self, join: Join) -> bool:
        """Whether this is the agent that a host on probation had before it was cordoned."""
        on_probation = join.host in self._hosts.on_probation
        return on_probation and join.warm and join.pid != self._hosts[join.host].pid

    def on_leaving(self, event: HostsLeaving) -> list[Decision]:
        """Drains the hosts of a job that ends. None of them is to blame."""
        hosts = self._hosts
        made: list[Decision] = []
        for host in event.hosts:
            if host not in hosts.allocation.domains or hosts[host].job_id != event.job_id:
                continue
            hosts.leaving.add(host)
            if hosts.is_member(host):
                summary = f"{host} leaves, since {event.reason}"
                made.append(
                    decisions.DrainHost(Verdict("preemption", summary, [host], hosts.ranks(host)))
                )
            elif self._has_just_hung_up(host):
                made.append(decisions.GiveBackHost(host, blameless=True))
        return made

    def _has_just_hung_up(self, host: str) -> bool:
        known, since = self._hosts[host], self._context.now - JOB_END_SECONDS
        recent = known.exclusion == "expiring" and (known.cordoned_at or 0) > since
        return recent and known.reason == "closed its connection"

    def _endangers_its_slurm_step(self, host: str) -> bool:
        """A silent node may be rebooting, which ends all agents of its step if it is in the job.

        It is given back without a probation only where another can be had.
        """
        known, allocation = self._hosts[host], self._hosts.allocation
        is_silent = known.reason.startswith(SILENT) and known.exclusion == "expiring"
        shares_a_step = allocation.hosts_per_srun > 1 and not known.on_probation
        may_go = allocation.can_give_back and host != allocation.batch_host
        return is_silent and shares_a_step and may_go and self._config.cluster.refill

    def _review(self, host: str) -> Decision:
        known, allocation = self._hosts[host], self._hosts.allocation
        kinds = [incident.kind for incident in self._record.incidents if host in incident.hosts]
        if known.exclusion == "lasting" and "sdc" not in kinds:
            return decisions.KeepHost(host)  # The operator who cordoned it may want it back.
        may_be_sound = not (
            any(kind in FINAL_KINDS for kind in kinds)
            or (kinds and kinds[-1] in CRASH_KINDS)
            or (known.on_probation and not known.probations)  # It failed as it joined.
            or host in self._hosts.leaving
        )
        has_chances = self._config.health.probation_seconds and known.probations < MAX_PROBATIONS
        if may_be_sound and has_chances and allocation.can_return:
            return decisions.BeginProbation(host)
        if allocation.can_give_back and host != allocation.batch_host:
            return decisions.GiveBackHost(host)
        return decisions.KeepHost(host)
