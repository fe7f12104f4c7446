"""The metrics files as branches of one history, and the rows of what survives."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from slurmft.history.rundir import MALFORMED, RunDir
from slurmft.system import files

Row = dict[str, Any]
NO_LIMIT = 2**63
READ_BYTES = 1 << 18  # more than the longest row
_Numbers = dict[str, int | float | None]
_ROW = msgspec.json.Decoder(_Numbers)
log = logging.getLogger(__name__)


class Branch(NamedTuple):
    name: str
    generation: int
    follows: int
    limit: int  # its rows beyond this step were undone


def branches(run: RunDir) -> list[Branch]:
    """Oldest first."""
    names = [path.name for path in files.list_folder(run.metrics)]
    matches = (re.fullmatch(r"(\d+)-from-(\d+)\.jsonl", name) for name in names)
    found, limit = [], NO_LIMIT
    for generation, follows, name in sorted((int(m[1]), int(m[2]), m[0]) for m in matches if m)[
        ::-1
    ]:
        found.append(Branch(name, generation, follows, limit))
        limit = min(limit, follows)
    return found[::-1]


def parse(line: bytes) -> Row | None:
    """Returns None for a damaged line. Metrics only describe a run, so readers pass over it."""
    with suppress(*MALFORMED):
        try:
            row = _ROW.decode(line)
        except msgspec.DecodeError:  # NaN and Infinity, which only the slower parser takes
            row = msgspec.convert(json.loads(line), _Numbers)
        if type(step := row.get("step")) is int and 0 <= step < NO_LIMIT:
            return row
    return None


def rates(row: Row) -> dict[str, float]:
    """Throughput and model FLOPs utilization, where the row has what they need."""
    found = {}
    if (seconds := (row.get("step_time_ms") or 0) / 1e3) > 0:
        if row.get("tokens") is not None:
            found["tokens_per_second"] = row["tokens"] / seconds
        if row.get("flops") is not None and row.get("peak_flops"):
            found["utilization"] = row["flops"] / seconds / row["peak_flops"]
    return found


@files.retrying
def lines_from(path: Path, offset: int) -> list[bytes]:
    """Reads the next whole lines of a file, about READ_BYTES of them, or none at its end."""
    with files.open_file(path) as file:
        file.seek(offset)
        return list(takewhile(lambda line: line.endswith(b"\n"), file.readlines(READ_BYTES)))


def surviving_rows(run: RunDir) -> Iterator[Row]:
    for branch in branches(run):
        yield from _rows_of(run.metrics / branch.name, branch.limit)


def _rows_of(path: Path, limit: int) -> Iterator[Row]:
    offset = 0
    while lines := lines_from(path, offset):
        for line in lines:
            if not (row := parse(line)):
                log.warning("%s has a damaged line at byte %d, which is left out", path, offset)
            elif row["step"] <= limit:
                yield row
            offset += len(line)


@files.retrying
def last_step(run: RunDir, generation: int) -> int | None:
    """Where a generation's rows end. None if it has no file.

    A row counts only if it follows the one before, so that a changed digit misleads no controller.
    """
    for branch in reversed(branches(run)):
        if branch.generation == generation:
            with files.open_file(run.metrics / branch.name) as file:
                steps = pairwise([branch.follows, *_last_steps(file)])
            return max(
                (step for before, step in steps if step == before + 1), default=branch.follows
            )
    return None


@files.retrying
def recent_rows(run: RunDir, count: int) -> list[Row]:
    """The last rows of the surviving history, at a cost that does not grow with the run."""
    rows: list[Row] = []
    for branch in reversed(branches(run)):
        if len(rows) >= count:
            break
        with files.open_file(run.metrics / branch.name) as file:
            last = min([branch.limit, *(_last_steps(file)[-1:] or [0])])
            _seek_near(file, last - (count - len(rows)))
            older = []
            for line in file:
                if line.endswith(b"\n") and (row := parse(line)):
                    if row["step"] > last:
                        break
                    older.append(row)
            rows = older + rows
    return rows[-count:]


def _last_steps(file: BinaryIO) -> list[int]:
    file.seek(max(0, file.seek(0, os.SEEK_END) - READ_BYTES))
    return [row["step"] for line in file.read().split(b"\n")[:-1] if (row := parse(line))]


def _seek_near(file: BinaryIO, step: int) -> None:
    """Bisects to the start of a line that is shortly before the rows beyond `step`."""
    low, high = 0, file.seek(0, os.SEEK_END)
    while high - low > 4096:
        middle = file.seek((low + high) // 2)
        file.readline()
        line = file.readline()
        if line.endswith(b"\n") and (row := parse(line)) and row["step"] <= step:
            low = file.tell()
        else:
            high = middle
    file.seek(low)
