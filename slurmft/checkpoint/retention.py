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
    left: Collection[SnapshotId] = (),
) -> list[SnapshotId]:
    """The newest usable checkpoint never expires, whatever the settings.

    Those that a person `left` by going back last as long as if the run had gone on from them, but
    never take a usable one's place.
    """
    usable = sorted(id for id in created_at if id not in unusable and id not in left)
    if not usable:
        return []
    keep = set(protect)
    for ids in (usable, sorted({*usable, *(id for id in left if id in created_at)})):
        keep.update(ids[-max(keep_last, 1) :])
        if keep_daily:
            # Keep the last of each UTC day, so that today's is among the `keep_last` anyway.
            keep.update({created_at[id] // _DAY_SECONDS: id for id in ids}.values())
    return sorted(id for id in created_at if id not in keep and id < usable[-1])
