"""Joins the parts of a simulation, passes the time, and causes faults."""

import itertools
import random
from collections import deque
from collections.abc import Callable, Iterable

from slurmft.config import Config
from slurmft.control import events as ev
from slurmft.control.machine import STALL_SECONDS
from slurmft.health.findings import Finding
from slurmft.protocol import messages as msg
from slurmft.simulation.clock import EPOCH
from slurmft.simulation.cluster import Cluster
from slurmft.simulation.controller import Controller
from slurmft.simulation.faults import Fault, Kind
from slurmft.simulation.hosts import Fleet
from slurmft.simulation.supervisor import Supervisor

TICK_SECONDS = 0.5  # five of the real shell's ticks, so detection is that much later here
COUNTER_POLLS = 15  # A link's state is read once in this many polls for Xids.
_FINDINGS = {
    "gpu": Finding("xid", "drain", "a GPU has failed"),
    "link": Finding("infiniband", "drain", "a port is down"),
    "wear": Finding("check", "drain", "the site's check has failed"),
}


class World:
    """Owns the parts, the controller's ticks, and the faults that are still to come."""

    def __init__(
        self,
        config: Config,
        fleet: Callable[[Cluster, Controller], Fleet] = Fleet,
        faults: Iterable[Fault] = (),
    ) -> None:
        self.config = config
        self.cluster = Cluster(config)
        self.cluster.start_ticking = self._start_ticking
        self.clock = self.cluster.clock
        self.controller = Controller(self.cluster)
        self.fleet = fleet(self.cluster, self.controller)
        self.supervisor = Supervisor(self.fleet, self.end)
        self.supervisor.on_hosts_due = lambda at: self._follow_ups.append(at)
        self.faults_made = 0
        self.has_ended = self._ticking = False
        self._faults = iter(faults)
        self._rng = random.Random(f"effects {config.run.seed}")  # Steps draw nothing from it.
        self._coming = deque[Fault]()  # those that have been drawn, the next one first
        self._follow_ups: list[float] = []  # when the later effects of earlier faults are due
        self._silent: set[str] = set()  # dead hosts that the controller has yet to notice
        self._tick_until = 0.0

    def run(self, limit_seconds: float) -> bool:
        """Returns whether the run ended in time."""
        self._draw_fault()
        self.supervisor.begin_job()
        while not self.has_ended and self.clock.now < EPOCH + limit_seconds and self.advance():
            pass
        return self.has_ended

    def advance(self) -> bool:
        """Does the next thing that is due. Returns False if nothing ever will be."""
        before = self.clock.now
        advanced = self.clock.advance()
        if (gap := self.clock.now - before) <= STALL_SECONDS:
            self.fleet.unheard_seconds += gap
        return advanced

    def end(self) -> None:
        self.has_ended = True

    # The controller takes a long gap between events for a stall of its own, and blames nobody for
    # it. So while all is well, time can pass with neither ticks nor heartbeats.

    def needs_ticks(self) -> bool:
        controller, job, hosts = self.controller, self.fleet.job, self.controller.record.hosts
        if not controller.is_running:
            return False
        self._silent = {h for h in self._silent if h in hosts and hosts[h].state != "cordoned"}
        return (
            controller.may_die
            or controller.is_between_generations
            or bool(self._silent or controller.record.exit_plan or (job and job.is_blocked))
            or self.clock.now < self._tick_until
        )

    def _start_ticking(self, at_least_seconds: float = 0.0) -> None:
        self._tick_until = max(self._tick_until, self.clock.now + at_least_seconds)
        if not self._ticking:
            self._ticking = True
            self.clock.after(0, self._tick)

    def _tick(self) -> None:
        controller = self.controller
        self.fleet.beat(only_if_due=not controller.may_die)
        controller.post(ev.Tick())
        if controller.may_die and controller.machine:
            controller.summarise()
        self._ticking = self.needs_ticks()
        if self._ticking:
            self.clock.after(TICK_SECONDS, self._tick)

    # Faults.

    def next_disruption(self) -> tuple[float, Kind | None]:
        """When the next fault, effect of a fault or time limit is due, and a fault's kind."""
        self._follow_ups = [at for at in self._follow_ups if at >= self.clock.now]
        other = min([self.supervisor.limit_at, *self._follow_ups])
        fault = self._coming[0] if self._coming else None
        if fault and EPOCH + fault.seconds < other:
            return EPOCH + fault.seconds, fault.kind
        return other, None

    def faults_until(self, when: float) -> list[Fault]:
        """Those that are still to come, up to that time."""
        coming = self._coming
        while coming and EPOCH + coming[-1].seconds <= when and (more := next(self._faults, None)):
            coming.append(more)
        return [fault for fault in coming if EPOCH + fault.seconds <= when]

    def cause(self, kind: Kind, host: str) -> None:
        cluster, hardware, job = self.cluster, self.cluster.hardware, self.fleet.job
        if not self.fleet.is_up(host):
            return
        self.faults_made += 1
        if kind in _FINDINGS:
            hardware.broken[host] = finding = _FINDINGS[kind]
            polls = 1 if kind == "gpu" else COUNTER_POLLS
            seconds = self._rng.uniform(0, polls * self.config.hardware.poll_seconds)
            self._follow_up(seconds, self._report, host, finding)
        match kind:
            case "crash" | "gpu" if job and host in job.node_ranks:
                job.crash(host, "was ended by signal 6", signalled=True)
            case "hang" | "link" if job and host in job.node_ranks:
                job.hung.update([host] * (kind == "hang"))
                job.block(host)
            case "dead" | "dead_pair":
                peers = self.fleet.mirrors_of(host)[:1] if kind == "dead_pair" else []
                for victim in (host, *peers):
                    self._kill(victim)
            case "slow":
                hardware.slow[host] = self.config.simulate.slowdown
            case "wrong":
                hardware.wrong.add(host)
            case "spike" if job:
                cluster.bad_batches[job.start.overrides.batch_of(job.state.step + 2)] = "spike"
        if job and kind in ("slow", "wrong"):
            job.degraded_since = job.played_steps
        self._start_ticking()

    def _draw_fault(self) -> None:
        self._coming.extend(itertools.islice(self._faults, not self._coming))
        if self._coming:
            fault = self._coming[0]
            at = EPOCH + fault.seconds
            self.clock.at(at, self._on_fault, fault)
            if fault.kind in ("hang", "link"):  # A step's deadline runs from the step before.
                lead_seconds = 2 * self.cluster.timings.step_seconds
                self.clock.at(at - lead_seconds, self._start_ticking, lead_seconds)

    def _on_fault(self, fault: Fault) -> None:
        self._coming.popleft()
        self._draw_fault()
        if not self.supervisor.in_job:
            return
        hosts = list(self.supervisor.allocation.domains)
        host = hosts[fault.place % len(hosts)]
        # If that host is out of the run, another fails instead, so that the rate stays the same.
        if not self.fleet.is_up(host) and (up := list(self.fleet.beating())):
            host = self._rng.choice(up)
        self.cause(fault.kind, host)

    def _kill(self, host: str) -> None:
        cluster, hardware = self.cluster, self.cluster.hardware
        self.fleet.beat()
        hardware.dead.add(host)
        hardware.take_for_repair(host, self.clock.now + self.config.assume.repair_hours * 3600)
        self._silent.add(host)
        self.fleet.kill(host, silently=True)
        if self._rng.random() < self.config.simulate.reboot_fraction:
            seconds = cluster.timings.reboot_seconds
            self._follow_up(seconds, self._reboot, host, self.supervisor.launches)

    def _reboot(self, host: str, launch: int) -> None:
        self.supervisor.end_step_of(host, launch)
        self._start_ticking(at_least_seconds=2)

    def _report(self, host: str, finding: Finding) -> None:
        self.fleet.report(host, msg.Found(finding))
        self._start_ticking()

    def _follow_up(self, seconds: float, call: Callable[..., None], *arguments: object) -> None:
        self._follow_ups.append(self.clock.now + seconds)
        self.clock.after(seconds, call, *arguments)
