"""From readings of GPUs, InfiniBand ports, memory and disks to findings.

Counters hold whatever happened before the job began, so only their growth counts. Only a broken
part drains a host. What merely slows it is a note: the straggler detector measures the cost.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from slurmft.health.findings import Action, Finding

DOWN_READINGS = 2
ERRORS_PER_MINUTE = 100
FLAPS_PER_HOUR = 3
LOW_MEMORY_FRACTION = 0.03
LOW_DISK_BYTES = 1 << 30
LOW_DISK_INODES = 1000
SLACK_GPU_BYTES = 1 << 30
LEAK_FRACTION = 0.25


def size(nbytes: float) -> str:
    return f"{nbytes / 2**30:,.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.1f} MiB"


@dataclass(frozen=True)
class GpuReading:
    """What a GPU does not support reads as healthy. A counter that was not read is left out."""

    uncorrected_errors: int | None = None
    remap_pending: bool = False
    remap_failed: bool = False
    slowdowns: tuple[str, ...] = ()
    links: Mapping[int, bool] = field(default_factory=dict)  # whether each NVLink is up
    errors: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class PortReading:
    state: str
    gigabits: float = 0
    times_downed: int | None = None
    errors: Mapping[str, int] = field(default_factory=dict)

    @property
    def up(self) -> bool:
        return "ACTIVE" in self.state


class Growth:
    """How much a counter has risen since it was last read. One that was reset has not risen."""

    def __init__(self) -> None:
        self._last: int | None = None

    def __call__(self, count: int | None) -> int:
        if count is None:
            return 0
        last, self._last = self._last, count
        return 0 if last is None else max(0, count - last)


class _ErrorRates:
    """Owns the last reading of some error counters, from which their rates are measured."""

    def __init__(self) -> None:
        self._last: tuple[Mapping[str, int], float] = {}, 0.0

    def too_high(self, counts: Mapping[str, int], now: float) -> str:
        """Measured over a minute or more, so that a short interval does not magnify a burst."""
        before, then = self._last
        if before and now - then < 60:
            return ""
        self._last = counts, now
        rates = {
            name: (counts[name] - before[name]) * 60 / (now - then)
            for name in counts
            if name in before
        }
        return ", ".join(
            f"{name}: {rate:,.0f} a minute"
            for name, rate in rates.items()
            if rate > ERRORS_PER_MINUTE
        )


class GpuHealth:
    """Owns one GPU's history: its ECC errors, links that are down, throttling and error rates."""

    def __init__(self, address: str) -> None:
        self._name = f"GPU {address}"
        self._uncorrected = Growth()
        self._ecc_episodes = 0
        self._readings_down: dict[int, int] = {}  # for each link that has been seen up
        self._slowed = 0
        self._rates = _ErrorRates()

    def judge(self, reading: GpuReading, now: float) -> list[Finding]:
        return [
            Finding("gpu", action, f"{self._name} {what}", evidence)
            for action, what, evidence in self._problems(reading, now)
        ]

    def _problems(self, reading: GpuReading, now: float) -> Iterator[tuple[Action, str, str]]:
        if self._uncorrected(reading.uncorrected_errors):
            # The first comes with an Xid that says whether it was contained, and that decides.
            self._ecc_episodes += 1
            yield (
                "drain" if self._ecc_episodes > 1 else "note",
                "has new uncorrectable ECC errors",
                f"{reading.uncorrected_errors} since the driver was loaded",
            )
        if reading.remap_failed:
            yield "drain", "could not remap a bad memory row", "it needs service"
        elif reading.remap_pending:
            yield "note", "has a memory row to remap", "that happens at its next reset"

        for link, up in reading.links.items():
            if up:
                self._readings_down[link] = 0
            elif link in self._readings_down:
                self._readings_down[link] += 1
        if down := [link for link, count in self._readings_down.items() if count >= DOWN_READINGS]:
            yield "drain", "has lost an NVLink", f"links down: {', '.join(map(str, down))}"

        self._slowed = self._slowed + 1 if reading.slowdowns else 0
        if self._slowed > 1:
            yield "note", "is throttled", ", ".join(reading.slowdowns)
        if rates := self._rates.too_high(reading.errors, now):
            yield "note", "is correcting many errors", rates


@dataclass(frozen=True)
class MemoryReading:
    """One GPU's memory. `shared` is whether Linux uses it too, as a NUMA node on GH200 or GB200."""

    total_bytes: int
    unowned_bytes: int  # in use, but neither by a living process nor by Linux for its caches
    dead_bytes: int = 0  # what the driver still lists under processes that have ended
    shared: bool = False


class GpuMemory:
    """Owns one GPU's baseline: the least that it has shown in use with no worker on it."""

    def __init__(self, baseline_bytes: int) -> None:
        self._baseline_bytes = baseline_bytes

    def held_bytes(self, reading: MemoryReading) -> int:
        """What killed workers may still hold."""
        self._baseline_bytes = min(self._baseline_bytes, reading.unowned_bytes)
        excess = reading.unowned_bytes - self._baseline_bytes
        return excess if excess > SLACK_GPU_BYTES else 0

    def give_up(self, reading: MemoryReading) -> Action:
        """Judges memory that was not freed in time.

        Shared memory may count as used long after it is free to take. So there only what is
        listed under a dead process is a leak, and no later restart waits for the rest.
        """
        held = self.held_bytes(reading)
        leaked = min(held, reading.dead_bytes) if reading.shared else held
        self._baseline_bytes += held - leaked
        return "drain" if leaked > LEAK_FRACTION * reading.total_bytes else "note"


class PortHealth:
    """Owns one port's history: its first speed, its lost links and its error rates.

    It is made only for a port that was up at the start, since hosts have ports with no cable.
    """

    def __init__(self, name: str, first: PortReading) -> None:
        self._name = f"port {name}"
        self._gigabits = first.gigabits
        self._readings_down = 0
        self._downed = Growth()
        self._flaps: deque[float] = deque(maxlen=FLAPS_PER_HOUR)
        self._rates = _ErrorRates()

    def judge(self, reading: PortReading, now: float) -> list[Finding]:
        return [
            Finding("infiniband", action, f"{self._name} {what}", evidence)
            for action, what, evidence in self._problems(reading, now)
        ]

    def _problems(self, reading: PortReading, now: float) -> Iterator[tuple[Action, str, str]]:
        self._readings_down = 0 if reading.up else self._readings_down + 1
        if self._readings_down >= DOWN_READINGS:
            yield "drain", "is down", f"its state is {reading.state}"
        if flaps := self._downed(reading.times_downed):
            self._flaps.extend([now] * min(flaps, FLAPS_PER_HOUR))
            if len(self._flaps) == FLAPS_PER_HOUR and now - self._flaps[0] <= 3600:
                yield "drain", "keeps losing its link", f"{FLAPS_PER_HOUR} times within an hour"
            else:
                yield "note", "lost its link", f"link_downed is now {reading.times_downed}"
        if reading.up and 0 < reading.gigabits < self._gigabits:
            yield "note", "has slowed", f"from {self._gigabits:g} to {reading.gigabits:g} Gb/s"
        if rates := self._rates.too_high(reading.errors, now):
            yield "note", "has many errors", rates


def judge_memory(available_bytes: int, total_bytes: int, new_errors: int) -> list[Finding]:
    """Drains a host for ECC errors. A shortage is only noted, as it would follow the job."""
    found = []
    if new_errors:
        summary = "host memory has new uncorrectable ECC errors"
        found.append(Finding("memory", "drain", summary, f"EDAC counted {new_errors} more"))
    if available_bytes < total_bytes * LOW_MEMORY_FRACTION:
        evidence = f"{size(available_bytes)} of {size(total_bytes)} is available"
        found.append(Finding("memory", "note", "host memory is nearly full", evidence))
    return found


def judge_disk(path: str, free_bytes: int, free_inodes: int | None) -> list[Finding]:
    """Notes a nearly full disk. It never drains the host, since every host may share the disk."""
    if free_bytes < LOW_DISK_BYTES:
        evidence = f"{size(free_bytes)} is free"
    elif free_inodes is not None and free_inodes < LOW_DISK_INODES:
        evidence = f"{free_inodes} inodes are free"
    else:
        return []
    return [Finding("disk", "note", f"the disk of {path} is nearly full", evidence)]
