"""Decides when a host is lost: by its silence, a probe, its closed connection, or Slurm's word."""

from msgspec import Struct

from slurmft.control.context import Context
from slurmft.control.decisions import Decision, LoseHost, ReadmitHosts
from slurmft.control.events import CheckNetwork, Send
from slurmft.control.hosts.membership import Membership
from slurmft.health.blame import Failure
from slurmft.health.liveness import QUIET_SHARE
from slurmft.protocol.messages import HostProbed, ProbeHost

SRUN_EXIT_SECONDS = 5.0  # how long after its agents are gone srun may take to end
MAX_REVIVALS, REVIVAL_SECONDS = 12, 3600.0
# When a probe of a quiet host begins and ends, as shares of health.host_silence_seconds. TCP tries
# again after 6.2 s and next after 12.6 s, so a host that is cut off for longer than a patient probe
# lasts would not have been heard in time either.
PATIENT, HURRIED = (QUIET_SHARE, 0.6), (1 / 6, 0.25)
WITNESSES = 2
SILENT = "sent no heartbeat"  # how the reason for the loss of a silent host begins
MAX_PROBED = 8  # When more hosts go quiet together, the network is the likelier cause.


class Probe(Struct):
    asked_at: float
    last_heartbeat: float | None
    is_hurried: bool
    witnesses: list[str]
    failed: set[str] = set()  # those that could not reach the host


class HostMonitor:
    """Owns the probes, recent disconnections and revivals, and the check of its own network."""

    def __init__(self, context: Context, hosts: Membership) -> None:
        self._context, self._hosts = context, hosts
        self._silence_seconds = context.config.health.host_silence_seconds
        self._disconnected_at: dict[str, float] = {}
        self._revivals: dict[str, list[float]] = {}
        self._probes: dict[str, Probe] = {}  # one for each quiet host
        self._trusted_until = self._broken_at = self._crashed_at = float("-inf")
        self.checking_network = False  # most hosts are silent, so the controller may be cut off
        self.returning_until = 0.0  # until then, lost hosts may yet be started again

    def on_tick(self) -> list[LoseHost]:
        """Returns a LoseHost for each host that has been silent for too long.

        If most hosts are quiet, it first has the controller's own network checked.
        """
        liveness, now = self._hosts.liveness, self._context.now
        if self.checking_network:
            return []
        if not (silent := liveness.silent(now)):
            self._probe_quiet_hosts()
            return []
        if now > self._trusted_until and liveness.is_mostly_quiet(now):
            self.checking_network = True
            self._context.act(CheckNetwork())
            return []
        reason = f"{SILENT} for {self._silence_seconds:g} s"
        return [LoseHost(h, reason, fault_at=self._hosts[h].last_heartbeat) for h in silent]

    def on_failed(self, failure: Failure) -> None:
        if failure.communication:
            self._broken_at = self._context.now
        else:
            self._crashed_at = self._context.now

    def on_probed(self, witness: str, answer: HostProbed) -> LoseHost | None:
        """A host that is still quiet is lost once every witness has failed to reach it."""
        host, probe = answer.host, self._probes.get(answer.host)
        if not probe or probe.asked_at != answer.asked_at or answer.reached:
            return None
        probe.failed.add(witness)
        heard_at = self._hosts[host].last_heartbeat if self._hosts.is_member(host) else None
        if probe.failed != set(probe.witnesses) or not heard_at or heard_at != probe.last_heartbeat:
            return None
        evidence = f"{' and '.join(probe.witnesses)} could not connect to it"
        evidence += ", and ranks had lost their connections" * probe.is_hurried
        return LoseHost(host, f"{SILENT}, and cannot be reached", evidence, heard_at)

    def _probe_quiet_hosts(self) -> None:
        """Has other hosts try to reach each. Broken connections with no culprit hurry them."""
        hosts, now = self._hosts, self._context.now
        is_hurried = self._crashed_at < now - self._silence_seconds < self._broken_at
        begins, ends = HURRIED if is_hurried else PATIENT
        quiet = hosts.liveness.quiet(now, begins)
        self._probes = {host: probe for host, probe in self._probes.items() if host in quiet}
        if not 0 < len(quiet) <= MAX_PROBED:
            return
        heard = hosts.liveness.latest(WITNESSES)
        witnesses = [host for host in heard if host in hosts.addresses and host not in quiet]
        for host in quiet if len(witnesses) == WITNESSES else ():
            old = self._probes.get(host)
            if host in hosts.addresses and (not old or is_hurried > old.is_hurried):
                self._probes[host] = Probe(now, hosts[host].last_heartbeat, is_hurried, witnesses)
                seconds = (ends - begins) * self._silence_seconds
                order = ProbeHost(host, now, hosts.addresses[host], seconds)
                self._context.act(*(Send(witness, order) for witness in witnesses))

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
            known = self._context.record.hosts.get(host)
            if not known or known.on_probation or host in self._hosts.leaving:
                decisions.append(LoseHost(host, "lost its Slurm step", evidence))
            elif len(recent) >= limit:
                decisions.append(LoseHost(host, "lost its Slurm step again and again", evidence))
            elif self._disconnected_at.pop(host, since) > since or self._hosts.is_member(host):
                revived.append(host)
        reason = "lost its Slurm step, and was started again"
        left_out = [host for host in hosts if host not in revived]
        return [*decisions, ReadmitHosts(revived, reason, since, left_out, evidence)]
