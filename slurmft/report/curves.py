"""Each scalar over a range of steps, in few enough points to draw, with its spikes kept."""

from collections import defaultdict
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np

from slurmft.history.branches import parse
from slurmft.history.rundir import RunDir
from slurmft.report.outline import (
    BAD,
    BLOCK_STEPS,
    COUNT,
    HIGH,
    LOW,
    MAX_SCALARS,
    MEAN,
    STEP,
    Block,
    Outline,
    merge,
    tables_of,
)
from slurmft.system import files

EXACT_BLOCKS = 200  # a range no wider than this is drawn from the rows themselves


class Curves:
    """Owns the outline of a run's metrics, and a cache of the blocks that were read row by row."""

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._outline = Outline(run)
        self._exact = lru_cache(2 * EXACT_BLOCKS)(self._read_block)

    def between(self, first: int, last: int | None, points: int) -> dict[str, Any]:
        """For each scalar: the surviving history, the abandoned branches, and its NaNs' steps."""
        found = self._outline.read()
        end = max((blocks[-1].last for _, blocks in found if blocks), default=0)
        last = end if last is None else min(last, end)
        exact = last - first < EXACT_BLOCKS * BLOCK_STEPS
        blocks, lines = [], []  # line 0 is the surviving history
        for number, (branch, of_branch) in enumerate(found, 1):
            for block in of_branch:
                if block.last >= first and block.first <= last:
                    blocks.append(block)
                    lines.append(number if block.first > branch.limit else 0)
        width = max(1, (last - first + 1) / points)
        series = {}
        for name, (table, line) in self._gather(blocks, lines, exact).items():
            keep = table[:, COUNT] + table[:, BAD] > 0
            if exact:
                keep &= (table[:, STEP] >= first) & (table[:, STEP] <= last)
            series[name] = _reduce(table[keep], line[keep], width)
        return {"first": first, "last": last, "end": end, "series": series}

    def _gather(
        self, blocks: list[Block], lines: list[int], exact: bool
    ) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Each scalar's table, and the line that each of its rows is on."""
        # Blocks with the same names make one array, however many of them there are.
        alike: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for index, block in enumerate(blocks):
            alike[block.names].append(index)
        parts = defaultdict(list)
        for names, indices in alike.items():
            line = np.array([lines[index] for index in indices])
            if exact:
                each = [self._exact(blocks[index]) for index in indices]
                tables = np.concatenate(each, axis=1)
                line = np.repeat(line, [table.shape[1] for table in each])
            else:
                packed = b"".join(blocks[index].table for index in indices)
                tables = np.frombuffer(packed, "<f8").reshape(-1, len(names), 6).swapaxes(0, 1)
            for name, table in zip(names, tables, strict=True):
                parts[name].append((table, line))
        return {
            name: (np.concatenate([t for t, _ in of]), np.concatenate([line for _, line in of]))
            for name, of in list(parts.items())[:MAX_SCALARS]
        }

    @files.retrying
    def _read_block(self, block: Block) -> np.ndarray:
        with files.open_file(self._run.metrics / block.file) as file:
            file.seek(block.start)
            lines = file.read(block.end - block.start).splitlines()
            return tables_of([row for line in lines if (row := parse(line))])[1]


def _reduce(table: np.ndarray, line: np.ndarray, width: float) -> dict[str, Any]:
    if len(table):
        order = np.lexsort((table[:, STEP], line))
        table, line = table[order], line[order]
        pixel = table[:, STEP] // width
        starts = np.flatnonzero(np.r_[True, (np.diff(pixel) != 0) | (np.diff(line) != 0)])
        table, line = merge(table, starts), line[starts]
    drawn = table[:, COUNT] > 0
    undone = zip(line[drawn & (line > 0)], table[drawn & (line > 0), :COUNT].tolist(), strict=True)
    return {
        "points": table[drawn & (line == 0)][:, [STEP, LOW, MEAN, HIGH]].T.tolist(),
        "abandoned": [[row for _, row in rows] for _, rows in groupby(undone, lambda row: row[0])],
        "not_finite": table[table[:, BAD] > 0, STEP].tolist(),
    }
