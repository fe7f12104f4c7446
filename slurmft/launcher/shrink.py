"""Fewer data-parallel replicas and then more again, with the same global batch and sample order."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from slurmft.config import Config
from slurmft.config.checks import check_cluster
from slurmft.config.ranks import node_count
from slurmft.control.hosts.placement import Allocation
from slurmft.errors import InputError
from slurmft.history.record import RunRecord
from slurmft.train import layout


def smaller_layouts(config: Config, builtin: bool) -> Iterator[Config]:
    """Yields each valid layout with fewer replicas, down to cluster.min_dp, the largest first."""
    parallel = config.parallel
    shards = parallel.dp // parallel.dp_replicas
    for dp in range(parallel.dp - 1, (config.cluster.min_dp or parallel.dp) - 1, -1):
        # Drop whole replicas if possible, since a larger shard might not fit its chip.
        replicas = dp // shards if dp % shards == 0 else 1
        smaller = replace(config, parallel=replace(parallel, dp=dp, dp_replicas=replicas))
        try:
            check_cluster(replace(smaller, faults=()))
            if builtin:
                layout.check(smaller)
        except InputError:
            continue
        yield smaller


def fit(layouts: Sequence[Config], allocation: Allocation) -> tuple[Config, Allocation]:
    """The first layout that the hosts allow, and the allocation with the next larger's size."""
    usable = len(allocation.usable())
    fitted = next((layout for layout in layouts if node_count(layout) <= usable), layouts[0])
    larger = [count for count in map(node_count, layouts) if count > node_count(fitted)]
    return fitted, replace(allocation, grow_at_hosts=min(larger, default=0))


def relaunched(allocation: Allocation, record: RunRecord) -> Allocation:
    """The hosts that a launch leaves to the next in the same job, which shrinks or grows.

    A host that is still on probation is not trusted yet. A newcomer is left out, to join again.
    """
    hosts = record.hosts
    waiting = {h.id for h in hosts.values() if h.state == "spare" and h.on_probation}
    newcomers = {host for host in waiting if not hosts[host].probations}
    unfit = (h for h in hosts.values() if h.state == "cordoned" or h.id in waiting - newcomers)
    return replace(
        allocation,
        domains={host: domain for host, domain in record.domains.items() if host not in newcomers},
        excluded={host.id: host.reason for host in unfit},
        extra_jobs={host.id: host.job_id for host in hosts.values() if host.job_id},
        requeued=False,
    )
