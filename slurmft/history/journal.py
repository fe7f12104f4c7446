"""The journal on disk: one append-only file of JSON lines for each controller.

summary.json holds the fold of the journal up to a position, so that a reader never replays two
months. It is only a shortcut: without it the journal gives the same tables.
"""

import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec

from slurmft.errors import CorruptError
from slurmft.history.entries import (
    AnyEntry,
    Audited,
    Began,
    HostForgotten,
    IncidentChanged,
    Progress,
)
from slurmft.history.record import CAUSES, RunRecord
from slurmft.history.rundir import MALFORMED, RunDir, read_bounded

MAX_LINE_BYTES = 64 << 20
_ENTRY = msgspec.json.Decoder(AnyEntry)
_SEAL = b',"crc32":'
_ADVICE = "Put back a copy, or move journal/ and summary.json away and resume from the checkpoints"


class Summary(msgspec.Struct, omit_defaults=True):
    epoch: Annotated[int, msgspec.Meta(ge=1, le=2**32)]
    offset: Annotated[int, msgspec.Meta(ge=0, le=2**40)]
    record: RunRecord
    crc32: int | None = None  # of all the text before it; the first release wrote none


class Appender:
    """Appends lines. What a full disk refuses is kept, and goes first when there is room."""

    def __init__(self, path: Path) -> None:
        self._fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        self._unwritten = bytearray()
        self.offset = 0

    def append(self, lines: bytes) -> None:
        self._unwritten += lines
        self.offset += len(lines)
        while self._unwritten:
            del self._unwritten[: os.write(self._fd, self._unwritten)]

    def sync(self) -> None:
        self.append(b"")
        os.fsync(self._fd)

    def close(self) -> None:
        os.close(self._fd)


class JournalWriter:
    def __init__(self, run: RunDir, epoch: int) -> None:
        self._epoch = epoch
        self._file = Appender(run.journal_file(epoch))

    def append(self, entries: Sequence[AnyEntry]) -> None:
        self._file.append(b"".join(msgspec.json.encode(entry) + b"\n" for entry in entries))
        # Audits come by the thousand, and losing one only makes a rollback go further. They are
        # synced with the next entry, and so before any checkpoint is deleted on their word.
        if not all(isinstance(entry, Audited) for entry in entries):
            self._file.sync()

    def summary(self, record: RunRecord) -> bytes:
        """`record` must be the fold of exactly the entries appended so far."""
        self._file.append(b"")
        return _sealed(msgspec.json.encode(Summary(self._epoch, self._file.offset, record))[:-1])

    def close(self) -> None:
        self._file.close()


def read_record(run: RunDir) -> RunRecord:
    """Raises CorruptError rather than leave out anything but a line that a kill cut short."""
    summary = _read_summary(run)
    first = max(summary.epoch, 1)
    for epoch in range(first, max([summary.epoch, *run.epochs()]) + 1):
        path, offset = run.journal_file(epoch), summary.offset if epoch == summary.epoch else 0
        for line in lines(path, offset):
            try:
                entry = _ENTRY.decode(line)
                _check_entry(entry, summary.record)
            except MALFORMED as error:
                raise damaged(path, offset, error) from None
            summary.record.apply(entry)
            offset += len(line)
    return summary.record


def lines(path: Path, offset: int) -> Iterator[bytes]:
    """A last line with no newline was cut short by a kill, before anyone acted on it."""
    try:
        with path.open("rb") as file:
            file.seek(offset)
            while (line := file.readline(MAX_LINE_BYTES)).endswith(b"\n"):
                yield line
                offset += len(line)
    except OSError as error:
        raise CorruptError(f"cannot read {path}: {error.strerror}. {_ADVICE}") from None
    if len(line) == MAX_LINE_BYTES:
        raise damaged(path, offset, f"a line is longer than {MAX_LINE_BYTES >> 20} MiB")


def damaged(path: Path, offset: int, cause: object) -> CorruptError:
    return CorruptError(f"{path} is damaged at byte {offset}: {cause!s:.200}. {_ADVICE}")


def _read_summary(run: RunDir) -> Summary:
    """One that is missing or damaged gives way to the journal."""
    with suppress(OSError, *MALFORMED):
        data = read_bounded(run.summary_file)
        summary = msgspec.json.decode(data, type=Summary)
        record = summary.record
        _check_job(record.job_id)
        _check_seconds(record.seconds)
        record.seconds = dict.fromkeys(CAUSES, 0.0) | record.seconds
        if (
            (summary.crc32 is None or data == _sealed(data.rpartition(_SEAL)[0]))
            and all(incident.number == n for n, incident in enumerate(record.incidents))
            and _begins_a_line(run, summary)
        ):
            return summary
    return Summary(0, 0, RunRecord())


def _sealed(head: bytes) -> bytes:
    return b"%b%b%d}" % (head, _SEAL, zlib.crc32(head))


def _begins_a_line(run: RunDir, summary: Summary) -> bool:
    """Or is past the end: if the journal has lost lines, only the summary has them."""
    with suppress(FileNotFoundError), run.journal_file(summary.epoch).open("rb") as file:
        file.seek(max(summary.offset - 1, 0))
        return not summary.offset or file.read(1) in (b"\n", b"")
    return True


def _check_entry(entry: AnyEntry, record: RunRecord) -> None:
    """What types cannot say. Lines have no checksums, so this is how a lost one shows."""
    match entry:
        case Began():
            _check_job(entry.job_id)
        case Progress():
            _check_seconds(entry.seconds)
        case HostForgotten() if entry.host not in record.hosts:
            raise ValueError(f"host {entry.host} has not been named before")
        case IncidentChanged() if not 0 <= entry.incident.number <= len(record.incidents):
            raise ValueError(f"incident {entry.incident.number} follows {len(record.incidents)}")


def _check_job(job_id: str) -> None:
    if not re.fullmatch("[0-9]{0,20}", job_id):
        raise ValueError(f"{job_id!r} is not a job id")


def _check_seconds(seconds: dict[str, float]) -> None:
    if not all(abs(value) < 1e100 for value in seconds.values()):
        raise ValueError("no run lasts so many seconds")
