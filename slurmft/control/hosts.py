"""Hosts coming and going: joining, being lost, being drained, and coming back."""

from slurmft.control.course import Course, Phase
from slurmft.control.events import CheckNetwork, Send, StartAgents
from slurmft.control.recovery import Recovery
from slurmft.control.trouble import Verdict
from slurmft.protocol import messages as msg

STEP_NEWS_SECONDS = 5.0  # how long after its agents are gone srun may take to end
MAX_REVIVALS, REVIVAL_SECONDS = 12, 3600.0


class Hosts:
    def __init__(self, course: Course, recovery: Recovery) -> None:
        self._course = course
        self._context = course.context
        self._roster = course.roster
        self._recovery = recovery
        self._disconnected_at: dict[str, float] = {}
        self._revivals: dict[str, list[float]] = {}
        self._trusted_until = float("-inf")
        self.doubts_itself = False  # most hosts are silent, so time stands still until we know why

    def on_join(self, message: msg.Join) -> None:
        self._roster.join(message)
        if not message.warm:
            self._context.act(Send(message.host, msg.Preflight(self._roster.others(message.host))))
        elif self._course.phase is not Phase.ADOPTING:
            self._ask_holdings(message.host)

    def on_checked(self, host: str, message: msg.Checked) -> None:
        if host not in self._roster.warm:
            self._roster.warm.add(host)
            self._ask_holdings(host)

    def on_tick(self) -> None:
        liveness, now = self._roster.liveness, self._context.now
        if self._course.phase is Phase.HALTING:
            self._hurry_latecomers()
        if self.doubts_itself or not (silent := liveness.silent(now)):
            return
        if now > self._trusted_until and liveness.is_mostly_quiet(now):
            self.doubts_itself = True
            self._context.act(CheckNetwork())
            return
        seconds = self._course.config.health.host_silence_seconds
        for host in silent:
            self.lose(host, f"sent no heartbeat for {seconds:g} s", quiet=True)

    def on_network_checked(self, interrupted: bool) -> None:
        """The rest of the cluster can be reached. If it could not at first, all get more time."""
        silence_seconds = self._course.config.health.host_silence_seconds
        self.doubts_itself, self._trusted_until = False, self._context.now + silence_seconds
        if interrupted:
            self._roster.liveness.excuse(silence_seconds)

    def on_disconnected(self, host: str) -> None:
        if host in self._roster.addresses:
            self._disconnected_at[host] = now = self._context.now
            if self._course.allocation.hosts_per_step:
                self._recovery.hold_until = now + STEP_NEWS_SECONDS
            self.lose(host, "closed its connection")

    def on_gone(self, host: str, reason: str, evidence: str) -> None:
        """Its agent has ended, and will not be started again."""
        if self._disconnected_at.pop(host, None) and not self._disconnected_at:
            self._recovery.hold_until = 0.0
        self.lose(host, reason, evidence)

    def on_step_lost(self, hosts: list[str], evidence: str) -> None:
        """Slurm ends a whole step for one node's sake, so its other hosts are not to blame."""
        roster, now = self._roster, self._context.now
        for host in hosts:
            if host in roster.addresses:
                self.on_disconnected(host)
        since, limit = now - 2 * STEP_NEWS_SECONDS, MAX_REVIVALS if roster.any_joined else 2
        revived = []
        for host in hosts:
            recent = [at for at in self._revivals.get(host, []) if at > now - REVIVAL_SECONDS]
            self._revivals[host] = [*recent, now]
            if len(recent) >= limit:
                self.lose(host, "lost its Slurm step again and again", evidence)
            elif self._disconnected_at.pop(host, since) > since or roster.is_member(host):
                revived.append(host)
        self._acquit(set(revived), since)
        self.readmit(revived, "lost its Slurm step, and was started again")

    def _acquit(self, hosts: set[str], since: float) -> None:
        trouble, summary = self._recovery.trouble, "Slurm ended a step of agents"
        blameless = Verdict("host_lost", [], [], summary)
        trouble.lost = [blameless if hosts & {*lost.hosts} else lost for lost in trouble.lost]
        for incident in reversed(self._course.record.incidents):
            if incident.detected_at < since:
                break
            if incident.kind == "host_lost" and incident.hosts and hosts.issuperset(incident.hosts):
                self._course.ledger.amend(incident.number, **blameless._asdict())

    def readmit(self, hosts: list[str], reason: str) -> None:
        for host in hosts:
            if not self._roster.is_member(host):
                self._roster.readmit(host, reason)
        if hosts and not self._course.record.ending:
            self._context.act(StartAgents(hosts))
            if self._course.phase is Phase.HALTING:
                self._recovery.await_hosts()

    def lose_late(self) -> None:
        for host in sorted(self._recovery.awaited):
            warm, joined = host in self._roster.warm, host in self._roster.addresses
            failure = "pass its preflight in time" if joined else "join"
            self.lose(host, "could not end its workers" if warm else f"did not {failure}")

    def lose_batch_host(self, host: str) -> None:
        reason = "went down, and the controller with it"
        self.lose(host, reason, outage=True)
        if self._recovery.trouble.incident is None:  # it had been cordoned already
            self._recovery.trouble.lost.append(Verdict("host_lost", [], [host], f"{host} {reason}"))
            self._recovery.interrupt()

    def lose(
        self, host: str, reason: str, evidence: str = "", quiet: bool = False, outage: bool = False
    ) -> None:
        roster = self._roster
        if roster.is_member(host):
            heard_at = roster[host].last_heartbeat if quiet else None
            verdict = Verdict("host_lost", roster.ranks(host), [host], f"{host} {reason}", evidence)
            self.remove(verdict, reason, heard_at, outage)

    def drain(self, verdict: Verdict, lasting: bool = False) -> None:
        """Takes a host out that still works: at the end of a step, and with its shards saved."""
        roster, (host,) = self._roster, verdict.hosts
        if host in roster.leaving:
            return
        phase = self._course.phase
        if phase is Phase.HALTING or (verdict.ranks and phase is not Phase.SAVING):
            roster.count_error(host, verdict.kind)
            roster.leaving[host] = (verdict.summary, lasting)
            self._recovery.pause(verdict)
        else:
            self.remove(verdict, verdict.summary, lasting=lasting)

    def condemn(self, host: str, reason: str, lasting: bool) -> None:
        """As `drain`, for a caller that has its own incident and is about to halt."""
        if self._roster.is_member(host):
            self._roster.leaving[host] = (reason, lasting)

    def remove(
        self,
        verdict: Verdict,
        reason: str,
        fault_at: float | None = None,
        outage: bool = False,
        lasting: bool = False,
    ) -> None:
        course, recovery, (host,) = self._course, self._recovery, verdict.hosts
        self._roster.count_error(host, verdict.kind)
        self._roster.cordon(host, reason, lasting)
        course.inventory.remove(host)
        course.uploads.on_host_lost(host)
        recovery.awaited.discard(host)
        halts = (verdict.ranks or outage) and course.phase is not Phase.SAVING
        lost = recovery.trouble.lost
        if halts and (not lost or lost[0].kind == verdict.kind):  # an incident has one kind
            lost.append(verdict)
        else:
            course.ledger.note(
                verdict.kind, verdict.summary, [host], verdict.evidence, verdict.ranks
            )
        if halts:
            recovery.interrupt(fault_at)
        elif course.generation and course.workers_run:
            course.generation.snapshots.on_spare_lost(host)
        elif course.phase is Phase.HALTING:
            recovery.await_hosts()

    def _hurry_latecomers(self) -> None:
        """Hosts that are still starting get only so long, once warm spares could replace them."""
        course, awaited = self._course, self._recovery.awaited
        if awaited and len(awaited) <= len(self._roster.warm_spares()):
            limit = self._context.now + course.config.health.stop_seconds
            course.deadline = min(course.deadline, limit)

    def _ask_holdings(self, host: str) -> None:
        record = self._course.record
        self._context.act(Send(host, msg.Halt(record.generation, True, record.step)))
