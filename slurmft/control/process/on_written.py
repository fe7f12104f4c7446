"""Runs checkpoint.on_written for each new checkpoint, in order, and holds each until then.

The holds in the store are the queue. A controller that dies or is requeued leaves them, and the
next one takes them up, so the command runs at least once for each checkpoint.
"""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

from slurmft.checkpoint import keys, marks
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.repository import Repository
from slurmft.config.schema import Checkpoint
from slurmft.errors import Error
from slurmft.history.rundir import RunDir, tail
from slurmft.system import orphans
from slurmft.system.threads import in_thread

NAME = "checkpoint.on_written"
HOLD = f"held-{'0' * 16}"  # Other holds are named for their runs.
MAX_WAITING = 32  # A slow command must not fill the store.
RETRY_SECONDS = 10.0


class OnWritten:
    """Owns the checkpoints that wait for the command, and the command's process."""

    def __init__(
        self,
        config: Checkpoint,
        run: RunDir,
        repository: Repository,
        note: Callable[[str, str], None],
    ) -> None:
        self._config, self._repository, self._note = config, repository, note
        self._log = run.logs / "on-written.log"
        self._waiting: list[SnapshotId] = []
        self._has_work, self.is_idle = asyncio.Event(), asyncio.Event()

    def admits(self, id: SnapshotId, is_pinned: bool) -> bool:
        """Whether a checkpoint that is about to be committed is to be held for the command."""
        if not self._config.on_written:
            return False
        if is_pinned or len(self._waiting) < MAX_WAITING:
            return True
        self._note(
            f"{NAME} is too slow, so some checkpoints are left out",
            f"{MAX_WAITING} were waiting for it when that of step {id.step} was written",
        )
        return False

    def add(self, id: SnapshotId) -> None:
        if id not in self._waiting:
            self._waiting.append(id)
            self.is_idle.clear()
            self._has_work.set()

    async def serve(self) -> None:
        """Runs until it is cancelled, which kills the command and leaves the holds."""
        while True:
            with suppress(Error):
                held = await in_thread(self._left_behind)
                break
            await asyncio.sleep(RETRY_SECONDS)
        self._waiting = sorted({*held, *self._waiting})
        while True:
            while self._waiting:
                await self._handle(self._waiting[0])
                del self._waiting[0]
            self._has_work.clear()
            self.is_idle.set()
            await self._has_work.wait()

    def _left_behind(self) -> list[SnapshotId]:
        marked = self._repository.marks()
        held = [id for id in marked.having("held") if HOLD in marked.of(id)]
        return sorted(set(held).intersection(self._repository.find())) if held else []

    async def _handle(self, id: SnapshotId) -> None:
        if self._config.on_written and (failure := await self._run(id)):
            self._note(f"{NAME} {failure}, for step {id.step}", await in_thread(tail, self._log))
        with suppress(Error):  # The next controller then runs the command again, and lifts it.
            await in_thread(marks.remove, self._repository.store, [id], HOLD)

    async def _run(self, id: SnapshotId) -> str:
        """Returns how the command failed, if it did."""
        uri = self._repository.store.uri_of(keys.manifest(id))
        seconds = self._config.on_written_timeout_seconds
        tied = [sys.executable, "-P", orphans.__file__, str(os.getpid())]
        try:
            with await in_thread(self._log.open, "ab") as log:
                process = await asyncio.create_subprocess_exec(
                    *[*tied, *self._config.on_written, uri, str(id.step)],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        except OSError as error:
            return f"could not be started ({error.strerror})"
        try:
            status = await asyncio.wait_for(process.wait(), seconds)
        except TimeoutError:
            return f"was killed after {seconds:g} s"
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
        return f"ended with status {status}" if status else ""
