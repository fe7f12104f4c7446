"""The checkpoint store, with the real rules of retention."""

from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.retention import expired
from slurmft.config.schema import Checkpoint
from slurmft.control import events as ev
from slurmft.history.entries import CheckpointRecord


def uri(id: SnapshotId) -> str:
    return f"simulated://{id.generation}/{id.step}"


class Store:
    def __init__(self, config: Checkpoint) -> None:
        self._config = config
        self.committed_at: dict[SnapshotId, float] = {}
        self.shards: dict[SnapshotId, set[int]] = {}  # each host's, by its first rank
        self.rotten: set[SnapshotId] = set()
        self.pruned: set[SnapshotId] = set()
        self.is_up = True
        self.stuck_until = 0.0

    def checkpoints(self) -> list[CheckpointRecord]:
        found = sorted(self.committed_at.items())
        return [CheckpointRecord(id=id, uri=uri(id), created_at=at) for id, at in found]

    def has_sound(self, id: SnapshotId) -> bool:
        return id in self.committed_at and id not in self.rotten

    def commit(self, action: ev.Commit, now: float) -> ev.Committed | ev.CommitFailed:
        if not self.is_up:
            return ev.CommitFailed(action.attempt, "the store does not answer")
        self.committed_at.setdefault(action.id, now)
        return ev.Committed(action.attempt, action.id, uri(action.id))

    def prune(self, action: ev.Prune) -> list[SnapshotId]:
        keep = self._config
        gone = expired(
            self.committed_at, keep.keep_last, keep.keep_daily, action.protect, action.unusable
        )
        for id in gone:
            del self.committed_at[id]
            self.shards.pop(id, None)
        self.pruned.update(gone)
        return gone

    def discard(self, id: SnapshotId) -> None:
        if id not in self.committed_at:
            self.shards.pop(id, None)
