"""What Slurm's signals and clock mean for the run, and what the run asks of Slurm in return."""

import asyncio
import logging
import signal
import threading
import time
from typing import Literal

from slurmft.config import Config
from slurmft.config.ranks import node_count
from slurmft.control.events import StopRequested
from slurmft.errors import Error
from slurmft.history.entries import HostRecord
from slurmft.history.journal import read_record
from slurmft.history.rundir import RunDir
from slurmft.launcher.bad_hosts import BadHosts
from slurmft.launcher.slurm.job import Job
from slurmft.launcher.slurm.requeue import exclusion, requeue, wait_until_noticed
from slurmft.launcher.supervisor import Post
from slurmft.system import scheduler
from slurmft.system.scheduler import SlurmError
from slurmft.system.threads import in_thread

POLL_SECONDS = 60.0  # An administrator may move the time limit, and preemption may be unannounced.
QUICK_SECONDS = 4.0
OUTAGE_SECONDS = 3600.0
CONFIRM_SECONDS = 3.0  # A host that only lost its step or its job is cleared within this time.
Fate = Literal["running", "time limit", "preempted", "requeued", "cancelled"]
_REASONS: dict[Fate, str] = {
    "time limit": "the job reached its time limit",
    "preempted": "the job was preempted",
    "requeued": "Slurm requeued the job",
    "cancelled": "the job was cancelled",
}
log = logging.getLogger(__name__)


def fate(job: dict[str, str] | None, restarts: int) -> Fate:
    """Why the job ends. Slurm sends the same SIGTERM for each cause, and shows COMPLETING."""
    if job is None or job["JobState"] == "CANCELLED":
        return "cancelled"
    if int(job["Restarts"]) > restarts:
        return "requeued"
    if job["Reason"] == "TimeLimit":
        return "time limit"
    if job.get("PreemptTime", "None") != "None":
        return "preempted"
    return "running" if job["JobState"] in ("RUNNING", "CONFIGURING", "SUSPENDED") else "cancelled"


def _grace_end(job: dict[str, str]) -> int:
    """scontrol hides the end of a job that has no time limit. 0 if it cannot be worked out."""
    if job["EndTime"].isdecimal():
        return int(job["EndTime"])
    try:
        command = ("scontrol", "show", "partition", job["Partition"])
        partition = scheduler.fields(
            scheduler.call(*command, tries=1, timeout_seconds=QUICK_SECONDS)
        )
        return int(job["PreemptTime"]) + int(partition["GraceTime"])
    except (SlurmError, KeyError, ValueError):
        return 0


class JobSite:
    """Owns the job's fate: it watches the time limit and signals, and makes the one requeue."""

    def __init__(self, job: Job, config: Config, bad_hosts: BadHosts) -> None:
        self._job = job
        self._config = config
        self._bad_hosts = bad_hosts
        self._requeueing = threading.Lock()
        self._grace_ends_at = 0

    async def watch(self, post: Post) -> None:
        job: dict[str, str] | None = self._job.at_start
        while job and fate(job, self._job.restarts) == "running":
            left = float("inf")
            if job["EndTime"].isdecimal() and job["TimeLimit"] != "UNLIMITED":
                start, end = int(job["StartTime"]), int(job["EndTime"])
                margin = min(self._config.slurm.time_margin_seconds, (end - start) / 4)
                left = end - margin - time.time()
            if left <= 0:
                self._stop("the job is about to reach its time limit", post)
                return
            await asyncio.sleep(min(left, POLL_SECONDS))
            try:
                job = await in_thread(scheduler.show_job, self._job.id, 1, QUICK_SECONDS)
            except SlurmError as error:
                log.warning("%s", error)
        await self.on_signal("SIGTERM", True, post)

    async def on_signal(self, name: str, from_agent: bool, post: Post) -> None:
        if name == "SIGUSR2":
            self._stop("it got SIGUSR2, Slurm's warning", post)
            return
        if name != "SIGTERM":
            if not from_agent:
                post(StopRequested(f"it got {name}"))
            return
        try:
            job = await in_thread(scheduler.show_job, self._job.id, 1, QUICK_SECONDS)
        except SlurmError as error:
            log.warning("%s", error)
            if not from_agent:  # `requeue` asks Slurm again, and leaves a cancelled job alone.
                self._stop("it got SIGTERM", post)
            return
        found = await in_thread(self._fate, job)
        if found != "running":
            self._bad_hosts.stop_blaming()
        if found == "cancelled":
            post(StopRequested(_REASONS[found]))
        elif found != "running":
            self._stop(_REASONS[found], post)
            if job and job["JobState"] != "RUNNING" and self._job.is_batch:
                await self._requeue_in_time()
        elif not from_agent:  # An agent's SIGTERM means only that its node is shutting down.
            self._stop("it got SIGTERM", post)

    async def on_cordoned(self, host: HostRecord) -> None:
        slurm = self._config.slurm
        if not slurm.drain and not slurm.cordon_command:
            return
        if host.reason.startswith(("closed its connection", "lost its agent")):
            await asyncio.sleep(CONFIRM_SECONDS)
        await in_thread(self._tell_site, host.id)

    async def is_reachable(self) -> bool:
        try:
            await in_thread(scheduler.show_job, self._job.id, 1, QUICK_SECONDS)
        except SlurmError:
            return False
        return True

    def requeue(self, min_hosts: int) -> None:
        """Outlasts a restart of slurmctld, since to give up would end the run."""
        deadline = time.monotonic() + OUTAGE_SECONDS
        while True:
            try:
                return self._try_requeue(min(min_hosts, len(self._job.hosts)))
            except SlurmError as error:
                if not error.may_pass or time.monotonic() > deadline:
                    raise
                log.warning("%s; trying again", error)
                time.sleep(QUICK_SECONDS)

    def _fate(self, job: dict[str, str] | None) -> Fate:
        """A preempted job that ends before its grace time is up has been cancelled meanwhile."""
        found = fate(job, self._job.restarts)
        if job and found == "preempted":
            if job["JobState"] == "RUNNING":
                self._grace_ends_at = self._grace_ends_at or _grace_end(job)
            elif job["EndTime"].isdecimal() and int(job["EndTime"]) < self._grace_ends_at:
                return "cancelled"
        return found

    def _try_requeue(self, min_hosts: int) -> None:
        hosts = read_record(RunDir(self._config.run.dir)).hosts.values()
        with self._requeueing:
            wait_until_noticed({h.id for h in hosts if h.state == "cordoned"}, self._if_running)
            job = scheduler.show_job(self._job.id)
            if job is None or (found := self._fate(job)) == "cancelled":
                return
            changes = exclusion(self._job, job, self._bad_hosts.current(), min_hosts)
            requeue(self._job, changes, is_pending=found == "requeued")

    def _if_running(self) -> dict[str, str] | None:
        job = scheduler.show_job(self._job.id)
        return job if fate(job, self._job.restarts) == "running" else None

    async def _requeue_in_time(self) -> None:
        """Requeues at once, since Slurm's SIGKILL may come before the run has saved."""

        def shielded() -> None:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # scontrol inherits this
            plan = read_record(RunDir(self._config.run.dir)).exit_plan
            if not plan or plan[0] in ("requeued", "recovering"):  # A finished run stays so.
                self.requeue(node_count(self._config))

        try:
            await in_thread(shielded)
        except Error as error:
            log.warning("%s", error)

    def _stop(self, reason: str, post: Post) -> None:
        post(StopRequested(reason, "requeued" if self._job.is_batch else "stopped"))

    def _tell_site(self, host: str) -> None:
        slurm, reason = self._config.slurm, self._bad_hosts.current().get(host)
        if reason is None:
            return
        reason = f"slurmft job {self._job.id}: {reason}"[:200]
        try:
            if slurm.drain:
                drain = (f"NodeName={host}", "State=DRAIN", f"Reason={reason}")
                scheduler.call("scontrol", "update", *drain, tries=1)
            if slurm.cordon_command:
                scheduler.call(*slurm.cordon_command, host, reason, tries=1)
        except SlurmError as error:
            log.warning("%s", error)
