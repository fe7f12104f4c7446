"""Following the metrics files from a saved position, a bounded batch at a time."""

import json
import logging
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from slurmft.history.branches import branches, lines_from
from slurmft.history.metrics import FINGERPRINT
from slurmft.history.rundir import RunDir
from slurmft.report.export.watch import Watch

log = logging.getLogger(__name__)


class Cursor(Struct, frozen=True):
    generation: int = -1  # with `follows`, it names a metrics file
    follows: int = 0
    offset: int = 0
    step: int = 0  # where the history ends, as far as it has been read
    rows: int = 0  # read so far, in all files


class Row(NamedTuple):
    number: int  # unlike a step, it never comes twice
    step: int
    time: float
    scalars: dict[str, float]


class Batch(NamedTuple):
    undone_after: int | None  # before these rows, the run went back to this step
    rows: list[Row]
    cursor: Cursor


def batches(watch: Watch, cursor: Cursor, closing_seconds: float = 1.0) -> Iterator[Batch]:
    """Ends when the launch has ended and all is read, or when time is nearly up."""
    for _ in watch.rounds():
        for batch in read(watch.run, cursor):
            yield batch
            cursor = batch.cursor
            if batch.rows and watch.seconds_left() < closing_seconds:
                return  # the next launch goes on with a long backlog


def read(run: RunDir, cursor: Cursor) -> Iterator[Batch]:
    # Listed first: a file has all its rows by the time that the next one exists.
    for name, generation, follows, _ in branches(run):
        if (generation, follows) < (cursor.generation, cursor.follows):
            continue
        if (generation, follows) > (cursor.generation, cursor.follows):
            undone_after = follows if follows < cursor.step else None
            cursor = Cursor(generation, follows, 0, follows, cursor.rows)
            yield Batch(undone_after, [], cursor)
        while lines := lines_from(run.metrics / name, cursor.offset):
            rows = _parse(lines, cursor.rows, name)
            offset = cursor.offset + sum(map(len, lines))
            step = rows[-1].step if rows else cursor.step
            cursor = Cursor(generation, follows, offset, step, cursor.rows + len(rows))
            yield Batch(None, rows, cursor)


def _parse(lines: list[bytes], first_number: int, where: str) -> list[Row]:
    rows: list[Row] = []
    for line in lines:
        try:
            values = json.loads(line)
            step, at = int(values.pop("step")), float(values.pop("time"))
        except (ValueError, KeyError, TypeError, AttributeError):
            continue
        values.pop(FINGERPRINT, None)  # It is a name, and makes no curve.
        scalars = {name: value for name, value in values.items() if isinstance(value, int | float)}
        rows.append(Row(first_number + len(rows), step, at, scalars))
    if len(rows) < len(lines):
        log.warning("%d damaged lines of %s are not exported", len(lines) - len(rows), where)
    return rows
