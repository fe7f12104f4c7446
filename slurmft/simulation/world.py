"""Joins the parts, keeps the machine's time, and makes faults happen."""

import random
from collections.abc import Callable, Iterable
from typing import Literal

import numpy as np

from slurmft.checkpoint.ids import SnapshotId
from slurmft.config import Config
from slurmft.control import events as ev
from slurmft.control.course import Phase
from slurmft.control.machine import STALL_SECONDS
from slurmft.health.blame import Failure
from slurmft.health.findings import Finding
from slurmft.plan import formulas
from slurmft.protocol import messages as msg
from slurmft.simulation.clock import EPOCH, Clock
from slurmft.simulation.faults import Fault, Kind
from slurmft.simulation.fleet import Fleet
from slurmft.simulation.hardware import Hardware
from slurmft.simulation.job import Job
from slurmft.simulation.shell import Shell
from slurmft.simulation.site import Site
from slurmft.simulation.state import State
from slurmft.simulation.store import Store

TICK_SECONDS = 0.5  # five of the real shell's, so detection is that much later here
COUNTER_POLLS = 15  # a link's state is read once in so many looks for Xids
_FINDINGS = {
    "gpu": Finding("xid", "drain", "a GPU has failed"),
    "link": Finding("infiniband", "drain", "a port is down"),
    "wear": Finding("check", "drain", "the site's check has failed"),
}


class World:
    def __init__(
        self, config: Config, fleet: Callable[["World"], Fleet], faults: Iterable[Fault] = ()
    ) -> None:
        self.config = config
        self.chance = random.Random(config.run.seed)
        self.noise = np.random.default_rng(config.run.seed)
        self.clock = Clock()
        self.hardware = Hardware()
        self.store = Store(config.checkpoint)
        self.states: dict[SnapshotId, State] = {}  # what each snapshot holds
        self.bad_batches: dict[int, Literal["spike", "nan"]] = {}
        self.site = Site(self)
        self.shell = Shell(self)
        self.fleet = fleet(self)
        self.job: Job | None = None
        self.work = {
            "tokens": float(formulas.step_tokens(config)),
            "flops": formulas.step_flops(config),
            "peak_flops": config.assume.chip_flops * config.parallel.world_size,
        }
        self.leaps = True
        self.kills_controllers = False  # then time passes tick by tick, each with a summary
        self.jitter: Callable[[], float] = lambda: 0.0
        self.on_ended: Callable[[], None] = self.end
        self.faults_made = self.played_in_launch = 0
        self.has_ended = self._ticking = False
        self._faults = iter(faults)
        self._next_fault: Fault | None = None
        self._sequels: list[float] = []  # when earlier faults have more in store
        self._silent: set[str] = set()
        self._uneasy_until = self._unheard_seconds = 0.0

    def run(self, limit_seconds: float) -> bool:
        """Returns whether the run ended in time."""
        self._draw_fault()
        self.site.begin_job()
        try:
            self._pass_time(limit_seconds)
        finally:
            self.fleet.close()
        return self.has_ended

    def _pass_time(self, limit_seconds: float) -> None:
        while not self.has_ended and self.clock.now < EPOCH + limit_seconds:
            before = self.clock.now
            if not self.clock.advance():
                break
            if self.clock.now - before <= STALL_SECONDS:
                self._unheard_seconds += self.clock.now - before

    def end(self) -> None:
        self.has_ended = True

    def end_launch(self) -> None:
        self.fleet.close()
        self.job, self.played_in_launch = None, 0

    def job_for(self, start: msg.Start) -> Job:
        if self.job is None or self.job.start.generation < start.generation:
            self.job = Job(self, start)
        # A host that was cut off may only now hear of a generation that is long over.
        return self.job if self.job.start.generation == start.generation else Job(self, start)

    # Time. The machine takes a long gap between events for a stall of its own, and holds nothing
    # that happened in it against anybody. So quiet time needs neither ticks nor heartbeats.

    def is_uneasy(self) -> bool:
        machine, record = self.shell.machine, self.shell.record
        if not machine or machine.phase is Phase.DONE:
            return False
        self._silent = {
            h for h in self._silent if h in record.hosts and record.hosts[h].state != "cordoned"
        }
        return (
            self.kills_controllers
            or machine.phase in (Phase.HALTING, Phase.SAVING)
            or bool(self._silent or record.ending or (self.job and self.job.is_blocked))
            or self.clock.now < self._uneasy_until
        )

    def watch(self) -> None:
        """Lets time pass tick by tick for as long as anything is amiss."""
        if not self._ticking:
            self._ticking = True
            self.clock.after(0, self._tick)

    def keep_hearing(self) -> None:
        if self._unheard_seconds > self.config.health.host_silence_seconds / 3:
            self._hear()

    def _hear(self) -> None:
        self._unheard_seconds = 0.0
        if hosts := self.fleet.beating():
            self.shell.post(ev.Received(next(iter(hosts)), msg.Heartbeat(), hosts))

    def _tick(self) -> None:
        self._hear() if self.kills_controllers else self.keep_hearing()
        self.shell.post(ev.Tick())
        if self.kills_controllers and self.shell.machine:
            self.shell.summarise()
        self._ticking = self.is_uneasy()
        if self._ticking:
            self.clock.after(TICK_SECONDS, self._tick)

    # Faults.

    def next_trouble(self) -> tuple[float, Kind | None]:
        self._sequels = [at for at in self._sequels if at >= self.clock.now]
        other = min([self.site.limit_at, *self._sequels])
        fault = self._next_fault
        if fault and EPOCH + fault.seconds < other:
            return EPOCH + fault.seconds, fault.kind
        return other, None

    def _draw_fault(self) -> None:
        self._next_fault = fault = next(self._faults, None)
        if fault:
            self.clock.at(EPOCH + fault.seconds, self._on_fault, fault)
            if fault.kind in ("hang", "link"):  # the step's deadline runs from the step before
                lead_seconds = 2 * self.site.timings.step_seconds
                self.clock.at(EPOCH + fault.seconds - lead_seconds, self._worry, lead_seconds)

    def _worry(self, seconds: float) -> None:
        self._uneasy_until = max(self._uneasy_until, self.clock.now + seconds)
        self.watch()

    def _on_fault(self, fault: Fault) -> None:
        self._draw_fault()
        if not self.site.in_job:
            return
        # A host that is out of the run cannot fail it again, so another does: no fault is spared.
        hosts = list(self.site.allocation.domains)
        host = hosts[fault.place % len(hosts)]
        if not self.fleet.is_up(host) and (up := list(self.fleet.beating())):
            host = self.chance.choice(up)
        self.cause(fault.kind, host)

    def cause(self, kind: Kind, host: str) -> None:
        job, hardware = self.job, self.hardware
        job = job if job and not job.is_over else None
        if not self.fleet.is_up(host):
            return
        self.faults_made += 1
        if kind in _FINDINGS:
            hardware.broken[host] = finding = _FINDINGS[kind]
            polls = 1 if kind == "gpu" else COUNTER_POLLS
            seconds = self.chance.uniform(0, polls * self.config.hardware.poll_seconds)
            self._later(seconds, self._report, host, finding)
        match kind:
            case "crash" | "gpu" if job and host in job.seats:
                job.block(host)
                rank = job.seats[host] * job.config.cluster.ranks_per_host
                failure = Failure(rank, self.clock.now, "was ended by signal 6", "", signalled=True)
                self.fleet.crash(host, msg.Failed(job.start.generation, failure))
            case "hang" | "link" if job and host in job.seats:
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
                self.bad_batches[job.start.overrides.batch_of(job.state.step + 2)] = "spike"
        if job and kind in ("slow", "wrong"):
            job.ailing_since = job.played_steps
        self.watch()

    def _kill(self, host: str) -> None:
        self._hear()
        self.hardware.dead.add(host)
        self.hardware.take_for_repair(host, self.clock.now + self.config.assume.repair_hours * 3600)
        self._silent.add(host)
        self.fleet.kill(host, silently=True)
        if self.chance.random() < self.config.simulate.reboot_fraction:
            self._later(self.site.timings.reboot_seconds, self._reboot, host, self.site.launches)

    def _reboot(self, host: str, launch: int) -> None:
        self.site.end_step_of(host, launch)
        self._worry(2)

    def _report(self, host: str, finding: Finding) -> None:
        self.fleet.say(host, msg.Found(finding))
        self.watch()

    def _later(self, seconds: float, call: Callable[..., None], *arguments: object) -> None:
        self._sequels.append(self.clock.now + seconds)
        self.clock.after(seconds, call, *arguments)
