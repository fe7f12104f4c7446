"""The agent's handle on its zygote, and through it on the workers' processes."""

import asyncio
import itertools
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Collection

from slurmft.agent.zygote import Exited, Fork, Forked, KillAll, Ready, kill_group
from slurmft.system import packets

log = logging.getLogger(__name__)


class Forker:
    """Owns the zygote's process and the table of its children, and replaces a zygote that dies."""

    def __init__(self, cwd: str, env: dict[str, str]) -> None:
        self._cwd = cwd
        self._env = env
        self._children: dict[int | None, int | None] = {}  # rank to pid, once that is known
        self._keys = itertools.count(1)
        self._one_exited = asyncio.Event()
        self.ready = asyncio.Event()
        self.on_forked: Callable[[int, int], None] = lambda rank, pid: None
        self.on_exited: Callable[[int, int], None] = lambda rank, status: None
        self._spawn()

    def new_key(self) -> int:
        """Returns a negative number that stands in for the rank of a child that is not a worker."""
        return -next(self._keys)

    def fork(self, order: Fork, end: socket.socket) -> None:
        """Has the zygote fork a child that inherits the socket `end`, and closes our copy of it."""
        self._children[order.rank] = None
        with end:
            self._send(order, end.fileno())

    async def kill_all(self, spare: Collection[int] = ()) -> None:
        """Returns once every child is gone, but for the ranks to `spare`."""
        if self._children.keys() - spare:
            self._send(KillAll(list(spare)))
        while self._children.keys() - spare:
            self._one_exited.clear()
            await self._one_exited.wait()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _send(self, order: Fork | KillAll, fd: int | None = None) -> None:
        try:
            self._packets.send(order, fd)
        except ConnectionError:
            log.warning("the zygote has just died")  # `_receive` will replace it.

    def _spawn(self) -> None:
        ours, theirs = packets.pair()
        arguments = [str(os.getpid()), str(theirs.fileno())]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "slurmft.agent.zygote", *arguments],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                cwd=self._cwd,
                env=self._env,
            )
        self._packets = packets.Packets[Ready | Forked | Exited](ours, Ready | Forked | Exited)
        asyncio.get_running_loop().add_reader(ours, self._receive)

    def _receive(self) -> None:
        try:
            message, _ = self._packets.receive()
        except EOFError:
            self._replace()
            return
        match message:
            case Ready():
                self.ready.set()
            case Forked():
                self._children[message.rank] = message.pid
                if message.rank is not None and message.rank >= 0:
                    self.on_forked(message.rank, message.pid)
            case Exited():
                self._exited(message.rank, message.status)

    def _exited(self, rank: int | None, status: int) -> None:
        del self._children[rank]
        if rank is not None and rank >= 0:
            self.on_exited(rank, status)
        self._one_exited.set()

    def _replace(self) -> None:
        asyncio.get_running_loop().remove_reader(self._packets.socket)
        self._packets.socket.close()
        status = self._process.wait()
        if not self.ready.is_set():
            raise SystemExit(f"the zygote ended with status {status} while importing torch")
        log.warning("the zygote ended with status %d, taking its workers with it", status)
        self.ready.clear()
        for rank, pid in list(self._children.items()):
            if pid:
                kill_group(pid)
            self._exited(rank, -signal.SIGKILL)
        self._spawn()
