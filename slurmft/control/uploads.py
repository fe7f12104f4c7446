"""Turning snapshots into checkpoints, one at a time, without ever holding training up."""

import bisect
from collections.abc import Collection
from dataclasses import dataclass, field

from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.manifest import Part
from slurmft.config import Config
from slurmft.config.ranks import node_count
from slurmft.control.cadence import Cadences, durable_seconds
from slurmft.control.events import Commit, Committed, Context, Discard, Prune, Send
from slurmft.control.ledger import Ledger
from slurmft.history.entries import CheckpointAdded, CheckpointRecord
from slurmft.protocol.messages import Persist, Persisted

MAX_BACKOFF_SECONDS = 60.0


@dataclass
class Upload:
    attempt: int
    id: SnapshotId
    waiting: set[str]
    started_at: float
    useful_seconds: float
    asked: bool
    parts: list[Part] = field(default_factory=list)


class Uploads:
    def __init__(
        self, context: Context, config: Config, ledger: Ledger, cadences: Cadences
    ) -> None:
        self._context = context
        self._config = config.checkpoint
        self._numerics = config.numerics
        self._seats = node_count(config)
        self._ledger = ledger
        self._cadences = cadences
        self._attempts = int(context.now * 1e3)  # unlike those of the controller before
        self._owed = False  # a checkpoint came due, and none has been started since
        self._asked = False
        self._seen_step = 0
        self._adopted_step = -1  # requests up to here are old ones, replayed
        self._requested: set[int] = set()
        self.next_at = context.now  # the first is at once: it tests the store, and times it
        self._retry_at = context.now
        self._failures = 0
        unresolved = (i for i in context.record.incidents if i.recovered_at is None)
        self._incident = next((i.number for i in unresolved if not i.outage), None)
        self.current: Upload | None = None
        self._last_commit: SnapshotId | None = None
        self.discarding: set[SnapshotId] = set()
        self.before_spike: list[int] = []
        self.error = ""
        self.rejected: set[SnapshotId] = set()  # found corrupt in every tier
        self.in_use: SnapshotId | None = None  # the generation's restore point

    def on_start(self, restore: SnapshotId | None) -> None:
        self.in_use = restore
        self._requested.clear()
        self._adopted_step = -1
        self._seen_step = restore.step if restore else 0
        if self.current and self.current.id.step > self._seen_step:
            self.current, self._owed = None, True

    def on_adopted(self) -> None:
        stored = self._context.record.usable_checkpoints()
        self._seen_step = self._adopted_step = stored[0].id.step if stored else 0

    def want_now(self) -> None:
        self._owed = True

    def request(self, step: int) -> None:
        if step <= self._seen_step:
            self._asked |= step > self._adopted_step
            self._owed |= self._asked
        else:
            self._requested.add(step)

    def on_snapshot(self, step: int) -> None:
        every = self._config.durable_every_steps
        if every:
            self._owed |= step // every > self._seen_step // every
        else:
            self._owed |= self._context.now >= self.next_at and not self.current
        self._asked |= any(requested <= step for requested in self._requested)
        self._owed |= self._asked
        self._requested = {requested for requested in self._requested if requested > step}
        self._seen_step = step

    def is_due(self) -> bool:
        """A script's own request displaces a checkpoint that was merely due."""
        upload = self.current
        displaces = self._asked and upload is not None and not upload.asked and bool(upload.waiting)
        return self._owed and (self.may_start() or displaces)

    @property
    def is_owed(self) -> bool:
        return self._owed or bool(self._requested)

    def may_start(self) -> bool:
        return self.current is None and self._context.now >= self._retry_at

    def start(self, id: SnapshotId, writers: dict[str, list[int]]) -> None:
        if id in self.discarding:
            return
        self._attempts += 1
        useful, now = self._ledger.useful_at(id.step), self._context.now
        self.current = Upload(self._attempts, id, set(writers), now, useful, self._asked)
        self._owed = self._asked = False
        attempt = self._attempts
        self._context.act(*[Send(h, Persist(attempt, id, ranks)) for h, ranks in writers.items()])

    def hurry(self) -> None:
        """The run is ending: the next attempt need not wait its turn."""
        self._retry_at, self._failures = self._context.now, 0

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
            self._last_commit = upload.id
            self._context.act(Commit(upload.attempt, upload.id, upload.parts))

    def on_committed(self, event: Committed) -> None:
        now, record = self._context.now, self._context.record
        checkpoint = CheckpointRecord(id=event.id, uri=event.uri, created_at=now)
        # A commit may land after the run has gone back to before its step.
        checkpoint.abandoned = (
            event.id.generation < record.generation and event.id.step > record.resume_step
        ) or (not record.rewind_is_exact and not record.allows(event.id.step))
        if (upload := self.current) and upload.attempt == event.attempt:
            checkpoint.useful_seconds = upload.useful_seconds
            self.next_at = now + durable_seconds(
                now - upload.started_at, self._cadences.mtbf_seconds()
            )
            self.current, self._failures = None, 0
        if all(known.id != event.id for known in record.checkpoints):
            self._ledger.write_progress()
            self._context.journal(CheckpointAdded(now, checkpoint))
        if self._incident is not None:
            self._ledger.amend(self._incident, recovered_at=now)
            self._incident = None
        self.prune()

    def prune(self) -> None:
        record = self._context.record
        usable = {known.id for known in record.usable_checkpoints()} - self.rejected
        unusable = [known.id for known in record.checkpoints if known.id not in usable]
        protect = self._fallbacks(sorted(usable, key=lambda id: id.step))
        self._context.act(Prune([*sorted(protect), *filter(None, [self.in_use])], unusable))

    def _fallbacks(self, usable: list[SnapshotId]) -> set[SnapshotId]:
        """Those that the run may yet have to go back to, for all that it has seen so far.

        A bound that moves with the run also needs the next checkpoint, to be there when it arrives.
        """
        record, numerics = self._context.record, self._numerics
        if record.ending and record.ending[0] == "completed":
            return set()
        fixed, moving = {record.rewind_step}, {*self.before_spike}
        if numerics.audit:
            fixed.update(record.clean_steps.values(), record.doubts.values())
            fixed.add(record.unaudited_from if len(record.clean_steps) < self._seats else None)
        if every := numerics.compare_every_steps:
            moving.add(max(record.compared_step, record.step - 2 * every))
        kept = set()
        for bound in fixed | moving:
            if bound is not None:
                after = bisect.bisect_right(usable, bound, key=lambda id: id.step)
                kept.update(usable[max(after - 1, 0) : after + (bound in moving)])
        return kept

    def on_host_lost(self, host: str) -> None:
        if self.current and host in self.current.waiting:
            self.current, self._owed = None, True

    def on_tick(self) -> None:
        limit = self._config.upload_timeout_seconds
        if self.current and self._context.now - self.current.started_at > limit:
            self.fail(self.current.attempt, f"not written within {limit:g} s")

    def fail(self, attempt: int, error: str) -> None:
        if not self.current or self.current.attempt != attempt:
            return
        self.error = f"the checkpoint of step {self.current.id.step} failed: {error}"
        self._retry_at = self._context.now + min(2.0 ** min(self._failures, 9), MAX_BACKOFF_SECONDS)
        self._failures += 1
        if self.current.id != self._last_commit:  # which may yet land
            self.discarding.add(self.current.id)
            self._context.act(Discard(self.current.id))
        self.current, self._owed = None, True
        if self._incident is None:
            self._incident = self._ledger.open(
                "storage", self.error, ranks=[], hosts=[], outage=False
            )
