"""The process that a user or Slurm starts. It decides nothing, so that it has no cause to fail.

It holds the lease, keeps a controller running, starts agents, and is the only one to talk to Slurm.
"""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from slurmft.control import events as ev
from slurmft.errors import Error
from slurmft.history.entries import HostRecord, StateChanged
from slurmft.history.journal import JournalWriter, read_record
from slurmft.history.lease import DisplacedError, Lease, Missing
from slurmft.history.rundir import RunDir
from slurmft.launcher.bad_hosts import BadHosts
from slurmft.launcher.exporter import exporting
from slurmft.launcher.signals import SIGNALS, signals_blocked
from slurmft.system import files, packets
from slurmft.system.threads import in_thread

REFUSED_STATUS = 3  # the controller ended with a message for the user, not with a crash
UNRECORDED_STATUS = 4  # it ended the launch, and could not journal that
MAX_QUICK_DEATHS = 5
QUICK_SECONDS = 10.0
FROZEN_SECONDS = 60.0
RENEW_SECONDS = 1.0
MOVED_SECONDS = 10.0  # for a run directory that was moved by mistake to be put back
Post = Callable[[ev.FromSupervisor], None]
log = logging.getLogger(__name__)


class Agents(Protocol):
    """One machine's processes, or Slurm steps."""

    def start(self, hosts: list[str], post: Post) -> None: ...
    def retire(self, host: str) -> None: ...
    async def close(self) -> None: ...


class Site(Protocol):
    """What surrounds the run: a terminal, or a Slurm job."""

    async def watch(self, post: Post) -> None: ...
    async def on_signal(self, name: str, from_agent: bool, post: Post) -> None: ...
    async def on_cordoned(self, host: HostRecord) -> None: ...
    async def is_reachable(self) -> bool: ...


class Pool(Protocol):
    """The extra jobs from which more hosts join the run."""

    async def watch(self, post: Post) -> None: ...
    def news(self) -> list[ev.FromSupervisor]: ...
    def on_message(self, message: ev.ToSupervisor) -> None: ...
    def on_ending(self) -> None: ...


class Supervisor:
    """Owns the controller's process, the lease's renewals, and which hosts have an agent."""

    def __init__(
        self,
        run: RunDir,
        lease: Lease,
        agents: Agents,
        site: Site,
        bad_hosts: BadHosts,
        ip: str,
        pool: Pool | None = None,
    ) -> None:
        self._run = run
        self._lease = lease
        self._agents = agents
        self._site = site
        self._bad_hosts = bad_hosts
        self._ip = ip
        self._pool = pool
        self._channel: packets.Packets[ev.ToSupervisor] | None = None
        self._stops: list[ev.StopRequested] = []
        self._started: set[str] = set()  # the hosts that have been given an agent, until cordoned
        self._gone: dict[str, ev.HostGone] = {}  # those of them whose agent has ended
        self._signals_in_hand: set[tuple[str, bool]] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._cut_off = self._was_cut_off = self._begun = False
        self._silent_seconds = 0.0  # since the controller was last heard

    async def run(self, mode: str, hosts: list[str]) -> None:
        """Starts agents on `hosts`, and returns when a controller has ended the launch."""
        loop = asyncio.get_running_loop()
        for number in SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
                loop.add_signal_handler(number, self._on_signal, number.name, False)
        self._spawn(self._site.watch(self._post))
        if self._pool:
            self._spawn(self._pool.watch(self._post))
        try:
            async with exporting(self._run):
                await _first_of(self._keep_controller(mode, hosts), self._renew())
        finally:
            await self._agents.close()
            # Ignore signals from here on: a requeue sends some here, and must not be cut short.
            for number in SIGNALS:
                loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_IGN)

    async def _keep_controller(self, mode: str, hosts: list[str]) -> None:
        quick_deaths, has_agents = 0, bool(hosts)
        while True:
            began_at, controller = time.monotonic(), self._start_controller(mode)
            if hosts:
                self._start_agents(hosts)
            if (status := await self._wait_for(controller)) == 0:
                return
            if status == UNRECORDED_STATUS:
                raise Error(f"the run has ended, but {self._run.path} could not record how")
            quick_deaths = (quick_deaths + 1) * (time.monotonic() - began_at < QUICK_SECONDS)
            if not await in_thread(self._lease.is_held):
                await self._stand_down()
            if status == REFUSED_STATUS or (status > 0 and quick_deaths > MAX_QUICK_DEATHS):
                raise Error("the controller could not go on; the same command resumes the run")
            log.warning("the controller ended with status %d; starting another", status)
            await in_thread(self._lease.advance)
            if has_agents and self._begun:
                await self._catch_up()
            mode, hosts = "adopt" if self._begun and mode == "launch" else mode, []

    async def _catch_up(self) -> None:
        """Carries out the cordons and readmissions that a dying controller only journaled."""
        with suppress(Error):  # The next controller will report it.
            record = await in_thread(read_record, self._run)
            readmitted = []
            for host in record.hosts.values():
                if host.state == "cordoned" and host.id in self._started:
                    self._on_message(ev.Cordoned(host))
                elif host.state != "cordoned" and host.id not in self._started:
                    if not host.on_probation:
                        self._on_message(ev.Readmitted(host.id))
                    readmitted.append(host.id)
            if readmitted and not record.exit_plan:
                self._start_agents(readmitted)

    def _start_agents(self, hosts: list[str]) -> None:
        self._started.update(hosts)
        for host in hosts:
            self._gone.pop(host, None)
        self._agents.start(hosts, self._post)

    def _start_controller(self, mode: str) -> subprocess.Popen[bytes]:
        ours, theirs = packets.pair()
        ours.setblocking(False)
        fd = theirs.fileno()
        lease = self._lease
        arguments = [self._run.path, lease.epoch, lease.token, mode, self._ip, os.getpid(), fd]
        with theirs, signals_blocked():
            controller = subprocess.Popen(
                [sys.executable, "-P", "-m", "slurmft.launcher.controller_process"]
                + [str(argument) for argument in arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[fd],
            )
        self._channel = packets.Packets(ours, ev.ToSupervisor)
        self._lease.controller_pid, self._silent_seconds = controller.pid, 0.0
        asyncio.get_running_loop().add_reader(ours, self._drain)
        for stop in self._stops:
            self._channel.send(stop)
        for event in [*(self._pool.news() if self._pool else ()), *self._gone.values()]:
            self._post(event)
        return controller

    async def _wait_for(self, controller: subprocess.Popen[bytes]) -> int:
        ended = in_thread(controller.wait)
        try:
            while not ended.done():
                await asyncio.wait([ended], timeout=1)
                if self._begun and self._silent_seconds > FROZEN_SECONDS:
                    controller.kill()
        finally:
            controller.kill()
        self._drain()
        assert self._channel
        asyncio.get_running_loop().remove_reader(self._channel.socket)
        self._channel.socket.close()
        self._channel = None
        return ended.result()

    async def _stand_down(self) -> None:
        """Ends a supervisor that has lost the lease.

        If it was cut off, it first keeps the batch script alive: its exit would end the job, which
        the new controller must requeue.
        """
        if self._was_cut_off:
            await asyncio.sleep(FROZEN_SECONDS * 10)
        raise Error(f"another controller has taken over {self._run.path}")

    def _post(self, event: ev.FromSupervisor) -> None:
        if isinstance(event, ev.StopRequested) and event not in self._stops:
            self._stops.append(event)
            if self._pool:
                self._pool.on_ending()
        elif isinstance(event, ev.HostGone) and event.host in self._started:
            self._gone[event.host] = event
        with suppress(OSError):  # the next controller finds out for itself
            if self._channel:
                self._channel.send(event)

    def _drain(self) -> None:
        assert self._channel
        try:
            while True:
                self._on_message(self._channel.receive()[0])
        except BlockingIOError:
            pass
        except EOFError:
            asyncio.get_running_loop().remove_reader(self._channel.socket)

    def _on_message(self, message: ev.ToSupervisor) -> None:
        self._begun, self._silent_seconds = True, 0.0
        if self._pool:
            self._pool.on_message(message)
        match message:
            case ev.Alive() if message.url != self._lease.url:
                self._lease.url = message.url
                in_thread(self._renew_now)
            case ev.StartAgents():
                self._start_agents(message.hosts)
            case ev.Cordoned():
                self._started.discard(message.host.id)
                self._gone.pop(message.host.id, None)
                self._bad_hosts.note(message.host)
                self._agents.retire(message.host.id)
                if not (message.host.on_probation and message.host.probations):  # It has been told.
                    self._spawn(self._site.on_cordoned(message.host))
            case ev.Readmitted():
                self._bad_hosts.note_readmitted(message.host)
            case ev.CheckNetwork():
                self._spawn(self._check_network())
            case ev.Signalled():
                self._on_signal(message.name, True)

    def _on_signal(self, name: str, from_agent: bool) -> None:
        async def handle() -> None:
            await self._site.on_signal(name, from_agent, self._post)
            self._signals_in_hand.remove((name, from_agent))

        if (name, from_agent) not in self._signals_in_hand:  # thousands of agents get it at once
            self._signals_in_hand.add((name, from_agent))
            self._spawn(handle())

    async def _check_network(self) -> None:
        """While this host is cut off it lets the lease run out, so that another can take over."""
        interrupted = False
        while not await self._site.is_reachable():
            interrupted = self._cut_off = self._was_cut_off = True
            await asyncio.sleep(RENEW_SECONDS)
        self._cut_off = False
        self._post(ev.NetworkChecked(interrupted))

    async def _renew(self) -> None:
        """Ends only by raising DisplacedError."""
        device, missing_seconds = await in_thread(_device_of, self._run.path), 0.0
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            try:
                await in_thread(self._renew_once)
            except Missing:
                missing_seconds += RENEW_SECONDS
                unmounted = device != await in_thread(_device_of, self._run.path)
                if missing_seconds > (files.MAX_OUTAGE_SECONDS if unmounted else MOVED_SECONDS):
                    raise DisplacedError(
                        f"{self._run.path} was moved, deleted or unmounted while the run was live, "
                        "so this launch has ended: resume with run.dir set to where it is now"
                    ) from None
            except OSError:
                pass
            else:
                # Silence is counted in renewals, so that a suspended machine or a failing file
                # system is not taken for a frozen controller.
                self._silent_seconds += RENEW_SECONDS
                missing_seconds = 0.0

    def _renew_once(self) -> None:
        with files.no_retry():
            if not self._cut_off:
                self._lease.renew()

    def _renew_now(self) -> None:
        with suppress(OSError, DisplacedError):  # The next regular renewal deals with these.
            self._renew_once()

    def _spawn(self, job: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(job))
        task.add_done_callback(self._tasks.discard)


async def _first_of(*jobs: Coroutine[None, None, None]) -> None:
    """Returns or raises as the first job to end does, and cancels the others."""
    tasks = [asyncio.create_task(job) for job in jobs]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if task in done).result()


@files.retrying
def _device_of(path: Path) -> int:
    """The file system that has this path, or would have it."""
    return next(folder for folder in (path, *path.parents) if folder.exists()).stat().st_dev


def give_up(run: RunDir, reason: str) -> None:
    """Journals that a run which was to be requeued has failed instead, and sends its alerts."""

    async def page() -> None:
        async with exporting(run):
            pass

    lease = Lease(run)
    try:
        journal = JournalWriter(run, lease.epoch)
        journal.append([StateChanged(time.time(), "failed", reason)])
        journal.close()
        asyncio.run(page())
    finally:
        lease.release()
