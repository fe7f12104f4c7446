"""An operator's actions, on a run that is live, waiting in the queue, or over."""

import contextlib
import ipaddress
import math
import os
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from msgspec.structs import replace

from slurmft.config import Config
from slurmft.config.loading import parse_overrides, values_of, with_values
from slurmft.control.hosts.placement import Allocation
from slurmft.errors import Error, InputError
from slurmft.history import requests
from slurmft.history.jobs import read_entry
from slurmft.history.journal import read_record
from slurmft.history.record import LIVE_STATES, check_rollback
from slurmft.history.requests import Inbox
from slurmft.history.rundir import RunDir, read_json
from slurmft.launcher import warm_start
from slurmft.launcher.bad_hosts import BadHosts
from slurmft.launcher.here import raise_if_failed, run_here
from slurmft.launcher.prepare import prepare
from slurmft.launcher.resume import carry_over
from slurmft.launcher.slurm import extra_jobs
from slurmft.launcher.slurm.job import Job
from slurmft.protocol.overrides import Span
from slurmft.report.locate import Target, find, find_run
from slurmft.report.status import UNFINISHED_STATES, read_status
from slurmft.system import scheduler

POLL_SECONDS = 0.1
ANSWER_SECONDS = 120.0
_OPTION_KEYS = [
    f"slurm.{name}" for name in ("partition", "account", "qos", "time", "constraint", "exclude")
]
_SIZE_KEYS = [
    "parallel.tp",
    "parallel.pp",
    "parallel.dp",
    "cluster.ranks_per_host",
    "cluster.spares",
]
MAX_ADDED_HOSTS = 1024


def stop(name: str) -> dict[str, Any]:
    """Returns the status once the run has ended."""
    target = find(name)
    _ask(target, requests.Stop())
    status = _wait(target, lambda status: not status["controller"])
    if status["state"] in UNFINISHED_STATES:  # it is in the queue
        scheduler.call("scancel", status["job_id"])
        status = _wait(find(name), lambda status: status["state"] not in UNFINISHED_STATES)
    return status


def save(name: str) -> str:
    """Returns the URI of a new checkpoint, of a step that ended after this was called."""
    run, asked_of, step = find_run(name), None, 0
    target, began = Target(run), read_record(run)
    while True:
        status, record = read_status(target), read_record(run)
        known = {checkpoint.id for checkpoint in began.checkpoints}
        new = [c for c in record.usable_checkpoints() if c.id not in known and c.id.step > step]
        if asked_of and new:
            return new[-1].uri
        if not status["controller"] or status["state"] not in LIVE_STATES:
            ended = Error if asked_of else InputError
            raise ended(f"{name} is not running: `slurmft ckpt list` shows its checkpoints")
        failing = [i for i in record.incidents if i.kind == "storage" and i.recovered_at is None]
        if asked_of and (failed := next((i for i in failing if not i.outage), None)):
            raise Error(f"{failed.summary}. The run keeps trying")
        # A new controller or generation has not heard of the request.
        if record.resumed and asked_of != (now := (status["controller"], record.generation)):
            if answer := _ask(target, requests.Save()):
                asked_of, step = now, int(answer)
        else:
            time.sleep(POLL_SECONDS)


def restart(
    name: str, from_step: int | None, skips: tuple[Span, ...] = (), overrides: Sequence[str] = ()
) -> str:
    target = find(name)
    if from_step is not None and from_step < 0:
        raise InputError(f"there is no step {from_step}")
    if skips and (from_step is None or any(first < 0 or count < 1 for first, count in skips)):
        raise InputError("--skip needs --from-step, and a count of 1 or more")
    if from_step == 0 and target.run:
        warm_start.check_step_zero(target.run, _saved_config(target.run))
    request = requests.Restart(from_step, skips)
    if overrides:
        request = replace(request, values=_checked_values(find_run(name), overrides, request))
    generation = read_status(target)["generation"]
    if answer := _ask(target, request):
        _wait(target, lambda status: status["generation"] > generation or not status["controller"])
        if request.values and target.run:
            step = read_record(target.run).resume_step
            return f"going on after step {step:,} with the new {', '.join(request.values)}"
        return answer
    if (run := target.run) is None:
        raise InputError(f"job {target.job_id} has not started a run yet")
    status, rollback = read_status(target), request if request != requests.Restart() else None
    if from_step is not None:
        check_rollback(read_record(run), from_step, skips)
    if status["state"] in UNFINISHED_STATES:
        _leave_for_job(run, rollback, status["job_id"])
        where = "its newest checkpoint" if from_step is None else f"step {from_step:,}"
        keys = f", with the new {', '.join(request.values)}" if request.values else ""
        return f"job {status['job_id']} will start from {where}{keys}"
    return _launch_again(run, status["job_id"], rollback)


def _checked_values(
    run: RunDir, overrides: Sequence[str], request: requests.Restart
) -> dict[str, Any]:
    """Refuses what the next launch would, so that a slip does not interrupt the run."""
    if "run.dir" in (named := parse_overrides(overrides)):
        raise InputError("run.dir cannot change: move the directory of a run that has ended")
    given = values_of(Config.load(str(run.config_file), *overrides))
    values, step = {key: given[key] for key in named}, request.from_step
    record, launch = read_record(run), run.launch()
    if step is not None:
        check_rollback(record, step, request.skips)
    elif read_status(Target(run))["controller"]:
        step = record.step
    saved = _saved_config(run)
    with contextlib.chdir(launch.cwd if os.path.isdir(launch.cwd) else "."):
        config, _ = carry_over(with_values(saved, values), launch.script, step)
        prepare(config, launch.script, step)
    return values


def _leave_for_job(run: RunDir, rollback: requests.Restart | None, job_id: str) -> None:
    try:
        if rollback:
            Inbox(run).post(replace(rollback, job_id=job_id))
    except OSError as error:
        raise Error(
            f"job {job_id} will start as it was: cannot write to {run.path}: {error.strerror}"
        ) from None


def set_cordoned(name: str, host: str, cordoned: bool) -> str:
    target = find(name)
    status = read_status(target)
    known = [found["id"] for found in status["hosts"]]
    if status["job_id"] and not status["controller"]:
        known += scheduler.nodes()
    host = next((found for found in known if found.lower() == host.strip().lower()), host)
    if answer := _ask(target, requests.Cordon(host) if cordoned else requests.Uncordon(host)):
        if cordoned:
            _wait(target, lambda status: _is_out(status, host) or not status["controller"])
        return answer
    if host not in known:
        raise InputError(f"{host} is not one of the hosts that the run could use")
    if run := target.run:
        real = bool(read_json(run.allocation_file, Allocation).hosts_per_srun)
        record = BadHosts(_saved_config(run), real)
        if cordoned:
            record.add(host, f"{host} was cordoned by an operator", lasting=True)
        else:
            record.remove(host)
    if status["state"] in UNFINISHED_STATES and (job := scheduler.show_job(status["job_id"])):
        excluded = set(scheduler.hostnames(job["ExcNodeList"])) - {host}
        change = f"ExcNodeList={','.join(sorted(excluded | {host} if cordoned else excluded))}"
        if job["JobState"] == "PENDING" or run is None:
            scheduler.call("scontrol", "update", f"JobId={status['job_id']}", change)
    elif run is None:
        raise InputError(f"job {target.job_id} ended without starting a run")
    return f"{host} {'will not' if cordoned else 'may'} be used when the run next starts"


def add_spares(name: str, count: int) -> str:
    """Submits a job whose nodes join the live run as spares, and returns its id."""
    if not 1 <= count <= MAX_ADDED_HOSTS:
        raise InputError(f"--add takes a count of nodes from 1 to {MAX_ADDED_HOSTS:,}")
    target = find(name)
    status, run = read_status(target), target.run
    if run is None or not status["controller"] or status["state"] not in LIVE_STATES:
        raise InputError(f"{name} is not running: its next job gets cluster.spares of its own")
    allocation = read_json(run.allocation_file, Allocation)
    if not allocation.hosts_per_srun:
        raise InputError(f"{name} runs on one machine, and only a Slurm job can be given spares")
    if not os.access(run.launch_file, os.R_OK):
        raise InputError(f"{name} is another user's run, which your jobs cannot join")
    if ipaddress.ip_address(run.launch().controller_ip).is_loopback:
        raise InputError(f"{name} listens only on its own node: set cluster.interface")
    if why := extra_jobs.confinement(scheduler.settings()):
        raise InputError(f"another job's nodes cannot join this run: {why}")
    config, job = _saved_config(run), Job(allocation.job_id)
    held = [host for host, known in read_record(run).hosts.items() if known.state != "cordoned"]
    unwanted = {*held, *BadHosts(config, real_hosts=True).current()}
    try:
        job_id = extra_jobs.submit(run, config, job, count, unwanted)
    except scheduler.SlurmError as error:
        raise InputError(f"no spares were added: {error}") from None
    # Between two launches there is no controller, and the supervisor finds the job by itself.
    if not _ask(target, requests.AddSpares()) and read_status(target)["state"] not in LIVE_STATES:
        scheduler.call("scancel", job_id)
        raise InputError(f"{name} has ended meanwhile, so job {job_id} was cancelled")
    return job_id


def inject(name: str, fault: str) -> str:
    if answer := _ask(find(name), requests.Inject(fault)):
        return answer
    raise InputError(f"{name} is not running")


def _is_out(status: dict[str, Any], host: str) -> bool:
    return all(found["state"] == "cordoned" for found in status["hosts"] if found["id"] == host)


def _ask(target: Target, request: requests.Request) -> str | None:
    """The controller's answer. None if there is no controller to give one."""
    if target.run is None or not read_status(target)["controller"]:
        return None
    inbox, deadline = Inbox(target.run), time.monotonic() + ANSWER_SECONDS
    if isinstance(request, requests.Restart) and request.values:
        deadline = math.inf  # The run saves first, and each of its phases has a deadline.
    try:
        name = inbox.post(request)
    except OSError as error:
        raise InputError(
            f"cannot write to {target.run.path}: {error.strerror}. SIGINT to `slurmft run` also "
            "saves and stops the run"
        ) from None
    try:
        while True:
            status = read_status(target)
            if answer := inbox.take_answer(name, request):
                if not answer[0]:
                    raise InputError(answer[1])
                return answer[1]
            if not status["controller"]:
                return None
            if time.monotonic() > deadline and status["state"] in LIVE_STATES:
                raise Error(f"the controller gave no answer in {ANSWER_SECONDS:g} s")
            time.sleep(POLL_SECONDS)
    finally:
        inbox.withdraw(name)


def _wait(target: Target, condition: Callable[[dict[str, Any]], bool]) -> dict[str, Any]:
    while not condition(status := read_status(target)):
        # Poll slowly when there is no controller, since each look then asks Slurm.
        time.sleep(POLL_SECONDS if status["controller"] else 1.0)
    return status


def _saved_config(run: RunDir) -> Config:
    """Returns the run's config with run.dir set to where it is now, in case it was moved."""
    config = Config.load(str(run.config_file))
    return replace(config, run=replace(config.run, dir=str(run.path)))


def next_options(
    own: Sequence[str], inherited: Sequence[str], changed: Collection[str]
) -> tuple[str, ...]:
    """The last job's sbatch options, except those that a changed key is to decide."""
    stale = {f"--{key.removeprefix('slurm.')}" for key in _OPTION_KEYS if key in changed}
    if any(key in changed for key in _SIZE_KEYS):
        stale.add("--nodes")
    if "cluster.ranks_per_host" in changed:
        stale.add("--gres")
    given = own if "slurm.options" in changed else ()
    kept = [option for option in (*own, *inherited) if option.partition("=")[0] not in stale]
    return tuple(dict.fromkeys([*(option for option in kept if option not in given), *given]))


def _launch_again(run: RunDir, job_id: str, rollback: requests.Restart | None) -> str:
    """Launches the run as it was last launched: on this machine, or as a job like the last."""
    launch, config = run.launch(), _saved_config(run)
    if not os.path.isdir(launch.cwd):
        raise InputError(
            f"the run was launched from {launch.cwd}, which is gone: use `slurmft run`"
        )
    record = read_record(run)
    changed = {change.key for change in record.changes if change.key in _OPTION_KEYS}
    changed.update(rollback.values if rollback else ())
    if not job_id and not run.allocation_file.exists() and record.parent:
        job_id = record.parent.job_id  # A fork is first launched as its parent last was.
        changed.update(change.key for change in record.changes)
    from_step = rollback.from_step if rollback else None
    with contextlib.chdir(launch.cwd):
        if rollback and rollback.values:
            config, _ = carry_over(with_values(config, rollback.values), launch.script, from_step)
        if not job_id:
            record = run_here(config, launch.script, Job.current(), rollback)
            raise_if_failed(record, config)
            return f"{record.state} at step {record.step:,}"
        from slurmft.launcher.slurm.submit import submit

        entry = read_entry(job_id)
        options = next_options(config.slurm.options, entry.options if entry else [], changed)
        config = replace(config, slurm=replace(config.slurm, options=options))
        _leave_for_job(run, rollback, job_id := submit(config, launch.script, from_step))
        return f"submitted as job\n{job_id}"
