"""Which hosts of a merged fleet hold each snapshot, in time that does not grow with the fleet.

All hosts of a generation hold the same snapshots, each of its own ranks and of those it mirrors. So
a snapshot's holders follow from that generation's layout, less the hosts that have ended since.
"""

import itertools
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from slurmft.checkpoint.ids import SnapshotId
from slurmft.config import Config
from slurmft.config.ranks import node_count, ranks_on_node
from slurmft.control.hosts.placement import Ring
from slurmft.control.snapshots.inventory import Holders, Inventory


@dataclass(eq=False)
class Layout:
    """Where one generation's ranks and copies were. Owns the set of hosts that have ended since."""

    hosts: list[str]  # by node rank
    node_ranks: dict[str, int]
    ring: Ring
    gone: set[str] = field(default_factory=set)


class Copy(NamedTuple):
    """A whole snapshot, on the hosts that trained under this layout or else on their peers."""

    layout: Layout
    is_mirror: bool

    def holders(self, node_rank: int) -> list[str]:
        host = self.layout.hosts[node_rank]
        return self.layout.ring.peers_of(host) if self.is_mirror else [host]

    def node_ranks_on(self, host: str) -> list[int]:
        owners = self.layout.ring.mirrored_by(host) if self.is_mirror else [host]
        return [self.layout.node_ranks[h] for h in owners if h in self.layout.node_ranks]


class Holdings(Inventory):
    """Owns the fleet's copies as of one moment, and answers as all hosts' own lists would."""

    def __init__(self, config: Config, copies: dict[SnapshotId, list[Copy]]) -> None:
        super().__init__(config.parallel.world_size)
        self._config = config
        self._copies = {id: list(some) for id, some in copies.items()}
        self._gone = {c.layout: set(c.layout.gone) for some in copies.values() for c in some}

    def remove(self, host: str) -> None:
        super().remove(host)
        for gone in self._gone.values():
            gone.add(host)

    def ids(self) -> Collection[SnapshotId]:
        return self._copies

    def holders(self, id: SnapshotId) -> Holders:
        return [
            (host, ranks_on_node(self._config, node_rank))
            for node_rank in range(node_count(self._config))
            for host in self._holders_of(id, node_rank)
        ]

    def holders_by_node_rank(
        self, id: SnapshotId, ranks_per_host: int
    ) -> Callable[[int], list[str]]:
        return lambda node_rank: self._holders_of(id, node_rank)

    def is_complete(self, id: SnapshotId) -> bool:
        if id not in self._copies:
            return False
        return all(self._holders_of(id, node_rank) for node_rank in self._gaps(self._copies[id][0]))

    def without_own_copy(self, id: SnapshotId, layout: Layout) -> list[int]:
        """The node ranks whose hosts in this layout may not hold their own shards."""
        own = [copy for copy in self._copies.get(id, ()) if not copy.is_mirror]
        if not own:
            return list(range(len(layout.hosts)))
        moved = map(operator.ne, own[-1].layout.hosts, layout.hosts)
        return sorted({*itertools.compress(itertools.count(), moved), *self._gaps(own[-1])})

    def _gaps(self, copy: Copy) -> list[int]:
        return [n for host in self._gone[copy.layout] for n in copy.node_ranks_on(host)]

    def _holders_of(self, id: SnapshotId, node_rank: int) -> list[str]:
        held = (
            host
            for copy in self._copies.get(id, ())
            for host in copy.holders(node_rank)
            if host not in self._gone[copy.layout]
        )
        return list(dict.fromkeys(held))
