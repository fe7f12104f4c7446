"""The snapshots that a host holds, for its own ranks and as copies of other hosts'.

Slots are memfds, so they outlive workers and vanish with the agent. A slot is reused only when the
controller can no longer want what is in it and nothing is reading it.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.slot import Slot
from slurmft.protocol.messages import Retain, Tier
from slurmft.protocol.pins import older_slots

HEADROOM_BYTES = 64 << 10  # so that plain values can grow a little without a new slot


@dataclass(eq=False)
class CacheEntry:
    """A slot, and what is in it."""

    number: int
    slot: Slot
    id: SnapshotId | None = None
    nbytes: int = 0
    tier: Tier = "memory"
    users: int = 0

    def shard(self) -> memoryview:
        return self.slot.view[: self.nbytes]


class SnapshotCache:
    """Owns each rank's slots, and the controller's latest word on which of them are pinned."""

    def __init__(
        self,
        slots_per_rank: int,
        allocate: Callable[[int, str], Slot] = Slot.create,
        older_budget_bytes: int = 0,
    ) -> None:
        self.older_budget_bytes = older_budget_bytes
        self._allocate = allocate
        self._slots_per_rank = slots_per_rank
        self._entries: dict[int, list[CacheEntry]] = defaultdict(list)
        self._numbers = itertools.count(1)
        self._own: Collection[int] = ()
        self._mirrored: Collection[int] = ()
        self._retain = Retain(0, 0, [], [], [])
        # From a halt until the next pins, the controller may choose any snapshot that was listed.
        # So a copy from a peer that was still on its way must not take a slot.
        self.is_listed = False
        self.after_use: Callable[[], None] = lambda: None  # called when `using` ends

    def begin(self, own: Collection[int], mirrored: Collection[int], retain: Retain) -> None:
        """A generation starts. Snapshots after its restore point are forgotten."""
        self._own, self._mirrored = own, mirrored
        for entry in itertools.chain(*self._entries.values()):
            if entry.id and entry.id.step > retain.floor:
                entry.id = None
        self.retain(retain)

    def retain(self, retain: Retain) -> None:
        self._retain, self.is_listed = retain, False
        for rank, entries in self._entries.items():
            if rank not in self._own and rank not in self._mirrored:
                for entry in [
                    entry for entry in entries if not entry.users and entry.id not in retain.keep
                ]:
                    self._close(rank, entry)

    def holdings(self) -> list[tuple[SnapshotId, list[int]]]:
        ranks = defaultdict(set)
        for rank, entries in self._entries.items():
            for entry in entries:
                if entry.id:
                    ranks[entry.id].add(rank)
        return [(id, sorted(held)) for id, held in ranks.items()]

    def find(self, rank: int, id: SnapshotId) -> CacheEntry | None:
        return next((entry for entry in self._entries.get(rank, ()) if entry.id == id), None)

    def numbers(self, rank: int) -> list[int]:
        return [entry.number for entry in self._entries[rank]]

    def claim(self, rank: int, nbytes: int) -> CacheEntry | None:
        """An empty entry for a worker's next snapshot, if the rank has or may add one."""
        entries, limit = self._entries[rank], self._slots_per_rank + self._older_slots(nbytes)
        may = len(entries) < limit or any(self._is_free(rank, e, nbytes) for e in entries)
        return self.claim_always(rank, nbytes) if may else None

    def claim_always(self, rank: int, nbytes: int) -> CacheEntry:
        """An empty entry, in use by the caller until it calls `release`."""
        free = [entry for entry in self._entries[rank] if self._is_free(rank, entry, nbytes)]
        entry = min(free, key=lambda entry: entry.id.step if entry.id else -1, default=None)
        if entry is None or entry.slot.capacity < nbytes:
            if entry:
                self._close(rank, entry)
            slot = self._allocate(nbytes + nbytes // 256 + HEADROOM_BYTES, f"slurmft-rank-{rank}")
            entry = CacheEntry(next(self._numbers), slot)
            self._entries[rank].append(entry)
        entry.id, entry.users = None, 1
        return entry

    def release(self, entry: CacheEntry) -> None:
        entry.users -= 1

    @contextmanager
    def using(self, entry: CacheEntry) -> Iterator[None]:
        """Keeps an entry from being reused while a transfer reads it."""
        entry.users += 1
        try:
            yield
        finally:
            self.release(entry)
            self.after_use()

    def close(self) -> None:
        for rank, entries in self._entries.items():
            for entry in list(entries):
                self._close(rank, entry)

    def _older_slots(self, nbytes: int) -> int:
        """Each rank has an even share of the budget."""
        return older_slots(self.older_budget_bytes, nbytes * len(self._own))

    def _is_free(self, rank: int, entry: CacheEntry, nbytes: int) -> bool:
        """Whether a snapshot of this size may take the entry's place."""
        id, retain = entry.id, self._retain
        if entry.users or id is None:
            return not entry.users
        if rank not in self._own:
            return id not in retain.on_peers
        if id in retain.older and self._older_slots(nbytes):
            return False
        may_complete = id.step > retain.floor and id.step not in retain.void
        return id not in retain.keep and not may_complete

    def _close(self, rank: int, entry: CacheEntry) -> None:
        self._entries[rank].remove(entry)
        entry.slot.close()
