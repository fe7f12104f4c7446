"""Slurm's commands, each with a time limit: a busy slurmctld must not hang its caller."""

import os
import re
import subprocess
import time

from slurmft.errors import Error

TIMEOUT_SECONDS = 20.0
TRIES = 4
_FIELD = re.compile(r"(?:^|\s)([A-Z][\w:/]*)=(\S*)")


class SlurmError(Error):
    """A command is missing, failed or did not answer."""

    @property
    def may_pass(self) -> bool:
        return bool(
            re.search("(?i)no answer|unable to contact|timed out|connect|zero bytes", str(self))
        )


def call(*command: str, tries: int = TRIES, timeout_seconds: float = TIMEOUT_SECONDS) -> str:
    """Returns what the command prints."""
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
                env=os.environ | {"SLURM_TIME_FORMAT": "%s"},
            )
        except OSError as error:
            raise SlurmError(f"cannot run {command[0]}: {error.strerror}") from None
        except subprocess.TimeoutExpired:
            problem = f"no answer within {timeout_seconds:g} s"
            continue
        if done.returncode == 0:
            return done.stdout
        problem = (done.stderr or done.stdout).strip() or f"status {done.returncode}"
    raise SlurmError(f"`{' '.join(command)[:120]}` failed: {problem}")


def fields(text: str) -> dict[str, str]:
    """scontrol's KEY=VALUE output. Users' text, such as a path or a comment, comes after the rest.

    All but the job's name, which is on the first line and could pass for any field.
    """
    found: dict[str, str] = {}
    for name, value in _FIELD.findall(re.sub(r"JobName=.*", "", text, count=1)):
        found.setdefault(name, "" if value == "(null)" else value)
    if found.get("JobState") in ("SIGNALING", "RESIZING"):  # flags, which hide that it still runs
        found["JobState"] = "RUNNING"
    if comment := re.search(r"^\s*Comment=(.*?) ?$", text, re.MULTILINE):
        found["Comment"] = comment[1]
    return found


def show_job(
    job_id: str, tries: int = TRIES, timeout_seconds: float = TIMEOUT_SECONDS
) -> dict[str, str] | None:
    """None once Slurm has forgotten the job."""
    for attempt in range(tries):
        time.sleep(attempt)
        try:
            command = ("scontrol", "show", "job", job_id)
            return fields(call(*command, tries=1, timeout_seconds=timeout_seconds))
        except SlurmError as error:
            if "Invalid job id" in str(error):
                return None
            if attempt == tries - 1:
                raise
    return None


def hostnames(host_list: str) -> list[str]:
    return call("scontrol", "show", "hostnames", host_list).split() if host_list else []


def nodes(partition: str = "", constraint: str = "") -> dict[str, bool]:
    """Each node of the partition or the cluster, and whether it is in service.

    A constraint with counts or brackets is beyond this, and is not applied.
    """
    where = f"--partition={partition}" if partition else "--all"
    lines = call("sinfo", "--noheader", "--Node", where, "--format=%N %T %f").splitlines()
    plain = re.fullmatch(r"[\w.&|,-]+", constraint)
    choices = (
        [set(re.split("[&,]", terms)) for terms in constraint.split("|")] if plain else [set()]
    )
    return {
        name: not re.search(r"down|drain|fail|future|inval|\*", state)
        for name, state, features in (line.split(maxsplit=2) for line in lines)
        if any(choice <= set(features.strip().split(",")) for choice in choices)
    }
