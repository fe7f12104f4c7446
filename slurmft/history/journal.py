"""The journal on disk: one append-only file of JSON lines for each controller.

Each line ends in a checksum of its text and its place in the file, so a changed, lost or repeated
line is noticed. The lines of format 1 have none.

summary.json holds the fold of the journal up to a position, so that a reader never replays two
months. It is only a cache: without it the journal gives the same tables.
"""

import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from slurmft.errors import CorruptError
from slurmft.history.entries import (
    AgentJoined,
    AnyEntry,
    Audited,
    Began,
    HostForgotten,
    IncidentChanged,
    Progress,
)
from slurmft.history.record import RunRecord
from slurmft.history.rundir import MALFORMED, RunDir
from slurmft.system import files

MAX_LINE_BYTES = 64 << 20
_ENTRY = msgspec.json.Decoder(AnyEntry)
_SEAL = b',"crc32":'
_ADVICE = (
    "Move journal/ and summary.json away, put back a copy of journal/ if you have one, and resume: "
    "the checkpoints know which batches were skipped"
)


class Summary(msgspec.Struct):
    epoch: int
    offset: int
    record: RunRecord

    def encode(self) -> bytes:
        """Adds a last field, `crc32`, with the checksum of all the text before it."""
        return _sealed(msgspec.json.encode(self)[:-1])


class JournalWriter:
    """Owns one epoch's file. Entries that the file system refuses wait in memory, in order."""

    def __init__(self, run: RunDir, epoch: int) -> None:
        self._epoch = epoch
        self._path = path = run.journal_file(epoch)
        self._file = files.Appender(path)
        self._end = files.status_of(path).st_size if files.exists(path) else 0
        self._must_sync = False

    def add(self, entries: Sequence[AnyEntry]) -> None:
        """Queues entries for `flush`."""
        for entry in entries:
            self._file.add(line := encode_line(entry, self._end))
            self._end += len(line)
        # Audits and joins come by the thousand, so they are synced only with the next entry: before
        # a generation starts, or a checkpoint is deleted on an audit's word.
        self._must_sync |= not all(isinstance(entry, Audited | AgentJoined) for entry in entries)

    @files.retrying
    def flush(self) -> int:
        """Returns the offset at which the journal ends."""
        if self._file.has_lost_bytes():
            raise CorruptError(f"{self._path} was cut short or replaced while the run was live")
        offset = self._file.flush(self._must_sync)
        self._must_sync = False
        return offset

    def append(self, entries: Sequence[AnyEntry]) -> None:
        self.add(entries)
        self.flush()

    def summary(self, record: RunRecord) -> bytes:
        """`record` must be the fold of exactly the entries added so far."""
        return Summary(self._epoch, self.flush(), record).encode()

    def close(self) -> None:
        self._file.close()


def encode_line(entry: AnyEntry, offset: int) -> bytes:
    return _sealed(msgspec.json.encode(entry)[:-1], offset) + b"\n"


@files.retrying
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
    is_sealed = False  # Once a line has had a checksum, all that follow need one.
    try:
        with files.open_file(path) as file:
            file.seek(offset)
            while (line := file.readline(MAX_LINE_BYTES)).endswith(b"\n"):
                head, seal, _ = line.rpartition(_SEAL)
                is_sealed |= bool(seal)
                if is_sealed and line[:-1] != _sealed(head, offset):
                    raise damaged(path, offset, "the line there fails its checksum")
                yield line
                offset += len(line)
    except OSError as error:
        files.raise_if_transient(error)
        raise CorruptError(f"cannot read {path}: {error.strerror}. {_ADVICE}") from None
    if len(line) == MAX_LINE_BYTES:
        raise damaged(path, offset, f"a line is longer than {MAX_LINE_BYTES >> 20} MiB")


def damaged(path: Path, offset: int, cause: object) -> CorruptError:
    return CorruptError(f"{path} is damaged at byte {offset}: {cause!s:.200}. {_ADVICE}")


def _read_summary(run: RunDir) -> Summary:
    """A summary that is missing, damaged or of another layout is rebuilt from the journal."""
    try:
        data = files.read_file(run.summary_file)
        if data == _sealed(data.rpartition(_SEAL)[0]):
            summary = msgspec.json.decode(data, type=Summary)
            if _begins_a_line(run, summary):
                return summary
    except (OSError, *MALFORMED) as error:
        files.raise_if_transient(error)
    return Summary(0, 0, RunRecord())


def _sealed(head: bytes, offset: int = 0) -> bytes:
    return b"%b%b%d}" % (head, _SEAL, zlib.crc32(head, offset & 0xFFFFFFFF))


def _begins_a_line(run: RunDir, summary: Summary) -> bool:
    """An offset past the end also counts: then only the summary has the journal's lost lines."""
    with suppress(FileNotFoundError), files.open_file(run.journal_file(summary.epoch)) as file:
        file.seek(max(summary.offset - 1, 0))
        return not summary.offset or file.read(1) in (b"\n", b"")
    return True


def _check_entry(entry: AnyEntry, record: RunRecord) -> None:
    """Checks what types cannot express. A line that format 1 has lost shows only here."""
    match entry:
        case Began() if not re.fullmatch("([0-9]{1,20}(_[0-9]{1,20})?)?", entry.job_id):
            raise ValueError(f"{entry.job_id!r} is not a job id")
        case Progress() if not all(abs(value) < 1e100 for value in entry.seconds.values()):
            raise ValueError("a Progress entry has an impossible number of seconds")
        case AgentJoined() | HostForgotten() if entry.host not in record.hosts:
            raise ValueError(f"host {entry.host} has not been named before")
        case IncidentChanged() if not 0 <= entry.incident.number <= len(record.incidents):
            raise ValueError(f"the incidents before number {entry.incident.number} are missing")
