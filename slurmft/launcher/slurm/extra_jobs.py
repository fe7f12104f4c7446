"""The small Slurm jobs that bring more hosts to a live run.

An extra job only holds its nodes. The run's supervisor starts agents in it with `srun --jobid`, and
they read the run's secret from its directory, as all agents do. The job's script is this module,
which ends when the run's own job has.

All the extra jobs of one start of a run have the same name. So whoever outlives the run can find
and cancel them, even one whose id was never heard.
"""

import itertools
import logging
import math
import os
import re
import shlex
import sys
import tempfile
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from slurmft.config import Config
from slurmft.errors import Error
from slurmft.history.lease import holder
from slurmft.history.rundir import RunDir
from slurmft.launcher.slurm.job import Job
from slurmft.launcher.slurm.site import fate
from slurmft.system import files, scheduler
from slurmft.system.scheduler import SlurmError

LOOK_SECONDS = 2.0
ASK_EVERY_LOOKS = 30
ABANDONED_SECONDS = 3600.0  # with no supervisor, in a job that goes on
# These options give the size, the schedule or the identity of the run's own job.
_NOT_INHERITED = re.compile(
    r"--(nodes|ntasks.*|cpus-per.*|mincpus|gpus.*|time.*|exclude|node(list|file)|segment|switches"
    r"|job-name|output|error|input|chdir|array|begin|deadline|dependency|hold|wait|signal|mail-.*"
    r"|(no-)?requeue|mem|mem-per.*)([= ].*)?",
    re.DOTALL,
)
_EXCLUSIVE = {"NO": "--exclusive", "USER": "--exclusive=user", "MCS": "--exclusive=mcs"}
log = logging.getLogger(__name__)


class Listed(NamedTuple):
    state: str
    size: int  # in nodes
    node_list: str
    started_at: float
    ends_at: float

    @property
    def is_queued(self) -> bool:
        return self.state in ("PENDING", "CONFIGURING")


def name(run: RunDir, job_id: str, restarts: int) -> str:
    return f"spares-{job_id}.{restarts}-{run.id()[:8]}"


def confinement(settings: Mapping[str, str]) -> str:
    """Why another job's nodes could not train with this job's, or "" if they can."""
    if "slingshot" in (switch := settings.get("SwitchType", "")):
        return "each job has its own Slingshot network id"
    if "imex" in switch or "block" in settings.get("TopologyPlugin", ""):
        return "Slurm keeps each job inside its own blocks, such as NVLink domains"
    return ""


def options(own: Mapping[str, str], asked: Collection[str], count: int, now: float) -> list[str]:
    """sbatch's options for `count` more nodes like the job's that scontrol shows as `own`."""
    chosen = [re.sub(r"^(--[\w-]+) ", r"\1=", option.strip()) for option in asked]
    chosen = [option for option in dict.fromkeys(chosen) if not _NOT_INHERITED.fullmatch(option)]
    chosen += [f"--nodes={count}", "--ntasks-per-node=1", "--no-kill", "--no-requeue"]
    if exclusive := _EXCLUSIVE.get(own.get("OverSubscribe", "")):
        chosen.append(exclusive)
    if exclusive != "--exclusive":
        chosen.append(f"--cpus-per-task={max(1, int(own['NumCPUs']) // int(own['NumNodes']))}")
    if per_gpu := re.search(r"gpu[:=](\d+)", own.get("MemPerTres", "")):
        chosen.append(f"--mem-per-gpu={per_gpu[1]}")
    elif per_cpu := own.get("MinMemoryCPU"):
        chosen.append(f"--mem-per-cpu={per_cpu}")
    elif per_node := own.get("MinMemoryNode"):
        chosen.append(f"--mem={per_node}")
    # It asks for no more time than the run's job has left, so that it fits into more gaps.
    if own["TimeLimit"] == "UNLIMITED" or not own["EndTime"].isdecimal():
        return [*chosen, "--time=UNLIMITED"]
    seconds = int(own["EndTime"]) - max(now, int(own["StartTime"]))
    return [*chosen, f"--time={max(1, math.ceil(seconds / 60))}"]


def submit(run: RunDir, config: Config, job: Job, count: int, unwanted: Collection[str]) -> str:
    """Returns the new job's id. It is tried once: sbatch may have succeeded and not said so."""
    own = scheduler.show_job(job.id, tries=1)
    if own is None or fate(own, job.restarts) != "running":
        raise SlurmError(f"job {job.id} is ending")
    asked = [*config.slurm.options, *job.entry(unwanted).options]
    script = [sys.executable, "-P", "-m", __name__, str(run.path), job.id, str(job.restarts)]
    files.make_folder(run.jobs)
    answer = scheduler.call(
        "sbatch",
        "--parsable",
        *options(own, asked, count, time.time()),
        f"--exclude={_exclusions(job, own, unwanted)}",
        f"--job-name={name(run, job.id, job.restarts)}",
        f"--output={str(run.jobs).replace('%', '%%')}/spares-%j.out",
        f"--wrap=exec {shlex.join(script)}",
        tries=1,
    )
    if not (found := re.search(r"(?m)^(\d+)(;\S+)?$", answer)):
        raise SlurmError(f"sbatch named no job: {answer.strip()[:200]}")
    return found[1]


def keep_off(queued: Collection[str], job: Job, unwanted: Collection[str]) -> None:
    """Has jobs that are still queued avoid the hosts that have gone bad since."""
    if queued and (own := scheduler.show_job(job.id, tries=1)):
        change = f"ExcNodeList={_exclusions(job, own, unwanted)}"
        for job_id in queued:
            with suppress(SlurmError):  # It has started meanwhile.
                scheduler.call("scontrol", "update", f"JobId={job_id}", change, tries=1)


def _exclusions(job: Job, own: Mapping[str, str], unwanted: Collection[str]) -> str:
    """A job that shares its nodes could be given the run's own, so those are excluded too."""
    # One name that Slurm does not know would make it refuse the whole list.
    known = scheduler.nodes().keys() & unwanted if unwanted else set()
    return ",".join([own["NodeList"], *sorted({*job.entry(unwanted).user_excluded, *known})])


def find(job_name: str) -> dict[str, Listed]:
    """The extra jobs that are queued, running or completing."""
    columns, states = "--format=%A|%T|%D|%N|%S|%e", "--states=PD,CF,R,S,CG"
    command = ("squeue", "--noheader", "--all", states, columns, *_named(job_name))
    found = {}
    for line in scheduler.call(*command, tries=1).splitlines():
        if line.count("|") == 5:  # A site's wrapper may print more.
            job_id, state, count, nodes, *times = line.strip().split("|")
            start, end = (float(at) if at.isdecimal() else math.inf for at in times)
            state = "RUNNING" if state in ("SIGNALING", "RESIZING") else state
            found[job_id] = Listed(state, int(count), nodes, start, end)
    return found


def cancel(job_name: str, only_queued: bool = False) -> None:
    """Never raises. A job that is missed here ends by itself, as soon as it runs."""
    try:
        scheduler.call("scancel", *_named(job_name), *["--state=PENDING"] * only_queued, tries=2)
    except SlurmError as error:
        log.warning("cannot cancel the jobs named %s: %s", job_name, error)


def _named(job_name: str) -> list[str]:
    return [f"--user={os.getuid()}", f"--name={job_name}"]


def shrink(job_id: str, unwanted: Collection[str]) -> None:
    """Takes nodes out of a running job. Slurm keeps the one that runs the job's script."""
    job = scheduler.show_job(job_id, tries=1)
    if job is None or job["JobState"] != "RUNNING":
        return
    hosts = scheduler.hostnames(job["NodeList"])
    kept = [host for host in hosts if host not in unwanted or host == job.get("BatchHost")]
    if kept and kept != hosts:
        with tempfile.TemporaryDirectory() as folder:  # scontrol leaves two scripts where it runs.
            change = f"NodeList={','.join(kept)}"
            scheduler.call("scontrol", "update", f"JobId={job_id}", change, tries=1, cwd=folder)


def hold(run: RunDir, job_id: str, restarts: int) -> None:
    """Returns when the run has no more use for this job. Slurm is asked only now and then."""
    last, silent_seconds = None, 0.0
    for look in itertools.count():
        current = last
        with suppress(Error, OSError), files.no_retry():
            current = holder(run)
        silent_seconds = silent_seconds + LOOK_SECONDS if current == last else 0.0
        last = current
        if silent_seconds > ABANDONED_SECONDS:
            return
        if LOOK_SECONDS < silent_seconds < 30 or look % ASK_EVERY_LOOKS == 0:
            with suppress(SlurmError):
                job = scheduler.show_job(job_id, tries=1)
                if _is_over(job, restarts, is_supervised=silent_seconds <= LOOK_SECONDS):
                    return
        time.sleep(LOOK_SECONDS)


def _is_over(job: dict[str, str] | None, restarts: int, is_supervised: bool) -> bool:
    if job is None:
        return True
    if job["JobState"] == "RUNNING":  # A job that was preempted runs on for its grace time.
        return int(job["Restarts"]) > restarts
    # After its job's end, a supervisor may still be saving what these hosts hold.
    return fate(job, restarts) != "running" and not is_supervised


if __name__ == "__main__":
    logging.basicConfig(format="slurmft: %(message)s")
    directory, own_id, starts = RunDir(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    hold(directory, own_id, starts)
    print(f"slurmft: job {own_id} has no more use for these nodes")
    cancel(os.environ["SLURM_JOB_NAME"], only_queued=True)
