"""Slurm's commands, each with a time limit: a busy slurmctld must not hang its caller."""

import os
import re
import subprocess
import time

from slurmft.errors import Error

TIMEOUT_SECONDS = 20.0
TRIES = 4
PRIVATE = "Access/permission denied"  # The site's PrivateData hides the answer from users.
_FIELD = re.compile(r"(?:^|\s)([A-Z][\w:/]*)=(\S*)")


class SlurmError(Error):
    """A command is missing, failed or did not answer."""

    @property
    def may_pass(self) -> bool:
        return bool(
            re.search("(?i)no answer|unable to contact|timed out|connect|zero bytes", str(self))
        )


def call(
    *command: str,
    tries: int = TRIES,
    timeout_seconds: float = TIMEOUT_SECONDS,
    accept: str = "",
    cwd: str | None = None,
) -> str:
    """Returns what the command prints. A failure that matches `accept` counts as an answer."""
    for attempt in range(tries):
        time.sleep(attempt)
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=timeout_seconds,
                cwd=cwd,
                env=os.environ | {"SLURM_TIME_FORMAT": "%s"},
            )
        except OSError as error:
            raise SlurmError(f"cannot run {command[0]}: {error.strerror}") from None
        except subprocess.TimeoutExpired:
            problem = f"no answer within {timeout_seconds:g} s"
            continue
        problem = (done.stderr or done.stdout).strip() or f"status {done.returncode}"
        if done.returncode == 0 or (accept and re.search(accept, problem)):
            return done.stdout
    raise SlurmError(f"`{' '.join(command)[:120]}` failed: {problem}")


def fields(text: str) -> dict[str, str]:
    """Parses scontrol's KEY=VALUE output.

    The first value of a key wins, because users' text, such as a path or a comment, comes after
    Slurm's own fields. The job's name comes before them, so it is left out.
    """
    found: dict[str, str] = {}
    for name, value in _FIELD.findall(re.sub(r"JobName=.*", "", text, count=1)):
        found.setdefault(name, "" if value == "(null)" else value)
    if found.get("JobState") in ("SIGNALING", "RESIZING"):  # These flags hide that the job runs.
        found["JobState"] = "RUNNING"
    if comment := re.search(r"^\s*Comment=(.*?) ?$", text, re.MULTILINE):
        found["Comment"] = comment[1]
    return found


def show_job(
    job_id: str, tries: int = TRIES, timeout_seconds: float = TIMEOUT_SECONDS
) -> dict[str, str] | None:
    """Returns None once Slurm has forgotten the job."""
    command, gone = ("scontrol", "show", "job", job_id), "Invalid job id|^Job .* not found"
    text = call(*command, tries=tries, timeout_seconds=timeout_seconds, accept=gone)
    jobs = [fields(part) for part in re.split(r"(?m)^(?=JobId=)", text)[1:]]
    # One task of an array has the array's own number, for which Slurm shows every task.
    return min(jobs, key=lambda job: job["JobId"] != job_id, default=None)


def job_id(job: dict[str, str]) -> str:
    """The id that names this job and no other: 123, or 123_4 for a task of an array."""
    task = job.get("ArrayTaskId", "")
    return f"{job['ArrayJobId']}_{task}" if task.isdecimal() else job["JobId"]


def settings() -> dict[str, str]:
    """The cluster's slurm.conf."""
    return dict(re.findall(r"(?m)^(\w+) += (.*)$", call("scontrol", "show", "config")))


def hostnames(host_list: str) -> list[str]:
    return call("scontrol", "show", "hostnames", host_list).split() if host_list else []


def address(host: str) -> tuple[str, int | None]:
    """Where the host's slurmd listens. The port is None if it is the cluster's default."""
    if node := fields(call("scontrol", "show", "node", host, accept=PRIVATE)):
        return node["NodeAddr"], int(node["Port"]) if "Port" in node else None
    # Even with private nodes, Slurm 23.11 and later tell a user this much.
    found = re.search(r" (\S+):(\d+)", call("scontrol", "getaddrs", host, accept="invalid keyword"))
    return (found[1].strip("[]"), int(found[2])) if found else (host, None)


def nodes(partition: str = "", constraint: str = "") -> dict[str, bool]:
    """Each node of the partition or the cluster, and whether it is in service.

    A constraint with counts or brackets is not applied. Where nodes are private, every node of
    the partition counts as fit and in service. Where partitions are private, the result is empty.
    """
    where = f"--partition={partition}" if partition else "--all"
    table = call("sinfo", "--noheader", "--Node", where, "--format=%N %T %f", accept=PRIVATE)
    if not table:
        lines = call("scontrol", "--all", "--oneliner", "show", "partition", accept=PRIVATE)
        return {
            host: True
            for found in map(fields, lines.splitlines())
            if not partition or found.get("PartitionName") in partition.split(",")
            for host in hostnames(found.get("Nodes", ""))
        }
    plain = re.fullmatch(r"[\w.&|,-]+", constraint)
    choices = (
        [set(re.split("[&,]", terms)) for terms in constraint.split("|")] if plain else [set()]
    )
    return {
        name: not re.search(r"down|drain|fail|future|inval|\*", state)
        for name, state, features in (line.split(maxsplit=2) for line in table.splitlines())
        if any(choice <= set(features.strip().split(",")) for choice in choices)
    }
