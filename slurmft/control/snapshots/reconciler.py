"""Keeps the journal and the store in agreement.

The store is told which checkpoints the run has abandoned, and is asked whether it still has the
others, and is still this run's. Only then may retention delete anything, or the run complete.
"""

import math
from collections.abc import Collection

from slurmft.checkpoint.ids import SnapshotId
from slurmft.control.context import Context
from slurmft.control.decisions import Decision, RestartNow, Verdict
from slurmft.control.events import Action, Journal, Reconcile, Reconciled, ReconcileFailed
from slurmft.control.snapshots.uploads import Uploads
from slurmft.history import entries

EVERY_SECONDS = 60.0
RETRY_SECONDS = 5.0
_CHANGES = (entries.Began, entries.RollbackChosen, entries.Resumed, entries.CheckpointAdded)


class Reconciler:
    """Owns the numbering of questions to the store, when the next is due, and the last answer."""

    def __init__(self, context: Context, uploads: Uploads) -> None:
        self._context, self._uploads = context, uploads
        self._number = 0
        self._next_at = context.now  # infinite while a question is open
        self._last: SnapshotId | None = None  # the checkpoint that the launch is to end with
        self._confirmed: SnapshotId | None = None
        self._confirm_by = math.inf
        self.error = self._upload_error = ""
        self.taken_over = False

    def on_actions(self, actions: list[Action]) -> None:
        if any(isinstance(a, Journal) and isinstance(a.entry, _CHANGES) for a in actions):
            self.ask()

    def on_tick(self) -> None:
        """An upload that has failed may have met another writer, so that is asked at once."""
        error, self._upload_error = self._upload_error, self._uploads.error
        has_failed = error != self._upload_error and self._next_at < math.inf
        if has_failed or self._context.now >= self._next_at:
            self.ask()

    def ask(self) -> None:
        record, landing = self._context.record, self._uploads.last_commit
        branches = {checkpoint.id: checkpoint.branch for checkpoint in record.checkpoints}
        known = list(branches)
        if record.before_rollback:  # A person's rollback may yet be withdrawn.
            branches = {}
        if landing and landing not in branches and record.has_gone_back_before(landing):
            branches[landing] = "abandoned"  # Its manifest must never be seen without the mark.
        if known or branches or self._uploads.error:
            self._number, self._next_at = self._number + 1, math.inf
            self._context.act(Reconcile(self._number, branches, known, self._last))

    def confirm(self, last: SnapshotId) -> bool | None:
        """Whether the store has the launch's last checkpoint, whole. None while that is asked."""
        now = self._context.now
        if self._confirmed == last:
            return True
        if self._last != last:
            self._last = last
            self._confirm_by = min(self._confirm_by, now + self._context.config.health.stop_seconds)
            self.ask()
        return None if now < self._confirm_by else False

    def on_reconciled(self, event: Reconciled) -> None:
        known = {checkpoint.id for checkpoint in self._context.record.checkpoints}
        if gone := sorted(known.intersection([*event.deleted, *event.missing])):
            self.report_missing(known.intersection(event.missing))
            self._context.journal(entries.CheckpointsDeleted(self._context.now, gone))
        if event.number == self._number:
            self._next_at, self.error = self._context.now + EVERY_SECONDS, ""
            self._confirmed = None if self._last in gone else self._last
            self._uploads.on_store_answered(may_prune=not self._context.record.before_rollback)
        if self._last in gone:
            self._last = None

    def on_failed(self, event: ReconcileFailed) -> Decision | None:
        if event.number == self._number:
            self._next_at = self._context.now + RETRY_SECONDS
        if self.taken_over:
            return None
        self.error, self.taken_over = event.error, event.taken_over
        if event.taken_over:
            self._context.note_incident(Verdict("storage", event.error))
            return RestartNow(None, fail=event.error)
        self._uploads.open_incident(event.error)
        return None

    def report_missing(self, missing: Collection[SnapshotId]) -> None:
        """Nothing of ours deleted these, so the run also writes a new one as soon as it can."""
        if missing:
            steps = ", ".join(str(id.step) for id in sorted(missing)[-10:])
            count = (
                f"{len(missing)} checkpoints, up to" if len(missing) > 1 else "the checkpoint of"
            )
            summary = f"the store has lost {count} step {max(missing).step}"
            evidence = f"The journal has steps {steps}, which neither retention nor `ckpt remove` "
            self._context.note_incident(Verdict("storage", summary, evidence=evidence + "deleted."))
            self._uploads.want_now()
