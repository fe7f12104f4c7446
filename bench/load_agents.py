"""Thousands of agents in one process. Each has the real uplink, and no workers or slots."""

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

from slurmft.agent.uplink import Uplink
from slurmft.checkpoint import keys
from slurmft.checkpoint.ids import SnapshotId
from slurmft.config import Config
from slurmft.config.ranks import ranks_on_node
from slurmft.history.rundir import RunDir
from slurmft.protocol import messages as msg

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
    def __init__(self, fleet: Fleet, host: str, number: int) -> None:
        self._fleet, self.host = fleet, host
        self._address = msg.Address(f"127.1.{number // 250}.{number % 250 + 1}", 40000)  # unused
        health = fleet.config.health
        self._uplink = Uplink(fleet.run, fleet.run.launch().secret, health, self._introduce)
        self._later = asyncio.get_running_loop().call_later
        self._speed = random.gauss(1, 0.005)
        self._warm = self.silent = False
        self._standing: msg.Standing | None = None
        self._mirrored: list[int] = []
        self._held: dict[SnapshotId, set[int]] = defaultdict(set)
        self._audit_step: int | None = None
        self.ranks: list[int] = []
        self.generation = 0
        self.task = asyncio.create_task(self._run())

    def report(self, message: msg.AgentMessage) -> None:
        if not self.silent:
            self._uplink.send(message)

    def report_step(self, step: int, scalars: dict[str, float], checkpoint: bool) -> None:
        config, ranks, generation = self._fleet.config, self.ranks, self.generation
        stage, tp = stage_of(config, ranks[0]), config.parallel.tp
        audited = self._audit_step is not None and step >= self._audit_step
        compared = step % config.numerics.compare_every_steps == 0
        work, noise = key_of(stage), random.random
        timed = [(r, work, 4 * self._speed * (0.99 + noise() / 50)) for r in ranks]
        groups = [(rank, key_of(stage, rank % tp)) for rank in ranks]
        done = msg.StepDone(
            generation,
            step,
            ranks[0],
            scalars,
            STEP_SECONDS + noise() / 100,
            0.002 + noise() / 1000,
            compute=[] if audited else timed,
            data_seconds=scalars["data_wait_ms"] / 1e3,
            audited=audited,
            checksums=[(rank, key, key_of(key, step)) for rank, key in groups if compared],
            grad_norms=[(rank, key, 0.3 + noise() / 10) for rank, key in groups],
            total_steps=config.train.steps,
        )
        if audited:
            self._audit_step = None
            self.report(msg.Recorded(generation, step, False, CHIP, _products(step, ranks)))
        self.report(done)
        if checkpoint:
            self.report(msg.CheckpointWanted(generation, step))
        self._held[SnapshotId(generation, step)].update(ranks)
        self._later(COPY_SECONDS, self.report, msg.Snapshotted(generation, step, True))

    def fall_silent(self) -> None:
        self.silent = True
        self._beat.cancel()

    async def _run(self) -> None:
        self._beat = asyncio.create_task(self._uplink.beat())
        try:
            async with aclosing(self._uplink.orders()) as orders:
                async for order in orders:
                    self._fleet.heard_at[type(order)].setdefault(self.host, time.monotonic())
                    if isinstance(order, msg.Dismiss):
                        break
                    self._obey(order)
        finally:
            self._beat.cancel()

    def _introduce(self) -> msg.Join:
        return msg.Join(self.host, os.getpid(), self._address, self._warm, self._standing)

    def _obey(self, order: msg.Order) -> None:
        match order:
            case msg.Preflight():
                self._warm = True
                self.report(msg.Checked())
            case msg.Halt() if self._warm:
                self._standing, self._audit_step = None, None
                holdings = [(id, sorted(ranks)) for id, ranks in self._held.items()]
                self.report(msg.Halted(order.generation, holdings, 40001))
            case msg.Start():
                self._start(order)
            case msg.Retain():
                self._retain(order)
            case msg.Persist():
                self._later(UPLOAD_SECONDS * random.uniform(0.9, 1), self._persist, order)
            case msg.Record():
                self._audit_step = order.step
            case msg.Repeat():
                products = _products(order.step, order.ranks)
                opinion = msg.Repeated(order.generation, order.host, order.step, CHIP, products)
                self._later(AUDIT_SECONDS, self.report, opinion)

    def _start(self, order: msg.Start) -> None:
        fleet, self.generation = self._fleet, order.generation
        fleet.step = order.resume_step
        nbytes = len(msgspec.msgpack.encode(order))
        fleet.largest_start_bytes = max(fleet.largest_start_bytes, nbytes)
        self.ranks = [] if order.node_rank is None else ranks_on_node(fleet.config, order.node_rank)
        self._mirrored = [rank for _, ranks in order.mirrors for rank in ranks]
        self._standing = msg.Standing(order.node_rank, bool(order.mirrors), order.retain)
        if self.ranks:
            self._later(FORK_SECONDS, self._restore, order)

    def _restore(self, order: msg.Start) -> None:
        tiers: list[msg.Tier] = []
        if order.restore:
            held = self._held[order.restore.id]
            tiers = ["memory" if rank in held else "peer" for rank in self.ranks]
            held.update(self.ranks)
        self.report(msg.Spawned(order.generation, {rank: 3_000_000 + rank for rank in self.ranks}))
        self.report(msg.Reached(order.generation, "rendezvous"))
        self.report(msg.Reached(order.generation, "build"))
        self.report(msg.Restored(order.generation, tiers))

    def _retain(self, order: msg.Retain) -> None:
        self._standing = self._standing and msgspec.structs.replace(self._standing, retain=order)
        # As with five slots a rank: the oldest snapshot goes when its slot is wanted.
        while len(self._held) > 5:
            del self._held[min(self._held.keys() - set(order.keep))]
        if order.replicate and self._mirrored:
            self._later(PEER_SECONDS * random.uniform(0.8, 1.2), self._replicate, order.replicate)

    def _replicate(self, id: SnapshotId) -> None:
        self._held[id].update(self._mirrored)
        self.report(msg.Replicated(id, True))

    def _persist(self, order: msg.Persist) -> None:
        fleet, id = self._fleet, order.id
        self.report(msg.Persisted(order.attempt, fleet.shards.part(id, order.ranks)))
        fleet.persisted_at[id] = time.monotonic()
        fleet.persisted_count[id] += len(order.ranks)
        if fleet.persisted_count[id] == len(order.ranks):
            marker = fleet.store / keys.started(id, fleet.config.parallel.world_size)
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()


def _products(step: int, ranks: list[int]) -> msg.Checksums:
    return {rank: [key_of(step, rank, n) % 2**32 for n in range(PRODUCTS)] for rank in ranks}
