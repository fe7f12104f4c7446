"""What the page shows, as plain data."""

import math
import mmap
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from slurmft.history.rundir import tail
from slurmft.report.curves import Curves
from slurmft.report.figures import read_figures
from slurmft.report.locate import find, find_run
from slurmft.report.text import time_of
from slurmft.report.timeline import Timeline
from slurmft.system import files

FRESH_SECONDS = 0.5
QUEUE_SECONDS = 15.0  # with no controller, each look is a call to Slurm
LOG_LINES, LOG_BYTES, LOGS_OF_A_KIND = 40, 8192, 2
_HOST_FIELDS = ("id", "state", "reason", "error_counts")
_GENERATION_LINE = re.compile(rb"slurmft: generation (\d+), pid \d+\n")


class Source:
    """Owns one run's curves, timeline and cached overview. Only one thread may use it at a time."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._run = find_run(name)
        self.title = self._run.path.name.encode(errors="replace").decode()
        self.title += " (simulated)" * self._run.info().simulated
        self._curves = Curves(self._run)
        self._timeline = Timeline(self._run)
        self._overview: dict[str, Any] = {}
        self._incidents: list[dict[str, Any]] = []
        self._stale_at = -math.inf

    def overview(self) -> dict[str, Any]:
        if time.monotonic() >= self._stale_at:
            status, rows = read_figures(find(self._name))
            self._timeline.follow()
            self._incidents = status["incidents"]
            loss = next((row["loss"] for row in rows[::-1] if row.get("loss") is not None), None)
            self._overview = status | {
                "name": self.title,
                "loss": None if loss is None else f"{loss:.5g}",
                "hosts": [{key: host[key] for key in _HOST_FIELDS} for host in status["hosts"]],
                "checkpoints": [c | {"uri": None} for c in status["checkpoints"][-1:]],
                "incidents": [incident | {"evidence": None} for incident in self._incidents],
                "periods": self._timeline.periods(status["goodput"]["seconds"]),
            }
            asks_slurm = status["job_id"] and not status["controller"]
            self._stale_at = time.monotonic() + (QUEUE_SECONDS if asks_slurm else FRESH_SECONDS)
        return self._overview | {"now": time_of(self._overview)}

    def curves(self, first: int, last: int | None, points: int) -> dict[str, Any]:
        return self._curves.between(first, last, points)

    def evidence(self, number: int) -> dict[str, Any] | None:
        """An incident's evidence, and the ends of its culprits' logs."""
        if number >= len(self._incidents):
            self.overview()
        if not 0 <= number < len(self._incidents):
            return None
        incident, logs = self._incidents[number], []
        generation = self._timeline.generations.get(number, 0)
        for rank in incident["ranks"][:LOGS_OF_A_KIND] or [0]:
            path = self._run.rank_log(rank)
            title = f"logs/{path.name}, to the end of generation {generation}"
            logs.append({"title": title, "text": _generation_tail(path, generation)})
        for host in incident["hosts"][:LOGS_OF_A_KIND]:
            path = self._run.agent_log(host)
            logs.append({"title": f"logs/{path.name}, its end now", "text": tail(path, LOG_LINES)})
        return {"evidence": incident["evidence"], "logs": [log for log in logs if log["text"]]}


def _generation_tail(path: Path, generation: int) -> str:
    """Returns the end of one generation's part of a rank's log, which spans every restart."""
    with (
        suppress(OSError, ValueError),  # missing, or empty
        files.open_file(path) as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as log,
    ):
        start, end = 0, len(log)
        for line in _GENERATION_LINE.finditer(log):
            if int(line[1]) > generation:
                end = line.start()
                break
            start = line.start()
        text = log[max(start, end - LOG_BYTES) : end].decode(errors="replace")
        return "\n".join(text.splitlines()[-LOG_LINES:])
    return ""
