"""Operators' requests, passed as files in the run directory.

A login node often cannot reach a compute node's ports, but it always shares their file system. A
file also waits for a controller that is restarting, or a job that is queued.
"""

import secrets
import time
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from slurmft.history.rundir import RunDir
from slurmft.system.files import replace_file

STALE_SECONDS = 300.0


class Stop(msgspec.Struct, tag=True, frozen=True):
    pass


class Restart(msgspec.Struct, tag=True, frozen=True):
    from_step: int | None = None
    skips: tuple[tuple[int, int], ...] = ()


class Cordon(msgspec.Struct, tag=True, frozen=True):
    host: str


class Uncordon(msgspec.Struct, tag=True, frozen=True):
    host: str


class Inject(msgspec.Struct, tag=True, frozen=True):
    fault: str


Request = Stop | Restart | Cordon | Uncordon | Inject


class Inbox:
    def __init__(self, run: RunDir) -> None:
        self._path = run.requests

    def post(self, request: Request) -> str:
        self._path.mkdir(mode=0o700, exist_ok=True)
        name = f"{time.time_ns()}-{secrets.token_hex(4)}"
        replace_file(self._path / f"{name}.request", msgspec.json.encode(request))
        return name

    def withdraw(self, name: str) -> None:
        (self._path / f"{name}.request").unlink(missing_ok=True)

    def take_answer(self, name: str) -> tuple[bool, str] | None:
        # By listing, since NFS would go on remembering that the name was missing.
        for path in self._path.iterdir():
            if path.name == f"{name}.answer":
                answer = msgspec.json.decode(path.read_bytes(), type=tuple[bool, str])
                path.unlink()
                return answer
        return None

    def pending(self) -> list[tuple[str, Request]]:
        return list(self._read())

    def answer(self, name: str, accepted: bool, text: str) -> None:
        replace_file(self._path / f"{name}.answer", msgspec.json.encode((accepted, text)))
        self.withdraw(name)

    def _read(self) -> Iterator[tuple[str, Request]]:
        for path in sorted(self._path.glob("*.request")):
            with suppress(FileNotFoundError, msgspec.DecodeError):
                request = msgspec.json.decode(path.read_bytes(), type=Request)
                # Whoever left it was killed. Only a restart is meant for a later launch.
                stale = time.time() - path.stat().st_mtime > STALE_SECONDS
                if stale and not isinstance(request, Restart):
                    path.unlink()
                else:
                    yield path.stem, request
