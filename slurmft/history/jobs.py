"""From a Slurm job id to its run. Without slurmdbd, Slurm forgets a job minutes after its end."""

import os
from pathlib import Path

import msgspec

from slurmft.history.rundir import read_json
from slurmft.system import files

COMMENT_PREFIX = "slurmft:"  # a job's comment leads other users to its run


class JobEntry(msgspec.Struct, kw_only=True):
    version: int = 1
    run_dir: str = ""
    error: str = ""  # why it ended, if its run cannot say
    user_excluded: list[str] = []  # the job's own --exclude, to which bad hosts are added
    options: list[str] = []  # sbatch options that would ask for the same again


def _file(job_id: str) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state, "slurmft", "jobs", f"{job_id}.json")


def read_entry(job_id: str) -> JobEntry | None:
    return read_json(_file(job_id), JobEntry) if files.exists(_file(job_id)) else None


def write_entry(job_id: str, entry: JobEntry) -> None:
    files.make_folder(_file(job_id).parent)
    files.replace_file(_file(job_id), msgspec.json.encode(entry))
