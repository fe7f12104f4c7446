"""The metrics in outline: each block of steps as the lowest, mean and highest of each scalar.

A million rows take many seconds to parse, so the controller appends each finished block to
metrics/outline-v1.jsonl. That is only a shortcut: a reader makes any block that is missing,
damaged or out of date from the rows themselves. Blocks end at multiples of BLOCK_STEPS and
where a branch was abandoned, so a block made afresh ends where a stored one begins.
"""

import logging
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import Any, BinaryIO

import msgspec
import numpy as np

from slurmft.errors import Error
from slurmft.history.branches import Branch, Row, branches, parse, rates
from slurmft.history.metrics import FINGERPRINT
from slurmft.history.rundir import RunDir
from slurmft.system import files

FILE_NAME = "outline-v1.jsonl"  # another layout or BLOCK_STEPS needs another name
BLOCK_STEPS = 128
MAX_SCALARS = 32
BLOCKS_AT_ONCE = 4  # the controller catches up with an older run a few milliseconds at a time
STEP, LOW, MEAN, HIGH, COUNT, BAD = range(6)
"""The columns of a table. BAD counts NaNs and infinities; the others are of the finite values."""
_FIRST = ("loss", "validation_loss", "grad_norm", "lr", "tokens_per_second", "utilization")
_UNDRAWN = {"step", "generation", "time", "stall_ms", "tokens", "flops", "peak_flops", FINGERPRINT}
log = logging.getLogger(__name__)


class Block(msgspec.Struct, frozen=True, array_like=True, gc=False):
    file: str
    start: int  # its bytes in that file
    end: int
    first: int  # its steps
    last: int
    names: tuple[str, ...]
    table: bytes  # a row of six little-endian doubles for each name

    def __post_init__(self) -> None:
        if self.end <= self.start or len(self.table) != 48 * len(self.names):
            raise ValueError("the block's byte range or table has the wrong size")


def _apart(row: Row) -> Row:
    """Renames a script's own `utilization`, so that it is not drawn as model FLOPs utilization."""
    return {"utilization (reported)" if name == "utilization" else name: row[name] for name in row}


def tables_of(rows: list[Row]) -> tuple[tuple[str, ...], np.ndarray]:
    """The scalars' names, and for each a table with a row for every step."""
    rows = [_apart(row) | rates(row) for row in rows]
    seen = {name: None for row in rows for name, value in row.items() if value is not None}
    ordered = dict.fromkeys([*_FIRST, "step_time_ms", *seen])
    names = tuple(name for name in ordered if name in seen and name not in _UNDRAWN)[:MAX_SCALARS]
    cells = np.array([[row.get(name) for row in rows] for name in names], object)
    values = cells.astype(float)
    finite = np.isfinite(values)
    tables = np.empty((*values.shape, 6))
    tables[..., STEP] = [row["step"] for row in rows]
    tables[..., LOW : HIGH + 1] = np.where(finite, values, np.nan)[..., None]
    tables[..., COUNT] = finite
    tables[..., BAD] = ~finite & np.not_equal(cells, np.array(None))
    return names, tables


def merge(table: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Makes one row of each stretch of rows. `starts` is where the stretches begin."""
    merged = np.empty((len(starts), *table.shape[1:]))
    count, seen = table[..., COUNT], table[..., COUNT] + table[..., BAD]
    merged[..., LOW] = np.fmin.reduceat(table[..., LOW], starts)
    merged[..., HIGH] = np.fmax.reduceat(table[..., HIGH], starts)
    merged[..., COUNT:] = np.add.reduceat(table[..., COUNT:], starts)
    with np.errstate(all="ignore"):
        sums = np.add.reduceat(np.where(count > 0, table[..., MEAN] * count, 0), starts)
        merged[..., MEAN] = np.clip(sums / merged[..., COUNT], merged[..., LOW], merged[..., HIGH])
        steps = np.add.reduceat(table[..., STEP] * seen, starts)
        merged[..., STEP] = steps / np.add.reduceat(seen, starts)
    return merged


class Outline:
    """Owns the blocks that have been read or made so far, by file and offset."""

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._known: dict[tuple[str, int], Block] = {}
        self._settled: dict[Branch, list[Block]] = {}
        decoder = msgspec.json.Decoder(Block)
        with suppress(OSError), files.open_file(run.metrics / FILE_NAME) as file:
            for line in file:
                try:
                    block = decoder.decode(line)
                except ValueError:
                    continue
                self._known[block.file, block.start] = block

    @files.retrying
    def read(self) -> list[tuple[Branch, list[Block]]]:
        """Every row on disk is in one of these blocks."""
        found: dict[Branch, list[Block]] = {}
        for _ in self.extend(found):
            pass
        return list(found.items())

    def extend(self, found: dict[Branch, list[Block]]) -> Iterator[Block]:
        """Fills `found`, and yields each finished block that had to be made from rows."""
        all_branches = branches(self._run)
        for index, branch in enumerate(all_branches):
            if branch in self._settled:
                found[branch] = self._settled[branch]
                continue
            found[branch] = blocks = []
            path, offset = self._run.metrics / branch.name, 0
            size, ended = files.status_of(path).st_size, index < len(all_branches) - 1
            while offset < size:
                block = self._known.get((branch.name, offset))
                if not block or block.end > size or block.first <= branch.limit < block.last:
                    with files.open_file(path) as file:
                        if not (block := _digest(file, branch, offset)):
                            break
                    if ended or block.last % BLOCK_STEPS == 0:
                        self._known[branch.name, offset] = block
                        yield block
                blocks.append(block)
                offset = block.end
            if index < len(all_branches) - 2:  # NFS may yet show more of the one before the last
                self._settled[branch] = blocks


def _digest(file: BinaryIO, branch: Branch, start: int) -> Block | None:
    rows: list[Row] = []
    end = file.seek(start)
    for line in file:
        if not line.endswith(b"\n"):
            break
        if not (row := parse(line)):
            end += len(line)
            continue
        if rows and rows[0]["step"] <= branch.limit < row["step"]:
            break
        rows.append(row)
        end += len(line)
        if row["step"] % BLOCK_STEPS == 0:
            break
    if not rows:
        return None
    names, tables = tables_of(rows)
    table = merge(tables.swapaxes(0, 1), np.array([0])).astype("<f8").tobytes()
    return Block(branch.name, start, end, rows[0]["step"], rows[-1]["step"], names, table)


class OutlineWriter:
    """Owns the outline file's end. The controller calls `add` with each row that it has stored."""

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._outline = Outline(run)
        self._behind = True
        self._warned = False

    def add(self, values: dict[str, Any]) -> None:
        """Never raises for the state of the disk: readers do without what is not written."""
        if not self._behind and values["step"] % BLOCK_STEPS:
            return
        self._behind = False
        try:
            if blocks := list(islice(self._outline.extend({}), BLOCKS_AT_ONCE)):
                with closing(files.Appender(self._run.metrics / FILE_NAME)) as file:
                    file.add(msgspec.json.Encoder().encode_lines(blocks))
                    file.flush()
            self._behind = len(blocks) == BLOCKS_AT_ONCE
        except (OSError, Error) as error:
            if not self._warned:
                log.warning("the dashboard will be slower to open: %s", error)
            self._warned = True
