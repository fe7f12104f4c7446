"""The copies that one rank may restore from, best first: its own memory, each peer, the store."""

import asyncio
from functools import partial

from slurmft.agent.peers import Peers
from slurmft.agent.snapshot_cache import Bay, SnapshotCache
from slurmft.protocol.local import Source
from slurmft.protocol.messages import Start, Tier


class Sources:
    def __init__(self, shelf: SnapshotCache, peers: Peers, start: Start, rank: int) -> None:
        self._shelf = shelf
        self._peers = peers
        self._start = start
        self._rank = rank
        self._holders = list(start.restore.sources[rank]) if start.restore else []
        self._store_untried = bool(start.restore and start.restore.durable)
        self._offered: Bay | None = None
        self._problems: list[str] = []
        # A spare's fetch overlaps the start of its workers.
        self._first = asyncio.create_task(self._in_memory())

    async def next(self, corrupt: str) -> tuple[Source, int | None] | None:
        """The next copy, with its descriptor. `corrupt` says what was wrong with the last."""
        start = self._start
        source = partial(
            Source, start.generation, start.snapshot_every_steps, start.overrides, start.trace_step
        )
        if start.restore is None:
            return source("nothing", None), None
        if corrupt:
            self._problems.append(corrupt)
            if self._offered:
                self._offered.id = None
        id = start.restore.id
        self._offered = bay = await (self._in_memory() if corrupt else self._first)
        if bay:
            return source(bay.tier, id, bay.number, bay.nbytes), bay.slot.fd
        if self._store_untried:
            self._store_untried = False
            return source("store", id), None
        return None

    def accept(self) -> Tier | None:
        """The last copy was good. Returns its tier."""
        if self._offered is None:
            return "store" if self._start.restore else None
        tier, self._offered.tier = self._offered.tier, "memory"
        return tier

    def why_not(self) -> str:
        return f"rank {self._rank} found no good copy ({'; '.join(self._problems)})"

    def close(self) -> None:
        self._holders.clear()

    async def _in_memory(self) -> Bay | None:
        if self._start.restore is None:
            return None
        id = self._start.restore.id
        bay = self._shelf.find(self._rank, id)
        while bay is None and self._holders:
            holder = self._holders.pop(0)
            if (bay := await self._peers.fetch(holder, id, self._rank)) is None:
                self._problems.append(f"peer: {holder.ip} supplied no sound copy")
        return bay
