"""The layout of a run directory, and how its small files are read."""

import os
import re
import time
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from slurmft.checkpoint.ids import SnapshotId
from slurmft.errors import InputError
from slurmft.history.entries import Change
from slurmft.system import files

FORMAT_VERSION = 2  # In version 1 a run had no id, and the journal's lines had no checksums.
TAIL_LINE_BYTES = 410
MALFORMED = (ValueError, RecursionError)  # bad JSON, bad UTF-8 and deep nesting
T = TypeVar("T")


class Settings(msgspec.Struct, kw_only=True):
    """What the last launch ran with, for the next one to keep and to compare its own with."""

    values: dict[str, Any]  # by dotted key, and "script" for the script and its arguments
    lines: dict[str, str] | None = None  # what the user's config file said; None if unknown
    changes: list[Change] = []  # those that keep their step, and any that are yet to be journaled
    job_id: str = ""  # whose overrides are among the values, so that its requeues repeat none
    requests: list[str] = []  # the names of the restart requests whose keys are among the values

    def for_checkpoints(self) -> dict[str, Any]:
        """The values that a run must keep even if its directory is lost."""
        order = ("data.block_len", "data.shuffle", "phases")
        lasting = ("train.", "numerics.", "checkpoint.keep_", *order)
        values = {key: value for key, value in self.values.items() if key.startswith(lasting)}
        changes = msgspec.to_builtins([change for change in self.changes if change.keeps_step])
        return values | ({"changes": changes} if changes else {})


class RunInfo(msgspec.Struct, kw_only=True):
    """run.json: marks the directory as a run, and versions everything in it."""

    version: int = FORMAT_VERSION
    id: str = ""  # chosen by the first launch that finds none; a copy of the run has the same
    identity: dict[str, Any] = {}
    checkpoint_uri: str = ""  # empty: inside the run directory, wherever that has moved
    simulated: bool = False  # `slurmft simulate` wrote it, and nothing was trained
    settings: Settings | None = None  # A run of format 1 has only its config.toml.


class _Mark(msgspec.Struct):
    """Every run.json has these keys, which tell it from a user's own file of that name."""

    version: int
    identity: dict[str, Any]
    checkpoint_uri: str


class Launch(msgspec.Struct, kw_only=True):
    """launch.json, readable by the owner alone: what the agents of one launch need."""

    secret: str
    script: list[str]  # empty: the built-in trainer
    cwd: str
    config_file: str
    controller_ip: str
    one_machine: bool
    warm_start: tuple[str, SnapshotId] | None = None
    claim: tuple[int, str] | None = None  # its number and nonce, in the checkpoint store
    launched_at: float = msgspec.field(default_factory=time.time)
    code_of: float | None = None  # the earlier launch whose copy of the script this one runs


class RunDir:
    """Owns the paths of a run directory's files. It reads a few of them, and writes none."""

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
        self.catalogs = self.path / "data-catalogs"
        self.faults = self.path / "faults"

    def exists(self) -> bool:
        return files.exists(self.info_file)

    def replaced_files(self) -> list[Path]:
        """The files at the top of the directory that a launch writes without asking."""
        configs = [self.config_file, self.shrunk_config_file, self.path / "data-files.json"]
        return [
            *configs,
            self.launch_file,
            self.allocation_file,
            self.lease_file,
            self.summary_file,
        ]

    def info(self) -> RunInfo:
        info = read_json(self.info_file, RunInfo)
        if info.version > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has run format {info.version}, and this slurmft reads up to "
                f"{FORMAT_VERSION}: upgrade slurmft"
            )
        try:
            read_json(self.info_file, _Mark)
        except InputError:
            raise InputError(
                f"{self.path} is not a run: slurmft did not write its {self.info_file.name}"
            ) from None
        return info

    def id(self) -> str:
        """Empty if no launch has given this directory an id yet."""
        return self.info().id if self.exists() else ""

    def changes(self) -> list[Change]:
        """The changes that keep their step, oldest first."""
        settings = self.info().settings if self.exists() else None
        return [change for change in settings.changes if change.keeps_step] if settings else []

    def launch(self) -> Launch:
        return read_json(self.launch_file, Launch)

    def checkpoint_uri(self, configured: str) -> str:
        return configured or str(self.path / "checkpoints")

    def journal_file(self, epoch: int) -> Path:
        return self.journal / f"{epoch:06}.jsonl"

    def epochs(self) -> list[int]:
        """The controllers that this run has had, in order."""
        found = files.list_folder(self.journal, ".jsonl")
        return sorted(int(file.stem) for file in found if re.fullmatch("[0-9]{6,}", file.stem))

    def skipped_file(self, incident: int) -> Path:
        return self.logs / f"skipped-{incident}.tsv"

    def rank_log(self, rank: int) -> Path:
        return self.logs / f"rank-{rank:05}.log"

    def agent_log(self, host: str) -> Path:
        return self.logs / f"agent-{host}.log"


def read_json(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(files.read_file(path), type=kind)
    except (OSError, *MALFORMED) as error:
        files.raise_if_transient(error)
        raise InputError(f"cannot read {path}: {error}") from None


def tail(path: Path, lines: int = 20) -> str:
    """The end of a log, for an incident's evidence."""
    try:
        with files.no_retry(), files.open_file(path) as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_LINE_BYTES * lines))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])
    except OSError:
        return ""
