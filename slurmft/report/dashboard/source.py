"""What the page shows of one run, as plain data."""

import math
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from slurmft.history.rundir import RunDir
from slurmft.report import logs
from slurmft.report.curves import Curves
from slurmft.report.figures import read_figures
from slurmft.report.locate import find
from slurmft.report.marks import marks
from slurmft.report.text import NO_STEPS, holds_hosts, host_state, time_of
from slurmft.report.timeline import Timeline
from slurmft.system import files

FRESH_SECONDS = 0.5
QUEUE_SECONDS = 10.0  # with no controller, each look is a call to Slurm
LOGS_OF_A_KIND = 2
LATE_LOG_SECONDS = 60.0  # An agent may log a fault's details this long after its incident.
_HOST_FIELDS = ("id", "reason", "error_counts")
_UNSHOWN = ("controller", "changes", "phases", "parent")  # The marks have what is shown of them.
T = TypeVar("T")


class PerRun(Generic[T]):
    """Owns a reader that remembers a run's files, and makes another when they are replaced."""

    def __init__(self, make: Callable[[RunDir], T]) -> None:
        self._make = make
        self._made: tuple[tuple[int, int], T] | None = None

    def of(self, run: RunDir) -> T:
        identity = _identity(run)
        if self._made is None or self._made[0] != identity:
            self._made = identity, self._make(run)
        return self._made[1]


class Source:
    """Owns one run's curves, timeline and cached overview.

    One thread at a time may ask for curves, and one for anything else.
    """

    def __init__(self, name: str, names_path: bool = True) -> None:
        self._name, self._names_path = name, names_path
        self._run, self._job_id = find(name)
        self._curves, self._timeline = PerRun(Curves), PerRun(Timeline)
        self._overview: dict[str, Any] = {}
        self._incidents: list[dict[str, Any]] = []
        self._stale_at = -math.inf

    @property
    def title(self) -> str:
        if self._run is None:
            return f"job {self._job_id}"
        name = self._run.path.name.encode(errors="replace").decode()
        return name + " (simulated)" * self._run.info().simulated

    def overview(self) -> dict[str, Any]:
        if time.monotonic() >= self._stale_at:
            self._overview = self._read_overview()
        return self._overview | {"now": time_of(self._overview)}

    def curves(self, first: int, last: int | None, points: int) -> dict[str, Any]:
        if (run := self._run) is None:
            return {"first": first, "last": 0, "end": 0, "series": {}}
        return self._curves.of(run).between(first, last, points)

    def evidence(self, number: int) -> dict[str, Any] | None:
        """An incident's evidence, and the logs of the ranks and hosts that it names."""
        if number >= len(self._incidents):
            self.overview()
        if self._run is None or not 0 <= number < len(self._incidents):
            return None
        incident, found = self._incidents[number], {}
        generation = self._timeline.of(self._run).generations.get(number, 0)
        for rank in incident["ranks"][:LOGS_OF_A_KIND]:
            path = self._run.rank_log(rank)
            title = f"Rank {rank}, until it was restarted (logs/{path.name})"
            found[title] = logs.end_of_generation(path, generation)
        until = (incident["recovered_at"] or math.inf) + LATE_LOG_SECONDS
        for host in incident["hosts"][:LOGS_OF_A_KIND]:
            path = self._run.agent_log(host)
            if path.parent == self._run.logs:
                found[f"The agent of {host} (logs/{path.name})"] = logs.end_before(path, until)
        shown = [{"title": title, "lines": lines} for title, lines in found.items() if lines]
        return {"evidence": incident["evidence"], "logs": shown}

    def _read_overview(self) -> dict[str, Any]:
        target = find(self._name)
        status, rows = read_figures(target, self._names_path)
        self._run, self._incidents, periods = target.run, status["incidents"], None
        if run := target.run:
            (timeline := self._timeline.of(run)).follow()
            periods = timeline.periods(status["goodput"]["seconds"])
        asks_slurm = status["job_id"] and not status["controller"]
        self._stale_at = time.monotonic() + (QUEUE_SECONDS if asks_slurm else FRESH_SECONDS)
        loss = next((row["loss"] for row in rows[::-1] if row.get("loss") is not None), None)
        return {key: value for key, value in status.items() if key not in _UNSHOWN} | {
            "title": self.title,
            "identity": _identity(run)[0] if run else 0,
            "loss": None if loss is None else f"{loss:.5g}",
            "no_steps": None if status["progress_known"] else NO_STEPS,
            "holds_hosts": holds_hosts(status),
            "hosts": [
                {key: host[key] for key in _HOST_FIELDS} | {"state": host_state(host)}
                for host in status["hosts"]
            ],
            "checkpoints": [c | {"uri": None} for c in status["checkpoints"][-1:]],
            "incidents": [incident | {"evidence": None} for incident in self._incidents],
            "marks": marks(status),
            "periods": periods,
        }


def _identity(run: RunDir) -> tuple[int, int]:
    """Tells a run from the next in its directory, and then from a copy. Zeros until it has begun.

    A run of format 1 has no id, but every run's first entry has the time. A simulation's does not.
    """
    with suppress(FileNotFoundError, IndexError):
        journal = run.journal_file(run.epochs()[0])
        with files.open_file(journal) as file:
            first = file.readline(256)
        if first and run.info().simulated:
            first += b"%d" % files.status_of(run.info_file).st_mtime_ns
        return zlib.crc32(first), files.status_of(journal).st_ino
    return 0, 0
