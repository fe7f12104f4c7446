"""What a run has done about its hosts and its job, picked out of the journal as it is folded.

Reports match each action to the incident that called for it. No decision reads them.
"""

from collections.abc import Mapping

from msgspec import Struct

from slurmft.history.entries import HostRecord

_MOVES = {("active", "spare"): "benched", ("spare", "active"): "promoted"}


class Action(Struct, array_like=True, gc=False):
    """The summary stores these as arrays, so a new field goes last and has a default."""

    kind: str  # cordoned, benched, promoted, readmitted, launched, requeued or failed
    at: float
    incidents: int  # how many the run had by then
    host: str = ""
    node_rank: int | None = None  # the one that the host left or took
    count: int = 0  # the spares after a host's move, or the node ranks of a launch


def is_spare(host: HostRecord) -> bool:
    """Whether the host could take over now."""
    return host.state == "spare" and not host.on_probation


def host_action(
    hosts: Mapping[str, HostRecord], new: HostRecord, at: float, incidents: int
) -> Action | None:
    """`hosts` is the table before the change. A change that keeps the state is no action."""
    old = hosts.get(new.id)
    if old is None or old.state == new.state:
        return None
    kind = "readmitted" if new.state == "spare" else None
    kind = "cordoned" if new.state == "cordoned" else _MOVES.get((old.state, new.state), kind)
    if kind is None:
        return None
    idle = [host for host in hosts.values() if host.state == "spare"]  # a few among thousands
    spares = sum(map(is_spare, idle)) + is_spare(new) - is_spare(old)
    node_rank = old.node_rank if new.node_rank is None else new.node_rank
    return Action(kind, at, incidents, new.id, node_rank, spares)
