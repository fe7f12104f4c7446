"""A script's explicit saves, each of which is written, however slow the store is.

The record lists those that are owed, and their snapshots stay pinned. The peers copy the oldest,
and they are written in order. When they fill a rank's slots, its next `save` waits for one.
"""

from collections.abc import Callable

from slurmft.checkpoint.ids import SnapshotId
from slurmft.control.context import Context
from slurmft.control.decisions import Verdict
from slurmft.control.snapshots.inventory import Inventory
from slurmft.history.entries import SaveDropped, SaveRequested


class Saves:
    """Owns which steps the run has gone back for already, since it does so once for each."""

    def __init__(self, context: Context) -> None:
        self._context, self._record = context, context.record
        self._redone: set[int] = set()

    def request(self, id: SnapshotId) -> None:
        """Every host asks for each save, and asks again of a new controller."""
        record = self._record
        is_new = not record.last_save or SnapshotId(record.generation, id.step) > record.last_save
        if is_new and id not in record.saves and all(c.id != id for c in record.checkpoints):
            self._context.journal(SaveRequested(self._context.now, id))

    def on_fresh_start(self) -> None:
        """The script builds step 0 anew, and asks again if it wants that saved."""
        for id in list(self._record.saves):
            self._context.journal(SaveDropped(self._context.now, id))

    def oldest(self, up_to_step: int) -> SnapshotId | None:
        return next((id for id in self._record.saves if id.step <= up_to_step), None)

    @property
    def may_hold_workers_up(self) -> bool:
        """The slots' budget has room for one."""
        return len(self._record.saves) > 1

    def step_to_redo(
        self, inventory: Inventory, restore: SnapshotId, host_of: Callable[[int], str | None]
    ) -> int | None:
        """The first save that could no longer be written if the run went on from `restore`."""
        for id in self._record.saves:
            if id.step < restore.step and id.step not in self._redone:
                writers = inventory.writers(id, host_of).items()
                in_place = all(host_of(rank) == host for host, ranks in writers for rank in ranks)
                if not (in_place and inventory.is_complete(id)):
                    self._redone.add(id.step)
                    return id.step
        return None

    def on_unwritable(self, id: SnapshotId, error: str) -> Verdict | None:
        """A shard of `id` is missing or damaged. Returns a reason to go back and take it anew."""
        if id not in self._record.saves:
            return None
        if id.step not in self._redone:
            return Verdict("storage", f"the save of step {id.step} must be made again: {error}")
        self._lose(id)
        return None

    def next_before_exit(self, inventory: Inventory, best: SnapshotId | None) -> SnapshotId | None:
        """The next to write before the launch ends. A later launch repeats those after `best`."""
        for id in list(self._record.saves):
            if best and id.step <= best.step:
                if inventory.is_complete(id):
                    return id
                self._lose(id)
        return None

    def _lose(self, id: SnapshotId) -> None:
        summary = f"the script's save of step {id.step} is lost: no sound snapshot of it is left"
        self._context.note_incident(Verdict("storage", summary))
        self._context.journal(SaveDropped(self._context.now, id))
