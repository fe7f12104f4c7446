"""How a run's ranks are spread over its hosts."""

from slurmft.config.schema import Config


def node_count(config: Config) -> int:
    """The hosts that train. Spares are not counted."""
    return config.parallel.world_size // config.cluster.ranks_per_host


def ranks_on_node(config: Config, node_rank: int) -> list[int]:
    per_host = config.cluster.ranks_per_host
    return list(range(node_rank * per_host, (node_rank + 1) * per_host))
