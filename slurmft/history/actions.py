"""What a run has done about its hosts and its job, picked out of the journal as it is folded.

Reports match each action to the incident that called for it. No decision reads them.
"""

from collections.abc import Mapping

from msgspec import Struct

from slurmft.history.entries import HostRecord


class Action(Struct, array_like=True, gc=False):
    """The summary stores these as arrays, so a new field goes last and has a default."""

    kind: str  # cordoned, benched, promoted, tested, readmitted, launched, requeued or failed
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
    """`hosts` is the table before the change."""
    old = hosts.get(new.id)
    if old is None or (kind := _move(old, new)) is None:
        return None
    idle = [host for host in hosts.values() if host.state == "spare"]  # a few among thousands
    spares = sum(map(is_spare, idle)) + is_spare(new) - is_spare(old)
    node_rank = old.node_rank if new.node_rank is None else new.node_rank
    return Action(kind, at, incidents, new.id, node_rank, spares)


def _move(old: HostRecord, new: HostRecord) -> str | None:
    match old.state, new.state:
        case ("active" | "spare", "cordoned"):
            return "cordoned"
        case ("active", "spare"):
            return "benched"
        case ("spare", "active"):
            return "promoted"
        case ("cordoned", "spare") if new.on_probation:
            return "tested"
    return "readmitted" if is_spare(new) and not is_spare(old) else None
