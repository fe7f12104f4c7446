"""Decides when a host is lost: by its silence, its closed connection, or the supervisor's word."""

from slurmft.control.context import Context
from slurmft.control.decisions import Decision, LoseHost, ReadmitHosts
from slurmft.control.events import CheckNetwork
from slurmft.control.hosts.membership import Membership

SRUN_EXIT_SECONDS = 5.0  # how long after its agents are gone srun may take to end
MAX_REVIVALS, REVIVAL_SECONDS = 12, 3600.0


class HostMonitor:
    """Owns the recent disconnections and revivals, and the check of the controller's own link."""

    def __init__(self, context: Context, hosts: Membership) -> None:
        self._context, self._hosts = context, hosts
        self._silence_seconds = context.config.health.host_silence_seconds
        self._disconnected_at: dict[str, float] = {}
        self._revivals: dict[str, list[float]] = {}
        self._trusted_until = float("-inf")
        self.checking_network = False  # most hosts are silent, so the controller may be cut off
        self.returning_until = 0.0  # until then, lost hosts may yet be started again

    def on_tick(self) -> list[LoseHost]:
        """Returns a LoseHost for each host that has been silent for too long.

        If most hosts are quiet, it first has the controller's own network checked.
        """
        liveness, now = self._hosts.liveness, self._context.now
        if self.checking_network or not (silent := liveness.silent(now)):
            return []
        if now > self._trusted_until and liveness.is_mostly_quiet(now):
            self.checking_network = True
            self._context.act(CheckNetwork())
            return []
        reason = f"sent no heartbeat for {self._silence_seconds:g} s"
        return [LoseHost(h, reason, fault_at=self._hosts[h].last_heartbeat) for h in silent]

    def on_network_checked(self, interrupted: bool) -> None:
        """The cluster can be reached. If it could not at first, all hosts get more time."""
        self.checking_network = False
        self._trusted_until = self._context.now + self._silence_seconds
        if interrupted:
            self._hosts.liveness.excuse(self._silence_seconds)

    def on_disconnected(self, host: str) -> LoseHost | None:
        if host not in self._hosts.addresses:
            return None
        self._disconnected_at[host] = now = self._context.now
        if self._hosts.allocation.hosts_per_srun:
            self.returning_until = now + SRUN_EXIT_SECONDS
        return LoseHost(host, "closed its connection")

    def on_gone(self, host: str, reason: str, evidence: str) -> LoseHost:
        if self._disconnected_at.pop(host, None) and not self._disconnected_at:
            self.returning_until = 0.0
        return LoseHost(host, reason, evidence)

    def on_slurm_step_lost(self, hosts: list[str], evidence: str) -> list[Decision]:
        """One bad node ends its whole Slurm step, so the other hosts in it are not to blame."""
        decisions: list[Decision] = [lost for h in hosts if (lost := self.on_disconnected(h))]
        now, revived = self._context.now, []
        since, limit = now - 2 * SRUN_EXIT_SECONDS, MAX_REVIVALS if self._hosts.any_joined else 2
        for host in hosts:
            recent = [at for at in self._revivals.get(host, []) if at > now - REVIVAL_SECONDS]
            self._revivals[host] = [*recent, now]
            if len(recent) >= limit:
                decisions.append(LoseHost(host, "lost its Slurm step again and again", evidence))
            elif self._disconnected_at.pop(host, since) > since or self._hosts.is_member(host):
                revived.append(host)
        reason = "lost its Slurm step, and was started again"
        return [*decisions, ReadmitHosts(revived, reason, blameless_since=since)]
