"""What the supervisor and Slurm do: allocate hosts, start agents and controllers, and requeue."""

import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from slurmft.config.ranks import node_count
from slurmft.control import events as ev
from slurmft.control.machine import Machine
from slurmft.control.placement import Allocation, arrange
from slurmft.launcher.shrink import smaller_layouts
from slurmft.simulation.timings import Timings

if TYPE_CHECKING:
    from slurmft.simulation.world import World

CONTROLLER_START_SECONDS = 1.0
CLEAN_UP_SECONDS = 1.0


class Site:
    def __init__(self, world: "World") -> None:
        self._world = world
        self._clock = world.clock
        self._config = self.fitted = config = world.config
        self._layouts = [config, *smaller_layouts(config, not config.assume.parameters)]
        self._bad: dict[str, tuple[str, float]] = {}  # each with why, and until when
        self._steps: dict[str, list[str]] = {}  # the hosts in each one's Slurm step
        self._stops: list[ev.StopRequested] = []
        self.allocation = Allocation(domains={})
        self.timings = Timings.of(config, config)
        self.adjust: Callable[[Timings], Timings] = lambda timings: timings
        self.launches = self.requeues = 0
        self.in_job = False
        self.limit_at = math.inf

    def begin_job(self, requeued: bool = False) -> None:
        """The partition always has enough hosts that are neither excluded nor down."""
        world, config, now = self._world, self._config, self._clock.now
        world.hardware.finish_repairs(now)
        self._bad = {host: bad for host, bad in self._bad.items() if bad[1] > now}
        names = (f"node{number:04}" for number in itertools.count())
        usable = (
            name for name in names if name not in self._bad and name not in world.hardware.dead
        )
        hosts = list(itertools.islice(usable, node_count(config) + config.cluster.spares))
        self.allocation = Allocation(
            domains=arrange(hosts, config.cluster, {}),
            excluded={host: reason for host, (reason, _) in self._bad.items()},
            hosts_per_step=math.ceil(len(hosts) / config.slurm.max_steps),
            min_hosts=node_count(self._layouts[-1]) if self._layouts[1:] else 0,
            can_requeue=True,
            requeued=requeued,
        )
        if hours := config.simulate.job_hours:
            margin = min(config.slurm.time_margin_seconds, hours * 3600 / 4)
            self.limit_at = now + hours * 3600 - margin
            self._clock.at(self.limit_at, self._reach_limit, self.limit_at)
        self._launch()

    def stop(self, request: ev.StopRequested) -> None:
        self._stops.append(request)
        self._world.shell.post(request)
        self._world.watch()

    def kill_job(self, requeue: bool) -> None:
        self._world.shell.die()
        self._end_launch()
        if requeue:
            self._clock.after(self._config.slurm.requeue_seconds, self.begin_job, True)

    def lose_controller(self, with_host: str = "") -> None:
        self._world.shell.die()
        self._world.fleet.lose_controller()
        self._clock.after(CONTROLLER_START_SECONDS, self._succeed, self.launches, with_host)

    def end_step_of(self, host: str, launch: int) -> None:
        """A node has rebooted, and Slurm ends the step that it was in."""
        if launch == self.launches and self.in_job and (step := self._steps.get(host)):
            hosts = [other for other in step if self._steps.get(other) is step]
            for other in hosts:
                del self._steps[other]
                self._world.fleet.kill(other, silently=False)
            if len(step) > 1:
                self._clock.after(1, self._tell, launch, ev.StepLost(hosts))

    def on_action(self, machine: Machine, action: ev.Exit | ev.Relayed) -> None:
        world, now = self._world, self._clock.now
        match action:
            case ev.Exit():
                self._clock.after(CLEAN_UP_SECONDS, self._on_exit, machine)
            case ev.StartAgents() if self.in_job:
                self._start_agents(action.hosts)
            case ev.Cordoned(host=host):
                world.hardware.take_for_repair(
                    host.id, now + self._config.assume.repair_hours * 3600
                )
                hours = (
                    math.inf if host.exclusion == "lasting" else self._config.slurm.bad_host_hours
                )
                if host.exclusion != "none":
                    self._bad[host.id] = (host.reason, now + hours * 3600)
            case ev.Readmitted():
                self._bad.pop(action.host, None)
            case ev.CheckNetwork():
                self._check_network(machine, False)

    def _launch(self) -> None:
        world, allocation = self._world, self.allocation
        usable = [host for host in allocation.domains if host not in allocation.excluded]
        fits = (layout for layout in self._layouts if node_count(layout) <= len(usable))
        self.fitted = next(fits, self._config)
        self.timings = self.adjust(Timings.of(self._config, self.fitted))
        self.launches, self.in_job, self._stops, self._steps = self.launches + 1, True, [], {}
        world.shell.launch()
        self._start_agents(usable)

    def _start_agents(self, hosts: list[str]) -> None:
        hosts = sorted(hosts, key=self.allocation.positions.__getitem__)
        size = self.allocation.hosts_per_step
        for step in (hosts[index : index + size] for index in range(0, len(hosts), size)):
            self._steps |= dict.fromkeys(step, step)
        self._world.fleet.start([host for host in hosts if host not in self._world.hardware.dead])
        self._world.watch()

    def _succeed(self, launch: int, lost_host: str) -> None:
        if launch == self.launches and self.in_job and not self._world.shell.machine:
            self._world.shell.adopt(lost_host)
            self._world.fleet.find_controller()
            for request in self._stops:
                self._world.shell.post(request)
            self._world.watch()

    def _on_exit(self, machine: Machine) -> None:
        world, record = self._world, self._world.shell.record
        if machine is not world.shell.machine:
            return
        world.shell.summarise()
        world.shell.die()
        self._end_launch()
        if record.state == "recovering":
            lost = {h.id: h.reason for h in record.hosts.values() if h.state == "cordoned"}
            self.allocation.excluded, self.allocation.requeued = lost, False
            self._launch()
        elif record.state == "requeued":
            self.requeues += 1
            self._clock.after(self._config.slurm.requeue_seconds, self.begin_job, True)
        else:
            world.on_ended()

    def _end_launch(self) -> None:
        self.in_job = False
        self._world.end_launch()

    def _reach_limit(self, limit_at: float) -> None:
        if limit_at == self.limit_at and self.in_job:
            self.stop(ev.StopRequested("the job is about to reach its time limit", "requeued"))

    def _check_network(self, machine: Machine, interrupted: bool) -> None:
        if machine is not self._world.shell.machine:
            return
        if self._world.fleet.is_controller_cut_off():
            self._clock.after(1, self._check_network, machine, True)
        else:
            self._world.shell.post(ev.NetworkChecked(interrupted))

    def _tell(self, launch: int, event: ev.FromSupervisor) -> None:
        if launch == self.launches:
            self._world.shell.post(event)
