"""Runs a plan here: on this machine, or across the Slurm allocation that this process is in."""

import asyncio
import dataclasses
import functools
import math
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress

from slurmft.config import Config
from slurmft.config.ranks import node_count
from slurmft.control.hosts.placement import Allocation, arrange, in_segments
from slurmft.errors import Error, InputError, StoreError
from slurmft.history import drills
from slurmft.history.journal import read_record
from slurmft.history.known_runs import remember
from slurmft.history.lease import Lease
from slurmft.history.record import RunRecord
from slurmft.history.requests import Inbox, Restart
from slurmft.history.rundir import RunDir
from slurmft.launcher import replan, warm_start
from slurmft.launcher.bad_hosts import BadHosts
from slurmft.launcher.device import settle_device
from slurmft.launcher.echo import echoing
from slurmft.launcher.local import LocalAgents, Terminal, local_hosts
from slurmft.launcher.prepare import Plan, prepare
from slurmft.launcher.resume import carry_over
from slurmft.launcher.shrink import fit, relaunched, smaller_layouts
from slurmft.launcher.slurm.job import Job
from slurmft.launcher.slurm.pool import SlurmPool
from slurmft.launcher.slurm.site import JobSite
from slurmft.launcher.slurm.steps import SlurmAgents, network_options
from slurmft.launcher.supervisor import Agents, Site, Supervisor, give_up
from slurmft.report.console import Console
from slurmft.system import files
from slurmft.system.network import own_ip
from slurmft.system.output import relayed_output

STORE_RETRY_SECONDS = 10.0


def run_here(
    config: Config, script: Sequence[str], job: Job | None, rollback: Restart | None = None
) -> RunRecord:
    """Returns when the run has ended, or has been requeued."""
    with relayed_output() as stdout:
        try:
            return _run_here(config, script, job, rollback, stdout)
        except Error:
            raise
        except OSError as error:
            raise Error(f"the launch could not go on: {error}") from error


def _run_here(
    config: Config, script: Sequence[str], job: Job | None, rollback: Restart | None, stdout: int
) -> RunRecord:
    inbox, requeued_job = Inbox(RunDir(config.run.dir)), job.id if job and job.restarts else ""
    waiting = inbox.restarts(job.id) if job else {}
    steps = [asked.from_step for asked in (*waiting.values(), rollback) if asked]
    from_step = next((step for step in reversed(steps) if step is not None), None)
    config, lines = carry_over(config, script, from_step, requeued_job)
    planner = functools.partial(_plan, script=script, job=job)
    plan = replan.with_requests(config, script, waiting, planner)
    plan = plan or planner(config, from_step, waits=bool(requeued_job))
    asked = (*plan.asked, *(rollback.values if rollback else ()))
    plan = dataclasses.replace(plan, lines=lines, asked=asked)
    config, (hosts, spread) = plan.config, _hosts(plan.config, job)
    bad_hosts = BadHosts(config, real_hosts=spread)
    site = JobSite(job, config, bad_hosts) if job else Terminal()
    pool = SlurmPool(config, job, bad_hosts) if job and spread else None
    console, lease = Console(), Lease(plan.run)
    console.say(f"run directory: {plan.run.path}")
    try:
        remember(plan.run)
        inbox.clear(job.id if job else "")
        if rollback and rollback.from_step is not None:
            inbox.post(Restart(rollback.from_step, rollback.skips))
        if job:
            job.register(plan.run, bad_hosts.current())
        allocation = _allocate(plan, hosts, job, spread, bad_hosts.current())
        with echoing(plan.run.rank_log(0), stdout) if plan.script else nullcontext():
            record = _launch(plan, allocation, lease, job, site, bad_hosts, pool)
            # The launch asked to be started again, with fewer or more replicas, or other keys.
            while record.state == "recovering":
                with replan.renewing(lease):
                    changed = replan.with_requests(config, script, inbox.restarts(), planner)
                if changed:
                    plan, config, (hosts, spread) = (
                        changed,
                        changed.config,
                        _hosts(changed.config, job),
                    )
                    bad_hosts = BadHosts(config, real_hosts=spread)
                    site = JobSite(job, config, bad_hosts) if job else Terminal()
                    allocation = _allocate(plan, hosts, job, spread, {})
                allocation = relaunched(allocation, record)
                if not spread:  # On one machine, the keys say how many hosts there are.
                    allocation.domains = arrange(hosts, config.cluster, {})
                lease.advance()
                plan = dataclasses.replace(plan, is_relaunch=True)
                record = _launch(plan, allocation, lease, job, site, bad_hosts, pool)
        if record.state == "completed":
            warm_start.release(plan.run)
        console.summarise(record, plan.run)
    finally:
        if pool:
            pool.close()
        lease.release()
    if isinstance(site, JobSite) and record.state == "requeued":
        try:
            site.requeue(allocation.min_hosts or node_count(config))
        except Error as error:
            give_up(plan.run, f"{record.reason}, and {error}")
            raise
    return record


def _hosts(config: Config, job: Job | None) -> tuple[list[str], bool]:
    """The launch's hosts, and whether they are the job's nodes rather than one machine."""
    if job and (len(job.hosts) > 1 or node_count(config) == 1):
        return job.hosts, True
    return local_hosts(config), False


def _plan(
    config: Config,
    from_step: int | None,
    *,
    script: Sequence[str],
    job: Job | None,
    waits: bool = False,
) -> Plan:
    config = settle_device(config, job)
    hosts, spread = _hosts(config, job)
    if spread:
        _check_fit(config, len(hosts), not script)
    return (_prepare_again if waits else prepare)(config, script, from_step)


def _prepare_again(config: Config, script: Sequence[str], from_step: int | None) -> Plan:
    """Prepares a requeued launch. It waits for a failing store, and alerts the owner on failure."""
    deadline = time.monotonic() + config.health.start_seconds
    while True:
        try:
            return prepare(config, script, from_step)
        except Error as error:
            if isinstance(error, StoreError) and time.monotonic() < deadline:
                Console().say(f"waiting for the store: {error}")
                time.sleep(STORE_RETRY_SECONDS)
                continue
            with suppress(Error, OSError):
                if (run := RunDir(config.run.dir)).exists():
                    give_up(run, str(error))
            raise


def _check_fit(config: Config, nodes: int, builtin: bool) -> None:
    per_host, tp = config.cluster.ranks_per_host, config.parallel.tp
    if all(node_count(c) > nodes for c in (config, *smaller_layouts(config, builtin))):
        raise InputError(
            f"the job has {nodes} nodes, but {config.parallel.world_size:,} ranks at "
            f"cluster.ranks_per_host = {per_host} need {node_count(config):,}: ask for more nodes, "
            "or lower parallel.dp"
        )
    if builtin and per_host % tp and config.train.device != "cpu":
        raise InputError(
            f"parallel.tp = {tp} does not divide cluster.ranks_per_host = {per_host}, so tensor "
            "groups would span hosts"
        )


def _allocate(
    plan: Plan, hosts: list[str], job: Job | None, spread: bool, bad: dict[str, str]
) -> Allocation:
    config, needed = plan.config, node_count(plan.config)
    smaller = [node_count(c) for c in smaller_layouts(config, not plan.script)]
    allocation = Allocation(
        domains=arrange(hosts, config.cluster, {}), excluded=bad, min_hosts=min(smaller, default=0)
    )
    if job:
        allocation.job_id, allocation.requeued = job.id, job.restarts > 0
        allocation.can_requeue = job.is_batch
    if job and spread:
        # The batch host comes last, to be a spare: it has the controller to run.
        allocation.domains = arrange(hosts, config.cluster, job.switches(), last=job.host)
        if (size := job.segment()) > 1 and (blocks := job.switches(["BlockName"])):
            allocation.hosts_per_segment = size
            allocation.blocks = {host: blocks.get(host, "") for host in hosts}
            allocation.domains = in_segments(allocation.domains, allocation.blocks, job.host)
        allocation.hosts_per_srun = math.ceil(len(hosts) / config.slurm.max_steps)
        allocation.batch_host = job.host
        unwanted = [host for host in hosts if host in bad]
        if job.is_batch and (job.host in bad or 2 * len(unwanted) > max(0, len(hosts) - needed)):
            allocation.requeue_reason = f"it was given {', '.join(unwanted[:8])}, known to be bad"
    return allocation


def _launch(
    plan: Plan,
    allocation: Allocation,
    lease: Lease,
    job: Job | None,
    site: Site,
    bad: BadHosts,
    pool: SlurmPool | None,
) -> RunRecord:
    run, config = plan.run, plan.config
    fitted, allocation = fit([config, *smaller_layouts(config, not plan.script)], allocation)
    usable = allocation.usable()
    agents: Agents = LocalAgents(run)
    ip = "127.0.0.1"
    if job and pool:
        allocation.can_give_back = not pool.confinement
        allocation.can_return = network_options(pool.settings) is not None
        agents = SlurmAgents(run, config.slurm, allocation, job, pool)
        ip = own_ip(config.cluster.interface, job.other_address())
    files.when_writable(lambda: plan.write(fitted, allocation, ip))
    worth_starting = not allocation.requeue_reason and node_count(fitted) <= len(usable)
    if pool:
        pool.begin_launch(config, allocation, bad)
    supervisor = Supervisor(run, lease, agents, site, bad, ip, pool)
    asyncio.run(supervisor.run("launch", usable if worth_starting else []))
    return read_record(run)


def raise_if_failed(record: RunRecord, config: Config) -> None:
    if record.state not in ("completed", "stopped", "requeued"):
        incident = record.incidents[-1] if record.incidents else None
        relevant = incident and incident.evidence and incident.summary in record.reason
        evidence = f"\n\n{incident.evidence}\n" if incident and relevant else ""
        raise Error(f"{record.reason}{evidence}\nlogs are in {config.run.dir}/logs")
    if record.state == "completed" and (missed := drills.unfired(RunDir(config.run.dir))):
        cause = (
            f"this launch did not train that step, and the run ended at step {record.step:,}"
            if record.has_trained
            else "drills fire in the steps of a slurmft.Worker, and the script had none"
        )
        raise Error(f"the run completed, but the fire drill {missed[0]} never fired: {cause}")
