"""The Slurm job that this process is in."""

import logging
import os
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import Self

from slurmft.history.jobs import COMMENT_PREFIX, JobEntry, read_entry, write_entry
from slurmft.history.rundir import RunDir
from slurmft.system import scheduler
from slurmft.system.scheduler import SlurmError

_OPTIONS = {
    "partition": "Partition",
    "account": "Account",
    "qos": "QOS",
    "time": "TimeLimit",
    "constraint": "Features",
    "reservation": "Reservation",
}
log = logging.getLogger(__name__)


class Job:
    def __init__(self, id: str) -> None:
        self.id = id
        self._registered = "SLURM_RESTART_COUNT" in os.environ
        self.host = os.environ.get("SLURMD_NODENAME", "")  # none, under salloc on a login node

    @classmethod
    def current(cls) -> Self | None:
        return cls(os.environ["SLURM_JOB_ID"]) if "SLURM_JOB_ID" in os.environ else None

    @cached_property
    def at_start(self) -> dict[str, str]:
        fields = scheduler.show_job(self.id)
        if fields is None:
            raise SlurmError(f"SLURM_JOB_ID is {self.id}, but Slurm knows no such job")
        return fields

    @cached_property
    def hosts(self) -> list[str]:
        return scheduler.hostnames(self.at_start["NodeList"])

    @property
    def restarts(self) -> int:
        return int(self.at_start["Restarts"])

    @property
    def is_batch(self) -> bool:
        return self.at_start["BatchFlag"] != "0" and self.at_start["Requeue"] != "0"

    def other_address(self) -> str:
        """Of another node, to learn which network leads there."""
        other = next((host for host in self.hosts if host != self.host), None)
        if other is None:
            return "127.0.0.1"
        return scheduler.fields(scheduler.call("scontrol", "show", "node", other))["NodeAddr"]

    def switches(self) -> dict[str, str]:
        """Each node's leaf switch or block, where the cluster has a topology."""
        try:
            lines = scheduler.call("scontrol", "show", "topology", tries=1).splitlines()
        except SlurmError:
            return {}
        found: dict[str, str] = {}
        for line in map(scheduler.fields, lines):
            name = line.get("SwitchName") or line.get("BlockName")
            if name and line.get("Level", "0") == "0":
                found |= dict.fromkeys(scheduler.hostnames(line.get("Nodes", "")), name)
        return found

    def register(self, run: RunDir, bad_hosts: Collection[str]) -> None:
        """Lets the job's id lead to the run."""
        fields, entry = self.at_start, read_entry(self.id) if self.restarts else None
        if entry is None:
            excluded = scheduler.hostnames(fields["ExcNodeList"])
            options = [
                f"--{name}={fields[key]}" for name, key in _OPTIONS.items() if fields.get(key)
            ]
            entry = JobEntry(user_excluded=[host for host in excluded if host not in bad_hosts])
            gres = re.sub("gres[:/]", "", fields.get("TresPerNode", "")) or "none"
            entry.options = [*options, f"--gres={gres}", f"--nodes={len(self.hosts)}"]
            if entry.user_excluded:
                entry.options.append(f"--exclude={','.join(entry.user_excluded)}")
        entry.run_dir, entry.error = str(run.path), ""
        self._write(entry)
        self._registered = True
        if not fields.get("Comment"):
            with suppress(SlurmError):
                comment = f"Comment={COMMENT_PREFIX}{run.path}"
                scheduler.call("scontrol", "update", f"JobId={self.id}", comment, tries=1)

    def register_error(self, error: str) -> None:
        entry = (read_entry(self.id) if self._registered else None) or JobEntry()
        entry.error = error
        self._write(entry)

    def _write(self, entry: JobEntry) -> None:
        try:
            write_entry(self.id, entry)
        except OSError as error:
            log.warning("job %s will be known by its id only while it runs: %s", self.id, error)
