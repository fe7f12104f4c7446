"""Requeueing with bad hosts excluded, as a user without privileges can.

Slurm changes a job's exclusions only while it is pending, so the requeue must come first, and
that starts to kill this very process. After a node loss, a Slurm with no slurmdbd keeps the change
waiting until the job's processes are gone, and gives it up after five seconds. So this process does
not linger, and each start checks its hosts against the record again.
"""

import logging
import re
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Collection

from slurmft.errors import Error
from slurmft.history.jobs import JobEntry, read_entry
from slurmft.system import scheduler
from slurmft.system.scheduler import SlurmError

RETRY_SECONDS = 0.1
UPDATE_SECONDS = 2.0
FOLLOW_UP_SECONDS = 600.0
log = logging.getLogger(__name__)


def exclusion(job_id: str, job: dict[str, str], bad: Collection[str], min_hosts: int) -> list[str]:
    """The changes to a job that keep it off `bad`, and ask for no more nodes than are left."""
    entry = read_entry(job_id) or JobEntry(user_excluded=scheduler.hostnames(job["ExcNodeList"]))
    # One name that Slurm does not know would make it refuse the whole list.
    excluded = sorted({*entry.user_excluded, *bad} & scheduler.nodes().keys())
    left = {host: up for host, up in _candidates(job).items() if host not in excluded}
    if len(left) < min_hosts:
        raise Error(
            f"cannot requeue: without {', '.join(excluded[:8])}, the job may use {len(left)} "
            f"nodes, and the run needs {min_hosts}. `slurmft uncordon` frees a host"
        )
    asked = [o.partition("=")[2] for o in entry.options if o.startswith("--nodes=")]
    wanted = int(asked[0] if asked else job["NumNodes"].partition("-")[0])
    count = max(min_hosts, min(wanted, sum(left.values())))
    changes = [
        f"ExcNodeList={','.join(excluded)}",
        f"NumNodes={count}-{count}",
        f"NumTasks={count}",
    ]
    if required := scheduler.hostnames(job["ReqNodeList"]):
        changes.insert(0, f"ReqNodeList={','.join([h for h in required if left.get(h)][:count])}")
    return changes


def _candidates(job: dict[str, str]) -> dict[str, bool]:
    """The nodes that the job could ever get. To ask for more would have Slurm hold it for good."""
    nodes = scheduler.nodes(job["Partition"], job["Features"])
    if name := job.get("Reservation"):
        reservation = scheduler.fields(scheduler.call("scontrol", "show", "reservation", name))
        if "FLEX" not in reservation["Flags"] and reservation["Nodes"]:
            reserved = set(scheduler.hostnames(reservation["Nodes"]))
            return {host: up for host, up in nodes.items() if host in reserved}
    return nodes


def wait_until_noticed(
    lost: Collection[str], running_job: Callable[[], dict[str, str] | None]
) -> None:
    """Returns once no dead host is part of the job, or the job no longer runs.

    The job could not start again any sooner. But requeued sooner, it misses its start time and is
    put off by two minutes, or Slurm 22.05 holds it for good with the reason BadConstraints.
    """
    if not lost:
        return
    text = scheduler.call("scontrol", "show", "config")
    config = dict(re.findall(r"^(SlurmdPort|SlurmdTimeout) += (\d+)", text, re.MULTILINE))
    timeout_seconds = int(config["SlurmdTimeout"])  # 0: Slurm never notices
    deadline = time.monotonic() + (timeout_seconds and 2 * timeout_seconds + 60)
    while time.monotonic() < deadline and (job := running_job()):
        suspects = (host for host in scheduler.hostnames(job["NodeList"]) if host in lost)
        if all(_slurmd_answers(host, config["SlurmdPort"]) for host in suspects):
            return
        time.sleep(max(0.5, timeout_seconds / 60))


def _slurmd_answers(host: str, default_port: str) -> bool:
    node = scheduler.fields(scheduler.call("scontrol", "show", "node", host))
    try:
        socket.create_connection((node["NodeAddr"], int(node.get("Port", default_port))), 1).close()
    except OSError:
        return False
    return True


def requeue(job_id: str, changes: list[str], is_pending: bool) -> None:
    """The caller must be ignoring SIGTERM, not handling it: scontrol has to survive it too."""
    if not is_pending:
        scheduler.call("scontrol", "requeue", job_id)
    deadline = time.monotonic() + UPDATE_SECONDS
    while not (changed := _update(job_id, changes, UPDATE_SECONDS)) and time.monotonic() < deadline:
        time.sleep(RETRY_SECONDS)
    # Where Slurm lets a process outlast its job, this one sees the changes through.
    command = [sys.executable, "-P", "-m", __name__, job_id, *([] if changed else changes)]
    subprocess.run(["sh", "-c", f"{shlex.join(command)} <&- >&- 2>&- &"], start_new_session=True)
    if not changed:
        log.warning("Slurm has not taken the exclusions yet; the next start will check its hosts")


def _update(job_id: str, changes: list[str], timeout_seconds: float) -> bool:
    """Without a start time, Slurm holds a requeued job for two minutes."""
    command = ("scontrol", "update", f"JobId={job_id}", *changes, "StartTime=now+4")
    try:
        scheduler.call(*command, tries=1, timeout_seconds=timeout_seconds)
    except SlurmError:
        return False
    return True


def _follow_up(job_id: str, changes: list[str]) -> None:
    began_at = time.monotonic()
    while (waited := time.monotonic() - began_at) < FOLLOW_UP_SECONDS:
        job = scheduler.show_job(job_id)
        if job is None or job["JobState"] not in ("COMPLETING", "PENDING"):
            return
        if job["JobState"] == "PENDING":
            put_off = job["EligibleTime"].isdecimal() and int(job["EligibleTime"]) > time.time() + 5
            if not (changes or put_off) or _update(job_id, changes, scheduler.TIMEOUT_SECONDS):
                return
        time.sleep(max(0.5, waited / 10))


if __name__ == "__main__":
    _follow_up(sys.argv[1], sys.argv[2:])
