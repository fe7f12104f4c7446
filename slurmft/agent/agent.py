"""Carries out the controller's orders on one host."""

import asyncio
import logging
import os
import signal
import socket
from contextlib import aclosing, suppress

from msgspec.structs import replace

from slurmft.agent.auditor import repeat
from slurmft.agent.compile_cache import CompileCache, local_folder
from slurmft.agent.environment import zygote_environment
from slurmft.agent.forker import Forker
from slurmft.agent.peers import Peers
from slurmft.agent.preflight import preflight
from slurmft.agent.probes import Watch, wait_for_gpu_memory
from slurmft.agent.snapshot_cache import SnapshotCache, slots_per_rank
from slurmft.agent.uplink import Uplink
from slurmft.agent.uploader import Uploader
from slurmft.agent.worker_group import Services, WorkerGroup
from slurmft.agent.zygote import SLURM_SIGNALS
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.repository import Repository
from slurmft.config import Config
from slurmft.config.ranks import ranks_on_node
from slurmft.health.findings import Finding
from slurmft.history.rundir import RunDir
from slurmft.protocol import messages as msg
from slurmft.system.network import own_ip
from slurmft.system.threads import in_thread

CACHE_SECONDS = 20.0
MISSES_TO_NOTE = 3
log = logging.getLogger(__name__)


class Agent:
    def __init__(self, run: RunDir, host: str, tasks: asyncio.TaskGroup) -> None:
        os.environ["SLURMFT_HOST"] = self._host = host
        self._run = run
        self._launch = launch = run.launch()
        self._config = config = Config.load(launch.config_file)
        self._ip = own_ip(config.cluster.interface, launch.controller_ip)
        # On one machine all share torch's own cache, as they do one that the user has named.
        shared = launch.one_machine or "TORCHINDUCTOR_CACHE_DIR" in os.environ
        self._cache = None if shared else local_folder(run)
        self._forker = Forker(launch.cwd, zygote_environment(config, launch, self._ip, self._cache))
        self._shelf = SnapshotCache(slots_per_rank(config))
        self._peers = Peers(
            self._shelf, launch.secret, self._ip, config.health.host_silence_seconds
        )
        uri = run.checkpoint_uri(config.checkpoint.uri)
        self._uploader = Uploader(self._shelf, Repository(uri, config.checkpoint.compression))
        self._uplink = Uplink(run, launch.secret, config.health, self._introduce)
        self._report = self._uplink.send
        self._spawn = tasks.create_task
        self._services = Services(
            run, config, launch, self._forker, self._shelf, self._peers, self._report, self._spawn
        )
        self._crew: WorkerGroup | None = None
        self._job: asyncio.Task[None] | None = None  # a preflight, or a crew that is to be forked
        self._audit: asyncio.Task[None] | None = None
        self._mirrors: list[tuple[msg.Address, list[int]]] = []
        self._misses = 0
        self._standing: msg.Standing | None = None
        self._warm = False
        self._listener = socket.socket()

    async def run(self) -> None:
        """Returns when the agent is dismissed, or finds no controller for a long time."""
        for number in SLURM_SIGNALS if "SLURM_JOB_ID" in os.environ else ():
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        self._spawn(self._uplink.beat())
        self._spawn(self._peers.serve(self._spawn))
        self._spawn(Watch(self._config, self._run.path, self._report_finding).run())
        if self._cache:
            self._spawn(self._share(CompileCache(self._run.compile_cache, self._cache)))
        async with aclosing(self._uplink.orders()) as orders:
            async for order in orders:
                if isinstance(order, msg.Dismiss):
                    log.info("dismissed: %s", order.reason)
                    break
                await self._obey(order)
        await self._end_children()
        self._forker.close()
        if self._cache:
            with suppress(OSError):
                self._cache.rmdir()  # unless something was compiled

    def _on_signal(self, number: signal.Signals) -> None:
        self._report(msg.Signalled(number.name))
        if self._crew and number == signal.SIGTERM:  # which the workers have had too
            self._crew.on_sigterm()

    def _introduce(self) -> msg.Join:
        return msg.Join(self._host, os.getpid(), self._peers.address, self._warm, self._standing)

    async def _obey(self, order: msg.Order) -> None:
        match order:
            case msg.Preflight() if not self._crew and all(
                t.done() for t in (self._job, self._audit) if t
            ):
                self._job = self._spawn(self._preflight(order))
            case msg.Halt() if self._warm:
                await self._halt(order)
            case msg.Start():
                self._start(order)
            case msg.Retain():
                self._shelf.retain(order)
                self._standing = self._standing and replace(self._standing, retain=order)
                if order.replicate and self._mirrors:
                    self._spawn(self._replicate(order.replicate))
            case msg.Persist():
                self._spawn(self._persist(order))
            case msg.Repeat() if self._warm:
                self._audit = self._spawn(self._repeat(order))
            case msg.Examine() if self._crew:
                self._spawn(self._crew.examine())
            case msg.ForWorkers() if self._crew:
                self._crew.tell(order)

    async def _halt(self, order: msg.Halt) -> None:
        self._standing = None
        if self._crew and order.grace_seconds:
            await self._crew.terminate(order.grace_seconds)
        if order.kill and await self._end_children() and self._has_own_gpus():
            patience_seconds = self._config.health.stop_seconds / 2
            if finding := await wait_for_gpu_memory(patience_seconds):
                self._report_finding(finding)
        # Listening from now, so no one else can take the port, and no worker is ever refused.
        self._listener.close()
        self._listener = socket.create_server((self._ip, 0), backlog=65535)
        port = self._listener.getsockname()[1]
        self._report(msg.Halted(order.generation, self._shelf.holdings(), port))

    async def _end_children(self) -> bool:
        """Returns whether there were any."""
        busy = any([task.cancel() for task in (self._job, self._audit) if task] + [self._crew])
        await (self._crew.kill() if self._crew else self._forker.kill_all())
        self._crew = self._job = self._audit = None
        return busy

    def _has_own_gpus(self) -> bool:
        return self._config.train.device != "cpu" and not self._launch.one_machine

    def _start(self, order: msg.Start) -> None:
        log.info(
            "generation %d, seat %s, step %d", order.generation, order.node_rank, order.resume_step
        )
        own = [] if order.node_rank is None else ranks_on_node(self._config, order.node_rank)
        self._mirrors = order.mirrors
        self._standing = msg.Standing(order.node_rank, bool(order.mirrors), order.retain)
        self._shelf.begin(own, [rank for _, ranks in order.mirrors for rank in ranks], order.retain)
        if self._crew and not order.fork:
            self._crew.rewind(order)
        elif own:
            self._job = self._spawn(self._muster(order))

    async def _preflight(self, order: msg.Preflight) -> None:
        parts = (self._run, self._config, self._launch, self._forker, self._peers)
        for finding in await preflight(*parts, order.others):
            self._report_finding(finding)
        self._warm = True
        self._report(msg.Checked())

    async def _muster(self, order: msg.Start) -> None:
        await self._forker.ready.wait()
        self._crew = WorkerGroup(self._services, order, self._listener)

    async def _replicate(self, id: SnapshotId) -> None:
        fetches = [
            self._peers.fetch(source, id, rank)
            for source, ranks in self._mirrors
            for rank in ranks
            if not self._shelf.find(rank, id)
        ]
        ok = all(await asyncio.gather(*fetches))
        self._report(msg.Replicated(id, ok))
        self._misses = 0 if ok else self._misses + 1
        if self._misses == MISSES_TO_NOTE:
            summary = "snapshots cannot be copied from a peer"
            self._report_finding(Finding("peer", "note", summary, "see the agent's log"))

    async def _repeat(self, order: msg.Repeat) -> None:
        if self._job:
            await asyncio.wait([self._job])  # a preflight wants the chips to itself
        device = self._config.train.device
        self._report(await repeat(order, self._forker, self._peers, device))

    async def _persist(self, order: msg.Persist) -> None:
        self._report(await self._uploader.persist(order))

    async def _share(self, cache: CompileCache) -> None:
        parallel = self._config.parallel
        pipeline_hosts = parallel.tp * parallel.pp / self._config.cluster.ranks_per_host
        while True:
            seat = self._standing.node_rank if self._standing else None
            if not self._crew:
                await in_thread(cache.fetch)
            elif seat is not None and seat < pipeline_hosts and self._crew.steps_done > 1:
                await in_thread(cache.publish, seat)
            await asyncio.sleep(CACHE_SECONDS)

    def _report_finding(self, finding: Finding) -> None:
        log.warning("%s: %s\n%s", finding.action, finding.summary, finding.evidence)
        self._report(msg.Found(finding))
