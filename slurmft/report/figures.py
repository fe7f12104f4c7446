"""What `status` and the dashboard show beyond the run's tables: pace, lost time and advice."""

import math
from contextlib import suppress
from typing import Any

from slurmft.history import drills
from slurmft.history.branches import Row, rates, recent_rows
from slurmft.history.lease import holder, seconds_since_renewal
from slurmft.history.record import LIVE_STATES
from slurmft.history.rundir import RunDir
from slurmft.report.advice import advise, lost_time
from slurmft.report.locate import Target
from slurmft.report.status import UNFINISHED_STATES, observe, status
from slurmft.report.subject import Subject
from slurmft.report.text import duration
from slurmft.system import files

RECENT_STEPS = 1000
PACE_STEPS = 100
QUIET_SECONDS = 30.0  # the controller rewrites its summary every few seconds at most


def read_figures(target: Target, names_path: bool = True) -> tuple[dict[str, Any], list[Row]]:
    """All of `status --json`, and the newest rows of metrics.

    Without `names_path`, the commands in its advice say RUN.
    """
    (record, lease), run = observe(target), target.run
    # A frozen controller, or one on a host that has just died, still holds its lease.
    quiet = _unwritten_seconds(run) if run and lease and record.state in LIVE_STATES else 0.0
    if is_quiet := quiet > QUIET_SECONDS:
        record.state = "recovering"
        record.reason = f"the controller has written nothing for {duration(quiet)}"
    subject = Subject.of(run, names_path) if run else Subject()
    found = status(record, lease, subject, is_quiet)
    found["quiet_seconds"] = quiet if is_quiet else None
    found["unfired_drills"] = drills.unfired(run) if run else []
    rows = recent_rows(run, RECENT_STEPS) if run else []
    incidents = found["incidents"]
    found |= _pace(found, rows[-PACE_STEPS:])
    found["lost_time"] = lost_time(incidents)
    found["advice"] = advise(found["goodput"]["seconds"], incidents, record.step, subject.is_script)
    return found, rows


def _unwritten_seconds(run: RunDir) -> float:
    """Measures from the lease's file, whose time comes from the same clock as the others'."""
    written = []
    for path in (run.summary_file, *map(run.journal_file, run.epochs()[-1:])):
        with suppress(FileNotFoundError):
            written.append(files.status_of(path).st_mtime)
    if not written or not (lease := holder(run)):
        return 0.0
    age = seconds_since_renewal(run, lease)
    return files.status_of(run.lease_file).st_mtime + age - max(written)


def _pace(status: dict[str, Any], rows: list[Row]) -> dict[str, float | None]:
    """Takes medians, since the first step after a restart and steps with a validation are slow."""
    timed = [row for row in rows if row.get("step_time_ms") is not None]
    each = [rates(row) | {"step_seconds": row["step_time_ms"] / 1e3} for row in timed]
    pace = {}
    for name in ("step_seconds", "tokens_per_second", "utilization"):
        values = sorted(value for row in each if math.isfinite(value := row.get(name, math.nan)))
        pace[name] = values[len(values) // 2] if values else None
    pace["eta_seconds"] = None
    goodput, total = status["goodput"], status["total_steps"]
    going = status["state"] in UNFINISHED_STATES and not status["quiet_seconds"]
    if going and total and pace["step_seconds"] and (useful := goodput["seconds"]["useful"]) > 0:
        # The rest of the run is taken to lose time as it has so far, but for its start-up.
        stretch = (goodput["wall_seconds"] - goodput["seconds"]["startup"]) / useful
        pace["eta_seconds"] = max(0, total - status["step"]) * pace["step_seconds"] * stretch
    return pace
