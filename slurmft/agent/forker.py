"""The agent's handle on its zygotes, and through them on the workers' processes."""

import asyncio
import itertools
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from slurmft.agent.zygote import Exited, Fork, Forked, KillAll, Ready, kill_group
from slurmft.system import packets

log = logging.getLogger(__name__)


@dataclass
class _Zygote:
    packets: packets.Packets[Ready | Forked | Exited]
    is_ready: bool = False
    children: dict[int | None, int | None] = field(default_factory=dict)  # rank to pid, once known


class Forker:
    """Owns the zygotes and the tables of their children, and replaces a zygote that dies."""

    def __init__(self, cwd: str, env: dict[str, str]) -> None:
        self._cwd = cwd
        self._env = env
        self._warm: _Zygote | None = None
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
        """Has a zygote fork a child that inherits the socket `end`, and closes our copy of it."""
        zygote = self._plain
        if order.role == "worker" and self._warm and self._warm.is_ready:
            zygote = self._warm
        zygote.children[order.rank] = None
        with end:
            _send(zygote, order, end.fileno())

    async def kill_all(self, spare: Collection[int] = ()) -> None:
        """Returns once every child is gone, but for the ranks to `spare`."""
        for zygote in self._zygotes():
            if zygote.children.keys() - spare:
                _send(zygote, KillAll(list(spare)))
        while any(zygote.children.keys() - spare for zygote in self._zygotes()):
            self._one_exited.clear()
            await self._one_exited.wait()

    def close(self) -> None:
        for zygote in self._zygotes():
            _hang_up(zygote)
        self._process.kill()
        self._process.wait()

    def _zygotes(self) -> list[_Zygote]:
        return [self._plain, self._warm] if self._warm else [self._plain]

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
        self._plain = self._listen_to(ours)

    def _start_warming(self) -> None:
        if not self._warm:
            ours, theirs = packets.pair()
            with theirs:
                _send(self._plain, Fork("zygote", None, 0, [], {}, ""), theirs.fileno())
            self._warm = self._listen_to(ours)

    def _listen_to(self, end: socket.socket) -> _Zygote:
        zygote = _Zygote(packets.Packets(end, Ready | Forked | Exited))
        asyncio.get_running_loop().add_reader(end, self._receive, zygote)
        return zygote

    def _receive(self, zygote: _Zygote) -> None:
        try:
            message, _ = zygote.packets.receive()
        except EOFError:
            self._replace(zygote)
            return
        match message:
            case Ready() if zygote is self._plain:
                self.ready.set()
                self._start_warming()
            case Ready():
                log.info("new workers will come from the warm zygote")
                zygote.is_ready = True
            case Forked():
                zygote.children[message.rank] = message.pid
                if message.rank is not None and message.rank >= 0:
                    self.on_forked(message.rank, message.pid)
            case Exited():
                self._exited(zygote, message.rank, message.status)

    def _exited(self, zygote: _Zygote, rank: int | None, status: int) -> None:
        del zygote.children[rank]
        if rank is not None and rank >= 0:
            self.on_exited(rank, status)
        self._one_exited.set()

    def _replace(self, zygote: _Zygote) -> None:
        _hang_up(zygote)
        if zygote is self._plain:
            status = self._process.wait()
            if not self.ready.is_set():
                raise SystemExit(f"the zygote ended with status {status} while importing torch")
            log.warning("the zygote ended with status %d, taking its workers with it", status)
            self.ready.clear()
        for rank, pid in list(zygote.children.items()):
            if pid:
                kill_group(pid)
            self._exited(zygote, rank, -signal.SIGKILL)
        if zygote is self._plain:
            self._spawn()
            return
        self._warm = None
        if zygote.is_ready:
            log.warning("the warm zygote ended, taking its workers with it")
            if self.ready.is_set():
                self._start_warming()
        else:
            log.info("a warm zygote would hold nothing more, so there is none")


def _send(zygote: _Zygote, order: Fork | KillAll, fd: int | None = None) -> None:
    try:
        zygote.packets.send(order, fd)
    except ConnectionError:
        log.warning("the zygote has just died")  # `_receive` will replace it.


def _hang_up(zygote: _Zygote) -> None:
    asyncio.get_running_loop().remove_reader(zygote.packets.socket)
    zygote.packets.socket.close()
