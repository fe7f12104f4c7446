"""The steps at which a run's curves may change for a known reason. Pure functions."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from slurmft.report.text import Status, batches, change, shown


class Mark(NamedTuple):
    step: int
    kind: str  # fork, phase, change, skip or nan
    text: str


def marks(status: Status) -> list[dict[str, Any]]:
    return [mark._asdict() for mark in sorted(_marks(status))]


def _marks(status: Status) -> Iterator[Mark]:
    if parent := status["parent"]:
        name = parent["run_dir"].rpartition("/")[2]
        yield Mark(parent["step"], "fork", f"forked from step {parent['step']:,} of {name}")
    for phase in status["phases"]:
        values = ", ".join(f"{key} = {shown(value)}" for key, value in phase["values"].items())
        yield Mark(phase["start_step"], "phase", f"a phase begins: {values}")
    for found in status["changes"]:
        yield Mark(found["step"] + 1, "change", change(found["key"], found["old"], found["new"]))
    skipped = 0
    for first, count in status["skipped_batches"]:
        yield Mark(first - skipped + 1, "skip", f"skipped {batches(first, count)}")
        skipped += count
    # A step with a NaN is never completed, so the metrics have no row of it.
    for incident in status["incidents"]:
        if incident["kind"] == "nan":
            named = re.match(r".*? was not finite in step (\d{1,18})", incident["summary"])
            step = int(named[1]) if named else incident["step"] + 1
            yield Mark(step, "nan", named[0] if named else "a number was not finite")
