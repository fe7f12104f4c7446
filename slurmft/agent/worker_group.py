"""A host's workers, as the agent's state machine sees them. Nothing here does I/O."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from signal import SIGKILL
from typing import Any

from msgspec.structs import replace

from slurmft.agent import events as ev
from slurmft.agent.snapshot_cache import CacheEntry, SnapshotCache
from slurmft.checkpoint.ids import SnapshotId
from slurmft.protocol import local, unclaimed
from slurmft.protocol import messages as msg
from slurmft.protocol.barrier import Barrier, SnapshotBarrier


@dataclass
class WorkerState:
    """What is known of one worker process. It may last for several generations."""

    wanted_bytes: int | None = None
    granted: CacheEntry | None = None
    stopping: bool = False
    exited: bool = False
    raised: bool = False
    reentrant: bool = False


@dataclass
class RestoreState:
    """How far one rank has come through its copies: its own memory, each peer, then the store."""

    holders: list[msg.Address]
    store_untried: bool
    waiting: bool  # whether the worker has asked for a copy
    fetch: ev.Fetch | None = None
    offered: CacheEntry | None = None
    problems: list[str] = field(default_factory=list)


class WorkerGroup:
    """Owns the state of each rank. Gives ranks their slots and copies, and merges their reports."""

    def __init__(
        self,
        start: msg.Start,
        ranks: list[int],
        cache: SnapshotCache,
        act: Callable[[ev.Action], None],
        report: Callable[[msg.AgentMessage], None],
        kept: Collection[int] = (),
    ) -> None:
        self._cache, self._act, self._report = cache, act, report
        self._workers = {rank: WorkerState(reentrant=rank in kept) for rank in ranks}
        self._claims: dict[int, local.Claim] = {}
        self._forked: Barrier[int, int] = Barrier(ranks)
        self._paused: Barrier[int, int] = Barrier(ranks)
        self._finished: Barrier[int, bool] = Barrier(ranks)
        self._killing = self._pausing = self._uses_worker = self._terminated = False
        self.steps_done = 0
        self.begin(start, waiting=False)

    def begin(self, start: msg.Start, waiting: bool) -> None:
        """Enters a generation. Workers that are `waiting` in Worker.restore need not ask again."""
        self._start, self.generation, plan = start, start.generation, start.restore
        self._barriers = defaultdict[str, Barrier[int, Any]](lambda: Barrier(self._workers))
        self._snapshots = SnapshotBarrier(self._workers, start.retain.floor)
        self._last_steps: dict[type, int] = {}  # of reports that one rank makes for all
        self._section = (0, 0.0)  # the step, and until when the controller has been told to wait
        self._restoring: dict[int, RestoreState] = {}
        self._answers: set[tuple[int, int]] = set()
        self.grant_slots()
        for rank in self._workers:
            holders = list(plan.sources[rank]) if plan else []
            self._restoring[rank] = RestoreState(holders, bool(plan and plan.durable), waiting)
            self._offer_copy(rank)  # A spare's fetch overlaps the start of its workers.

    def tell(self, order: msg.ToWorker) -> None:
        self._pausing |= isinstance(order, msg.Pause)
        for rank, worker in self._workers.items():
            if not worker.exited:
                self._act(ev.ToWorker(rank, order))
            elif isinstance(order, msg.Pause):
                self._on_paused(rank, 0)

    def on_sigterm(self) -> None:
        """A script with no Worker may now exit in any way: it has neither finished nor failed."""
        self._terminated = not self._uses_worker

    def on_halt(self, halt: msg.Halt) -> float:
        """Returns the seconds to wait before the kill. Only a script with no Worker needs any."""
        self._killing = halt.kill
        if not halt.grace_seconds or self._uses_worker:
            return 0.0
        self.on_sigterm()
        self.tell(local.Terminate())
        return halt.grace_seconds

    def reentrant(self) -> set[int]:
        return {rank for rank, w in self._workers.items() if w.reentrant and not w.exited}

    def close(self) -> None:
        for worker in self._workers.values():
            self._take_back(worker)

    def grant_slots(self) -> None:
        for rank, worker in self._workers.items():
            if worker.wanted_bytes is not None:
                self._grant_slot(rank, worker.wanted_bytes)

    def on_event(self, event: ev.Event) -> None:
        match event:
            case ev.WorkerForked():
                if pids := self._forked.add(event.rank, event.pid):
                    self._report(msg.Spawned(self.generation, pids))
            case ev.WorkerExited():
                self._on_exited(event.rank, event.status)
            case ev.Fetched():
                ((holder, rank),) = event.fetch.shards
                if (state := self._restoring.get(rank)) and state.fetch is event.fetch:
                    state.fetch = None
                    if not event.ok:
                        state.problems.append(f"peer: {holder.ip} supplied no sound copy")
                    self._offer_copy(rank)
        self.grant_slots()

    def on_message(self, rank: int, message: msg.FromWorker, now: float) -> None:
        worker, generation, barriers = self._workers[rank], self.generation, self._barriers
        match message:
            case msg.StepDone():
                if reports := barriers["step"].add(rank, message, message.step):
                    self.steps_done += 1
                    self._report(msg.merge_steps(list(reports.values())))
            case local.Reserve():
                self._take_back(worker)
                self._grant_slot(rank, message.nbytes)
            case local.Sealed() if entry := worker.granted:
                entry.id = SnapshotId(generation, message.step)
                entry.nbytes, entry.tier = message.nbytes, "memory"
                self._take_back(worker)
                self._on_snapshot(rank, message.step, taken=True)
            case local.Skipped():
                self._on_snapshot(rank, message.step, taken=False)
            case local.Claim():
                self._on_claim(rank, message)
            case local.Open():
                self._on_open(rank, message.corrupt)
            case local.Loaded():
                self._on_loaded(rank, message.unclaimed)
            case msg.Reached():
                self._uses_worker |= message.milestone == "build"
                self._terminated &= not self._uses_worker
                if barriers[message.milestone].add(rank, None):
                    self._report(message)
            case msg.CheckpointWanted() | msg.LoopEnded():
                if message.step > self._last_steps.get(type(message), -1):
                    self._last_steps[type(message)] = message.step
                    self._report(message)
            case msg.Paused():
                self._on_paused(rank, message.step)
            case msg.Rewind():
                if barriers["rewind"].add(rank, None, message.step):
                    self._report(message)
            case msg.NotFinite() | msg.Miscomputed() | msg.Flipped() | msg.Found():
                self._report(message)
            case msg.Answered():  # Most of a host's ranks have the same answers.
                if new := [pair for pair in message.answers if pair not in self._answers]:
                    self._answers.update(new)
                    self._report(replace(message, answers=new))
            case msg.Traced():
                if traces := barriers["trace"].add(rank, message):
                    finite = all(trace.finite for trace in traces.values())
                    origins = {r: op for t in traces.values() for r, op in t.origins.items()}
                    self._report(msg.Traced(generation, finite, origins))
            case msg.Section() if (message.step, now + message.seconds - 1) > self._section:
                self._section = (message.step, now + message.seconds)
                self._report(message)
            case local.Reentrant():
                worker.reentrant = message.is_able
            case local.Stopping():
                worker.stopping = True
                if message.waits:
                    self._on_finished(rank, stopped=True)
            case msg.Failed() if not self._terminated:
                worker.raised = True
                self._report(msg.Failed(generation, message.failure))

    # Restoring.

    def _on_open(self, rank: int, corrupt: str) -> None:
        state = self._restoring[rank]
        state.waiting = True
        if corrupt:
            state.problems.append(corrupt)
            if state.offered:
                state.offered.id = None
        self._offer_copy(rank)

    def _offer_copy(self, rank: int) -> None:
        """Fetches the next copy if none is here, and hands it over if the worker has asked."""
        start, state, plan = self._start, self._restoring[rank], self._start.restore
        if self._killing:
            return
        entry = self._cache.find(rank, plan.id) if plan else None
        if plan and not entry and state.holders and not state.fetch:
            state.fetch = ev.Fetch(plan.id, [(state.holders.pop(0), rank)], is_mirror=False)
            self._act(state.fetch)
        if state.fetch or not state.waiting:
            return
        state.waiting, state.offered = False, entry
        common = (self.generation, start.snapshot_every_steps, start.overrides, start.trace_step)
        if not plan:
            self._act(ev.ToWorker(rank, local.Source(*common, "nothing", None)))
        elif entry:
            source = local.Source(*common, entry.tier, plan.id, entry.number, entry.nbytes)
            self._act(ev.ToWorker(rank, source, entry.slot.fd))
        elif state.store_untried:
            state.store_untried = False
            self._act(ev.ToWorker(rank, local.Source(*common, "store", plan.id)))
        else:
            reason = f"rank {rank} found no good copy ({'; '.join(state.problems)})"
            self._report(msg.Unrestorable(self.generation, rank, reason))

    def _on_loaded(self, rank: int, unclaimed_keys: bytes) -> None:
        tier: msg.Tier | None = "store" if self._start.restore else None
        if entry := self._restoring[rank].offered:
            tier, entry.tier = entry.tier, "memory"
        if loaded := self._barriers["restore"].add(rank, (tier, unclaimed_keys)):
            tiers = [tier for tier, _ in loaded.values() if tier]
            keys = unclaimed.common(packed for _, packed in loaded.values())
            self._report(msg.Restored(self.generation, tiers, unclaimed.pack(keys)))

    # Training.

    def _grant_slot(self, rank: int, nbytes: int) -> None:
        worker = self._workers[rank]
        worker.wanted_bytes = nbytes
        # While workers are being killed, a grant could only erase a snapshot that is still of use.
        if not self._killing and (entry := self._cache.claim(rank, nbytes)):
            worker.granted, worker.wanted_bytes = entry, None
            grant = local.Grant(entry.number, self._cache.numbers(rank))
            self._act(ev.ToWorker(rank, grant, entry.slot.fd))

    def _take_back(self, worker: WorkerState) -> None:
        if worker.granted:
            self._cache.release(worker.granted)
            worker.granted = None

    def _on_snapshot(self, rank: int, step: int, taken: bool) -> None:
        complete, voided = self._snapshots.add(rank, step, taken)
        for void in voided:
            self._report(msg.Snapshotted(self.generation, void, taken=False))
        if complete:
            self._report(msg.Snapshotted(self.generation, step, taken=True))

    def _on_claim(self, rank: int, claim: local.Claim) -> None:
        self._claims[rank] = claim
        claims = self._claims
        if len(claims) == len(self._workers) and all(c.last == claim.last for c in claims.values()):
            self._claims = {}
            step, chip = min(c.step for c in claims.values()), max(c.chip for c in claims.values())
            checksums = {rank: c.checksums for rank, c in claims.items() if c.checksums}
            self._act(ev.OfferEvidence(SnapshotId(self.generation, step)))
            self._report(msg.Recorded(self.generation, step, claim.last, chip, checksums))

    # Ending.

    def _on_paused(self, rank: int, step: int) -> None:
        if steps := self._paused.add(rank, step):
            self._report(msg.Paused(self.generation, max(steps.values())))

    def _on_finished(self, rank: int, stopped: bool) -> None:
        if ranks := self._finished.add(rank, stopped):
            self._report(msg.Finished(self.generation, any(ranks.values())))

    def _on_exited(self, rank: int, status: int) -> None:
        worker = self._workers[rank]
        worker.exited, worker.wanted_bytes = True, None
        self._take_back(worker)
        if status == 0 or self._terminated:
            if self._pausing:
                self._on_paused(rank, 0)
            self._on_finished(rank, worker.stopping or self._terminated)
        elif not worker.raised and not (self._killing and status == -SIGKILL):
            self._act(ev.ExplainExit(self.generation, rank, status))
