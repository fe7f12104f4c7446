"""A run as a new Slurm job. submitit writes and submits the script; `slurmft run` does the rest."""

import io
import re
import secrets
import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr
from pathlib import Path

import msgspec
import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from slurmft.config import Config
from slurmft.config.ranks import node_count
from slurmft.config.render import to_toml
from slurmft.errors import InputError
from slurmft.history.jobs import COMMENT_PREFIX, JobEntry, read_entry, write_entry
from slurmft.history.rundir import RunDir
from slurmft.launcher.bad_hosts import BadHosts
from slurmft.launcher.prepare import check, prepare
from slurmft.launcher.resume import carry_over, lines_file
from slurmft.report.locate import find
from slurmft.report.status import UNFINISHED_STATES, read_status
from slurmft.system import files, scheduler

_GPU_OPTIONS = {"gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"}
_MEMORY_OPTIONS = {"mem", "mem-per-cpu", "mem-per-gpu"}


class _Executor(submitit.SlurmExecutor):
    """Submits one shell command, without submitit's runner, pickle or signal handlers."""

    command = ""

    @property
    def _submitit_command_str(self) -> str:
        return self.command

    @classmethod
    def affinity(cls) -> int:
        # Skip submitit's check for Slurm: a dry run needs none, and `submit` reports its lack.
        return 1

    def script(self) -> str:
        return self._make_submission_file_text(self.command, "")

    def submit_script(self) -> str:
        return self._submit_command(self.command).job_id


def dry_run(config: Config, script: Sequence[str]) -> str:
    if RunDir(config.run.dir).exists():
        config, _ = carry_over(config, script)
    check(config, script)
    return _executor(config, script, RunDir(config.run.dir).jobs / "CONFIG.toml").script()


def submit(config: Config, script: Sequence[str], from_step: int | None = None) -> str:
    """Returns the job's id."""
    config, lines = carry_over(config, script, from_step)
    run = RunDir(config.run.dir)
    config_file = run.jobs / f"config-{secrets.token_hex(4)}.toml"
    executor = _executor(config, script, config_file)
    if run.exists() or files.exists(run.submitted_file):
        status = read_status(find(str(run.path)))
        if status["state"] in UNFINISHED_STATES:
            raise InputError(f"{run.path} is in use: it is {status['state']}: {status['reason']}")
    prepare(config, script, from_step)
    files.make_folder(run.jobs)
    files.replace_file(config_file, to_toml(config).encode())
    if lines is not None:
        files.replace_file(lines_file(config_file), msgspec.json.encode(lines))
    try:
        with redirect_stderr(io.StringIO()):  # submitit prints what it then raises
            job_id = executor.submit_script()
    except FileNotFoundError:
        raise InputError("sbatch is not on the PATH: use `slurmft run` on one machine") from None
    except (FailedJobError, FailedSubmissionError) as error:
        raise InputError(f"Slurm refused the job: {error}") from None
    files.replace_file(run.submitted_file, job_id.encode())
    entry = read_entry(job_id)
    if entry is None or entry.run_dir != str(run.path):  # The job may have registered by now.
        write_entry(job_id, JobEntry(run_dir=str(run.path)))
    return job_id


def _executor(config: Config, script: Sequence[str], config_file: Path) -> _Executor:
    slurm, run = config.slurm, RunDir(config.run.dir)
    named = ("partition", "account", "qos", "time", "constraint", "exclude")
    given = {name: getattr(slurm, name) for name in named if getattr(slurm, name)}
    given |= dict(map(_parse_option, slurm.options))
    if "array" in given:
        raise InputError("slurm.options: the tasks of --array would share one run.dir")
    segment = str(given.get("segment", 1))
    if not segment.isdecimal() or int(segment) < 1:
        raise InputError("slurm.options: write --segment as a count of nodes, as --segment=16")
    nodes = node_count(config) + config.cluster.spares
    options: dict[str, object] = {
        "job-name": run.path.name,
        "nodes": nodes + -nodes % int(segment),  # More spares fill the last segment.
        "ntasks-per-node": 1,
        "exclusive": True,
        "requeue": True,
        "no-kill": True,
        "signal": "B:USR2@0",  # This sends no warning: the run watches its own time limit.
        "comment": f"{COMMENT_PREFIX}{run.path}",
    }
    if "gpu" in str(given.get("gres")):  # `restart` adds it, and another count could contradict it.
        given = {name: value for name, value in given.items() if name not in _GPU_OPTIONS}
    elif not (_GPU_OPTIONS | {"gres"}) & given.keys() and config.train.device != "cpu":
        options["gres"] = f"gpu:{config.cluster.ranks_per_host}"
    if not _MEMORY_OPTIONS & given.keys():
        options["mem"] = 0  # Slurm takes 0 for all of a node's memory.
    options |= given
    if bad := BadHosts(config, real_hosts=True).current():
        known = sorted(bad.keys() & scheduler.nodes().keys())
        if excluded := ",".join(filter(None, [given.get("exclude"), *known])):
            options["exclude"] = excluded
    if any(re.search(r"[\n\r]", str(value)) for value in options.values()) or "%" in str(run.path):
        raise InputError("sbatch cannot take a line break in an option, or a % in run.dir")
    executor = _Executor(run.jobs)
    executor.update_parameters(
        use_srun=False,
        stderr_to_stdout=True,
        **dict.fromkeys(["job_name", "time", "wckey"]),  # not submitit's defaults
        additional_parameters=options,
    )
    command = [sys.executable, "-P", "-m", "slurmft", "run", str(config_file)]
    executor.command = "exec " + shlex.join([*command, "--", *script] if script else command)
    return executor


def _parse_option(text: str) -> tuple[str, str | bool]:
    if not (match := re.fullmatch(r"--([a-z][\w-]*)(?:[= ](.*))?", text.strip(), re.DOTALL)):
        raise InputError(f"slurm.options: write {text!r} in its long form, as --name=value")
    return match[1], True if match[2] is None else match[2]
