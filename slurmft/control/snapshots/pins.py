"""The one table of what is held, and why: snapshots in memory, and checkpoints in the store.

Agents may overwrite any complete snapshot that is not named here. The store keeps what is named
here on top of what `checkpoint.keep_last` and `checkpoint.keep_daily` ask for.
"""

import bisect
from collections.abc import Iterator

from slurmft.checkpoint.ids import SnapshotId
from slurmft.config.ranks import node_count
from slurmft.control.context import Context
from slurmft.protocol.messages import Retain
from slurmft.protocol.pins import OLDER_SLOTS, OWN_PINS, PEER_PINS, Pin


class Pins:
    """Owns one snapshot for each reason in `protocol.pins`, and the reach of a rollback."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.snapshots: dict[Pin, SnapshotId | None] = dict.fromkeys(OWN_PINS + PEER_PINS)
        self.older: list[SnapshotId] = []  # for a rollback, the oldest first
        self.restore_point: SnapshotId | None = None  # what the generation started from
        self.before_spike: list[int] = []  # the steps that a spike could take the run back to

    def on_generation(self, restore: SnapshotId | None) -> None:
        mirrored = self.snapshots["mirrored"]
        if mirrored and mirrored.step > (restore.step if restore else 0):
            self.snapshots["mirrored"] = None
        self.snapshots["mirroring"] = None
        self.snapshots["newest"] = self.restore_point = restore
        record = self._context.record
        # A step that a person has named may be of another branch than the older snapshots.
        if restore is None or (record.rollback_is_exact and record.rollback_step is not None):
            self.older = []
        if restore:
            self.older = [id for id in self.older[: OLDER_SLOTS - 1] if id.step < restore.step]
            self.older.append(restore)

    def on_snapshot(self, id: SnapshotId) -> None:
        """The oldest snapshot is let go once the next is from before any spike that could be seen.

        So they stand still while an excursion is open.
        """
        self.snapshots["newest"] = id
        reach = max(self.before_spike, default=id.step)
        if len(self.older) == OLDER_SLOTS and self.older[1].step <= reach:
            del self.older[0]
        if len(self.older) < OLDER_SLOTS:
            self.older.append(id)

    def on_adopted(self, retain: Retain) -> None:
        """Takes up the pins that the last controller had told the agents of."""
        self.snapshots["newest"] = next((id for id in retain.keep if id.step == retain.floor), None)
        self.snapshots["mirrored"] = next(iter(retain.on_peers), None)
        self.older = list(retain.older)

    def in_memory(self, reasons: tuple[Pin, ...] = OWN_PINS + PEER_PINS) -> list[SnapshotId]:
        return [id for reason in reasons if (id := self.snapshots[reason])]

    def in_store(self, usable: set[SnapshotId]) -> dict[SnapshotId, str]:
        """The checkpoints that the run may yet have to go back to, each with a reason."""
        ordered = sorted(usable, key=lambda id: id.step)
        kept: dict[SnapshotId, str] = {}
        for reason, step, moves in self._rollback_bounds():
            after = bisect.bisect_right(ordered, step, key=lambda id: id.step)
            kept |= dict.fromkeys(ordered[max(after - 1, 0) : after + moves], reason)
        if self.restore_point:
            kept[self.restore_point] = "the workers restore from it"
        return kept

    def _rollback_bounds(self) -> Iterator[tuple[str, int, bool]]:
        """Each reason to go back, how far, and whether that step moves on with the run.

        A bound that moves also holds the next checkpoint, which it will need when it gets there.
        """
        record, config = self._context.record, self._context.config
        if record.is_completing:
            return
        if record.rollback_step is not None:
            yield "the run is going back to it", record.rollback_step, False
        for step in self.before_spike:
            yield "a spike may have begun after it", step, True
        if config.numerics.audit:
            steps = {*record.clean_steps.values(), *record.unaudited_hosts.values()}
            if len(record.clean_steps) < node_count(config):
                steps.add(record.unaudited_from)
            for step in steps:
                yield "a host's work after it has not been audited", step, False
        if every := config.numerics.compare_every_steps:
            step = max(record.compared_step, record.step - 2 * every)
            yield "replicas have not been compared since", step, True
