"""The hosts that later launches must not use: one small file each, so that runs can share them."""

import logging
import re
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import msgspec

from slurmft.config import Config
from slurmft.errors import InputError
from slurmft.history.entries import HostRecord
from slurmft.history.rundir import RunDir
from slurmft.system import files

SIGNAL_SECONDS = 10.0
WRITE_SECONDS = 5.0
log = logging.getLogger(__name__)


class BadHost(msgspec.Struct, kw_only=True):
    version: int = 1
    reason: str
    at: float
    expires_at: float | None


class BadHosts:
    """Owns the folder of bad hosts, and a thread that writes the controller's decisions to it.

    That thread waits out a failing file system, in order, so the supervisor's loop need not.
    """

    def __init__(self, config: Config, real_hosts: bool) -> None:
        """Without `real_hosts`, as on one machine, only an operator's cordons are remembered."""
        shared = config.slurm.bad_hosts_dir if real_hosts else ""
        self._path = Path(shared) if shared else RunDir(config.run.dir).bad_hosts
        self._is_shared = bool(shared)
        self._seconds = config.slurm.bad_host_hours * 3600 if real_hosts else 0.0
        self._noted_at: dict[str, float] = {}
        self._writer = ThreadPoolExecutor(1)
        self._last_write: Future[None] | None = None

    def current(self) -> dict[str, str]:
        """Returns each bad host with its reason, once all that was noted has been written."""
        wait(filter(None, [self._last_write]))
        found = {}
        for path in files.list_folder(self._path, ".json"):
            try:
                host = msgspec.json.decode(files.read_file(path), type=BadHost)
            except FileNotFoundError:
                continue
            except (OSError, msgspec.DecodeError) as error:
                files.raise_if_transient(error)
                found[path.stem] = f"is listed in {path}"
                continue
            if host.expires_at is None or host.expires_at > time.time():
                found[path.stem] = host.reason
        return found

    def add(self, host: str, reason: str, lasting: bool) -> None:
        now = time.time()
        record = BadHost(reason=reason, at=now, expires_at=None if lasting else now + self._seconds)
        files.make_folder(self._path, parents=self._is_shared)
        files.replace_file(self._file(host), msgspec.json.encode(record))

    def note(self, host: HostRecord) -> None:
        """Records what the controller has decided."""
        lasting = host.exclusion == "lasting"
        if lasting or (host.exclusion == "expiring" and self._seconds):
            self._later(self.add, host.id, host.reason, lasting)
            if not lasting:
                self._noted_at[host.id] = time.monotonic()

    def note_readmitted(self, host: str) -> None:
        self._later(self.remove, host)

    def stop_blaming(self) -> None:
        """Clears the hosts just lost, and lists no more, since Slurm is ending the job."""
        self._seconds = 0.0
        for host, at in self._noted_at.items():
            if time.monotonic() - at < SIGNAL_SECONDS:
                self.note_readmitted(host)

    def remove(self, host: str) -> None:
        with suppress(OSError):
            files.remove_file(self._file(host))

    def _later(self, write: Callable[..., None], host: str, *arguments: object) -> None:
        def attempt() -> None:
            try:
                write(host, *arguments)
            except OSError as error:
                log.warning("cannot record %s as a bad host: %s", host, error)

        is_behind = self._last_write and not self._last_write.done()
        self._last_write = self._writer.submit(attempt)
        wait([self._last_write], 0 if is_behind else WRITE_SECONDS)

    def _file(self, host: str) -> Path:
        if not re.fullmatch(r"\w[\w.-]*", host):
            raise InputError(f"{host!r} is not the name of one host")
        return self._path / f"{host}.json"
