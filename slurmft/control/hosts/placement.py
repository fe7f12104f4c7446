"""The order in which hosts take node ranks, and which hosts keep copies of each one's snapshots.

Ranks count through tp, then pp, then dp. So with neighbours at consecutive node ranks, a tensor
group is inside a host, a pipeline is on one switch where it fits, and replicas go across.
"""

import itertools
import re
from collections import Counter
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
    job_id: str = ""
    batch_host: str = ""
    can_requeue: bool = False
    requeued: bool = False
    requeue_reason: str = ""  # why these hosts are not worth starting on, if they are not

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
