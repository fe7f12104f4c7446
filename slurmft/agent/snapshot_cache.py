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
from slurmft.config import Config
from slurmft.protocol.messages import Retain, Tier

SLOTS_PER_MIRROR = 2  # the newest whole copy, and the one on its way
HEADROOM_BYTES = 64 << 10  # so that plain values can grow a little without a new slot


def slots_per_rank(config: Config) -> int:
    """One to write into, beside each that the controller may pin (see control.snapshots)."""
    return 5 if config.checkpoint.peer_replicas else 3


@dataclass(eq=False)
class Bay:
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
    def __init__(self, slots_per_rank: int) -> None:
        self._slots_per_rank = slots_per_rank
        self._bays: dict[int, list[Bay]] = defaultdict(list)
        self._numbers = itertools.count(1)
        self._own: Collection[int] = ()
        self._mirrored: Collection[int] = ()
        self._retain = Retain(0, 0, [], [], [])
        self.on_free: Callable[[], None] = lambda: None

    def begin(self, own: Collection[int], mirrored: Collection[int], retain: Retain) -> None:
        """A generation starts. Snapshots after its restore point are not of its history."""
        self._own, self._mirrored = own, mirrored
        for bay in itertools.chain(*self._bays.values()):
            if bay.id and bay.id.step > retain.floor:
                bay.id = None
        self.retain(retain)

    def retain(self, retain: Retain) -> None:
        self._retain = retain
        for rank, bays in self._bays.items():
            if rank not in self._own and rank not in self._mirrored:
                for bay in [bay for bay in bays if not bay.users and bay.id not in retain.keep]:
                    self._close(rank, bay)
        self.on_free()

    def holdings(self) -> list[tuple[SnapshotId, list[int]]]:
        ranks = defaultdict(set)
        for rank, bays in self._bays.items():
            for bay in bays:
                if bay.id:
                    ranks[bay.id].add(rank)
        return [(id, sorted(held)) for id, held in ranks.items()]

    def find(self, rank: int, id: SnapshotId) -> Bay | None:
        return next((bay for bay in self._bays.get(rank, []) if bay.id == id), None)

    def numbers(self, rank: int) -> list[int]:
        return [bay.number for bay in self._bays[rank]]

    def claim(self, rank: int, nbytes: int) -> Bay | None:
        """An empty bay for a worker's next snapshot, if the rank has or may add one."""
        bays = self._bays[rank]
        if len(bays) >= self._slots_per_rank and not any(self._is_free(rank, b) for b in bays):
            return None
        return self.claim_always(rank, nbytes)

    def claim_always(self, rank: int, nbytes: int) -> Bay:
        """An empty bay, in use by the caller until it calls `release`."""
        free = [bay for bay in self._bays[rank] if self._is_free(rank, bay)]
        bay = min(free, key=lambda bay: bay.id.step if bay.id else -1, default=None)
        if bay is None or bay.slot.capacity < nbytes:
            if bay:
                self._close(rank, bay)
            slot = Slot.create(nbytes + nbytes // 256 + HEADROOM_BYTES, f"slurmft-rank-{rank}")
            bay = Bay(next(self._numbers), slot)
            self._bays[rank].append(bay)
        bay.id, bay.users = None, 1
        return bay

    def release(self, bay: Bay) -> None:
        bay.users -= 1
        self.on_free()

    @contextmanager
    def using(self, bay: Bay) -> Iterator[None]:
        bay.users += 1
        try:
            yield
        finally:
            self.release(bay)

    def close(self) -> None:
        for rank, bays in self._bays.items():
            for bay in list(bays):
                self._close(rank, bay)

    def _is_free(self, rank: int, bay: Bay) -> bool:
        id, retain = bay.id, self._retain
        if bay.users or id is None:
            return not bay.users
        if rank not in self._own:
            return id not in retain.replicas
        may_complete = id.step > retain.floor and id.step not in retain.void
        return id not in retain.keep and not may_complete

    def _close(self, rank: int, bay: Bay) -> None:
        self._bays[rank].remove(bay)
        bay.slot.close()
