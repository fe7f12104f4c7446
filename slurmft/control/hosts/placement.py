"""The order in which hosts take node ranks, and which hosts keep copies of each one's snapshots.

Ranks count through tp, then pp, then dp. So with neighbours at consecutive node ranks, a tensor
group is inside a host, a pipeline is on one switch where it fits, and replicas go across.
"""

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


def choose_peers(
    active: Sequence[str], spares: Sequence[str], allocation: Allocation, copies: int
) -> dict[str, list[str]]:
    """For each active host, the hosts that mirror it.

    Hosts stand in a ring, domain by domain, and a peer is one largest domain or Slurm step further
    round. So each host carries the same load, and peers are in other domains and Slurm steps
    whenever the largest holds at most 1 / (copies + 1) of the hosts.

    Spares join a ring that is too small.
    """
    ring = [*active, *spares[: max(0, copies + 1 - len(active))]]
    ring.sort(key=allocation.ring_positions.__getitem__)
    copies = min(copies, len(ring) - 1)
    largest = max(allocation.hosts_per_srun, *Counter(map(allocation.domains.get, ring)).values())
    stride = min(largest, len(ring) // (copies + 1))
    turns = [ring[k * stride :] + ring[: k * stride] for k in range(copies + 1)]
    peers = {host: others for host, *others in zip(*turns, strict=True)}
    return {host: peers[host] for host in active}
