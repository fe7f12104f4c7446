"""What the agents hold after a halt, and so which step the run resumes from.

Recovery trusts only this fresh account, never what the controller believed before the failure.
"""

from collections import defaultdict
from collections.abc import Callable, Collection

from msgspec.structs import replace

from slurmft.checkpoint.ids import SnapshotId
from slurmft.protocol.messages import Halted

Holders = list[tuple[str, list[int]]]  # the hosts that hold shards of a snapshot, with their ranks


class Inventory:
    """Owns the hosts' answers to one halt, and an index of them by snapshot."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._holders: dict[SnapshotId, Holders] | None = None
        self._complete: dict[SnapshotId, bool] = {}
        self.answers: dict[str, Halted] = {}

    def add(self, host: str, answer: Halted) -> None:
        self.answers[host], self._holders = answer, None

    def remove(self, host: str) -> None:
        if self.answers.pop(host, None):
            self._holders = None

    def discard(self, host: str, id: SnapshotId) -> None:
        answer = self.answers[host]
        self.add(host, replace(answer, holdings=[h for h in answer.holdings if h[0] != id]))

    def holders(self, id: SnapshotId) -> Holders:
        return self._index().get(id, [])

    def holders_by_node_rank(
        self, id: SnapshotId, ranks_per_host: int
    ) -> Callable[[int], list[str]]:
        """Returns a look-up of the hosts that now hold any of a node rank's shards."""
        found = defaultdict[int, list[str]](list)
        for host, ranks in self.holders(id):
            for node_rank in {rank // ranks_per_host for rank in ranks}:
                found[node_rank].append(host)
        return found.__getitem__

    def ids(self) -> Collection[SnapshotId]:
        """The snapshots of which any shard is held."""
        return self._index()

    def is_complete(self, id: SnapshotId) -> bool:
        """Whether every rank's shard is held by some host."""
        holders = self.holders(id)
        if id not in self._complete:
            held = {rank for _, ranks in holders for rank in ranks}
            self._complete[id] = len(held) == self._world_size
        return self._complete[id]

    def newest(
        self, allowed: Callable[[SnapshotId], bool], stored: Collection[SnapshotId] = ()
    ) -> SnapshotId | None:
        """The newest allowed snapshot that is complete in memory or among `stored`."""
        ids = filter(allowed, {*self.ids(), *stored})
        ordered = sorted(ids, key=lambda id: (id.step, id.generation), reverse=True)
        return next((id for id in ordered if id in stored or self.is_complete(id)), None)

    def writers(self, id: SnapshotId, host_of: Callable[[int], str | None]) -> dict[str, list[int]]:
        """Who should write each shard of a complete snapshot: its own host, or else a peer."""
        chosen: dict[int, str] = {}
        for host, ranks in self.holders(id):
            for rank in ranks:
                if rank not in chosen or host_of(rank) == host:
                    chosen[rank] = host
        writers = defaultdict(list)
        for rank, host in chosen.items():
            writers[host].append(rank)
        return dict(writers)

    def _index(self) -> dict[SnapshotId, Holders]:
        if self._holders is None:
            self._holders, self._complete = defaultdict(list), {}
            for host, answer in self.answers.items():
                for id, ranks in answer.holdings:
                    self._holders[id].append((host, ranks))
        return self._holders
