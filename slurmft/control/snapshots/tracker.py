"""One generation's snapshots: which are complete, and which to copy to peers and to the store.

The controller picks the steps that go to each tier, one at a time and always the newest complete
one. So a slow tier skips steps rather than holding training up, and all hosts skip the same ones.
"""

from collections.abc import Collection, Set

from slurmft.checkpoint.ids import SnapshotId
from slurmft.control.context import Context
from slurmft.control.events import Broadcast
from slurmft.control.snapshots.uploads import Uploads
from slurmft.protocol.barrier import Barrier, SnapshotBarrier
from slurmft.protocol.messages import Mirrored, Retain, Snapshotted
from slurmft.protocol.pins import PEER_PINS


class SnapshotTracker:
    """Owns the barrier that makes a snapshot complete, and the copy to peers that is under way."""

    def __init__(self, context: Context, uploads: Uploads, writers: dict[str, list[int]]) -> None:
        self._context, self._uploads, self._writers = context, uploads, writers
        self._pinned = uploads.pins.snapshots
        self._generation = context.record.generation
        newest = self._pinned["newest"]
        floor = newest.step if newest else -1  # A script may save step 0.
        self._barrier: SnapshotBarrier[str] = SnapshotBarrier(writers, floor)
        self._in_memory = False  # whether every active host holds the newest snapshot
        self._offered: SnapshotId | None = None  # the last one that the peers were told to copy
        self._copied: Barrier[str, bool] = Barrier(())  # whether each peer has succeeded with it
        self._failures = uploads.failures
        self.mirrors: Set[str] = frozenset()  # the hosts that keep copies for others

    def retain(self, to_mirror: SnapshotId | None = None) -> Retain:
        pins, barrier = self._uploads.pins, self._barrier
        keep, on_peers = [*pins.in_memory(), *self._context.record.saves], pins.in_memory(PEER_PINS)
        void, older = sorted(barrier.void), list(pins.older)
        return Retain(self._generation, barrier.floor, void, keep, on_peers, to_mirror, older)

    def on_restored(self, from_memory: bool) -> None:
        self._in_memory |= from_memory
        self.advance()

    def on_snapshotted(self, host: str, message: Snapshotted, count: int) -> bool:
        """Returns whether the step is now complete."""
        complete, voided = self._barrier.add(host, message.step, message.taken, count)
        if complete:
            self._uploads.pins.on_snapshot(SnapshotId(self._generation, message.step))
            self._in_memory = True
            self._uploads.on_snapshot(message.step)
            self._context.record.snapshots["memory"] = (message.step, self._context.now)
        if complete or voided:
            self.advance(changed=True)
        return complete

    def on_mirrored(self, host: str, message: Mirrored, hosts: Collection[str]) -> None:
        if message.id != self._pinned["mirroring"]:
            return
        if answers := self._copied.add(host, message.ok, count=len(hosts)):
            if all(answers.values()):
                self._pinned["mirrored"] = message.id
                self._context.record.snapshots["peer"] = (message.id.step, self._context.now)
            self._pinned["mirroring"] = None
            self.advance()

    def on_spare_lost(self, host: str) -> None:
        self.mirrors -= {host}
        if id := self._pinned["mirroring"]:
            self.on_mirrored(host, Mirrored(id, ok=False), [host])

    def advance(self, changed: bool = False) -> None:
        """Offers the newest snapshot to each tier that is idle."""
        newest, to_mirror = self._pinned["newest"], None
        record = self._context.record
        # A new controller may see no snapshot before it has written the saves that fill the slots.
        if newest and (self._in_memory or (record.saves and record.resumed)):
            # The peers wait at an unwritten save, so that a lost host does not take it along.
            wanted = self._uploads.saves.oldest(newest.step) or newest
            if self.mirrors and not self._pinned["mirroring"] and wanted != self._offered:
                to_mirror = self._pinned["mirroring"] = self._offered = wanted
                self._copied = Barrier(self.mirrors)
            self._uploads.offer(newest, self._writers)
        # A pin that has lapsed can wait for the next broadcast, unless its upload failed: a stuck
        # store ties up a slot, so a rank may be waiting for this one.
        failures, self._failures = self._failures, self._uploads.failures
        if changed or to_mirror or self._failures > failures:
            self._context.act(Broadcast(self.retain(to_mirror)))
