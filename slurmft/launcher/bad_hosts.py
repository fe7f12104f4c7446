"""The hosts that later launches must not use: one small file each, so that runs can share them."""

import logging
import re
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from slurmft.config import Config
from slurmft.errors import InputError
from slurmft.history.entries import HostRecord
from slurmft.history.rundir import RunDir
from slurmft.system.files import replace_file

SIGNAL_SECONDS = 10.0
log = logging.getLogger(__name__)


class BadHost(msgspec.Struct, kw_only=True):
    version: int = 1
    reason: str
    at: float
    expires_at: float | None


class BadHosts:
    def __init__(self, config: Config, real_hosts: bool) -> None:
        """Of the made-up hosts of one machine, only an operator's cordon is remembered."""
        shared = config.slurm.bad_hosts_dir if real_hosts else ""
        self._path = Path(shared) if shared else RunDir(config.run.dir).bad_hosts
        self._seconds = config.slurm.bad_host_hours * 3600 if real_hosts else 0.0
        self._noted_at: dict[str, float] = {}

    def current(self) -> dict[str, str]:
        """Each with its reason."""
        found = {}
        for path in sorted(self._path.glob("*.json")):
            try:
                host = msgspec.json.decode(path.read_bytes(), type=BadHost)
            except FileNotFoundError:
                continue
            except (OSError, msgspec.DecodeError):
                found[path.stem] = f"is listed in {path}"
                continue
            if host.expires_at is None or host.expires_at > time.time():
                found[path.stem] = host.reason
        return found

    def add(self, host: str, reason: str, lasting: bool) -> None:
        now = time.time()
        record = BadHost(reason=reason, at=now, expires_at=None if lasting else now + self._seconds)
        self._path.mkdir(parents=True, exist_ok=True)
        replace_file(self._file(host), msgspec.json.encode(record))

    def note(self, host: HostRecord) -> None:
        """Records what the controller has decided."""
        try:
            if host.exclusion == "lasting" or (host.exclusion == "expiring" and self._seconds):
                self.add(host.id, host.reason, host.exclusion == "lasting")
                if host.exclusion == "expiring":
                    self._noted_at[host.id] = time.monotonic()
        except OSError as error:
            log.warning("cannot record %s as a bad host: %s", host.id, error)

    def stop_blaming(self) -> None:
        """Slurm is ending the job, which may be why hosts have just been lost, and more will be."""
        self._seconds = 0.0
        for host, at in self._noted_at.items():
            if time.monotonic() - at < SIGNAL_SECONDS:
                self.remove(host)

    def remove(self, host: str) -> None:
        with suppress(OSError):
            self._file(host).unlink()

    def _file(self, host: str) -> Path:
        if not re.fullmatch(r"\w[\w.-]*", host):
            raise InputError(f"{host!r} is not the name of one host")
        return self._path / f"{host}.json"
