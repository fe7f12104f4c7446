"""Follows a run's extra jobs, submits more as `launcher.refill` says, and gives bad nodes back.

Nothing here is essential. A Slurm command that fails is logged, and tried again later.
"""

import asyncio
import logging
import math
import threading
import time
from collections import defaultdict
from contextlib import suppress

from msgspec.structs import replace

from slurmft.config import Config
from slurmft.control import events as ev
from slurmft.control.hosts.placement import Allocation, arrange
from slurmft.errors import Error
from slurmft.history.rundir import RunDir
from slurmft.launcher.bad_hosts import BadHosts
from slurmft.launcher.refill import Refill
from slurmft.launcher.slurm import extra_jobs
from slurmft.launcher.slurm.extra_jobs import Listed
from slurmft.launcher.slurm.job import Job
from slurmft.launcher.supervisor import Post
from slurmft.system import scheduler
from slurmft.system.threads import in_thread

# A job that has just been queued is looked for often, and then less and less.
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 1.0, 60.0
RUNNING_POLL_SECONDS = 15.0  # An administrator may move a running job's time limit.
log = logging.getLogger(__name__)


class SlurmPool:
    """Owns the extra jobs of one start of the run's job, through all of its launches."""

    def __init__(self, config: Config, job: Job, bad_hosts: BadHosts) -> None:
        self._config, self._job, self._bad_hosts = config, job, bad_hosts
        self._run = RunDir(config.run.dir)
        self.settings = scheduler.settings()
        self.confinement = extra_jobs.confinement(self.settings)
        if config.cluster.refill and self.confinement:
            log.warning("spares cannot be topped up from other jobs here: %s", self.confinement)
        self._refill = Refill(is_possible=not self.confinement)
        self._running: dict[str, dict[str, str]] = {}  # each job's hosts in use, with their domains
        self._leaving: dict[str, str] = {}  # those of these jobs that end, and why
        self._finished: set[str] = set()  # the jobs that were cancelled, or have no hosts in use
        self._unwanted = defaultdict[str, set[str]](set)  # by job: the hosts still to be given back
        self._outlook: ev.HostsExpected | None = None
        self._news_at, self._drain_at = -math.inf, math.inf
        self._submitting = threading.Lock()
        self._name = self._complaint = ""
        self._is_ending = False

    def begin_launch(self, config: Config, allocation: Allocation, bad_hosts: BadHosts) -> None:
        """The run has its id by now. A person may have changed its keys since the last launch."""
        self._config, self._bad_hosts = config, bad_hosts
        if not self._name and self._job.restarts:  # The last start may have had no time for this.
            extra_jobs.cancel(extra_jobs.name(self._run, self._job.id, self._job.restarts - 1))
        self._name = extra_jobs.name(self._run, self._job.id, self._job.restarts)
        staying = (hosts for job_id, hosts in self._running.items() if job_id not in self._leaving)
        extra = {host for hosts in staying for host in hosts} - allocation.excluded.keys()
        self._refill.on_launch(config, [*allocation.usable(), *extra])
        self._woken, self._looking = asyncio.Event(), asyncio.Lock()  # Each launch has a new loop.
        self._woken.set()

    def close(self) -> None:
        """Ends all the extra jobs."""
        self._cancel(only_queued=False)

    def job_of(self, host: str) -> str:
        """Empty for a host of the run's own job."""
        return next((id for id, hosts in reversed(self._running.items()) if host in hosts), "")

    def news(self) -> list[ev.FromSupervisor]:
        """All that a new controller must be told."""
        return [*map(self._news_of, self._running), self._refill.outlook(time.monotonic())]

    def on_message(self, message: ev.ToSupervisor) -> None:
        self._refill.on_message(message, time.monotonic())
        if isinstance(message, ev.GiveBack):
            self._running.get(message.job_id, {}).pop(message.host, None)
            self._unwanted[message.job_id].add(message.host)
        # An agent's signal may be the end of its job.
        if isinstance(message, ev.GiveBack | ev.FindExtraJobs | ev.Signalled) or (
            self._config.cluster.refill
            and isinstance(message, ev.Cordoned | ev.Draining | ev.Readmitted)
        ):
            self._woken.set()

    def on_ending(self) -> None:
        """Slurm may kill the supervisor before `close`. Running jobs hold shards, so they stay."""
        if not self._is_ending:
            self._is_ending = True
            in_thread(self._cancel, True)

    async def watch(self, post: Post) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), self._pause_seconds())
            self._woken.clear()
            await self.look(post)
            await asyncio.sleep(MIN_POLL_SECONDS / 2)  # Thousands of hosts may wake it at once.

    async def look(self, post: Post) -> None:
        if self.confinement:
            return
        async with self._looking:
            try:
                await self._follow(await in_thread(extra_jobs.find, self._name), post)
                await self._give_back()
                await self._top_up()
            except (Error, OSError, ValueError, KeyError) as error:
                if str(error) != self._complaint:
                    log.warning("no more spares can be had just now: %s", error)
                self._complaint = str(error)
                self._refill.on_failed(time.monotonic())
                self._drain_at = max(self._drain_at, time.time() + 10 * MIN_POLL_SECONDS)
            if (outlook := self._refill.outlook(time.monotonic())) != self._outlook:
                self._outlook = outlook
                post(outlook)

    def _pause_seconds(self) -> float:
        now = time.monotonic()
        longest = RUNNING_POLL_SECONDS if self._running else MAX_POLL_SECONDS
        waits = [longest, self._drain_at - time.time()]
        if self._refill.queued_jobs:
            waits.append(max(MIN_POLL_SECONDS, (now - self._news_at) / 10))
        if not self._is_ending and (due_at := self._refill.due_at(now)) is not None:
            waits.append(due_at - now)
        return max(0.0, min(waits))

    async def _follow(self, listed: dict[str, Listed], post: Post) -> None:
        refill, self._drain_at = self._refill, math.inf
        self._finished &= listed.keys()
        for job_id in set(refill.queued_jobs) - listed.keys():
            refill.on_dequeued(job_id, [], time.monotonic())
        for job_id, found in listed.items():
            if job_id in self._running or job_id in self._finished:
                continue
            if found.state == "RUNNING":
                await self._take(job_id, found)
                if self._running[job_id]:
                    post(self._news_of(job_id))
            elif found.is_queued and job_id not in refill.queued_jobs:
                refill.on_queued(job_id, found.size)
                self._news_at = time.monotonic()
        for job_id in self._running.keys() - self._leaving.keys():
            if reason := self._reason_to_leave(job_id, listed.get(job_id)):
                self._leaving[job_id] = reason
                post(self._news_of(job_id))

    async def _take(self, job_id: str, found: Listed) -> None:
        """A host may have gone bad while the job was queued."""
        hosts = await in_thread(scheduler.hostnames, found.node_list)
        bad = await in_thread(self._bad_hosts.current)
        switches = await in_thread(self._job.switches)
        good = [host for host in hosts if host not in bad and not self.job_of(host)]
        # With no other sign of which hosts fail together, those of one job do.
        switches = {host: switches.get(host, f"job {job_id}") for host in good}
        cluster = replace(self._config.cluster, hosts_per_domain=1)
        self._running[job_id] = arrange(good, cluster, switches)
        self._unwanted[job_id].update(set(hosts) - set(good))
        self._refill.on_dequeued(job_id, good, time.monotonic())

    def _reason_to_leave(self, job_id: str, found: Listed | None) -> str:
        if found is None or found.state != "RUNNING":
            return f"job {job_id} has ended"
        if found.ends_at == math.inf:
            return ""
        margin = min(self._config.slurm.time_margin_seconds, (found.ends_at - found.started_at) / 4)
        if found.ends_at - margin <= time.time():
            return f"job {job_id} is about to reach its time limit"
        self._drain_at = min(self._drain_at, found.ends_at - margin)
        return ""

    def _news_of(self, job_id: str) -> ev.FromSupervisor:
        if reason := self._leaving.get(job_id):
            return ev.HostsLeaving(job_id, list(self._running[job_id]), reason)
        return ev.HostsAllocated(job_id, dict(self._running[job_id]))

    async def _give_back(self) -> None:
        """Each node is tried once. Where Slurm refuses, it stays idle in its job."""
        if self._is_ending or not any(self._unwanted.values()):
            return
        unwanted, self._unwanted = self._unwanted, defaultdict(set)
        try:  # Otherwise a queued job would get the very node that is given back.
            await in_thread(
                extra_jobs.keep_off, self._refill.queued_jobs, self._job, await self._bad()
            )
        except Error as error:
            log.warning("%s", error)
        for job_id, hosts in unwanted.items():
            try:
                if job_id and not self._running.get(job_id):
                    self._running.pop(job_id, None)
                    self._leaving.pop(job_id, None)
                    await self._cancel_one(job_id)
                elif hosts and job_id not in self._leaving:
                    await in_thread(extra_jobs.shrink, job_id or self._job.id, hosts)
            except Error as error:
                log.warning("Slurm did not take back %s: %s", ", ".join(sorted(hosts)), error)

    async def _top_up(self) -> None:
        while job_id := self._refill.take_needless_job():
            await self._cancel_one(job_id)
        while not self._is_ending and (count := self._refill.hosts_to_ask_for(time.monotonic())):
            if job_id := await in_thread(self._submit, count, await self._bad()):
                self._refill.on_queued(job_id, count, own=True)
                self._news_at = time.monotonic()
                log.warning("submitted job %s for more spares (%d)", job_id, count)

    async def _bad(self) -> set[str]:
        """The hosts that an extra job must not be given: the bad ones, and those in use."""
        bad = await in_thread(self._bad_hosts.current)
        held = (host for hosts in self._running.values() for host in hosts)
        return {*bad, *held, *self._refill.avoided(time.monotonic())}

    def _submit(self, count: int, unwanted: set[str]) -> str:
        with self._submitting:
            if self._is_ending:
                return ""
            return extra_jobs.submit(self._run, self._config, self._job, count, unwanted)

    async def _cancel_one(self, job_id: str) -> None:
        self._finished.add(job_id)
        await in_thread(lambda: scheduler.call("scancel", job_id, tries=2, accept="Invalid job"))

    def _cancel(self, only_queued: bool) -> None:
        self._is_ending = True
        if self._name and not self.confinement:
            with self._submitting:  # This waits for an sbatch that is under way.
                extra_jobs.cancel(self._name, only_queued)
