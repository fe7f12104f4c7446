"""Operators' requests, passed as files in the run directory.

A login node often cannot reach a compute node's ports, but it always shares their file system. A
file also waits for a controller that is restarting, or a job that is queued.

No clock says when a request is too old. Instead each launch clears the requests that it finds, but
for a restart that names its job. A command that still waits for its answer posts its request again.
"""

import secrets
import time
from contextlib import suppress
from typing import Any

import msgspec

from slurmft.history.rundir import MALFORMED, RunDir
from slurmft.system import files


class Stop(msgspec.Struct, tag=True, frozen=True):
    pass


class Restart(msgspec.Struct, tag=True, frozen=True):
    from_step: int | None = None
    skips: tuple[tuple[int, int], ...] = ()
    job_id: str = ""  # the job that it waits for, if no controller is running
    # New values of config keys. The launch ends and begins again for them, and the next controller
    # answers. If they are refused, the launcher does.
    values: dict[str, Any] = {}


class Save(msgspec.Struct, tag=True, frozen=True):
    """The answer is the step that the checkpoint will come after."""


class Cordon(msgspec.Struct, tag=True, frozen=True):
    host: str


class Uncordon(msgspec.Struct, tag=True, frozen=True):
    host: str


class AddSpares(msgspec.Struct, tag=True, frozen=True):
    """An extra job has been submitted, which the supervisor finds by its name."""


class Inject(msgspec.Struct, tag=True, frozen=True):
    fault: str


Request = Stop | Restart | AddSpares | Save | Cordon | Uncordon | Inject


class Inbox:
    """Both ends of the requests folder: NAME.request waits there until NAME.answer replaces it."""

    def __init__(self, run: RunDir) -> None:
        self._path = run.requests

    def post(self, request: Request) -> str:
        """Returns the request's name, which sorts after those that wait, whatever the clocks."""
        files.make_folder(self._path, 0o700)
        numbers = [path.name.partition("-")[0] for path in files.list_folder(self._path)]
        number = max([time.time_ns(), *(int(n) + 1 for n in numbers if n.isdecimal())])
        self._write(name := f"{number}-{secrets.token_hex(4)}", request)
        return name

    def withdraw(self, name: str) -> None:
        files.remove_file(self._path / f"{name}.request")

    def take_answer(self, name: str, request: Request) -> tuple[bool, str] | None:
        """Posts the request again if a new launch has cleared it."""
        listed, path = files.list_folder(self._path), self._path / f"{name}.answer"
        if path in listed:
            answer = msgspec.json.decode(files.read_file(path), type=tuple[bool, str])
            files.remove_file(path)
            return answer
        if path.with_suffix(".request") not in listed:
            self._write(name, request)
        return None

    def pending(self) -> list[tuple[str, Request]]:
        found = []
        for path in files.list_folder(self._path, ".request"):
            with suppress(FileNotFoundError, *MALFORMED):
                found.append((path.stem, msgspec.json.decode(files.read_file(path), type=Request)))
        return found

    def clear(self, job_id: str = "") -> None:
        """Removes what killed commands and cancelled jobs have left, as a launch begins."""
        for name, request in self.pending():
            if not _is_for(request, job_id):
                self.withdraw(name)

    def restarts(self, job_id: str | None = None) -> dict[str, Restart]:
        """The restart requests that wait, by name: all, or those that were left for this job."""
        return {
            name: request
            for name, request in self.pending()
            if isinstance(request, Restart) and (job_id is None or _is_for(request, job_id))
        }

    def answer(self, name: str, accepted: bool, text: str) -> None:
        files.replace_file(self._path / f"{name}.answer", msgspec.json.encode((accepted, text)))
        self.withdraw(name)

    def _write(self, name: str, request: Request) -> None:
        files.replace_file(self._path / f"{name}.request", msgspec.json.encode(request))


def _is_for(request: Request, job_id: str) -> bool:
    own = {job_id, job_id.partition("_")[0]} - {""}  # An array's tasks have its id too.
    return isinstance(request, Restart) and request.job_id in own
