"""Reading the logs of ranks and agents, with each line's time."""

import mmap
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from slurmft.system import files
from slurmft.system.output import STAMP, TIME_FORMAT, older_part

MAX_LINE_BYTES = 1 << 16
SHOWN_LINES, SHOWN_BYTES = 40, 16 << 10  # of a log's end, in an incident's evidence
AGENT_BYTES = 1 << 20  # how far back an agent's log is searched for an incident's time
_GENERATION = re.compile(rb"slurmft: generation (\d+), pid \d+(, in place)?\n")
_OWN_TIME = re.compile(rb"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d [+-]\d{4}) ")  # as an agent logs it
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Line(NamedTuple):
    at: float | None  # None in a log of format 1, which has no times
    text: str


def timed(lines: Iterable[bytes]) -> Iterator[Line]:
    """Gives each line the time of the last stamp. A progress bar keeps only its last state."""
    at = None
    for line in lines:
        if found := STAMP.match(line) or _OWN_TIME.match(line):
            with suppress(ValueError):
                at = datetime.strptime(found[1].decode(), TIME_FORMAT).timestamp()
                if not (line := line[found.end() :]):
                    continue
        text = line.decode(errors="replace").rstrip("\r\n").rpartition("\r")[2]
        yield Line(at, _COLOUR.sub("", text))


def follow(log: Path, offset: int, is_last_look: Callable[[], bool]) -> Iterator[bytes]:
    """Yields the lines from `offset` on, across rotations. `is_last_look` does any waiting."""
    last = False
    while not last:
        last = is_last_look()
        with suppress(OSError), files.no_retry(), files.open_file(log) as file:
            if os.fstat(file.fileno()).st_size < offset:  # The log has been rotated.
                rest, offset = offset, 0
                with files.open_file(older_part(log)) as older:
                    older.seek(rest)
                    yield from iter(lambda: older.readline(MAX_LINE_BYTES), b"")
            file.seek(offset)
            while line := file.readline(MAX_LINE_BYTES):
                if not (last or line.endswith(b"\n") or len(line) == MAX_LINE_BYTES):
                    break
                offset += len(line)
                yield line


def end_of_generation(log: Path, generation: int) -> list[Line]:
    """The end of one generation's part of a rank's log, which spans every restart."""
    for part in (log, older_part(log)):
        with (
            suppress(OSError, ValueError),  # missing, or empty
            files.open_file(part) as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text,
        ):
            start, end, first = 0, len(text), None
            for line in _GENERATION.finditer(text):
                first = int(line[1]) if first is None else first
                if int(line[1]) > generation:
                    end = line.start()
                    break
                start = line.start()
            # Text before a part's first mark belongs to the generation before that mark's.
            if first is not None and first > generation + 1:
                continue
            start = max(start, end - SHOWN_BYTES)
            stamp = text.rfind(b"slurmft: at ", max(0, start - SHOWN_BYTES), start)
            before = [text[stamp : text.find(b"\n", stamp) + 1]] if stamp >= 0 else []
            if lines := list(timed([*before, *text[start:end].splitlines(keepends=True)])):
                return lines[-SHOWN_LINES:]
    return []


def end_before(log: Path, until: float) -> list[Line]:
    """The last lines of an agent's log up to a time, or simply its last if it has no times."""
    with suppress(OSError), files.no_retry(), files.open_file(log) as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - AGENT_BYTES))
        lines = timed(iter(lambda: file.readline(SHOWN_BYTES), b""))
        return list(deque((line for line in lines if (line.at or 0) <= until), SHOWN_LINES))
    return []
