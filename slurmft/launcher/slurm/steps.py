"""Agents as Slurm steps.

One step for all would end with any node's reboot, and one for each node is thousands of srun
processes. So neighbours share a step, and each host's peer is in another.
`control.hosts.placement` chooses the peers. An extra job's hosts get steps inside that job.
"""

import asyncio
import itertools
import logging
import os
import re
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from slurmft.config.schema import Slurm
from slurmft.control.events import HostGone, SlurmStepLost
from slurmft.control.hosts.placement import Allocation
from slurmft.history.rundir import RunDir, tail
from slurmft.launcher.slurm import detach
from slurmft.launcher.slurm.job import Job
from slurmft.launcher.slurm.pool import SlurmPool
from slurmft.launcher.supervisor import Post
from slurmft.system.threads import in_thread

DEPUTIES = 2
DISMISSAL_SECONDS = 3.0
SHORT_LIFE_SECONDS = 60.0
_OPTIONS = [
    "--overlap",
    "--no-kill",
    "--kill-on-bad-exit=0",
    "--wait=0",
    "--ntasks-per-node=1",
    "--cpu-bind=none",
    "--mpi=none",
    "--input=none",
    "--open-mode=append",
]
# srun reads these as its own options. They describe the job's tasks, but an agent is one task that
# must have all that the job holds on its node.
_INHERITED = re.compile(
    r"(SLURM|SRUN)_((CPUS|GPUS|MEM|NTASKS|THREADS|TRES)_PER_\w+|(GPU|MEM|TRES)_BIND\w*|GPUS|GRES"
    r"|NTASKS|NPROCS|EXACT|EXCLUSIVE|HINT|DISTRIBUTION|DIST_PLANESIZE|ARBITRARY_NODELIST)"
)
# These describe the run's own job, and would mislead an srun in an extra one.
_OF_THE_JOB = re.compile(r"SLURM_(JOB|ARRAY_|HET_|STEP|NODE|NNODES|TASKS_PER_NODE|TOPOLOGY_)\w*")
_READ_BY_SCRIPTS = re.compile(r"SLURM_(CPUS|GPUS|MEM)\w*=[^,]*")
log = logging.getLogger(__name__)


def network_options(settings: Mapping[str, str]) -> list[str] | None:
    """srun's options for steps that must reach each other. None if the site allows no such steps.

    On HPE Slingshot each step has a network id (VNI) of its own, and a step of one node has none.
    """
    if "slingshot" not in settings.get("SwitchType", ""):
        return []
    allowed = settings.get("SwitchParameters", "").lower().split(",")
    needed = ("job_vni", "single_node_vni")
    if all({name, f"{name}=all", f"{name}=user"}.intersection(allowed) for name in needed):
        return [f"--network={','.join(needed)}"]
    return None


class SlurmAgents:
    """Owns the srun processes of one launch: those of the agents, and those of the deputies."""

    def __init__(
        self, run: RunDir, slurm: Slurm, allocation: Allocation, job: Job, pool: SlurmPool
    ) -> None:
        network = network_options(pool.settings)
        self._one_step = network is None
        if self._one_step:
            log.warning(
                "Slingshot keeps Slurm steps apart here, so all agents share one step, and one "
                "node's reboot restarts them all. An administrator can allow more steps with "
                "SwitchParameters=job_vni=user,single_node_vni=user"
            )
        self._agent_options = [*(network or []), *([f"--gres={job.gres}"] if job.gres else [])]
        self._run = run
        self._slurm = slurm
        self._allocation = allocation
        self._job, self._pool = job, pool
        self._steps: dict[str, asyncio.Task[None]] = {}  # the step of each host
        self._short_lived: set[str] = set()
        self._deputies: set[str] = set()
        self._retired: set[str] = set()

    def start(self, hosts: list[str], post: Post) -> None:
        size = self._allocation.hosts_per_srun
        if self._one_step:
            size = max(1, len(hosts))
        elif self._short_lived.intersection(hosts):  # Halving finds the node that ends the step.
            size = max(1, (len(hosts) + 1) // 2)
        self._retired.difference_update(hosts)
        positions, by_job = self._allocation.positions, defaultdict(list)
        for host in sorted(hosts, key=lambda host: positions.get(host, len(positions))):
            by_job[self._pool.job_of(host)].append(host)
        for job_id, ordered in by_job.items():
            for index in range(0, len(ordered), size):
                group = ordered[index : index + size]
                step = asyncio.create_task(self._run_agents(group, job_id, post))
                self._steps |= dict.fromkeys(group, step)
        self._appoint_deputies()

    def retire(self, host: str) -> None:
        self._retired.add(host)
        self._deputies.discard(host)
        self._appoint_deputies()

    async def close(self) -> None:
        if steps := {step for host, step in self._steps.items() if host not in self._retired}:
            self._steps = {}
            await asyncio.wait(steps, timeout=DISMISSAL_SECONDS)

    async def _run_agents(self, hosts: list[str], job_id: str, post: Post) -> None:
        slurm, began_at = self._slurm, time.monotonic()
        python = [*slurm.container_prefix, slurm.python or sys.executable]
        options = [*self._agent_options, *slurm.srun_options]
        command = [*options, *python, "-P", "-m", "slurmft.agent", str(self._run.path)]
        status, errors = await self._srun("agent", hosts, job_id, command)
        if job_id and self._steps:  # If the whole job has ended, the controller hears that first.
            await self._pool.look(post)
        left = [host for host in hosts if self._steps.get(host) is asyncio.current_task()]
        if time.monotonic() - began_at < SHORT_LIFE_SECONDS:
            self._short_lived.update(left)
        evidence = f"{errors}\n{tail(self._run.agent_log(hosts[0]))}".strip()
        if len(hosts) > 1 or status is None:
            post(SlurmStepLost(left, evidence))
        elif left:
            post(HostGone(hosts[0], f"lost its agent (srun's status {status})", evidence))

    def _appoint_deputies(self) -> None:
        """Deputies are far apart, and outside any container, since they must call Slurm."""
        if len(self._deputies) == DEPUTIES:
            return
        unfit = {*self._retired, self._allocation.batch_host}
        others = [host for host in self._steps if host not in unfit]
        # An extra job may end sooner, so its hosts serve only if the run's own are too few.
        own = [host for host in others if not self._pool.job_of(host)]
        others = own if len(own) >= DEPUTIES else [*own[:1], *reversed(others)]
        for host in itertools.chain(others[:1], reversed(others)):
            if len(self._deputies) < DEPUTIES and host not in self._deputies:
                self._deputies.add(host)
                module = ["-P", "-m", "slurmft.launcher.slurm.deputy", str(self._run.path)]
                command = ["--gres=none", sys.executable, *module, self._job.id]
                self._srun("deputy", [host], self._pool.job_of(host), command)

    def _srun(
        self, name: str, hosts: Sequence[str], job_id: str, command: Sequence[str]
    ) -> "asyncio.Future[tuple[int | None, str]]":
        """Gives srun's status, or None if srun itself was killed, and what it printed."""
        output = f"{str(self._run.logs).replace('%', '%%')}/{name}-%N.log"
        count = len(hosts)
        where = [f"--nodes={count}", f"--ntasks={count}", f"--nodelist={','.join(hosts)}"]
        env = {key: value for key, value in os.environ.items() if not _INHERITED.fullmatch(key)}
        if job_id:
            where.append(f"--jobid={job_id}")
            env = {key: value for key, value in env.items() if not _OF_THE_JOB.fullmatch(key)}
        hidden = (f"{key}={value}" for key, value in os.environ.items() if key not in env)
        export = ",".join(["--export=ALL", *filter(_READ_BY_SCRIPTS.fullmatch, hidden)])
        srun = ["srun", f"--job-name={name}", f"--output={output}", export, *where, *_OPTIONS]
        return in_thread(_run_detached, [*srun, *command], env)


def _run_detached(command: list[str], env: dict[str, str]) -> tuple[int | None, str]:
    with subprocess.Popen(
        [sys.executable, "-IS", detach.__file__, *command],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        env=env,
        start_new_session=True,
    ) as parent:
        assert parent.stdout
        parent.wait()
        output = parent.stdout.read()
    errors, _, status = output.rstrip().rpartition("\n ")
    return int(status) if status.isdecimal() else None, errors.strip()[-2000:]
