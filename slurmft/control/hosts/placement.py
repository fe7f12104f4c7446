"""The order in which hosts take node ranks, and which hosts keep copies of each one's snapshots.

Ranks count through tp, then pp, then dp. So with neighbours at consecutive node ranks, a tensor
group is inside a host, a pipeline is on one switch where it fits, and replicas go across.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

from msgspec import Struct, field

from slurmft.config.schema import Cluster


class Allocation(Struct, kw_only=True, dict=True):
    """allocation.json: what one launch has to work with."""

    domains: dict[str, str]  # each host's failure domain, with the hosts in placement order
    excluded: dict[str, str] = {}  # hosts that may not be used, here or not, and why
    # This many neighbours share a Slurm step. It is 0 on one machine.
    hosts_per_srun: int = field(default=0, name="hosts_per_step")
    min_hosts: int = 0  # with no spare but this many hosts, the run shrinks; 0 is never
    grow_at_hosts: int = 0  # a shrunk run has a larger layout for this many hosts; 0 if it is whole
    job_id: str = ""
    extra_jobs: dict[str, str] = {}  # for each host that came with another job, that job's id
    can_return: bool = True  # whether a host that is started again could reach the others
    can_give_back: bool = False  # whether bad hosts can be taken out of the job
    # With --segment, this many consecutive node ranks share a block, such as an NVLink domain.
    hosts_per_segment: int = 0
    blocks: dict[str, str] = {}  # then each host's block
    batch_host: str = ""
    can_requeue: bool = False
    requeued: bool = False
    requeue_reason: str = ""  # why these hosts are not worth starting on, if they are not

    def usable(self) -> list[str]:
        return [host for host in self.domains if host not in self.excluded]

    @cached_property
    def positions(self) -> dict[str, int]:
        return {host: index for index, host in enumerate(self.domains)}

    @cached_property
    def ring_positions(self) -> dict[str, int]:
        """The placement order, but with each domain's hosts together."""
        order = {domain: i for i, domain in enumerate(dict.fromkeys(self.domains.values()))}
        hosts = sorted(self.domains, key=lambda host: order[self.domains[host]])
        return {host: index for index, host in enumerate(hosts)}


def arrange(
    hosts: Sequence[str], cluster: Cluster, switches: Mapping[str, str], last: str = ""
) -> dict[str, str]:
    """Each host's failure domain, with those of a domain together, and `last` at the end."""
    first = {switch: index for index, switch in enumerate(dict.fromkeys(switches.values()))}
    hosts = sorted(hosts, key=lambda host: first.get(switches.get(host, ""), len(first)))
    if cluster.domain_pattern:
        matches = {host: re.search(cluster.domain_pattern, host) for host in hosts}
        domains = {host: match[0] if match else host for host, match in matches.items()}
    elif cluster.hosts_per_domain > 1:
        domains = {host: str(i // cluster.hosts_per_domain) for i, host in enumerate(hosts)}
    else:
        domains = {host: switches.get(host, host) for host in hosts}
    order = {domain: index for index, domain in enumerate(dict.fromkeys(domains.values()))}
    return dict(sorted(domains.items(), key=lambda item: (item[0] == last, order[item[1]])))


def in_segments(domains: dict[str, str], blocks: Mapping[str, str], last: str) -> dict[str, str]:
    """Puts each block's hosts together and the block of `last` at the end, to split no segment."""
    order = {block: i for i, block in enumerate(dict.fromkeys(map(blocks.get, domains)))}
    order[blocks.get(last)] = len(order)
    return dict(sorted(domains.items(), key=lambda item: order[blocks.get(item[0])]))


def fill_segments(
    by_node_rank: Mapping[int, str], count: int, spares: Sequence[str], allocation: Allocation
) -> dict[int, str]:
    """The spare for each node rank that is to get one. Empty if not all of them can be filled.

    A segment stays inside one block. If its own block has too few spares, the whole segment moves
    to a block that has enough, and its sound hosts become spares where they are.
    """
    size, blocks = allocation.hosts_per_segment, allocation.blocks
    free = defaultdict[str | None, list[str]](list)
    for host in spares:
        free[blocks.get(host)].append(host)
    chosen: dict[int, str] = {}
    for first in sorted({n - n % size for n in range(count) if n not in by_node_rank}):
        segment = range(first, min(first + size, count))
        moving: Sequence[int] = [n for n in segment if n not in by_node_rank]
        own = [free[blocks.get(by_node_rank[n])] for n in segment if n in by_node_rank]
        if not (fitting := [hosts for hosts in own if len(hosts) >= len(moving)]):
            moving = segment
            fitting = [hosts for hosts in free.values() if len(hosts) >= len(segment)]
        if not fitting:
            return {}
        hosts = min(fitting, key=len)
        chosen |= {node_rank: hosts.pop(0) for node_rank in moving}
    return chosen


class Ring:
    """Owns the order that says which hosts mirror each active host.

    Hosts stand in a ring, domain by domain, and a peer is one largest domain or Slurm step further
    round. So each host carries the same load, and peers are in other domains and Slurm steps
    whenever the largest holds at most 1 / (copies + 1) of the hosts.

    Spares join a ring that is too small.
    """

    def __init__(
        self, active: Sequence[str], spares: Sequence[str], allocation: Allocation, copies: int
    ) -> None:
        self._spares = spares[: max(0, copies + 1 - len(active))]
        self._ring = ring = [*active, *self._spares]
        ring.sort(key=allocation.ring_positions.__getitem__)
        self._places = dict(zip(ring, itertools.count()))
        copies = min(copies, len(ring) - 1)
        sizes = Counter(map(allocation.domains.get, ring)).values()
        stride = min(max(allocation.hosts_per_srun, *sizes), len(ring) // (copies + 1))
        self._offsets = [k * stride for k in range(1, copies + 1)]

    def peers_of(self, host: str) -> list[str]:
        """The hosts that mirror this one."""
        return [] if host in self._spares else self._around(host, 1)

    def mirrored_by(self, host: str) -> list[str]:
        """The hosts that this one mirrors."""
        return [other for other in self._around(host, -1) if other not in self._spares]

    def mirrors(self) -> set[str]:
        """The hosts that mirror any."""
        if self._spares:
            return set(filter(self.mirrored_by, self._ring))
        return set(self._places if self._offsets else ())

    def _around(self, host: str, direction: int) -> list[str]:
        if (place := self._places.get(host)) is None:
            return []
        return [self._ring[(place + direction * far) % len(self._ring)] for far in self._offsets]
