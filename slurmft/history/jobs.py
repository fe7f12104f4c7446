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
    id: str = ""  # 123_4 for a task of an array, which also has an entry under its own number
    totals: dict[str, str] = {}  # job-wide counts, which a requeue scales with its nodes
    requeued_at: int = 0  # when the requeue that is under way began
    cleanup_seconds: int | None = None  # how long Slurm took to clean up after the last requeue


def state_folder() -> Path:
    """Where slurmft keeps what belongs to the user, and not to one run."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "slurmft")


def _file(job_id: str) -> Path:
    return state_folder() / "jobs" / f"{job_id}.json"


def read_entry(job_id: str) -> JobEntry | None:
    entry = read_json(_file(job_id), JobEntry) if files.exists(_file(job_id)) else None
    if entry and not entry.id:  # Older entries say "none" also for a job that asked with --gpus.
        entry.options = [option for option in entry.options if option != "--gres=none"]
    return entry


def write_entry(job_id: str, entry: JobEntry) -> None:
    files.make_folder(_file(job_id).parent, parents=True)
    files.replace_file(_file(job_id), msgspec.json.encode(entry))
