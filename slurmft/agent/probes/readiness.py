"""The preflight checks that need no torch. Neither is one host's fault, so both give notes."""

import secrets

from slurmft.agent.probes.base import within
from slurmft.agent.probes.host import memory_limit_bytes
from slurmft.config import Config
from slurmft.errors import Error
from slurmft.health.findings import Finding
from slurmft.health.hardware import size
from slurmft.protocol.pins import SLOTS_PER_MIRROR, older_budget_bytes, older_slots
from slurmft.train import parameters


def check_store(uri: str, timeout_seconds: float = 30.0) -> Finding | None:
    """Blocks. Thousands of hosts ask at once, so this is far lighter than the launch's probe."""
    # This import is late so that `slurmft doctor` still starts when the extensions are broken.
    from slurmft.checkpoint.store import open_store

    def check() -> None:
        store, key = open_store(uri), f"probe-{secrets.token_hex(8)}"
        store.list(key)
        if store.remote:  # A compute host may have other credentials than the batch host.
            store.put(key, b"")
            store.delete([key])

    try:
        within(timeout_seconds, check)
        return None
    except Error as error:
        evidence = str(error)
    except TimeoutError:
        evidence = f"no answer in {timeout_seconds:g} s"
    return Finding("store", "note", "the checkpoint store cannot be used", evidence)


def slot_bytes(config: Config, slots_per_rank: int) -> int:
    """The least that the built-in trainer's snapshots take on the average host, peers' included."""
    hosts = max(1, config.parallel.world_size // config.cluster.ranks_per_host)
    mirrors = min(config.checkpoint.peer_replicas, hosts - 1)
    state_bytes = parameters.held(config.model) * parameters.SAVED_BYTES_PER_PARAMETER
    older = older_slots(older_budget_bytes(config), state_bytes / hosts)
    return state_bytes * (slots_per_rank + older + mirrors * SLOTS_PER_MIRROR) // hosts


def check_host_memory(config: Config, slots_per_rank: int) -> Finding | None:
    """For the built-in trainer only: a script's state has no known size until it saves."""
    needed = slot_bytes(config, slots_per_rank)
    try:
        limit = memory_limit_bytes()
    except OSError as error:
        return Finding("memory", "note", "cannot tell how much memory the job has", str(error))
    if needed <= limit:
        return None
    return Finding(
        "memory",
        "note",
        "host memory cannot hold the snapshots",
        f"they need at least {size(needed)} and the job has {size(limit)}: ask Slurm for more "
        "(--mem=0), use more hosts, or lower checkpoint.peer_replicas or older_snapshots_gb",
    )
