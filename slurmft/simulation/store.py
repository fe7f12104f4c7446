"""The checkpoint store, with the real rules of retention."""

from slurmft.checkpoint.ids import Branch, SnapshotId
from slurmft.checkpoint.retention import expired
from slurmft.config.schema import Checkpoint
from slurmft.control import events as ev
from slurmft.history.entries import CheckpointRecord

Request = ev.Commit | ev.Reconcile | ev.Prune | ev.Discard


def uri(id: SnapshotId) -> str:
    return f"simulated://{id.generation}/{id.step}"


class Store:
    """Owns the checkpoints, shards and marks that really exist, and the store's faults."""

    def __init__(self, config: Checkpoint) -> None:
        self._config = config
        self.committed_at: dict[SnapshotId, float] = {}
        self.shards: dict[SnapshotId, set[int]] = {}  # the ranks that have been written
        self.branches: dict[SnapshotId, Branch] = {}
        self.manifests: dict[SnapshotId, ev.Commit] = {}
        self.rotten: set[SnapshotId] = set()
        self.pruned: set[SnapshotId] = set()  # also those that a person removed
        self.lost: set[SnapshotId] = set()
        self.is_up = self.is_mounted = self.is_ours = True
        self.stuck_until = 0.0

    @property
    def error(self) -> str:
        """Why the run cannot use the store just now, if it cannot."""
        if not self.is_up:
            return "the store does not answer"
        if not self.is_mounted:
            return "the store has been unmounted"
        return "" if self.is_ours else "the store has been taken over"

    def checkpoints(self) -> list[CheckpointRecord]:
        found = sorted(self.committed_at.items())
        return [CheckpointRecord.of(id, uri(id), at, self.branches.get(id)) for id, at in found]

    def has_sound(self, id: SnapshotId) -> bool:
        return id in self.committed_at and id not in self.rotten

    def lose(self, id: SnapshotId) -> None:
        self.lost.add(id)
        self._delete(id)

    def remove(self, id: SnapshotId) -> None:
        self.pruned.add(id)
        self._delete(id)

    def do(self, action: Request, now: float) -> ev.Event | None:
        """Returns what the controller is told afterwards, if anything."""
        match action:
            case ev.Commit() if self.error or action.id not in self.shards:
                return ev.CommitFailed(action.attempt, self.error or "its shards are gone")
            case ev.Commit():
                self.committed_at.setdefault(action.id, now)
                self.manifests.setdefault(action.id, action)
                return ev.Committed(action.attempt, action.id, uri(action.id))
            case ev.Reconcile() if self.error:
                taken_over = self.is_up and self.is_mounted
                return ev.ReconcileFailed(action.number, self.error, taken_over)
            case ev.Reconcile():
                merged = {**self.branches, **action.branches}
                self.branches = {id: kind for id, kind in merged.items() if kind}
                gone = set(action.known) - self.committed_at.keys()
                deleted = gone & self.pruned
                return ev.Reconciled(action.number, sorted(deleted), sorted(gone - deleted))
            case ev.Discard():
                if action.id not in self.committed_at and not self.error:
                    self.shards.pop(action.id, None)
                return ev.Discarded(action.id)
            case ev.Prune():
                return None if self.error else self._prune(action)

    def _prune(self, action: ev.Prune) -> ev.Pruned | None:
        keep, marks = self._config, self.branches
        protect = {*action.protect, *(id for id in marks if marks[id] == "tip")}
        unusable, left = {*action.unusable, *marks}, {i for i in marks if marks[i] != "abandoned"}
        gone = expired(self.committed_at, keep.keep_last, keep.keep_daily, protect, unusable, left)
        for id in gone:
            self.remove(id)
        return ev.Pruned(gone) if gone else None

    def _delete(self, id: SnapshotId) -> None:
        del self.committed_at[id]
        self.shards.pop(id, None)
        self.branches.pop(id, None)
