"""python -m slurmft.launcher.slurm.deputy RUN_DIR JOB: stands by in case the batch host dies.

Slurm would leave such a job running for ever, with no script. A deputy that sees the lease expire
takes it, and runs a controller that has the agents save what they hold. Then it requeues the job.

A deputy also outlives a supervisor that is killed, so it cancels the extra jobs that are queued.
"""

import asyncio
import logging
import signal
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection
from urllib.parse import urlsplit

from slurmft.config import Config
from slurmft.config.ranks import node_count
from slurmft.control.hosts.placement import Allocation
from slurmft.errors import Error
from slurmft.history.journal import read_record
from slurmft.history.lease import TERM_SECONDS, Holder, Lease, holder
from slurmft.history.record import LIVE_STATES
from slurmft.history.rundir import RunDir, read_json
from slurmft.launcher.bad_hosts import BadHosts
from slurmft.launcher.local import LocalAgents
from slurmft.launcher.slurm import extra_jobs
from slurmft.launcher.slurm.job import Job
from slurmft.launcher.slurm.site import JobSite, fate
from slurmft.launcher.supervisor import Supervisor, give_up
from slurmft.system import files, scheduler
from slurmft.system.network import own_ip

POLL_SECONDS = 1.0
log = logging.getLogger(__name__)


def wait_for_lease(run: RunDir, job: Job, extra_name: str) -> Lease | None:
    """Returns None once the launch that this deputy serves is over. SIGTERM must be blocked."""
    # Silence is counted in looks at the lease, so that this host's own stalls do not add to it.
    secret, last, silent_seconds = run.launch().secret, None, 0.0
    while True:
        signalled = signal.sigtimedwait([signal.SIGTERM], POLL_SECONDS)
        try:
            if signalled and fate(scheduler.show_job(job.id, tries=1), job.restarts) != "running":
                extra_jobs.cancel(extra_name, only_queued=True)
            with files.no_retry():
                current, epoch = holder(run), max(run.epochs(), default=0)
                if run.launch().secret != secret:
                    return None
            if current is None:  # The file is damaged. A live holder soon writes it again.
                continue
            if current.released and current.epoch == epoch:
                return None
            silent_seconds = silent_seconds + POLL_SECONDS if (current, epoch) == last else 0.0
            last = (current, epoch)
            if silent_seconds >= TERM_SECONDS and _is_lost(current, silent_seconds):
                # Slurm's answer shows that it is not this host that has been cut off.
                if fate(scheduler.show_job(job.id, tries=1), job.restarts) != "running":
                    return None
                if holder(run) == current:
                    return Lease(run, expired_epoch=epoch)
        except OSError:  # The holder may be in the same outage, and gets a whole term after it.
            last = None
        except Error:
            pass


def _is_lost(controller: Holder, silent_seconds: float) -> bool:
    """Whether the batch host is down. A stale lease alone may mean only a file system outage."""
    if not controller.url:
        return True
    with closing(HTTPConnection(urlsplit(controller.url).netloc, timeout=2)) as connection:
        try:
            connection.connect()
        except OSError:
            return True
        try:
            connection.request("GET", "/")
            connection.getresponse()
        except OSError:  # The host is up, and its controller may be waiting for the file system.
            return silent_seconds > files.MAX_OUTAGE_SECONDS
    return False


def rescue(run: RunDir, job: Job, lease: Lease, extra_name: str) -> None:
    """The extra jobs that run hold shards, and perhaps this deputy. They end after the run's."""
    extra_jobs.cancel(extra_name, only_queued=True)
    launch = run.launch()
    config = Config.load(launch.config_file)
    bad_hosts = BadHosts(config, real_hosts=True)
    site = JobSite(job, config, bad_hosts)
    try:
        if read_record(run).state in LIVE_STATES:
            ip = own_ip(config.cluster.interface, launch.controller_ip)
            supervisor = Supervisor(run, lease, LocalAgents(run), site, bad_hosts, ip)
            asyncio.run(supervisor.run("rescue", []))
    except Error as error:
        log.warning("could not save: %s", error)
    lease.release()
    allocation = read_json(run.allocation_file, Allocation)
    try:
        if allocation.can_requeue and read_record(run).state in (*LIVE_STATES, "requeued"):
            site.requeue(allocation.min_hosts or node_count(config))
            return
    except Error as error:
        log.warning("%s", error)
        with suppress(Error, OSError):
            give_up(run, f"the batch host was lost, and {error}")
    scheduler.call("scancel", job.id)  # The job has no script left that could end it.


if __name__ == "__main__":
    logging.basicConfig(format="slurmft: %(message)s")
    for number in (signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    directory, own_job = RunDir(sys.argv[1]), Job(sys.argv[2])
    # Read the job now, so that a later requeue shows as a higher restart count.
    extras = extra_jobs.name(directory, own_job.id, own_job.restarts)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # Now it stays pending.
    taken = wait_for_lease(directory, own_job, extras)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    if taken:
        rescue(directory, own_job, taken, extras)
