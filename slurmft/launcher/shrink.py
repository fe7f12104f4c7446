"""Fewer data-parallel replicas, with the same global batch and sample order."""

from collections.abc import Iterator

from msgspec.structs import replace

from slurmft.config import Config
from slurmft.config.checks import check_cluster
from slurmft.errors import InputError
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
