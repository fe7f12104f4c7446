"""A host's workers: starts them, serves them slots and sources, and reports for them as one."""

import asyncio
import signal
import socket
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import get_args

from slurmft.agent.auditor import Evidence
from slurmft.agent.environment import worker_environment
from slurmft.agent.examination import Patient
from slurmft.agent.forker import Forker
from slurmft.agent.peers import Peers
from slurmft.agent.snapshot_cache import Bay, SnapshotCache
from slurmft.agent.sources import Sources
from slurmft.agent.zygote import Fork
from slurmft.checkpoint.ids import SnapshotId
from slurmft.config import Config
from slurmft.config.ranks import ranks_on_node
from slurmft.health.blame import Failure, is_communication_error
from slurmft.history.rundir import Launch, RunDir, tail
from slurmft.protocol import local, unclaimed
from slurmft.protocol import messages as msg
from slurmft.protocol.barrier import Barrier, SnapshotBarrier
from slurmft.system import packets

_MILESTONES = get_args(msg.Milestone)


@dataclass
class Services:
    """What lasts from one crew to the next."""

    run: RunDir
    config: Config
    launch: Launch
    forker: Forker
    shelf: SnapshotCache
    peers: Peers
    report: Callable[[msg.AgentMessage], None]
    spawn: Callable[[Coroutine[None, None, None]], object]


@dataclass
class Member:
    channel: packets.Packets[local.FromWorker]
    patient: Patient
    wanted_bytes: int | None = None
    granted: Bay | None = None
    stopping: bool = False
    ended: bool = False
    raised: bool = False
    sources: Sources = field(init=False)


class WorkerGroup:
    def __init__(self, services: Services, start: msg.Start, listener: socket.socket) -> None:
        """Forks the workers. `listener` becomes the rendezvous store if this host has seat 0."""
        assert start.node_rank is not None
        self._services = services
        self._report = services.report
        self._members: dict[int, Member] = {}
        self._killing = self._pausing = self._uses_worker = self._terminated = False
        self._all_ended = asyncio.Event()
        self.steps_done = 0
        self._evidence = Evidence(
            services.peers, services.config.cluster.ranks_per_host, self._report
        )
        ranks = ranks_on_node(services.config, start.node_rank)
        self._spawned: Barrier[int, int] = Barrier(ranks)
        self._finished: Barrier[int, bool] = Barrier(ranks)
        self._paused: Barrier[int, int] = Barrier(ranks)
        forker, run, script = services.forker, services.run, services.launch.script
        forker.on_forked, forker.on_exited = self._on_forked, self._on_exited
        services.shelf.on_free = self._grant
        if start.node_rank == 0:
            log = str(run.logs / "rendezvous.log")
            forker.fork(Fork("rendezvous", None, start.generation, [], {}, log), listener)
        for rank in ranks:
            ours, theirs = packets.pair()
            ours.setblocking(False)
            patient = Patient(rank, partial(self._send, rank))
            self._members[rank] = Member(packets.Packets(ours, local.FromWorker), patient)
            asyncio.get_running_loop().add_reader(ours, self._drain, rank)
            env = worker_environment(run, services.config, services.launch, start, rank)
            env["SLURMFT_STACK_FILE"] = str(patient.stack_file)
            log = str(run.rank_log(rank))
            forker.fork(Fork("worker", rank, start.generation, script, env, log), theirs)
        self._begin(start)

    def rewind(self, start: msg.Start) -> None:
        """The workers, waiting in Worker.restore, go on into a new generation."""
        self._begin(start)
        for rank in self._members:
            self._on_message(rank, local.Open())

    def tell(self, order: msg.ForWorkers) -> None:
        self._pausing |= isinstance(order, msg.Pause)
        for rank, member in self._members.items():
            self._send(rank, order)
            if member.ended and isinstance(order, msg.Pause):
                self._on_message(rank, msg.Paused(self._generation, 0))

    async def examine(self) -> None:
        generation = self._generation
        folder = self._services.run.logs / f"hang-{generation}"
        patients = [member.patient for member in self._members.values()]
        states = await asyncio.gather(*(patient.examine(folder) for patient in patients))
        self._report(msg.Examined(generation, states))

    def on_sigterm(self) -> None:
        """A script with no Worker may now exit in any way: it has neither finished nor failed."""
        self._terminated = not self._uses_worker

    async def terminate(self, seconds: float) -> None:
        """Gives a script with no Worker time to save."""
        self.on_sigterm()
        if self._terminated:
            for rank in self._members:
                self._send(rank, local.Terminate())
            with suppress(TimeoutError):
                await asyncio.wait_for(self._all_ended.wait(), seconds)

    async def kill(self) -> None:
        """Ends the workers. All that they sent before dying is handled, so no snapshot is lost."""
        self._killing = True
        await self._services.forker.kill_all()
        self._services.shelf.on_free = lambda: None
        self._evidence.close()
        for member in self._members.values():
            member.sources.close()
            member.patient.close()

    def _begin(self, start: msg.Start) -> None:
        self._generation = start.generation
        self._reached = {milestone: Barrier[int, None](self._members) for milestone in _MILESTONES}
        self._loop_ended_at = self._wanted_step = -1
        self._section = (0, 0.0)  # the step, and until when the controller has been told to wait
        self._restored: Barrier[int, tuple[msg.Tier | None, bytes]] = Barrier(self._members)
        self._steps: Barrier[int, msg.StepDone] = Barrier(self._members)
        self._traced: Barrier[int, msg.Traced] = Barrier(self._members)
        self._rewinding: Barrier[int, None] = Barrier(self._members)
        self._snapshots = SnapshotBarrier(self._members, start.resume_step)
        for rank, member in self._members.items():
            member.sources = Sources(self._services.shelf, self._services.peers, start, rank)

    def _drain(self, rank: int) -> None:
        member = self._members[rank]
        try:
            while True:
                message, fd = member.channel.receive()
                if isinstance(message, local.Claim):
                    self._evidence.add(self._generation, rank, message, fd)
                else:
                    self._on_message(rank, message)
        except BlockingIOError:
            pass
        except EOFError:
            asyncio.get_running_loop().remove_reader(member.channel.socket)

    def _on_message(self, rank: int, message: local.FromWorker) -> None:
        member, generation = self._members[rank], self._generation
        match message:
            case msg.StepDone():
                if reports := self._steps.add(rank, message, message.step):
                    self.steps_done += 1
                    self._report(msg.merge_steps(list(reports.values())))
            case local.Reserve():
                member.wanted_bytes = message.nbytes
                self._take_back(member)
                self._grant()
            case local.Sealed() if bay := member.granted:
                bay.id = SnapshotId(generation, message.step)
                bay.nbytes, bay.tier = message.nbytes, "memory"
                self._take_back(member)
                self._on_snapshot(rank, message.step, taken=True)
            case local.Skipped():
                self._on_snapshot(rank, message.step, taken=False)
            case local.Open():
                self._services.spawn(self._offer(rank, member.sources, message.corrupt))
            case msg.Reached():
                self._uses_worker |= message.milestone == "build"
                self._terminated &= not self._uses_worker
                if self._reached[message.milestone].add(rank, None):
                    self._report(message)
            case local.Loaded():
                if found := self._restored.add(rank, (member.sources.accept(), message.unclaimed)):
                    tiers = [tier for tier, _ in found.values() if tier]
                    left = unclaimed.common(packed for _, packed in found.values())
                    self._report(msg.Restored(generation, tiers, unclaimed.pack(left)))
            case msg.CheckpointWanted() if message.step > self._wanted_step:
                self._wanted_step = message.step
                self._report(message)
            case msg.LoopEnded() if message.step > self._loop_ended_at:
                self._loop_ended_at = message.step
                self._report(message)
            case msg.Paused():
                if steps := self._paused.add(rank, message.step):
                    self._report(msg.Paused(generation, max(steps.values())))
            case msg.Rewind():
                if self._rewinding.add(rank, None, message.step):
                    self._report(message)
            case msg.NotFinite() | msg.Found():
                self._report(message)
            case msg.Traced():
                if traces := self._traced.add(rank, message):
                    finite = all(trace.finite for trace in traces.values())
                    origins = {r: op for t in traces.values() for r, op in t.origins.items()}
                    self._report(msg.Traced(generation, finite, origins))
            case msg.Section():
                until = time.monotonic() + message.seconds
                if (message.step, until - 1) > self._section:
                    self._section = (message.step, until)
                    self._report(message)
            case local.Described():
                member.patient.answer = message.state
                if message.done:
                    member.patient.done.set()
            case local.Stopping():
                member.stopping = True
            case msg.Failed() if not self._terminated:
                member.raised = True
                self._report(msg.Failed(generation, message.failure))

    async def _offer(self, rank: int, sources: Sources, corrupt: str) -> None:
        generation = self._generation
        if offer := await sources.next(corrupt):
            self._send(rank, *offer)
        else:
            self._report(msg.Unrestorable(generation, rank, sources.why_not()))

    def _on_snapshot(self, rank: int, step: int, taken: bool) -> None:
        complete, voided = self._snapshots.add(rank, step, taken)
        for void in voided:
            self._report(msg.Snapshotted(self._generation, void, taken=False))
        if complete:
            self._report(msg.Snapshotted(self._generation, step, taken=True))

    def _grant(self) -> None:
        shelf = self._services.shelf
        for rank, member in self._members.items():
            # While workers die, a grant could only erase a snapshot that is still of use.
            if member.wanted_bytes is None or self._killing:
                continue
            if bay := shelf.claim(rank, member.wanted_bytes):
                member.granted, member.wanted_bytes = bay, None
                self._send(rank, local.Grant(bay.number, shelf.numbers(rank)), bay.slot.fd)

    def _take_back(self, member: Member) -> None:
        if bay := member.granted:
            member.granted = None
            self._services.shelf.release(bay)

    def _send(
        self, rank: int, order: local.ToWorker | msg.ForWorkers, fd: int | None = None
    ) -> None:
        with suppress(OSError):  # it has died, which the zygote will report
            self._members[rank].channel.send(order, fd)

    def _on_forked(self, rank: int, pid: int) -> None:
        self._members[rank].patient.pid = pid
        if pids := self._spawned.add(rank, pid):
            self._report(msg.Spawned(self._generation, pids))

    def _on_exited(self, rank: int, status: int) -> None:
        member = self._members[rank]
        self._drain(rank)
        asyncio.get_running_loop().remove_reader(member.channel.socket)
        member.channel.socket.close()
        member.ended, member.wanted_bytes, member.patient.pid = True, None, None
        self._take_back(member)
        if all(other.ended for other in self._members.values()):
            self._all_ended.set()
        if status == 0 or self._terminated:
            if self._pausing:
                self._on_message(rank, msg.Paused(self._generation, 0))
            if stopped := self._finished.add(rank, member.stopping or self._terminated):
                self._report(msg.Finished(self._generation, any(stopped.values())))
        elif not member.raised and not (self._killing and status == -signal.SIGKILL):
            self._report(msg.Failed(self._generation, self._describe_exit(rank, status)))

    def _describe_exit(self, rank: int, status: int) -> Failure:
        evidence = tail(self._services.run.rank_log(rank)).rpartition("slurmft: generation")[2]
        evidence = evidence.partition("\n")[2]
        summary = f"exited with status {status}"
        if status < 0:
            summary = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        # NCCL's watchdog, and gloo's threads, abort the process when another rank is gone.
        communication = status != -signal.SIGKILL and is_communication_error(evidence)
        return Failure(rank, time.time(), summary, evidence, communication, signalled=status < 0)
