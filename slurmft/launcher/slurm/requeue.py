"""Requeueing with bad hosts excluded, as a user without privileges can.

Slurm changes a job's exclusions only while it is pending, so the requeue must come first, and
that starts to kill this very process. After a node loss, a Slurm with no slurmdbd keeps the change
waiting until the job's processes are gone, and gives it up after five seconds. So this process does
not linger, and each start checks its hosts against the record again.

A requeued job first cleans up: its processes end and the site's epilog runs. If the job's start
time has passed by then, Slurm puts the start off by two minutes. So the start time is set a little
beyond what the last cleanup took.
"""

import logging
import math
import re
import shlex
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping

from msgspec.structs import replace

from slurmft.errors import Error
from slurmft.history.jobs import read_entry
from slurmft.launcher.slurm.job import Job
from slurmft.system import scheduler
from slurmft.system.scheduler import SlurmError

RETRY_SECONDS = 0.1
UPDATE_SECONDS = 2.0
FOLLOW_UP_SECONDS = 600.0
SOON_SECONDS = 4
FIRST_DELAY_SECONDS = 30
PENALTY_SECONDS = 120
_TOTAL = re.compile(r"(?<![^:=])\d+(?=,|$)")  # the count in "16" or "gres/gpu:h100:16"
log = logging.getLogger(__name__)


def exclusion(job: Job, now: dict[str, str], bad: Collection[str], min_hosts: int) -> list[str]:
    """The changes to a job that keep it off `bad`, and ask for no more nodes than are left."""
    entry = job.entry(bad)
    # One name that Slurm does not know would make it refuse the whole list.
    known = {*scheduler.nodes(), *job.hosts, *scheduler.hostnames(now["ExcNodeList"])}
    excluded = sorted({*entry.user_excluded, *bad} & known)
    changes = [f"ExcNodeList={','.join(excluded)}"]
    asked = dict(option.split("=", 1) for option in entry.options)
    wanted = count = int(asked.get("--nodes", len(job.hosts)))
    if candidates := _candidates(now):  # There are none where the site keeps them private.
        left = {host: up for host, up in candidates.items() if host not in excluded}
        blocks = job.switches(["BlockName"])
        sizes = [int(asked["--segment"])] if "--segment" in asked else segments(job.hosts, blocks)
        count = node_count(left, blocks, sizes, min_hosts, wanted)
        if not count:
            whole = f" in segments of {sizes[-1]}" if sizes[-1] > 1 else ""
            raise Error(
                f"cannot requeue: without {', '.join(excluded[:8])}, the job may use {len(left)} "
                f"nodes, and the run needs {min_hosts}{whole}. `slurmft uncordon` frees a host"
            )
    if required := scheduler.hostnames(now["ReqNodeList"]):
        kept = [host for host in required if host not in excluded and candidates.get(host, True)]
        changes.insert(0, f"ReqNodeList={','.join(kept[:count])}")

    def scaled(total: re.Match[str]) -> str:
        return str(math.ceil(int(total[0]) * count / wanted))

    changes.append(f"NumNodes={count}-{count}")
    for name, value in (dict.fromkeys(("NumTasks", "NumCPUs"), str(wanted)) | entry.totals).items():
        if value != "N/A":
            changes.append(f"{name}={_TOTAL.sub(scaled, value)}")
    return changes


def segments(hosts: Collection[str], blocks: Mapping[str, str]) -> list[int]:
    """The sizes that a hidden --segment could have, to have given these hosts. Largest first."""
    common = math.gcd(*Counter(map(blocks.get, hosts)).values()) if blocks else 1
    return [size for size in range(common, 0, -1) if common % size == 0]


def node_count(
    left: Mapping[str, bool], blocks: Mapping[str, str], sizes: list[int], least: int, most: int
) -> int:
    """How many nodes to ask for, in whole segments of the first size that fits. 0 if none does.

    `left` says which nodes are in service. If too few are, the job waits for others to come back.
    """
    for hosts, limit in (([host for host, up in left.items() if up], most), (list(left), 0)):
        in_block = Counter(map(blocks.get, hosts)).values()
        for size in sizes:
            needed = math.ceil(least / size) * size
            if (room := sum(count // size * size for count in in_block)) >= needed:
                return max(needed, min(room, limit // size * size))
    return 0


def _candidates(job: dict[str, str]) -> dict[str, bool]:
    """The nodes that the job could ever get. To ask for more would have Slurm hold it for good."""
    nodes = scheduler.nodes(job["Partition"], job["Features"])
    if name := job.get("Reservation"):
        command = ("scontrol", "show", "reservation", name)
        reservation = scheduler.fields(scheduler.call(*command, accept="not found"))
        if reservation.get("Nodes") and "FLEX" not in reservation["Flags"]:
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
    settings = scheduler.settings()
    timeout_seconds = int(settings["SlurmdTimeout"].split()[0])  # With 0, Slurm never notices.
    deadline = time.monotonic() + (timeout_seconds and 2 * timeout_seconds + 60)
    while time.monotonic() < deadline and (job := running_job()):
        suspects = (host for host in scheduler.hostnames(job["NodeList"]) if host in lost)
        if all(_slurmd_answers(host, int(settings["SlurmdPort"])) for host in suspects):
            return
        time.sleep(max(0.5, timeout_seconds / 60))


def _slurmd_answers(host: str, default_port: int) -> bool:
    address, port = scheduler.address(host)
    try:
        socket.create_connection((address, port or default_port), 1).close()
    except OSError:
        return False
    return True


def start_delay(cleanup_seconds: int | None) -> int:
    """Seconds from a requeue to a start time that will still lie ahead when the cleanup ends."""
    if cleanup_seconds is None:
        return FIRST_DELAY_SECONDS
    seconds = max(0, cleanup_seconds)  # It is the difference of two hosts' clocks.
    return seconds + min(seconds // 2 + SOON_SECONDS, PENALTY_SECONDS)


def requeue(job: Job, changes: list[str], is_pending: bool) -> None:
    """The caller must be ignoring SIGTERM, not handling it: scontrol has to survive it too."""
    entry = read_entry(job.id)
    delay_seconds = start_delay(entry.cleanup_seconds if entry else None)
    if entry:
        job.write(replace(entry, requeued_at=int(time.time())))
    if not is_pending:
        scheduler.call("scontrol", "requeue", job.id)
    deadline = time.monotonic() + UPDATE_SECONDS
    while not (changed := _update(job.id, changes, delay_seconds, UPDATE_SECONDS)):
        if time.monotonic() > deadline:
            log.warning(
                "Slurm has not taken the exclusions yet; the next start will check its hosts"
            )
            break
        time.sleep(RETRY_SECONDS)
    # Where Slurm lets a process outlast its job, this one makes any change that is still to be
    # made, and brings the start forward. Where a cgroup kills it, the start time above stands.
    command = [sys.executable, "-P", "-m", __name__, job.id, *([] if changed else changes)]
    subprocess.run(["sh", "-c", f"{shlex.join(command)} <&- >&- 2>&- &"], start_new_session=True)


def _update(job_id: str, changes: list[str], delay_seconds: int, timeout_seconds: float) -> bool:
    command = ("scontrol", "update", f"JobId={job_id}", *changes, f"StartTime=now+{delay_seconds}")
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
            starts_at = int(job["EligibleTime"]) if job["EligibleTime"].isdecimal() else 0
            if not changes and starts_at <= time.time() + SOON_SECONDS:
                return
            if _update(job_id, changes, SOON_SECONDS, scheduler.TIMEOUT_SECONDS):
                changes = []  # Look once more: an update that timed out may yet undo this one.
        time.sleep(max(0.5, waited / 10))


if __name__ == "__main__":
    _follow_up(sys.argv[1], sys.argv[2:])
