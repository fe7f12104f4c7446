"""Thousands of agents in one process. Each has the real machine and uplink, and no workers."""

import asyncio
import math
import os
import random
import time
from collections import defaultdict
from contextlib import aclosing
from pathlib import Path

import msgspec
from load_shards import Shards, stage_of

from slurmft.agent import events as ev
from slurmft.agent.machine import AgentMachine
from slurmft.agent.snapshot_cache import SnapshotCache
from slurmft.agent.uplink import Uplink
from slurmft.checkpoint import keys
from slurmft.checkpoint.ids import SnapshotId
from slurmft.config import Config
from slurmft.config.ranks import ranks_on_node
from slurmft.history.rundir import RunDir
from slurmft.protocol import local
from slurmft.protocol import messages as msg
from slurmft.protocol.pins import slots_per_rank
from slurmft.simulation.hosts import NoMemory

STEP_SECONDS = 5.0
COPY_SECONDS, PEER_SECONDS, UPLOAD_SECONDS, AUDIT_SECONDS, FORK_SECONDS = 0.05, 0.3, 1.5, 2.0, 0.5
PRODUCTS = 32  # the most that an audit samples
CHIP = "NVIDIA H100 80GB HBM3, torch 2.13.0+cu128"


def key_of(*values: int) -> int:
    return hash(values) % 2**63


class Fleet:
    """The agents, and what they have heard and when."""

    def __init__(self, run: RunDir, config: Config, hosts: list[str]) -> None:
        self.run, self.config, self.shards = run, config, Shards(config)
        self.store = Path(run.checkpoint_uri(config.checkpoint.uri))
        self.heard_at: dict[type, dict[str, float]] = defaultdict(dict)
        self.largest_start_bytes = 0
        self.persisted_at: dict[SnapshotId, float] = {}  # by the last host
        self.persisted_count: dict[SnapshotId, int] = defaultdict(int)
        self.step = 0
        self.agents = {host: LightAgent(self, host, n) for n, host in enumerate(hosts)}

    def active(self) -> list["LightAgent"]:
        return [agent for agent in self.agents.values() if agent.ranks]

    def all_heard(self, kind: type) -> bool:
        return self.heard_at[kind].keys() >= self.agents.keys()

    def finish_step(self, checkpoint: bool = False) -> None:
        """Training is synchronous, so all hosts report in the same instant."""
        self.step += 1
        scalars = {
            "data_wait_ms": random.uniform(0.1, 0.3),
            "loss": 3 + 9 / math.sqrt(self.step + 100) + random.gauss(0, 0.01),
            "grad_norm": random.lognormvariate(-1, 0.05),
            "lr": self.config.train.lr * self.step / 7999,
            "tokens": 16777216.0,
            "flops": 4.4283910293471e19,
            "peak_flops": 1.6210329600000e19,
        }
        for agent in self.active():
            agent.report_step(self.step, scalars, checkpoint)


class LightAgent:
    """A shell for the agent's machine, which makes up what workers and transfers would answer."""

    def __init__(self, fleet: Fleet, host: str, number: int) -> None:
        self._fleet, self.host, config = fleet, host, fleet.config
        address = msg.Address(f"127.1.{number // 250}.{number % 250 + 1}", 40000)  # unused
        self._cache = SnapshotCache(slots_per_rank(config), NoMemory)
        join = msg.Join(host, os.getpid(), address)
        self._machine = AgentMachine(join, config.cluster.ranks_per_host, self._cache)
        secret = fleet.run.launch().secret
        self._uplink = Uplink(fleet.run, secret, config.health, self._on_connection)
        self._later = asyncio.get_running_loop().call_later
        self._speed = random.gauss(1, 0.005)
        self._audit_step: int | None = None
        self.silent = False
        self.ranks: list[int] = []
        self.generation = 0
        self.task = asyncio.create_task(self._run())

    def post(self, event: ev.Event) -> None:
        for action in self._machine.handle(event, time.monotonic()):
            self._carry_out(action)

    def report_step(self, step: int, scalars: dict[str, float], checkpoint: bool) -> None:
        config, generation, noise = self._fleet.config, self.generation, random.random
        stage, tp = stage_of(config, self.ranks[0]), config.parallel.tp
        audited = self._audit_step is not None and step >= self._audit_step
        compared = step % config.numerics.compare_every_steps == 0
        for rank in self.ranks:
            key, seconds = key_of(stage, rank % tp), 4 * self._speed * (0.99 + noise() / 50)
            done = msg.StepDone(
                generation,
                step,
                rank,
                scalars,
                STEP_SECONDS + noise() / 100,
                0.002 + noise() / 1000,
                compute=[] if audited else [(rank, key_of(stage), seconds)],
                data_seconds=scalars["data_wait_ms"] / 1e3,
                audited=audited,
                checksums=[(rank, key, key_of(key, step))] if compared else [],
                grad_norms=[(rank, key, 0.3 + noise() / 10)],
                total_steps=config.train.steps,
            )
            if audited:
                self._audit_step = None
                self.post(
                    ev.FromWorker(rank, local.Claim(step, False, CHIP, _products(step, rank)))
                )
            self.post(ev.FromWorker(rank, done))
        if checkpoint:
            self.post(ev.FromWorker(rank, msg.CheckpointWanted(generation, step)))
        self._later(
            COPY_SECONDS, self._from_all, generation, local.Sealed(step, 0), local.Reserve(0)
        )

    def fall_silent(self) -> None:
        self.silent = True
        self._beat.cancel()

    async def _run(self) -> None:
        self._beat = asyncio.create_task(self._uplink.beat())
        try:
            async with aclosing(self._uplink.orders()) as orders:
                async for order in orders:
                    self._fleet.heard_at[type(order)].setdefault(self.host, time.monotonic())
                    if isinstance(order, msg.Start):
                        await self._before_start(order)
                    self.post(order)
        finally:
            self._beat.cancel()

    async def _before_start(self, order: msg.Start) -> None:
        """Waits before any work is done, which would delay the orders of the other agents."""
        fleet, self.generation, self.ranks = self._fleet, order.generation, []
        fleet.step, self._audit_step = order.resume_step, None
        nbytes = len(msgspec.msgpack.encode(order))
        fleet.largest_start_bytes = max(fleet.largest_start_bytes, nbytes)
        if order.node_rank is not None:
            self.ranks = ranks_on_node(fleet.config, order.node_rank)
        await asyncio.sleep(FORK_SECONDS)

    def _on_connection(self, is_open: bool) -> None:
        self.post(ev.Connection(is_open))

    def _from_all(self, generation: int, *messages: msg.FromWorker) -> None:
        for message in messages if generation == self.generation else ():
            for rank in self.ranks:
                self.post(ev.FromWorker(rank, message))

    def _carry_out(self, action: ev.Action) -> None:
        match action:
            case ev.Send() if not self.silent:
                self._uplink.send(action.message)
            case ev.ToWorker(rank, local.Source()):
                self.post(ev.FromWorker(rank, local.Loaded(b"")))
                self.post(ev.FromWorker(rank, local.Reserve(0)))
            case ev.ToWorker(_, msg.Record(step)):
                self._audit_step = step
            case ev.Fetch():
                seconds = PEER_SECONDS * random.uniform(0.8, 1.2) * action.is_mirror
                self._later(seconds, self._fetch, action)
            case ev.StartWorkers():
                for rank in action.ranks:
                    self.post(ev.WorkerForked(rank, 3_000_000 + rank))
                reached = (msg.Reached(self.generation, name) for name in ("rendezvous", "build"))
                self._from_all(self.generation, *reached, local.Open())
            case ev.Stop():
                self.post(ev.Stopped(40001))
            case msg.Preflight():
                self.post(msg.Checked())
            case msg.Persist():
                self._later(UPLOAD_SECONDS * random.uniform(0.9, 1), self._persist, action)
            case msg.Repeat(generation, host, _, step, ranks):
                products = {rank: _products(step, rank) for rank in ranks}
                opinion = msg.Repeated(generation, host, step, CHIP, products)
                self._later(AUDIT_SECONDS, self.post, opinion)
            case msg.Dismiss():
                self.task.cancel()

    def _fetch(self, fetch: ev.Fetch) -> None:
        for _, rank in fetch.shards:
            entry = self._cache.claim_always(rank, 0)
            entry.id, entry.tier = fetch.id, "peer"
            self._cache.release(entry)
        self.post(ev.Fetched(fetch, ok=True))

    def _persist(self, order: msg.Persist) -> None:
        fleet, id = self._fleet, order.id
        self.post(msg.Persisted(order.attempt, fleet.shards.part(id, order.ranks)))
        fleet.persisted_at[id] = time.monotonic()
        fleet.persisted_count[id] += len(order.ranks)
        if fleet.persisted_count[id] == len(order.ranks):
            marker = fleet.store / keys.started(id, fleet.config.parallel.world_size)
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()


def _products(step: int, rank: int) -> list[int]:
    return [key_of(step, rank, n) % 2**32 for n in range(PRODUCTS)]
