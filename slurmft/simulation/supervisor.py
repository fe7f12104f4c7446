"""What the supervisor and Slurm do: allocate hosts, start agents and controllers, and requeue."""

import itertools
import math
from collections.abc import Callable

from slurmft.config.ranks import node_count
from slurmft.control import events as ev
from slurmft.control.hosts.placement import Allocation, arrange
from slurmft.launcher.shrink import smaller_layouts
from slurmft.simulation.hosts import Fleet
from slurmft.simulation.timings import Timings

CONTROLLER_START_SECONDS = 1.0
CLEAN_UP_SECONDS = 1.0


class Supervisor:
    """Owns the Slurm job: its allocation, its steps, its time limit, and the excluded hosts."""

    def __init__(self, fleet: Fleet, on_ended: Callable[[], None]) -> None:
        self._fleet = fleet
        self._cluster, self._controller = fleet.cluster, fleet.controller
        self._clock = fleet.cluster.clock
        self._config = config = fleet.cluster.config
        self._layouts = [config, *smaller_layouts(config, not config.assume.parameters)]
        self._excluded: dict[str, tuple[str, float]] = {}  # each host's reason, and until when
        self._steps: dict[str, list[str]] = {}  # the hosts in each host's Slurm step
        self._stops: list[ev.StopRequested] = []
        self.on_ended = on_ended
        self.allocation = Allocation(domains={})
        self.adjust: Callable[[Timings], Timings] = lambda timings: timings
        self.launches = self.requeues = 0
        self.in_job = False
        self.limit_at = math.inf
        self._controller.listeners.append(self._on_actions)
        self._controller.on_crash = self.lose_controller

    def begin_job(self, requeued: bool = False) -> None:
        """The partition always has enough hosts that are neither excluded nor down."""
        hardware, config, now = self._cluster.hardware, self._config, self._clock.now
        hardware.finish_repairs(now)
        self._excluded = {host: why for host, why in self._excluded.items() if why[1] > now}
        names = (f"node{number:04}" for number in itertools.count())
        usable = (n for n in names if n not in self._excluded and n not in hardware.dead)
        hosts = list(itertools.islice(usable, node_count(config) + config.cluster.spares))
        self.allocation = Allocation(
            domains=arrange(hosts, config.cluster, {}),
            excluded={host: reason for host, (reason, _) in self._excluded.items()},
            hosts_per_srun=math.ceil(len(hosts) / config.slurm.max_steps),
            min_hosts=node_count(self._layouts[-1]) if self._layouts[1:] else 0,
            can_requeue=True,
            requeued=requeued,
        )
        if hours := config.simulate.job_hours:
            margin = min(config.slurm.time_margin_seconds, hours * 3600 / 4)
            self.limit_at = now + hours * 3600 - margin
            self._clock.at(self.limit_at, self._reach_limit, self.limit_at)
        self.launch()

    def launch(self) -> None:
        """Starts a controller and the agents, with the largest layout that the hosts allow."""
        cluster, allocation = self._cluster, self.allocation
        usable = [host for host in allocation.domains if host not in allocation.excluded]
        fits = (layout for layout in self._layouts if node_count(layout) <= len(usable))
        cluster.fitted = next(fits, self._config)
        cluster.timings = self.adjust(Timings.of(self._config, cluster.fitted))
        self.launches, self.in_job, self._stops, self._steps = self.launches + 1, True, [], {}
        self._controller.launch(allocation)
        self._start_agents(usable)

    def stop(self, request: ev.StopRequested) -> None:
        self._stops.append(request)
        self._controller.post(request)
        self._cluster.start_ticking()

    def kill_job(self, requeue: bool) -> None:
        self._controller.die()
        self.in_job = False
        self._fleet.close()
        if requeue:
            self._clock.after(self._config.slurm.requeue_seconds, self.begin_job, True)

    def lose_controller(self, with_host: str = "") -> None:
        self._controller.die()
        for host in self._fleet.hosts.values():
            host.disconnect()
        self._clock.after(CONTROLLER_START_SECONDS, self._succeed, self.launches, with_host)

    def end_step_of(self, host: str, launch: int) -> None:
        """A node has rebooted, and Slurm ends the step that it was in."""
        if launch == self.launches and self.in_job and (step := self._steps.get(host)):
            hosts = [other for other in step if self._steps.get(other) is step]
            for other in hosts:
                del self._steps[other]
                self._fleet.kill(other, silently=False)
            if len(step) > 1:
                self._clock.after(1, self._tell, launch, ev.SlurmStepLost(hosts))

    def _on_actions(self, actions: list[ev.Action]) -> None:
        for action in actions if isinstance(actions[0], (ev.Exit, ev.Relayed)) else ():
            self._clock.after(0, self._carry_out, action)

    def _carry_out(self, action: ev.Action) -> None:
        config, now = self._config, self._clock.now
        match action:
            case ev.Exit():
                self._controller.later(CLEAN_UP_SECONDS, self._on_exit)
            case ev.StartAgents() if self.in_job:
                self._start_agents(action.hosts)
            case ev.Cordoned(host=host):
                repaired_at = now + config.assume.repair_hours * 3600
                self._cluster.hardware.take_for_repair(host.id, repaired_at)
                hours = math.inf if host.exclusion == "lasting" else config.slurm.bad_host_hours
                if host.exclusion != "none":
                    self._excluded[host.id] = (host.reason, now + hours * 3600)
            case ev.Readmitted():
                self._excluded.pop(action.host, None)
            case ev.CheckNetwork():
                self._check_network(False)

    def _start_agents(self, hosts: list[str]) -> None:
        hosts = sorted(hosts, key=self.allocation.positions.__getitem__)
        size = self.allocation.hosts_per_srun or 1
        for step in (hosts[index : index + size] for index in range(0, len(hosts), size)):
            self._steps |= dict.fromkeys(step, step)
        self._fleet.start([host for host in hosts if host not in self._cluster.hardware.dead])
        self._cluster.start_ticking()

    def _succeed(self, launch: int, lost_host: str) -> None:
        if launch == self.launches and self.in_job and not self._controller.machine:
            self._controller.adopt(self.allocation, lost_host)
            for host in self._fleet.hosts.values():
                self._clock.after(10 * self._cluster.jitter(), host.connect)
            for request in self._stops:
                self._controller.post(request)
            self._cluster.start_ticking()

    def _on_exit(self) -> None:
        record = self._controller.record
        self._controller.summarise()
        self.kill_job(requeue=record.state == "requeued")
        if record.state == "recovering":
            lost = {h.id: h.reason for h in record.hosts.values() if h.state == "cordoned"}
            self.allocation.excluded, self.allocation.requeued = lost, False
            self.launch()
        elif record.state == "requeued":
            self.requeues += 1
        else:
            self.on_ended()

    def _reach_limit(self, limit_at: float) -> None:
        if limit_at == self.limit_at and self.in_job:
            self.stop(ev.StopRequested("the job is about to reach its time limit", "requeued"))

    def _check_network(self, interrupted: bool) -> None:
        if self._cluster.network.controller_cut_until > self._clock.now:
            self._controller.later(1, self._check_network, True)
        else:
            self._controller.post(ev.NetworkChecked(interrupted))

    def _tell(self, launch: int, event: ev.FromSupervisor) -> None:
        if launch == self.launches:
            self._controller.post(event)
