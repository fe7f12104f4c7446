"""The asyncio shell that runs the agent's state machine on a real host. It decides nothing."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Collection
from contextlib import aclosing, suppress

from slurmft.agent import events as ev
from slurmft.agent.auditor import repeat
from slurmft.agent.compile_cache import CompileCache, local_folder
from slurmft.agent.environment import training_ip, worker_environment, zygote_environment
from slurmft.agent.forker import Forker
from slurmft.agent.logs import Logs
from slurmft.agent.machine import AgentMachine
from slurmft.agent.peers import Peers, is_listening
from slurmft.agent.preflight import preflight
from slurmft.agent.probes import Watch, wait_for_gpu_memory
from slurmft.agent.snapshot_cache import SnapshotCache
from slurmft.agent.uplink import Uplink
from slurmft.agent.uploader import Uploader
from slurmft.agent.worker_process import WorkerProcess
from slurmft.agent.zygote import SLURM_SIGNALS, Fork
from slurmft.checkpoint.repository import Repository
from slurmft.config import Config
from slurmft.health import blame
from slurmft.health.findings import Finding
from slurmft.history.rundir import RunDir
from slurmft.protocol import local
from slurmft.protocol import messages as msg
from slurmft.protocol.pins import older_budget_bytes, slots_per_rank
from slurmft.system.network import own_ip
from slurmft.system.threads import in_thread

COMPILE_CACHE_SECONDS = 20.0
log = logging.getLogger(__name__)


class Agent:
    """Owns a host's processes, sockets and tasks. Carries out actions, and posts their results."""

    def __init__(self, run: RunDir, host: str, tasks: asyncio.TaskGroup) -> None:
        os.environ["SLURMFT_HOST"] = host
        self._run = run
        self._spawn = tasks.create_task
        self._launch = launch = run.launch()
        self._config = config = Config.load(launch.config_file)
        self._ip = ip = own_ip(config.cluster.interface, launch.controller_ip)
        # Agents on one machine share torch's own compile cache, or one that the user has named.
        shared = launch.one_machine or "TORCHINDUCTOR_CACHE_DIR" in os.environ
        self._compiled = None if shared else local_folder(run)
        self._forker = Forker(launch.cwd, zygote_environment(config, launch, ip, self._compiled))
        self._logs = Logs(run.agent_log(host), config.run.log_megabytes << 20)
        cache = SnapshotCache(slots_per_rank(config), older_budget_bytes=older_budget_bytes(config))
        cache.after_use = lambda: self._post(ev.SlotReleased())
        self._peers = Peers(cache, launch.secret, ip, config.health.host_silence_seconds)
        store, uri = config.checkpoint, run.checkpoint_uri(config.checkpoint.uri)
        repository = Repository(uri, store.compression, store.upload_timeout_seconds, launch.claim)
        self._uploader = Uploader(cache, repository)
        self._uplink = Uplink(
            run, launch.secret, config.health, lambda is_open: self._post(ev.Connection(is_open))
        )
        join = msg.Join(host, os.getpid(), self._peers.address)
        self._machine = AgentMachine(join, config.cluster.ranks_per_host, cache)
        self._workers: dict[int, WorkerProcess] = {}
        self._unwanted: set[int] = set()  # survivors that are being killed, since none may stay
        self._forking: dict[str, asyncio.Task[None]] = {}  # tasks that start child processes
        self._listener = socket.socket()

    async def run(self) -> None:
        """Returns when the agent is dismissed, or finds no controller for a long time."""
        for number in SLURM_SIGNALS if "SLURM_JOB_ID" in os.environ else ():
            signalled = msg.Signalled(number.name)
            asyncio.get_running_loop().add_signal_handler(number, self._post, signalled)
        self._spawn(self._uplink.beat())
        self._spawn(self._logs.keep_trimming())
        self._spawn(self._peers.serve(self._spawn))
        self._spawn(Watch(self._config, self._run.path, self._post_finding).run())
        if self._compiled:
            self._spawn(self._share(CompileCache(self._run.compile_cache, self._compiled)))
        self._listening = self._spawn(self._listen())
        await asyncio.wait([self._listening])
        self._forker.on_exited = lambda rank, status: None  # Nobody is left to hear of them.
        await self._kill_children()
        await in_thread(self._logs.drain)
        self._forker.close()
        if self._compiled:
            with suppress(OSError):
                self._compiled.rmdir()  # This fails, and keeps it, if anything was compiled.

    async def _listen(self) -> None:
        async with aclosing(self._uplink.orders()) as orders:
            async for order in orders:
                self._post(order)

    def _post(self, event: ev.Event) -> None:
        for action in self._machine.handle(event, time.monotonic()):
            self._carry_out(action)

    def _post_finding(self, finding: Finding) -> None:
        log.warning("%s: %s\n%s", finding.action, finding.summary, finding.evidence)
        self._post(msg.Found(finding))

    def _carry_out(self, action: ev.Action) -> None:
        match action:
            case ev.Send():
                self._uplink.send(action.message)
            case ev.ToWorker():
                self._workers[action.rank].send(action.message, action.fd)
            case ev.Fetch():
                self._spawn(self._fetch(action))
            case ev.StartWorkers():
                self._start_workers(action)
            case ev.Stop():
                self._spawn(self._stop(action))
            case ev.ExplainExit():
                text = self._logs.tail(self._run.rank_log(action.rank), blame.LOG_LINES)
                text = text.rpartition("slurmft: generation")[2].partition("\n")[2]
                failure = blame.describe_exit(action.rank, action.status, time.time(), text)
                self._post(msg.Failed(action.generation, failure))
            case ev.OfferEvidence():
                fds = {rank: worker.swap_evidence() for rank, worker in self._workers.items()}
                files = {rank: fd for rank, fd in fds.items() if fd is not None}
                self._peers.offer_evidence(action.id, files)
            case msg.Preflight():
                self._forking["preflight"] = self._spawn(self._preflight(action))
            case msg.Repeat():
                self._forking["audit"] = self._spawn(self._repeat(action))
            case msg.Persist():
                self._spawn(self._persist(action))
            case msg.Examine():
                self._spawn(self._examine(action.generation))
            case msg.ProbeHost():
                self._spawn(self._probe_host(action))
            case msg.Dismiss():
                log.info("dismissed: %s", action.reason)
                self._listening.cancel()

    def _start_workers(self, action: ev.StartWorkers) -> None:
        old, self._workers = self._workers, {}
        for rank in action.ranks:
            self._workers[rank] = (
                old.pop(rank) if rank in action.kept else WorkerProcess(rank, self._post)
            )
        for worker in old.values():
            worker.close()  # It exits at that.
        self._unwanted |= {rank for rank, worker in old.items() if worker.pid}
        self._forking["workers"] = self._spawn(self._fork_workers(action.start, action.kept))

    async def _fork_workers(self, start: msg.Start, kept: list[int]) -> None:
        run, forker, generation = self._run, self._forker, start.generation
        log.info("generation %d, node %s, step %d", generation, start.node_rank, start.resume_step)
        if self._unwanted:
            await forker.kill_all(kept)
            await self._await_gpu_memory()
        await forker.ready.wait()
        forker.on_forked = self._on_forked
        forker.on_exited = self._on_exited
        if start.node_rank == 0:
            path = self._logs.pipe_to(run.logs / "rendezvous.log")
            forker.fork(Fork("rendezvous", None, generation, [], {}, path), self._listener)
        for rank, worker in self._workers.items():
            env = worker_environment(run, self._config, self._launch, start, rank)
            if rank in kept:
                if worker.pid:
                    worker.rejoin(local.Rejoin(generation, env))
                    self._on_forked(rank, worker.pid)
                continue
            script, path = self._launch.script, self._logs.pipe_to(run.rank_log(rank))
            forker.fork(Fork("worker", rank, generation, script, env, path), worker.child_socket)

    def _on_forked(self, rank: int, pid: int) -> None:
        self._workers[rank].pid = pid
        self._post(ev.WorkerForked(rank, pid))

    def _on_exited(self, rank: int, status: int) -> None:
        if rank in self._unwanted:
            self._unwanted.remove(rank)
        else:
            self._workers[rank].on_exited(status)

    async def _stop(self, action: ev.Stop) -> None:
        if action.grace_seconds:
            with suppress(TimeoutError):
                async with asyncio.timeout(action.grace_seconds):
                    for worker in self._workers.values():
                        await worker.exited.wait()
        if action.kill:
            await self._end_workers(action.spare)
        # Listen from now on, so that nobody else can take the port and no worker is refused.
        self._listener.close()
        ip = training_ip(self._config, self._ip)
        self._listener = socket.create_server((ip, 0), backlog=65535)
        survivors = [rank for rank, worker in self._workers.items() if worker.is_waiting]
        self._post(ev.Stopped(self._listener.getsockname()[1], survivors))

    async def _end_workers(self, spare: list[int]) -> None:
        health = self._config.health
        seconds = min(health.leave_seconds, health.stop_seconds / 4)
        leaving = asyncio.gather(*(self._workers[rank].leave(seconds) for rank in spare))
        busy = await self._kill_children(spare)
        await leaving
        await self._kill_children([rank for rank in spare if self._workers[rank].is_waiting])
        if busy and not self._workers:
            await self._await_gpu_memory()

    async def _await_gpu_memory(self) -> None:
        own_gpus = self._config.train.device != "cpu" and not self._launch.one_machine
        if own_gpus and (
            finding := await wait_for_gpu_memory(self._config.health.stop_seconds / 2)
        ):
            self._post_finding(finding)

    async def _kill_children(self, spare: Collection[int] = ()) -> bool:
        """Returns whether there were any."""
        busy = bool([task for task in self._forking.values() if task.cancel()] or self._workers)
        await self._forker.kill_all(spare)
        for rank in self._workers.keys() - spare:
            self._workers.pop(rank).close()
        return busy

    async def _preflight(self, order: msg.Preflight) -> None:
        parts = (self._run, self._config, self._launch, self._forker, self._peers)
        for finding in await preflight(*parts, order.others):
            self._post_finding(finding)
        self._post(msg.Checked())

    async def _fetch(self, fetch: ev.Fetch) -> None:
        copies = [self._peers.fetch(source, fetch.id, rank) for source, rank in fetch.shards]
        self._post(ev.Fetched(fetch, all(await asyncio.gather(*copies))))

    async def _persist(self, order: msg.Persist) -> None:
        self._post(await self._uploader.persist(order))

    async def _repeat(self, order: msg.Repeat) -> None:
        if checking := self._forking.get("preflight"):
            await asyncio.wait([checking])  # A preflight needs the chips to itself.
        self._post(await repeat(order, self._forker, self._peers, self._config.train.device))

    async def _examine(self, generation: int) -> None:
        folder = self._run.logs / f"hang-{generation}"
        states = await asyncio.gather(*(w.examine(folder) for w in self._workers.values()))
        self._post(msg.Examined(generation, states))

    async def _probe_host(self, order: msg.ProbeHost) -> None:
        reached = await in_thread(is_listening, order.address, order.seconds)
        self._post(msg.HostProbed(order.host, order.asked_at, reached))

    async def _share(self, cache: CompileCache) -> None:
        """Idle hosts fetch compiled graphs, and the hosts of the first pipeline publish theirs."""
        parallel = self._config.parallel
        pipeline_hosts = parallel.tp * parallel.pp / self._config.cluster.ranks_per_host
        while True:
            group, standing = self._machine.group, self._machine.standing
            node_rank = standing.node_rank if standing else None
            if not group:
                await in_thread(cache.fetch)
            elif node_rank is not None and node_rank < pipeline_hosts and group.steps_done > 1:
                await in_thread(cache.publish, node_rank)
            await asyncio.sleep(COMPILE_CACHE_SECONDS)
