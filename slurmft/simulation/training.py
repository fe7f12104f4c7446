"""Simulated workers, which speak the real worker's protocol, and the job that they train in."""

import itertools
import signal
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from slurmft.agent import events as agent
from slurmft.checkpoint.ids import SnapshotId
from slurmft.config.ranks import node_count, ranks_on_node
from slurmft.health.blame import Failure
from slurmft.health.hangs import RankState
from slurmft.protocol import local
from slurmft.protocol import messages as msg
from slurmft.simulation.cluster import Cluster
from slurmft.simulation.state import State

COMPUTE_JITTER = 0.01


class Outcome(NamedTuple):
    state: State
    seconds: float
    scalars: dict[str, float]
    nan_makers: list["Worker"]


class Job:
    """One generation's workers. Owns the model's state, which advances only if all take part."""

    def __init__(self, cluster: Cluster, start: msg.Start) -> None:
        self.cluster = cluster
        self._clock = cluster.clock
        self.start = start
        self.config = cluster.fitted
        self.timings = cluster.timings
        self.state = cluster.states[start.restore.id] if start.restore else State()
        self.node_ranks: dict[str, int] = {}
        self.workers: list[Worker] = []
        self.hung: set[str] = set()
        self.absent: set[str] = set()  # the hosts whose ranks take no further part
        self.is_over = False
        self.played_steps = self.degraded_since = 0
        self._arrivals: list[float] = []

    def join(self, workers: list["Worker"], node_ranks: dict[str, int]) -> None:
        self.workers += workers
        self.node_ranks |= node_ranks
        if len(self.node_ranks) == node_count(self.config):
            self._clock.after(self.timings.start_seconds, self._together, self._restore)

    @property
    def is_blocked(self) -> bool:
        return bool(self.absent) and not self.is_over

    def block(self, host: str) -> None:
        """Makes the others wait for this host until they time out."""
        if host in self.node_ranks:
            self.absent.add(host)
            self._clock.after(self.config.parallel.timeout_seconds, self._time_out)
            self.cluster.start_ticking()

    def crash(self, host: str, summary: str, **details: bool) -> None:
        self.block(host)
        rank = self.node_ranks[host] * self.config.cluster.ranks_per_host
        worker = next(worker for worker in self.workers if rank in worker.ranks)
        worker.fail(host, Failure(rank, self._clock.now, summary, "", **details))

    def examine(self, host: str) -> msg.Examined:
        """One rank of a hung host is outside communication, and all the others wait for it."""
        ranks, step = ranks_on_node(self.config, self.node_ranks[host]), self.state.step + 1
        stuck = ranks[0] if host in self.hung else None
        states = [RankState(rank, True, "S", step, "step", rank != stuck) for rank in ranks]
        return msg.Examined(self.start.generation, states)

    def slow_nodes(self) -> dict[int, float]:
        slow, node_ranks = self.cluster.hardware.slow, self.node_ranks
        return {node_ranks[host]: lag for host, lag in slow.items() if host in node_ranks}

    def slowdown(self) -> float:
        return max(self.slow_nodes().values(), default=0.0) if self.cluster.hardware.slow else 0.0

    def wrong_hosts(self) -> set[str]:
        return self.node_ranks.keys() & self.cluster.hardware.wrong

    def arrive(self, seconds: float) -> None:
        """A worker has begun the next step. The step lasts as long as the slowest needs."""
        self._arrivals.append(seconds)
        if len(self._arrivals) == len(self.workers):
            seconds, self._arrivals = max(self._arrivals), []
            self._clock.after(seconds, self._together, self._end_step, seconds)

    def advance(self, step: int) -> None:
        self.state = self.state.advance(step, self.start.overrides)
        if wrong := self.wrong_hosts():
            is_tested = self.state.is_wrong_in_a_test or step % self.timings.test_period_steps == 0
            wrong |= self.state.corrupted_by
            self.state = self.state._replace(
                corrupted_by=frozenset(wrong), is_wrong_in_a_test=is_tested
            )

    def _together(self, call: Callable[..., None], *arguments: object) -> None:
        """A collective ends only when every host can be reached."""
        if self.is_blocked or self.is_over:
            return
        if (healed_at := self.cluster.network.healed_at(self.node_ranks)) > self._clock.now:
            self._clock.at(healed_at, self._together, call, *arguments)
        else:
            call(*arguments)

    def _restore(self) -> None:
        for worker in self.workers:
            worker.send(local.Reentrant(self.cluster.is_reentrant))
            worker.send(local.Open())

    def _end_step(self, seconds: float) -> None:
        cluster = self.cluster
        self.advance(self.state.step + 1)
        self.played_steps += 1
        if cluster.bad_batches.get(self.state.batch) == "spike":
            self.state = self.state._replace(spiked_at=self.state.step)
        makers = [worker for worker in self.workers if worker.makes_nan(self.state.batch)]
        outcome = Outcome(self.state, seconds, self.state.scalars(cluster.rng), makers)
        for worker in self.workers:
            self._clock.after(cluster.jitter(), worker.end_step, outcome)

    def _time_out(self) -> None:
        waiting = (host for host in self.node_ranks if host not in self.absent)
        if not self.is_over and (host := next(waiting, None)):
            self.crash(host, "timed out", communication=True)


class Worker:
    """One rank's process. Owns its place in the loop: its step, its slot, and its orders."""

    def __init__(self, job: Job, host: str, rank: int, post: Callable[[agent.Event], None]) -> None:
        self._cluster = job.cluster
        self._post = post
        self._generation = job.start.generation
        self.job, self.host, self.rank = job, host, rank
        self.hosts: Collection[str] = [host]  # These two are wider in a merged fleet.
        self.ranks = range(rank, rank + 1)
        self.alive = True
        self.state = job.state
        self.begun = self._snapshot_step = job.state.step
        self.every_steps = job.start.snapshot_every_steps
        self.cadence: msg.Cadence | None = None
        self.record_from: dict[str, int] = {}  # the hosts to be audited, and from which step
        self._audited: Collection[str] = ()  # the hosts that record the current step
        self._first_answers: set[str] = set()  # the hosts whose first in the kernel test was wrong
        self._stall_seconds = 0.0
        self._stop_at: int | None = None
        self._has_slot = self._paused = self._waiting = self._is_saving = False
        self._stops_in_place = False

    def send(self, message: msg.FromWorker) -> None:
        if self.alive:
            self._post(agent.FromWorker(self.rank, message))

    def receive(self, message: msg.ToWorker) -> None:
        match message:
            case local.Grant():
                self._has_slot = True
            case msg.Record():
                self.record_from[self.host] = message.step
            case local.Source():
                self._load(message)
            case msg.Pause():
                self._paused = True
                step = self.begun + (message.audit and self.begun > self.job.start.resume_step)
                self.send(msg.Paused(self._generation, self._stop_at or step))
            case msg.StopAt():
                self._paused, self._stop_at = False, message.step
                self._stops_in_place = message.in_place and self._cluster.is_reentrant
            case msg.Cadence():
                self.cadence = message
            case local.Terminate():
                self._exit(-signal.SIGTERM)
        if self._waiting:
            self.proceed()

    def fail(self, host: str, failure: Failure) -> None:
        self.send(msg.Failed(self._generation, failure))
        self._exit(1)

    def makes_nan(self, batch: int) -> bool:
        cluster = self._cluster
        return cluster.bad_batches.get(batch) == "nan" or self.host in cluster.hardware.making_nans

    def next_snapshot(self, step: int) -> int:
        """The first step, from this one on, after which a snapshot is taken."""
        durable_every = self.job.config.checkpoint.durable_every_steps or self.every_steps
        return step + min(-step % self.every_steps, -step % durable_every)

    def proceed(self) -> None:
        """Between two steps: begins the next one, or waits for an order, or finishes."""
        if not self.alive:
            return
        step, total = self.state.step, self.job.config.train.steps
        self._waiting = False  # A snapshot may bring the next grant at once.
        self._is_saving = self._is_saving and not self._snapshot()  # A save waits for a slot.
        self._waiting = self._is_saving or (self._paused and step < total)
        if self._waiting:
            return
        if step < total and (self._stop_at is None or step < self._stop_at):
            self.begin_step()
        elif self._snapshot_step == step or self._snapshot():
            if step < total:
                self.send(local.Stopping(waits=self._stops_in_place))
                self.alive = not self._stops_in_place  # Its process waits, and does no more.
            self._exit(0)
        else:
            self._waiting = True  # The last snapshot is required, so it waits for a slot.

    def begin_step(self) -> None:
        job, self.begun = self.job, self.state.step + 1
        if job.config.numerics.audit and self.begun in (job.config.train.steps, self._stop_at):
            self._audited = self.hosts
        else:
            self._audited = [h for h, first in self.record_from.items() if first <= self.begun]
        job.arrive(self.step_seconds() + job.timings.audit_step_seconds * bool(self._audited))

    def step_seconds(self) -> float:
        return self.job.timings.step_seconds * (1 + self.job.slowdown())

    def end_step(self, outcome: Outcome) -> None:
        job, step = self.job, outcome.state.step
        if not self.alive or self.host in job.hung:
            return
        if step == job.start.trace_step:
            origins = {self.rank: "aten.mm"} if self in outcome.nan_makers else {}
            self.send(msg.Traced(self._generation, not outcome.nan_makers, origins))
        elif failure := self._self_test(step):
            host, clean_step = failure
            alarm = msg.Miscomputed(self._generation, step, self.rank_on(host), "erred", clean_step)
            self.send_from(host, alarm)
        elif outcome.nan_makers:
            self.send(msg.NotFinite(self._generation, step, "the loss"))
        else:
            self.state = outcome.state
            self._answer(step)
            self._report(outcome)
            if self.cadence and step >= self.cadence.from_step:
                self.every_steps, self.cadence = self.cadence.snapshot_every_steps, None
            if step in self._cluster.save_steps:
                self.send(msg.CheckpointWanted(self._generation, step))
                self._is_saving = True
                self.proceed()
            elif self.next_snapshot(step) == step:
                self._stall_seconds += job.timings.stall_seconds
                self._cluster.clock.after(job.timings.stall_seconds, self._snapshot_and_proceed)
            else:
                self.proceed()

    def claim(self, host: str, claim: local.Claim) -> None:
        self.send(claim)

    def send_from(self, host: str, report: msg.Miscomputed | msg.Answered) -> None:
        self.send(report)

    def rank_on(self, host: str) -> int:
        return self.rank

    def _is_tested(self) -> bool:
        numerics = self.job.config.numerics
        return numerics.audit and numerics.self_test and self._cluster.hardware.shows_in != "audits"

    def _wrong_hosts(self) -> list[str]:
        return sorted(host for host in self._cluster.hardware.wrong if host in self.hosts)

    def _first_test(self) -> int:
        """The step that gives the first answers. A survivor has some already, and does better."""
        first = self.job.start.resume_step + 1
        return first + -first % self.job.timings.test_period_steps

    def _self_test(self, step: int) -> tuple[str, int] | None:
        """A host that fails it, and its last clean step. A wrong first answer is repeated."""
        wrong, period = self._wrong_hosts(), self.job.timings.test_period_steps
        if not wrong or not self._is_tested():
            return None
        if (shows_in := self._cluster.hardware.shows_in) == "any product":
            return wrong[0], step - 1
        if shows_in == "training's products" and step == self._first_test():
            return wrong[0], max(0, step - period)
        changed = [host for host in wrong if host not in self._first_answers]
        is_repeated = step > self._first_test() and step % period == 0
        return (changed[0], step - period) if changed and is_repeated else None

    def _answer(self, step: int) -> None:
        """Of many sound hosts, a few stand for all."""
        if step != self._first_test() or not self._is_tested():
            return
        hardware, clean_step = self._cluster.hardware, step - self.job.timings.test_period_steps
        self._first_answers = set(wrong := self._wrong_hosts())
        sound = (host for host in self.hosts if host not in hardware.wrong)
        for host in (*wrong, *itertools.islice(sound, 2 * len(wrong) + 2)):
            answers, rank = [(0, hardware.checksum(host))], self.rank_on(host)
            message = msg.Answered(self._generation, step, rank, answers, max(0, clean_step))
            self.send_from(host, message)

    def _load(self, source: local.Source) -> None:
        cluster, id = self._cluster, source.id
        if id is None or source.tier != "store":
            self._loaded()
        elif cluster.store.error:
            self.job.crash(self.host, "raised StoreError", transient=True)
        elif cluster.store.has_sound(id):
            cluster.clock.after(self.job.timings.store_seconds, self._loaded)
        else:
            self.send(local.Open(corrupt="store: the checkpoint is damaged or gone"))

    def _loaded(self) -> None:
        self.send(local.Loaded(b""))
        self.send(local.Reserve(0))
        if not self.state.step and 0 in self._cluster.save_steps:
            self.send(msg.CheckpointWanted(self._generation, 0))
            self._is_saving = not self.job.start.restore
        self.proceed()

    def _report(self, outcome: Outcome) -> None:
        cluster, step, total = self._cluster, outcome.state.step, self.job.config.train.steps
        for host in self._audited:
            self.record_from.pop(host, None)
            checksums = [cluster.hardware.checksum(host)]
            self.claim(host, local.Claim(step, step in (total, self._stop_at), "", checksums))
        stall_seconds, self._stall_seconds = self._stall_seconds, 0.0
        done = msg.StepDone(
            self._generation,
            step,
            self.rank,
            outcome.scalars | cluster.work,
            outcome.seconds + stall_seconds,
            stall_seconds,
            self._compute_times() if cluster.hardware.slow else [],
            audited=bool(self._audited),
            total_steps=total,
        )
        self.send(done)

    def _compute_times(self) -> list[tuple[int, int, float]]:
        """Only pipeline stages with a slow host are timed, since ranks are compared by stage."""
        config, slow = self.job.config, self.job.slow_nodes()
        tp, pp, per_host = config.parallel.tp, config.parallel.pp, config.cluster.ranks_per_host
        stages = sorted({node * per_host // tp % pp for node in slow})
        timed = [(rank, stage) for stage in stages for rank in self._timed_ranks(stage, slow)]
        usual = self._cluster.noise.normal(1, COMPUTE_JITTER, len(timed)).tolist()
        return [
            (rank, stage, seconds + slow.get(rank // per_host, 0))
            for (rank, stage), seconds in zip(timed, usual, strict=True)
        ]

    def _timed_ranks(self, stage: int, slow: Collection[int]) -> Iterable[int]:
        tp, pp = self.job.config.parallel.tp, self.job.config.parallel.pp
        for first in range(stage * tp, self.ranks.stop, tp * pp):
            yield from range(max(first, self.ranks.start), min(first + tp, self.ranks.stop))

    def _snapshot_and_proceed(self) -> None:
        if self.alive and not self._snapshot() and self.state.step < self.job.config.train.steps:
            self.send(local.Skipped(self.state.step))
        self.proceed()

    def _snapshot(self) -> bool:
        if not self._has_slot:
            return False
        self._has_slot, self._snapshot_step = False, self.state.step
        self._cluster.states[SnapshotId(self._generation, self.state.step)] = self.state
        self.send(local.Sealed(self.state.step, 0))
        self.send(local.Reserve(0))
        return True

    def _exit(self, status: int) -> None:
        if self.alive:
            self.alive = False
            self._post(agent.WorkerExited(self.rank, status))
