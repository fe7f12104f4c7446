"""A run on one machine, where each "host" is an agent process."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from slurmft.config import Config
from slurmft.config.ranks import node_count
from slurmft.control.events import HostGone, StopRequested
from slurmft.errors import InputError
from slurmft.history.entries import HostRecord
from slurmft.history.rundir import RunDir, tail
from slurmft.launcher.signals import signals_blocked
from slurmft.launcher.supervisor import Post
from slurmft.system import files
from slurmft.system.threads import in_thread

MAX_LOCAL_PROCESSES = 256
DISMISSAL_SECONDS = 5.0


def local_hosts(config: Config) -> list[str]:
    ranks = config.parallel.world_size + config.cluster.spares
    if ranks > MAX_LOCAL_PROCESSES:
        raise InputError(
            f"{ranks:,} ranks and spares are too many for one machine, where the limit is "
            f"{MAX_LOCAL_PROCESSES}: use `slurmft submit`, or lower parallel.tp, pp and dp"
        )
    return [f"host{index}" for index in range(node_count(config) + config.cluster.spares)]


class LocalAgents:
    """Owns the agents' processes on this machine, and the tasks that wait for them to exit."""

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._agents: dict[str, subprocess.Popen[bytes]] = {}
        self._exits: set[asyncio.Task[None]] = set()

    def start(self, hosts: list[str], post: Post) -> None:
        for host in hosts:
            command = ["-P", "-m", "slurmft.agent", str(self._run.path), host, str(os.getpid())]
            with _open_log(self._run.agent_log(host)) as log, signals_blocked():
                self._agents[host] = agent = subprocess.Popen(
                    [sys.executable, *command],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # Ctrl-C is for the supervisor alone
                )
            self._exits.add(task := asyncio.create_task(self._watch(host, agent, post)))
            task.add_done_callback(self._exits.discard)

    def retire(self, host: str) -> None:
        if agent := self._agents.pop(host, None):
            agent.kill()  # Kill the agent: it may be frozen, and a spare needs its GPUs.

    async def close(self) -> None:
        if self._exits:
            await asyncio.wait(self._exits, timeout=DISMISSAL_SECONDS)
        for agent in self._agents.values():
            agent.kill()
            _reap(agent)

    async def _watch(self, host: str, agent: subprocess.Popen[bytes], post: Post) -> None:
        status = await in_thread(_reap, agent)
        if self._agents.get(host) is agent:
            reason = f"lost its agent (status {status})"
            post(HostGone(host, reason, tail(self._run.agent_log(host))))


def _open_log(path: Path) -> BinaryIO:
    """Opens an agent's log, or else the null device, so that the agent starts in any case."""
    with suppress(OSError):
        return files.retrying(lambda: path.open("ab"))()
    return open(os.devnull, "ab")


def _reap(agent: subprocess.Popen[bytes]) -> int:
    """Waits for the agent, then wakes its zygote if that is frozen, so that it ends the workers."""
    status = agent.wait()
    with suppress(ProcessLookupError):
        os.killpg(agent.pid, signal.SIGCONT)
    return status


class Terminal:
    """The site of a run that is not a Slurm job."""

    async def watch(self, post: Post) -> None:
        pass

    async def on_signal(self, name: str, from_agent: bool, post: Post) -> None:
        post(StopRequested(f"it got {name}"))

    async def on_cordoned(self, host: HostRecord) -> None:
        pass

    async def is_reachable(self) -> bool:
        return True
