"""The layout of a run directory, and how its small files are written."""

import errno
import os
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from slurmft.checkpoint.ids import SnapshotId
from slurmft.errors import InputError
from slurmft.protocol.overrides import ScheduleOverrides

FORMAT_VERSION = 1
MAX_JSON_BYTES = 256 << 20
MALFORMED = (ValueError, RecursionError)  # bad JSON, bad UTF-8 and deep nesting
T = TypeVar("T")


class RunInfo(msgspec.Struct, kw_only=True):
    """run.json: marks the directory as a run, and versions everything in it."""

    version: int = FORMAT_VERSION
    identity: dict[str, Any] = {}
    checkpoint_uri: str = ""  # empty: inside the run directory, wherever that has moved
    simulated: bool = False  # `slurmft simulate` wrote it, and nothing was trained


class Launch(msgspec.Struct, kw_only=True):
    """launch.json, readable by the owner alone: what the agents of one launch need."""

    secret: str
    script: list[str]  # empty: the built-in trainer
    cwd: str
    config_file: str
    controller_ip: str
    one_machine: bool
    warm_start: tuple[str, SnapshotId] | None = None
    stored_detours: ScheduleOverrides = (
        ScheduleOverrides()
    )  # the newest checkpoint's, in case it has no journal here


class RunDir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self.info_file = self.path / "run.json"
        self.config_file = self.path / "config.toml"
        self.launch_file = self.path / "launch.json"
        self.shrunk_config_file = self.path / "config-shrunk.toml"
        self.allocation_file = self.path / "allocation.json"
        self.lease_file = self.path / "lease.json"
        self.summary_file = self.path / "summary.json"
        self.journal = self.path / "journal"
        self.metrics = self.path / "metrics"
        self.logs = self.path / "logs"
        self.requests = self.path / "requests"
        self.bad_hosts = self.path / "bad-hosts"
        self.jobs = self.path / "jobs"
        self.submitted_file = self.jobs / "last-submitted"
        self.compile_cache = self.path / "compile-cache"
        self.faults = self.path / "faults"

    def exists(self) -> bool:
        return self.info_file.is_file()

    def info(self) -> RunInfo:
        info = read_json(self.info_file, RunInfo)
        if info.version > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has run format {info.version}, and this slurmft reads up to "
                f"{FORMAT_VERSION}: upgrade slurmft"
            )
        return info

    def launch(self) -> Launch:
        return read_json(self.launch_file, Launch)

    def checkpoint_uri(self, configured: str) -> str:
        return configured or str(self.path / "checkpoints")

    def journal_file(self, epoch: int) -> Path:
        return self.journal / f"{epoch:06}.jsonl"

    def epochs(self) -> list[int]:
        """The controllers that this run has had, in order."""
        return sorted(int(f.stem) for f in self.journal.glob("*.jsonl") if f.stem.isdecimal())

    def skipped_file(self, incident: int) -> Path:
        return self.logs / f"skipped-{incident}.tsv"

    def rank_log(self, rank: int) -> Path:
        return self.logs / f"rank-{rank:05}.log"

    def agent_log(self, host: str) -> Path:
        return self.logs / f"agent-{host}.log"


def read_json(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(read_bounded(path), type=kind)
    except (OSError, *MALFORMED) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def read_bounded(path: Path) -> bytes:
    with path.open("rb") as file:
        if (nbytes := os.fstat(file.fileno()).st_size) > MAX_JSON_BYTES:
            raise OSError(errno.EFBIG, f"it is larger than {MAX_JSON_BYTES >> 20} MiB")
        return file.read(nbytes)


def tail(path: Path, lines: int = 20) -> str:
    """The end of a log, for an incident's evidence."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 8192))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])
    except OSError:
        return ""
