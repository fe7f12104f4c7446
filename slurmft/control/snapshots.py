"""One generation's snapshots: which are complete, which to copy to peers, and which to keep.

The controller picks the steps that go to peers and to the store, one at a time and always the
newest complete one. So a slow tier skips steps rather than holding training up, and all hosts
skip the same ones. At most four steps are pinned: the newest complete, the newest on the peers,
the one on its way there, and the one on its way to the store.
"""

from collections.abc import Collection

from slurmft.checkpoint.ids import SnapshotId
from slurmft.control.events import Broadcast, Context
from slurmft.control.uploads import Uploads
from slurmft.protocol.barrier import SnapshotBarrier
from slurmft.protocol.messages import Replicated, Retain, Snapshotted


class Snapshots:
    def __init__(
        self,
        context: Context,
        uploads: Uploads,
        writers: dict[str, list[int]],
        mirrors: Collection[str],
        restore: SnapshotId | None,
        replicated: SnapshotId | None,
    ) -> None:
        self._context = context
        self._uploads = uploads
        self._writers = writers
        self._mirrors = set(mirrors)
        self._generation = context.record.generation
        self._tally: SnapshotBarrier[str] = SnapshotBarrier(writers, restore.step if restore else 0)
        self._newest = restore
        self._in_memory = False  # whether every active host holds `_newest`
        self._offered: SnapshotId | None = None
        self._replicating: SnapshotId | None = None
        self._waiting: set[str] = set()
        self._all_ok = True
        self.replicated = replicated

    def retain(self, replicate: SnapshotId | None = None) -> Retain:
        replicas = [id for id in (self.replicated, self._replicating) if id]
        upload = self._uploads.current
        keep = [id for id in (self._newest, upload.id if upload else None) if id]
        tally = self._tally
        return Retain(
            self._generation, tally.floor, sorted(tally.void), keep + replicas, replicas, replicate
        )

    def on_restored(self, from_memory: bool) -> None:
        self._in_memory |= from_memory
        self.advance()

    def on_snapshotted(self, host: str, message: Snapshotted, count: int) -> bool:
        """Returns whether the step is now complete."""
        complete, voided = self._tally.add(host, message.step, message.taken, count)
        if complete:
            self._newest, self._in_memory = SnapshotId(self._generation, message.step), True
            self._uploads.on_snapshot(message.step)
            self._context.record.snapshots["memory"] = (message.step, self._context.now)
        if complete or voided:
            self.advance(changed=True)
        return complete

    def on_replicated(self, host: str, message: Replicated, hosts: Collection[str]) -> None:
        if message.id != self._replicating or host not in self._waiting:
            return
        self._waiting.difference_update(hosts)
        self._all_ok &= message.ok
        if not self._waiting:
            if self._all_ok:
                self.replicated = message.id
                self._context.record.snapshots["peer"] = (message.id.step, self._context.now)
            self._replicating = None
            self.advance()

    def on_spare_lost(self, host: str) -> None:
        self._mirrors.discard(host)
        if self._replicating:
            self.on_replicated(host, Replicated(self._replicating, ok=False), [host])

    def advance(self, changed: bool = False) -> None:
        """Offers the newest snapshot to each tier that is idle."""
        newest, replicate = self._newest, None
        if newest and self._in_memory:
            if self._mirrors and not self._replicating and newest != self._offered:
                replicate = self._replicating = self._offered = newest
                self._waiting, self._all_ok = set(self._mirrors), True
            if self._uploads.is_due() and not self._is_stored(newest):
                self._uploads.start(newest, self._writers)
        # A pin that has lapsed can wait for the next broadcast: no slot is wanted before then.
        if changed or replicate:
            self._context.act(Broadcast(self.retain(replicate)))

    def _is_stored(self, id: SnapshotId) -> bool:
        return any(checkpoint.id == id for checkpoint in self._context.record.checkpoints)
