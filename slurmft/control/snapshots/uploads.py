"""Turning snapshots into checkpoints, one at a time, without ever holding training up."""

from collections.abc import Callable, Collection

from msgspec import Struct

from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.manifest import Part
from slurmft.config.ranks import node_count
from slurmft.control.context import Context
from slurmft.control.decisions import Verdict
from slurmft.control.events import Commit, Committed, Discard, Prune, SendEach
from slurmft.control.snapshots.intervals import Intervals, durable_seconds
from slurmft.control.snapshots.pins import Pins
from slurmft.control.snapshots.saves import Saves
from slurmft.history.entries import Checked, CheckpointAdded, CheckpointRecord
from slurmft.history.record import RunRecord
from slurmft.protocol.messages import Persist, Persisted
from slurmft.protocol.overrides import ScheduleOverrides

MAX_BACKOFF_SECONDS = 60.0


class Upload(Struct):
    attempt: int
    id: SnapshotId
    waiting: set[str]  # the hosts that have not yet written their shards
    started_at: float
    useful_seconds: float
    overrides: ScheduleOverrides
    parts: list[Part] = []


def is_milestone(record: RunRecord, id: SnapshotId, every_steps: int) -> bool:
    """Workers save each milestone. Amid an accumulation, they save the step that ends it."""
    if not every_steps or not id.step % every_steps:
        return bool(every_steps)
    earlier = (c.id.step for c in record.usable_checkpoints() if c.id.step < id.step)
    return id in record.saves and id.step // every_steps > next(earlier, 0) // every_steps


class Uploads:
    """Owns the upload in progress, when the next is due, and the incident of a failing store."""

    def __init__(
        self, context: Context, pins: Pins, intervals: Intervals, useful_at: Callable[[int], float]
    ) -> None:
        self._context, self.pins, self._intervals = context, pins, intervals
        self._config = context.config.checkpoint
        self._useful_at = useful_at  # the useful seconds that the run had spent at a step
        self._attempts = int(context.now * 1e3)  # so that no number repeats the last controller's
        self._owed = False  # a checkpoint came due, and none has been started since
        self._seen_step = 0
        self._owed_after: int | None = None  # the first snapshot after this step is due
        self._overrides = context.record.overrides  # A rollback changes the record's earlier.
        self._prune_is_owed = False
        self.saves = Saves(context)
        self._next_at = context.now  # the first is due at once: it tests the store, and times it
        self._retry_at = context.now
        self.failures = 0
        unresolved = (i for i in context.record.incidents if i.recovered_at is None)
        self._incident = next((i.number for i in unresolved if not i.outage), None)
        self._has_failed = self._incident is not None  # If so, only a commit ends the incident.
        self.current: Upload | None = None
        self.last_commit: SnapshotId | None = None
        self.discarding: set[SnapshotId] = set()
        self.error = ""
        self.rejected: set[SnapshotId] = set()  # found corrupt in every tier

    def on_generation(self, step: int) -> None:
        self._overrides = self._context.record.overrides
        self._seen_step = step
        # After a rollback, the store's newest must soon be of the new branch.
        self._owed_after = step if self._context.record.rollback_step is not None else None
        if not self.pins.restore_point:
            self.saves.on_fresh_start()
        if self.current and (self.current.id.step > step or not self.pins.restore_point):
            self._set_current(None, owed=True)

    def on_adopted(self) -> None:
        stored = self._context.record.usable_checkpoints()
        self._seen_step = stored[0].id.step if stored else 0

    def want_now(self) -> None:
        self._owed = True

    def want_after(self, step: int) -> None:
        self._owed_after = step

    def on_snapshot(self, step: int) -> None:
        every = self._config.durable_every_steps
        if every:
            self._owed |= step // every > self._seen_step // every
        else:
            self._owed |= self._context.now >= self._next_at and not self.current
        if self._owed_after is not None and step > self._owed_after:
            self._owed, self._owed_after = True, None
        self._seen_step = step

    def offer(self, newest: SnapshotId, writers: dict[str, list[int]]) -> None:
        """Starts the upload that is next, if any. A save displaces one that was merely due."""
        record, upload, owed = self._context.record, self.current, self._owed
        if save := self.saves.oldest(newest.step):
            if self.may_start() or (upload and upload.waiting and upload.id not in record.saves):
                self.start(save, writers)
                self._owed = owed and save != newest
        elif owed and self.may_start() and all(c.id != newest for c in record.checkpoints):
            self.start(newest, writers)

    def may_start(self) -> bool:
        return self.current is None and self._context.now >= self._retry_at

    def start(self, id: SnapshotId, writers: dict[str, list[int]]) -> None:
        if id in self.discarding:
            return
        self._attempts += 1
        useful, now = self._useful_at(id.step), self._context.now
        attempt = self._attempts
        upload = Upload(attempt, id, set(writers), now, useful, self._overrides)
        self._set_current(upload, owed=False)
        self._context.act(SendEach(writers, lambda host: Persist(attempt, id, writers[host])))

    def hurry(self) -> None:
        """The run is ending: the next attempt need not wait its turn."""
        self._retry_at, self.failures = self._context.now, 0

    def on_persisted(self, host: str, message: Persisted, hosts: Collection[str]) -> None:
        upload = self.current
        if not upload or upload.attempt != message.attempt or host not in upload.waiting:
            return
        if message.part is None:
            self.fail(upload.attempt, f"{host}: {message.error}")
            return
        upload.waiting.difference_update(hosts)
        upload.parts.append(message.part)
        if not upload.waiting:
            self.last_commit = upload.id
            checked = self._checked(upload.id.step)
            self._context.act(
                Commit(upload.attempt, upload.id, upload.parts, upload.overrides, checked)
            )

    def _checked(self, step: int) -> Checked:
        record, config = self._context.record, self._context.config
        clean = [*record.clean_steps.values(), *record.unaudited_hosts.values()]
        if len(record.clean_steps) < node_count(config):
            clean.append(record.unaudited_from)
        audited = min(step, *clean) if config.numerics.audit else step
        return Checked(audited, min(step, record.compared_step))

    def on_committed(self, event: Committed) -> None:
        now, record = self._context.now, self._context.record
        checkpoint = CheckpointRecord(id=event.id, uri=event.uri, created_at=now)
        # A commit may land after the run has gone back to before its step.
        checkpoint.abandoned = record.has_gone_back_before(event.id)
        if (upload := self.current) and upload.attempt == event.attempt:
            checkpoint.useful_seconds = upload.useful_seconds
            self._next_at = now + durable_seconds(
                now - upload.started_at, self._intervals.mtbf_seconds()
            )
            self._set_current(None, self._owed)
            self.failures = 0
        if all(known.id != event.id for known in record.checkpoints):
            self._context.write_progress()
            self._context.journal(CheckpointAdded(now, checkpoint))
        self._close_incident()
        self._prune_is_owed = True

    def on_store_answered(self, may_prune: bool) -> None:
        """Retention goes by the store's marks, so it waits until the store has them all."""
        if not self._has_failed:
            self._close_incident()
        if self._prune_is_owed and may_prune:
            self.prune()

    def prune(self) -> None:
        self._prune_is_owed = False
        record = self._context.record
        usable = {known.id for known in record.usable_checkpoints()} - self.rejected
        unusable = [known.id for known in record.checkpoints if known.id not in usable]
        self._context.act(Prune(sorted(self.pins.in_store(usable)), unusable))

    def on_host_lost(self, host: str) -> None:
        if self.current and host in self.current.waiting:
            self._set_current(None, owed=True)

    def on_tick(self) -> None:
        limit = self._config.upload_timeout_seconds
        if self.current and self._context.now - self.current.started_at > limit:
            self.fail(self.current.attempt, f"not written within {limit:g} s")

    def fail(self, attempt: int, error: str) -> None:
        if not self.current or self.current.attempt != attempt:
            return
        self.error = f"the checkpoint of step {self.current.id.step} failed: {error}"
        self._retry_at = self._context.now + min(2.0 ** min(self.failures, 9), MAX_BACKOFF_SECONDS)
        self.failures += 1
        if self.current.id != self.last_commit:  # A commit that timed out may yet land.
            self.discarding.add(self.current.id)
            self._context.act(Discard(self.current.id))
        self._set_current(None, owed=True)
        self._has_failed = True
        self.open_incident(self.error)

    def open_incident(self, error: str) -> None:
        if self._incident is None:
            self._incident = self._context.open_incident(Verdict("storage", error))

    def _close_incident(self) -> None:
        if self._incident is not None:
            self._context.amend_incident(self._incident, recovered_at=self._context.now)
        self._incident, self._has_failed = None, False

    def _set_current(self, upload: Upload | None, owed: bool) -> None:
        self.current, self._owed = upload, owed
        self.pins.snapshots["uploading"] = upload.id if upload else None
