"""The agent's handle on one worker process: its socket, its stacks, and its audit evidence."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from slurmft.agent import events as ev
from slurmft.agent import stacks
from slurmft.health.hangs import RankState
from slurmft.protocol import local
from slurmft.protocol import messages as msg
from slurmft.system import packets
from slurmft.system.threads import in_thread

ANSWER_SECONDS = 1.0


class WorkerProcess:
    """Owns the descriptors that belong to one worker, and turns its packets into events."""

    def __init__(self, rank: int, post: Callable[[ev.Event], None]) -> None:
        self._rank = rank
        self._post = post
        ours, self.child_socket = packets.pair()
        ours.setblocking(False)
        self._channel = packets.Packets[msg.FromWorker](ours, local.FROM_WORKER)
        asyncio.get_running_loop().add_reader(ours, self._drain)
        self.pid: int | None = None
        self.exited = asyncio.Event()
        self._left = asyncio.Event()  # It has left its generation, or has exited.
        self._has_failed = False
        self._evidence_fd: int | None = None
        self._answer: RankState | None = None
        self._described = asyncio.Event()

    def send(self, message: msg.ToWorker, fd: int | None = None) -> None:
        with suppress(OSError):  # The worker has died, which the zygote will report.
            self._channel.send(message, fd)

    def on_exited(self, status: int) -> None:
        """Handles all that the worker sent before it died, so that no snapshot is lost."""
        self._drain()
        self._hang_up()
        self.pid = None
        self.exited.set()
        self._left.set()
        self._post(ev.WorkerExited(self._rank, status))

    async def leave(self, seconds: float) -> None:
        """Tells the worker to leave its step, and waits for it for so long."""
        if not self._left.is_set():
            self.send(local.Leave())
            with suppress(TimeoutError):
                await asyncio.wait_for(self._left.wait(), seconds)

    @property
    def is_waiting(self) -> bool:
        return self._left.is_set() and not self.exited.is_set()

    def rejoin(self, order: local.Rejoin) -> None:
        self._left.clear()
        self._has_failed = False
        _close(self.swap_evidence())
        self.send(order)

    def swap_evidence(self, fd: int | None = None) -> int | None:
        """Returns the file that came with the latest claim, which the caller must close."""
        old, self._evidence_fd = self._evidence_fd, fd
        return old

    async def examine(self, folder: Path) -> RankState:
        """Asks the worker where it is, and saves its stacks and flight record in `folder`."""
        if self._has_failed:  # It may live on, to recover in place, but it takes no part.
            return RankState(self._rank, False, "X")
        self._answer = None
        self._described.clear()
        stem = folder / f"rank-{self._rank:05}"
        stack_file = stem.with_suffix(".stacks.txt")
        if stacks.process_state(self.pid) not in "TtXZ":
            self.send(local.Describe(str(stack_file), str(stem.with_suffix(".flight.json"))))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._described.wait(), ANSWER_SECONDS)
        if not self._answer and self.pid is not None:
            seen, text = await in_thread(stacks.observe, self._rank, self.pid)
            await asyncio.wait([in_thread(_save, stack_file, text)], timeout=ANSWER_SECONDS)
        else:
            seen = RankState(self._rank, False, stacks.process_state(self.pid))
        # On a busy host the answer may have come meanwhile.
        return replace(self._answer, process=seen.process) if self._answer else seen

    def close(self) -> None:
        self._hang_up()
        self.child_socket.close()
        _close(self.swap_evidence())

    def _drain(self) -> None:
        try:
            while True:
                message, fd = self._channel.receive()
                if isinstance(message, local.Claim):
                    _close(self.swap_evidence(fd))
                elif isinstance(message, local.Left):
                    self._left.set()
                elif isinstance(message, msg.Failed):
                    self._has_failed = True
                elif isinstance(message, local.Described):
                    self._answer = message.state
                    if message.done:
                        self._described.set()
                self._post(ev.FromWorker(self._rank, message))
        except BlockingIOError:
            pass
        except EOFError:
            asyncio.get_running_loop().remove_reader(self._channel.socket)

    def _hang_up(self) -> None:
        if self._channel.socket.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._channel.socket)
            self._channel.socket.close()


def _close(fd: int | None) -> None:
    if fd is not None:
        os.close(fd)


def _save(path: Path, text: str) -> None:
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
