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
    "prefer": "Prefer",
    "reservation": "Reservation",
    "licenses": "Licenses",
    "network": "Network",
    "switches": "Switches",
}
_GPU = re.compile(r"gres[:/](gpu(?::(?!\d+(?:,|$))[^:=,]+)?)(?=[:=,]|$)")  # with its type, if any
log = logging.getLogger(__name__)


class Job:
    """Owns what Slurm said of the job when this process first asked, and the job's index entry."""

    def __init__(self, number: str) -> None:
        self._number = number
        self._registered = "SLURM_RESTART_COUNT" in os.environ
        self.host = os.environ.get("SLURMD_NODENAME", "")  # It is empty under salloc.

    @classmethod
    def current(cls) -> Self | None:
        return cls(os.environ["SLURM_JOB_ID"]) if "SLURM_JOB_ID" in os.environ else None

    @cached_property
    def at_start(self) -> dict[str, str]:
        fields = scheduler.show_job(self._number)
        if fields is None:
            raise SlurmError(f"SLURM_JOB_ID is {self._number}, but Slurm knows no such job")
        return fields

    @property
    def id(self) -> str:
        """A task of an array is 123_4: a command given its bare number may act on every task."""
        # The variable may also be inherited from the job that submitted this one.
        in_array = "SLURM_ARRAY_JOB_ID" in os.environ
        return scheduler.job_id(self.at_start) if in_array else self._number

    @cached_property
    def hosts(self) -> list[str]:
        return scheduler.hostnames(self.at_start["NodeList"])

    @property
    def restarts(self) -> int:
        return int(self.at_start["Restarts"])

    @property
    def is_batch(self) -> bool:
        return self.at_start["BatchFlag"] != "0" and self.at_start["Requeue"] != "0"

    @property
    def has_gpus(self) -> bool:
        """Whether the job asked for GPUs in any of Slurm's ways, or got them with whole nodes."""
        resources = (value for name, value in self.at_start.items() if "tres" in name.lower())
        return any(re.search(r"\bgpu\b(?!(:[\w.-]+)?[:=]0\b)", value) for value in resources)

    @cached_property
    def gres(self) -> str:
        """What the job holds on each node, as a value for --gres. It is empty if there is none.

        GPUs that were asked for by job, socket or task are counted on the node that has fewest.
        """
        items = list(filter(None, self._asked("Node").split(",")))
        if gpu := _GPU.search(self._asked("Job", "Socket", "Task")):
            command = ("scontrol", "--details", "show", "job", self.id)
            text = scheduler.call(*command, accept=scheduler.PRIVATE)
            held = re.findall(r"(?m)^ +Nodes=.* GRES=(\S*)", text)
            counts = [sum(map(int, re.findall(r"\bgpu[^(,]*:(\d+)\(", line))) for line in held]
            if count := min(counts, default=0):
                items = [*(item for item in items if not _GPU.match(item)), f"{gpu[1]}:{count}"]
        return re.sub("gres[:/]", "", ",".join(items))

    def segment(self) -> int:
        """The job's --segment, or 0. Slurm 24.11 shows it only if the script has it."""
        if size := self.at_start.get("SegmentSize"):
            return int(size)
        with suppress(SlurmError):  # A job from salloc has no script.
            script = scheduler.call("scontrol", "write", "batch_script", self._number, "-", tries=1)
            if sizes := re.findall(r"(?m)^#SBATCH\b[^#\n]*--segment[= ](\d+)", script):
                return int(sizes[-1])
        return 0

    def other_address(self) -> str:
        """The address of another node, from which this host learns which network leads there.

        A job of one node gives its own, at which an extra job's nodes can reach it.
        """
        return scheduler.address(next((h for h in self.hosts if h != self.host), self.host))[0]

    def switches(self, kinds: Collection[str] = ("SwitchName", "BlockName")) -> dict[str, str]:
        """Each node's leaf switch or block, where the cluster has a topology."""
        try:
            lines = scheduler.call("scontrol", "show", "topology", tries=1).splitlines()
        except SlurmError:
            return {}
        found: dict[str, str] = {}
        for line in map(scheduler.fields, lines):
            name = next((line[kind] for kind in kinds if kind in line), None)
            if name and line.get("Level", "0") == "0":
                found |= dict.fromkeys(scheduler.hostnames(line.get("Nodes", "")), name)
        return found

    def entry(self, bad_hosts: Collection[str]) -> JobEntry:
        """What the job asked for before any requeue changed it."""
        return read_entry(self.id) or self._describe(bad_hosts)

    def register(self, run: RunDir, bad_hosts: Collection[str]) -> None:
        """Records where the run is, so that commands can find it by the job's id."""
        entry = self.entry(bad_hosts) if self.restarts else self._describe(bad_hosts)
        entry.run_dir, entry.error = str(run.path), ""
        if entry.requeued_at:  # Slurm sets a requeued job's SubmitTime when its cleanup ends.
            entry.cleanup_seconds = int(self.at_start["SubmitTime"]) - entry.requeued_at
            entry.requeued_at = 0
        self.write(entry)
        self._registered = True
        if not self.at_start.get("Comment"):
            with suppress(SlurmError):
                comment = f"Comment={COMMENT_PREFIX}{run.path}"
                scheduler.call("scontrol", "update", f"JobId={self.id}", comment, tries=1)

    def register_error(self, error: str) -> None:
        entry = (read_entry(self._number) if self._registered else None) or JobEntry()
        entry.error = error
        self.write(entry)

    def write(self, entry: JobEntry) -> None:
        try:
            entry.id = self.id
            for name in {entry.id, self._number}:
                write_entry(name, entry)
        except (OSError, SlurmError) as error:
            log.warning(
                "job %s will be known by its id only while it runs: %s", self._number, error
            )

    def _asked(self, *units: str) -> str:
        return ",".join(self.at_start.get(f"TresPer{unit}", "") for unit in units)

    def _describe(self, bad_hosts: Collection[str]) -> JobEntry:
        fields = self.at_start
        excluded = [h for h in scheduler.hostnames(fields["ExcNodeList"]) if h not in bad_hosts]
        options = {name: fields.get(key) for name, key in _OPTIONS.items()} | {
            "gres": self.gres or "none",
            "nodes": len(self.hosts),
            "segment": self.segment(),
            "exclude": ",".join(excluded),
        }
        # NumCPUs shows what the job was given. On whole nodes, that is more than it asked for.
        tasks, per_task = (
            int(fields[key].replace("N/A", "1")) for key in ("NumTasks", "CPUs/Task")
        )
        cpus = max(tasks * per_task, int(fields["MinCPUsNode"]) * len(self.hosts))
        totals = {key: fields[key] for key in ("NumTasks", "TresPerJob") if key in fields}
        return JobEntry(
            user_excluded=excluded,
            options=[f"--{name}={value}" for name, value in options.items() if value],
            totals=totals | {"NumCPUs": str(cpus)},
        )
