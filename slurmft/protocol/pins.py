"""Why a snapshot is kept in memory, and so how many slots a rank needs.

The controller's table, `control.snapshots.pins`, holds at most one snapshot for each reason.
A reason that is added here is counted in the agents' budget, `slurmft plan` and the preflight.
"""

from typing import Literal, get_args

from slurmft.config import Config

# The newest complete snapshot, and the one on its way to the store.
OwnPin = Literal["newest", "uploading"]
# The newest snapshot that the peers have, and the one on its way to them. Peers keep these too.
PeerPin = Literal["mirrored", "mirroring"]
Pin = OwnPin | PeerPin

OWN_PINS, PEER_PINS = get_args(OwnPin), get_args(PeerPin)
SLOTS_PER_MIRROR = len(PEER_PINS)
# For a rollback: one from before any spike that could be seen now, and the one that succeeds it.
# These have a budget in bytes, since only the agents know how large a script's snapshots are.
OLDER_SLOTS = 2


def slots_per_rank(config: Config) -> int:
    """One slot for each pin, and one that is always free to write into."""
    return len(OWN_PINS) + (len(PEER_PINS) if config.checkpoint.peer_replicas else 0) + 1


def older_budget_bytes(config: Config) -> int:
    return round(config.checkpoint.older_snapshots_gb * 1e9)


def older_slots(budget_bytes: int, host_bytes: float) -> int:
    """The slots that a rank adds for older snapshots, if one snapshot takes this much of a host."""
    return OLDER_SLOTS if budget_bytes and OLDER_SLOTS * host_bytes <= budget_bytes else 0
