"""InfiniBand ports, memory and disks, as the kernel shows them."""

import os
import re
import tempfile
import time
from pathlib import Path

from slurmft.agent.probes.base import Probe
from slurmft.health.findings import Finding
from slurmft.health.hardware import Growth, PortHealth, PortReading, judge_disk, judge_memory, size

SYS = Path("/sys")
PROC = Path("/proc")

# These count faults of the link. Discards and waits are congestion, which is no host's fault.
_PORT_ERRORS = (
    "symbol_error",
    "port_rcv_errors",
    "link_error_recovery",
    "local_link_integrity_errors",
)


def _number(file: Path) -> int | None:
    """Drivers leave out what they lack, or fail the read, or write "N/A". Cgroups write "max"."""
    try:
        return int(file.read_text())
    except (OSError, ValueError):
        return None


class InfiniBand(Probe):
    """Owns one health detector for each port that was up at the first poll."""

    name = "infiniband"

    def __init__(self, every_seconds: float) -> None:
        self.every_seconds = every_seconds
        self._ports: dict[Path, PortHealth] | None = None

    def poll(self) -> list[Finding]:
        if self._ports is None:
            every = {port: _read_port(port) for port in SYS.glob("class/infiniband/*/ports/*")}
            self._ports = {
                port: PortHealth(f"{port.parts[-3]}:{port.name}", first)
                for port, first in sorted(every.items())
                if first.up
            }
            self.seen = f"{len(self._ports)} of {len(every)} ports are up" if every else "no ports"
        return [
            finding
            for port, health in self._ports.items()
            for finding in health.judge(_read_port(port), time.monotonic())
        ]


def _read_port(port: Path) -> PortReading:
    try:
        state = (port / "state").read_text().split()[-1]  # "4: ACTIVE"
    except FileNotFoundError:
        return PortReading("GONE")
    try:
        gigabits = float((port / "rate").read_text().split()[0])  # "400 Gb/sec (4X NDR)"
    except OSError:  # A port that is down may have none.
        gigabits = 0
    counts = {name: _number(port / "counters" / name) for name in _PORT_ERRORS}
    errors = {name: count for name, count in counts.items() if count is not None}
    return PortReading(state, gigabits, _number(port / "counters" / "link_downed"), errors)


def _meminfo_bytes(name: str) -> int:
    return int(dict(re.findall(r"(\w+): +(\d+)", (PROC / "meminfo").read_text()))[name]) << 10


def memory_limit_bytes() -> int:
    """The host's memory, or less if a cgroup says so. Slurm's limit is on one of our ancestors."""
    limits: list[int | None] = [_meminfo_bytes("MemTotal")]
    for line in (PROC / "self" / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):  # version 2, version 1
            root, group = SYS / "fs" / "cgroup" / controllers, Path(path.lstrip("/"))
            file = "memory.limit_in_bytes" if controllers else "memory.max"
            limits += [_number(root / each / file) for each in (group, *group.parents)]
    return min(limit for limit in limits if limit)


class Memory(Probe):
    """Owns the last count of uncorrectable errors of each memory controller."""

    name = "memory"

    def __init__(self, every_seconds: float) -> None:
        self.every_seconds = every_seconds
        self._uncorrected: dict[Path, Growth] = {}

    def poll(self) -> list[Finding]:
        new_errors = sum(
            self._uncorrected.setdefault(file, Growth())(_number(file))
            for file in SYS.glob("devices/system/edac/mc/mc*/ue_count")
        )
        available, total = _meminfo_bytes("MemAvailable"), _meminfo_bytes("MemTotal")
        self.seen = f"{size(available)} of {size(total)} is available"
        return judge_memory(available, total, new_errors)


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


class Disks(Probe):
    """Checks free space in the run directory and in the temporary one, where compilers cache."""

    name = "disk"

    def __init__(self, run_dir_path: str | os.PathLike[str], every_seconds: float) -> None:
        self.every_seconds = every_seconds
        self._run_dir = Path(run_dir_path).absolute()

    def poll(self) -> list[Finding]:
        found, seen = [], []
        for path in dict.fromkeys([nearest_existing(self._run_dir), Path(tempfile.gettempdir())]):
            disk = os.statvfs(path)
            free_bytes = disk.f_bavail * disk.f_frsize
            seen.append(f"{size(free_bytes)} is free in {path}")
            if disk.f_blocks:  # Some file systems count no blocks, and more count no inodes.
                found += judge_disk(str(path), free_bytes, disk.f_favail if disk.f_files else None)
        self.seen = ", ".join(seen)
        return found
