"""What the supervisor and Slurm do: allocate hosts, start agents and controllers, and requeue.

An extra job waits in the queue for as long as a requeue does, however small it is.
"""

import itertools
import math
from collections.abc import Callable

from slurmft.config.ranks import node_count
from slurmft.control import events as ev
from slurmft.control.hosts.placement import Allocation, arrange
from slurmft.launcher.refill import Refill
from slurmft.launcher.shrink import fit, relaunched, smaller_layouts
from slurmft.simulation.hosts import Fleet
from slurmft.simulation.timings import Timings

CONTROLLER_START_SECONDS = 1.0
CLEAN_UP_SECONDS = 1.0


class Supervisor:
    """Owns the Slurm job: its allocation, its steps, its time limit, extra jobs and bad hosts."""

    def __init__(self, fleet: Fleet, on_ended: Callable[[], None]) -> None:
        self._fleet = fleet
        self._cluster, self._controller = fleet.cluster, fleet.controller
        self._clock = fleet.cluster.clock
        self._config = config = fleet.cluster.config
        self._layouts = [config, *smaller_layouts(config, not config.assume.parameters)]
        self._excluded: dict[str, tuple[str, float]] = {}  # each host's reason, and until when
        self._steps: dict[str, list[str]] = {}  # the hosts in each host's Slurm step
        self._stops: list[ev.StopRequested] = []
        self._refill = Refill()
        self._held: set[str] = set()  # the hosts that any of the run's jobs has
        self._leaving: dict[str, ev.HostsLeaving] = {}
        self._outlook: ev.HostsExpected | None = None
        self._top_up_at: float | None = None
        self.extra_jobs: dict[str, list[str]] = {}  # the hosts of each that runs
        self.submitted = 0
        self.refuses_until = 0.0  # Until then, sbatch fails.
        self.on_hosts_due: Callable[[float], None] = lambda at: None  # when they will be warm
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
        config, now = self._config, self._clock.now
        hosts = self._allocate(node_count(config) + config.cluster.spares)
        self.allocation = Allocation(
            domains=arrange(hosts, config.cluster, {}),
            excluded={host: reason for host, (reason, _) in self._excluded.items()},
            hosts_per_srun=math.ceil(len(hosts) / config.slurm.max_steps),
            min_hosts=node_count(self._layouts[-1]) if self._layouts[1:] else 0,
            can_give_back=True,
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
        cluster = self._cluster
        cluster.fitted, self.allocation = fit(self._layouts, self.allocation)
        allocation, usable = self.allocation, self.allocation.usable()
        cluster.timings = self.adjust(Timings.of(self._config, cluster.fitted))
        self.launches, self.in_job, self._stops, self._steps = self.launches + 1, True, [], {}
        self._controller.launch(allocation)
        self._start_agents(usable)
        extra = {host for hosts in self.extra_jobs.values() for host in hosts}
        self._refill.on_launch(self._config, [*usable, *(extra - allocation.excluded.keys())])
        self._brief()

    def add_spares(self, count: int, by_hand: bool = True) -> None:
        """Submits an extra job."""
        now, config = self._clock.now, self._config
        if now < self.refuses_until:
            self._refill.on_failed(now)
            return
        self.submitted += 1
        self._refill.on_queued(job_id := str(self.submitted), count, own=not by_hand)
        starts_at = now + config.slurm.requeue_seconds
        self._clock.at(starts_at, self._start_extra_job, job_id, count)
        self.on_hosts_due(starts_at + config.simulate.agent_start_seconds)
        if by_hand:
            self._top_up()

    def end_extra_job(self, job_id: str, notice_seconds: float) -> None:
        """The job reaches its time limit, or is cancelled, after this long."""
        hosts = list(self.extra_jobs[job_id])
        self._leaving[job_id] = leaving = ev.HostsLeaving(job_id, hosts, "its job ends")
        self._clock.after(self._cluster.jitter(), self._tell, self.launches, leaving)
        self._clock.after(notice_seconds, self._kill_extra_job, job_id)
        self._cluster.start_ticking()

    def stop(self, request: ev.StopRequested) -> None:
        self._stops.append(request)
        self._controller.post(request)
        self._cluster.start_ticking()

    def kill_job(self, requeue: bool) -> None:
        """Its extra jobs end with it."""
        self._end_launch()
        self._refill = Refill()
        self._held, self._leaving, self.extra_jobs = set(), {}, {}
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
        config, now, hardware = self._config, self._clock.now, self._cluster.hardware
        match action:
            case ev.Exit():
                self._controller.later(CLEAN_UP_SECONDS, self._on_exit)
            case ev.StartAgents() if self.in_job:
                hardware.finish_repairs(now)
                self._start_agents(action.hosts)
                if len(action.hosts) == 1 and action.hosts[0] in hardware.dead:
                    gone = ev.HostGone(action.hosts[0], "lost its agent")
                    self._clock.after(1, self._tell, self.launches, gone)
            case ev.Cordoned(host=host):
                repaired_at = now + config.assume.repair_hours * 3600
                hardware.take_for_repair(host.id, repaired_at)
                hours = math.inf if host.exclusion == "lasting" else config.slurm.bad_host_hours
                if host.exclusion != "none":
                    self._excluded[host.id] = (host.reason, now + hours * 3600)
            case ev.Readmitted():
                self._excluded.pop(action.host, None)
                if action.is_member and action.host not in hardware.dead:
                    hardware.call_off_repair(action.host)
            case ev.GiveBack():
                self._give_back(action)
            case ev.CheckNetwork():
                self._check_network(False)
        if isinstance(action, ev.Draining | ev.Cordoned | ev.Readmitted | ev.GiveBack):
            self._refill.on_message(action, now)
            self._top_up()

    def _allocate(self, count: int) -> list[str]:
        hardware, now = self._cluster.hardware, self._clock.now
        hardware.finish_repairs(now)
        self._excluded = {host: why for host, why in self._excluded.items() if why[1] > now}
        barred = {*self._held, *self._excluded, *hardware.dead, *self._refill.avoided(now)}
        names = (f"node{number:04}" for number in itertools.count())
        hosts = list(itertools.islice(itertools.filterfalse(barred.__contains__, names), count))
        self._held.update(hosts)
        return hosts

    def _brief(self) -> None:
        """Tells a new controller of the extra jobs."""
        for job_id, hosts in list(self.extra_jobs.items()):
            news = self._leaving.get(job_id) or ev.HostsAllocated(job_id, {h: h for h in hosts})
            self._controller.post(news)
        self._outlook = None
        self._top_up()

    def _top_up(self) -> None:
        refill, now = self._refill, self._clock.now
        if not self.in_job:
            return
        while refill.take_needless_job():
            pass
        while count := refill.hosts_to_ask_for(now):
            self.add_spares(count, by_hand=False)
        if (due_at := refill.due_at(now)) and due_at != self._top_up_at:
            self._top_up_at = due_at
            self._clock.at(due_at, self._top_up)
        if (outlook := refill.outlook(now)) != self._outlook:
            self._outlook = outlook
            self._controller.post(outlook)

    def _start_extra_job(self, job_id: str, count: int) -> None:
        if job_id in self._refill.queued_jobs:
            self.extra_jobs[job_id] = hosts = self._allocate(count)
            self._refill.on_dequeued(job_id, hosts, self._clock.now)
            self._controller.post(ev.HostsAllocated(job_id, {host: host for host in hosts}))
            self._top_up()

    def _kill_extra_job(self, job_id: str) -> None:
        for host in list(self.extra_jobs.get(job_id, ())):
            self._steps.pop(host, None)
            self._fleet.kill(host, silently=False)
            self._clock.after(1, self._tell, self.launches, ev.HostGone(host, "lost its agent"))

    def _give_back(self, given: ev.GiveBack) -> None:
        self._held.discard(given.host)
        self._steps.pop(given.host, None)
        if given.host in (hosts := self.extra_jobs.get(given.job_id, [])):
            hosts.remove(given.host)
            if not hosts:
                del self.extra_jobs[given.job_id]

    def _end_launch(self) -> None:
        self._controller.die()
        self.in_job = False
        self._fleet.close()

    def _start_agents(self, hosts: list[str]) -> None:
        positions = self.allocation.positions
        hosts = sorted(hosts, key=lambda host: positions.get(host, len(positions)))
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
            self._brief()
            self._cluster.start_ticking()

    def _on_exit(self) -> None:
        record = self._controller.record
        self._controller.summarise()
        if record.state == "recovering":
            self._end_launch()
            self.allocation = relaunched(self.allocation, record)
            self.launch()
            return
        self.kill_job(requeue=record.state == "requeued")
        if record.state == "requeued":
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
