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


def slots_per_rank(config: Config) -> int:
    """One slot for each pin, and one that is always free to write into."""
    return len(OWN_PINS) + (len(PEER_PINS) if config.checkpoint.peer_replicas else 0) + 1
