"""The checkpoint store, with the real rules of retention."""

from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.retention import expired
from slurmft.config.schema import Checkpoint
from slurmft.control import events as ev
from slurmft.history.entries import CheckpointRecord


def uri(id: SnapshotId) -> str:
    return f"simulated://{id.generation}/{id.step}"


class Store:
    """Owns the checkpoints and shards that really exist, and the store's faults."""

    def __init__(self, config: Checkpoint) -> None:
        self._config = config
        self.committed_at: dict[SnapshotId, float] = {}
        self.shards: dict[SnapshotId, set[int]] = {}  # the ranks that have been written
        self.rotten: set[SnapshotId] = set()
        self.pruned: set[SnapshotId] = set()
        self.is_up = True
        self.stuck_until = 0.0

    def checkpoints(self) -> list[CheckpointRecord]:
        found = sorted(self.committed_at.items())
        return [CheckpointRecord(id=id, uri=uri(id), created_at=at) for id, at in found]

    def has_sound(self, id: SnapshotId) -> bool:
        return id in self.committed_at and id not in self.rotten

    def do(self, action: ev.Commit | ev.Prune | ev.Discard, now: float) -> ev.Event | None:
        """Returns what the controller is told afterwards, if anything."""
        match action:
            case ev.Commit() if not self.is_up:
                return ev.CommitFailed(action.attempt, "the store does not answer")
            case ev.Commit():
                self.committed_at.setdefault(action.id, now)
                return ev.Committed(action.attempt, action.id, uri(action.id))
            case ev.Discard():
                if action.id not in self.committed_at:
                    self.shards.pop(action.id, None)
                return ev.Discarded(action.id)
            case ev.Prune():
                return self._prune(action) if self.is_up else None

    def _prune(self, action: ev.Prune) -> ev.Pruned | None:
        keep = self._config
        gone = expired(
            self.committed_at, keep.keep_last, keep.keep_daily, action.protect, action.unusable
        )
        for id in gone:
            del self.committed_at[id]
            self.shards.pop(id, None)
        self.pruned.update(gone)
        return ev.Pruned(gone) if gone else None
