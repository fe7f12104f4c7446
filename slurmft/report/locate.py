"""From what a user types to a run directory, a Slurm job or a checkpoint store."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from slurmft.errors import InputError
from slurmft.history.jobs import COMMENT_PREFIX, read_entry
from slurmft.history.rundir import RunDir
from slurmft.system import files, scheduler
from slurmft.system.scheduler import SlurmError

ASK_SECONDS = 3.0
JOB_ID = "[1-9][0-9]*(_[0-9]+)?"


class Target(NamedTuple):
    """A job that is still queued may have no run yet, and one that was refused never has."""

    run: RunDir | None
    job_id: str = ""


def find(name: str) -> Target:
    run = RunDir(Path(name).expanduser())
    submitted = ""
    if files.exists(run.submitted_file):
        submitted = files.read_file(run.submitted_file).decode().strip()
    if run.exists():
        run.info()
        return Target(run, submitted)
    if submitted:
        return Target(None, submitted)
    if not re.fullmatch(JOB_ID, name):  # to scontrol, job 0 is every job
        raise InputError(f"{name} is not a run directory: it has no {run.info_file.name}")
    if entry := read_entry(name):
        path, name = entry.run_dir, entry.id or name
    else:
        job = None
        with suppress(SlurmError):
            job = scheduler.show_job(name, 1, ASK_SECONDS)
        if job is None:
            raise InputError(
                f"{name} is neither a run directory nor a job that Slurm or this account knows of"
            )
        comment, name = job.get("Comment", ""), scheduler.job_id(job)
        path = comment.removeprefix(COMMENT_PREFIX) if comment.startswith(COMMENT_PREFIX) else ""
    return Target(find(path).run if path and RunDir(path).exists() else None, name)


def find_run(name: str) -> RunDir:
    run, job_id = find(name)
    if run is None:
        raise InputError(f"job {job_id} has not started a run, or its directory is gone")
    return run


def checkpoint_uri(run_or_uri: str) -> str:
    if "://" in run_or_uri:
        return run_or_uri
    run = RunDir(Path(run_or_uri).expanduser())
    if not run.exists() and run.path.is_dir():
        return str(run.path)
    if not run.exists() and not re.fullmatch(JOB_ID, run_or_uri):
        raise InputError(f"{run_or_uri} is neither a run directory nor a place with checkpoints")
    run = find_run(run_or_uri)
    return run.checkpoint_uri(run.info().checkpoint_uri)
