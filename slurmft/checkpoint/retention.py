"""Which complete checkpoints may be deleted, as a pure function of those that exist."""

from collections.abc import Collection, Mapping

from slurmft.checkpoint.ids import SnapshotId

_DAY_SECONDS = 86_400


def expired(
    created_at: Mapping[SnapshotId, float],
    keep_last: int,
    keep_daily: bool,
    protect: Collection[SnapshotId] = (),
    unusable: Collection[SnapshotId] = (),
) -> list[SnapshotId]:
    """The newest usable checkpoint never expires, whatever the settings."""
    usable = sorted(id for id in created_at if id not in unusable)
    if not usable:
        return []
    keep = {*usable[-max(keep_last, 1) :], *protect}
    if keep_daily:
        # Keep the last of each UTC day, so that today's is among the `keep_last` anyway.
        keep.update({created_at[id] // _DAY_SECONDS: id for id in usable}.values())
    return sorted(id for id in created_at if id not in keep and id < usable[-1])
