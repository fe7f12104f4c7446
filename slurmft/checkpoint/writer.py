"""A Checkpointer's background half: two slots, and the thread that makes their snapshots durable.

The oldest save in the queue is being written, and the other waits for its turn. A third waits for
a slot, unless the second is lazy or retention would keep only the third: then it overtakes it.
Ranks may have dropped different saves, so before each write they agree on the newest one that any
of them has at the front.
"""

import contextlib
import ctypes
import logging
import os
import threading
from typing import Literal, NamedTuple

from slurmft.checkpoint.coordinator import Coordinator
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.manifest import Part
from slurmft.checkpoint.repository import Repository
from slurmft.checkpoint.slot import Slot
from slurmft.checkpoint.snapshot import Snapshot
from slurmft.checkpoint.snapshotter import Snapshotter
from slurmft.checkpoint.tenure import Tenure
from slurmft.errors import Error, OwnershipError, StoreError

log = logging.getLogger(__name__)

Status = Literal["pending", "written", "overtaken", "failed"]
_SLOTS = 2
_current_core = ctypes.PyDLL(None).sched_getcpu


class SaveRef:
    """Owns the outcome of one save, as it becomes known. Its fields and `wait` are public."""

    def __init__(self, step: int) -> None:
        self.step = step
        self.status: Status = "pending"
        self.uri: str | None = None  # The manifest's, once it is written.
        self.error: Exception | None = None
        self._settled = threading.Event()

    def __repr__(self) -> str:
        return f"<save of step {self.step}: {self.status}>"

    def wait(self, timeout: float | None = None) -> Status:
        """Returns the status once it is final, or after `timeout` seconds. Raises if it failed."""
        self._settled.wait(timeout)
        if self.error:
            raise self.error
        return self.status

    def _settle(self, status: Status, error: Exception | None = None) -> None:
        self.error, self.status = error, status
        self._settled.set()


class _Save(NamedTuple):
    id: SnapshotId
    snapshot: Snapshot
    ref: SaveRef
    may_be_overtaken: bool


def _probe(repository: Repository) -> None:
    """Refuses an unsuitable store at the start. One that cannot be written may still be read."""
    try:
        repository.store.probe()
    except StoreError as error:
        log.warning("saves will fail while %s cannot be written: %s", repository.uri, error)


class Writer:
    """Owns the slots, the queue of saves and the thread that writes them."""

    def __init__(
        self,
        repository: Repository,
        snapshotter: Snapshotter,
        coordinator: Coordinator,
        tenure: Tenure,
    ) -> None:
        if repository.store.remote:
            coordinator.ask(lambda: _probe(repository), None)
        self._repository = repository
        self._snapshotter = snapshotter
        self._coordinator = coordinator
        self._tenure = tenure
        self._changed = threading.Condition()
        self._queue: list[_Save] = []
        self._slots: list[Slot] = []
        self._warmers: dict[Slot, threading.Thread] = {}
        self._oldest_wanted = SnapshotId(0, 0)
        self._busy = False
        self._closed = False
        self._cancel = threading.Event()
        self._new_slot(snapshotter.expected_nbytes())
        # Not a daemon: a script that ends without closing still gets its last save.
        self._thread = threading.Thread(target=self._run, name="slurmft-writer")
        self._thread.start()

    def save(self, id: SnapshotId, lazy: bool) -> SaveRef:
        snapshot = self._snapshotter.take(id, self._acquire, lazy=lazy)
        assert snapshot
        save = _Save(id, snapshot, SaveRef(id.step), lazy or self._tenure.keep_last == 1)
        with self._changed:
            if self._closed:
                raise Error("cannot save: the Checkpointer is closed")
            self._avoid_callers_core()
            self._queue.append(save)
            self._drop_unwanted()
            self._changed.notify_all()
        if len(self._slots) < _SLOTS:
            self._new_slot(snapshot.slot.capacity, headroom=False)
        return save.ref

    def drain(self) -> None:
        """Returns once the thread is idle, and so not using the coordinator."""
        with self._changed:
            self._changed.wait_for(lambda: not self._queue and not self._busy)

    def close(self) -> None:
        """Abandons whatever has not been drained."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._cancel.set()
        self._coordinator.patience_seconds = 0
        self._thread.join()
        for slot in list(self._slots):
            self._free(slot)

    def _avoid_callers_core(self) -> None:
        """Linux would often wake the thread on the training thread's core while another idles."""
        assert self._thread.native_id
        if others := os.sched_getaffinity(0) - {_current_core()}:
            with contextlib.suppress(OSError):  # It is only a hint, and a sandbox may refuse it.
                os.sched_setaffinity(self._thread.native_id, others)

    def _acquire(self, nbytes: int) -> Slot:
        queue = self._queue
        with self._changed:
            self._changed.wait_for(lambda: len(queue) < _SLOTS or queue[-1].may_be_overtaken)
            if len(queue) == _SLOTS:
                queue.pop().ref._settle("overtaken")
            taken = [save.snapshot.slot for save in queue]
        for slot in [slot for slot in self._slots if slot not in taken]:
            if slot.capacity >= nbytes:
                return slot
            self._free(slot)
        return self._new_slot(nbytes)

    def _new_slot(self, nbytes: int, headroom: bool = True) -> Slot:
        # Plain values grow a little from save to save, which must not cost a new slot each time.
        slot = Slot.create(nbytes + headroom * (nbytes // 128 + (64 << 10)), "slurmft-slot")
        self._slots.append(slot)
        self._warmers[slot] = threading.Thread(
            target=self._snapshotter.prepare, args=(slot,), name="slurmft-warmer"
        )
        self._warmers[slot].start()
        return slot

    def _free(self, slot: Slot) -> None:
        self._warmers.pop(slot).join()
        self._snapshotter.forget(slot)
        self._slots.remove(slot)
        slot.close()

    def _drop_unwanted(self) -> None:
        while self._queue and self._queue[0].id < self._oldest_wanted:
            self._queue.pop(0).ref._settle("overtaken")
            self._changed.notify_all()

    def _run(self) -> None:
        while save := self._next():
            try:
                if not self._is_agreed(save):
                    continue
                save.ref.uri = self._write(save)
                error = None
            except Exception as caught:  # Training goes on, and the next save tries again.
                log.warning("the save of step %d failed: %s", save.id.step, caught)
                error = caught
                if isinstance(caught, OwnershipError):
                    self._tenure.refusal = str(caught)
            with self._changed:
                self._queue.pop(0).ref._settle("failed" if error else "written", error)
                self._changed.notify_all()
            if not error and self._coordinator.rank == 0:
                try:
                    self._tenure.prune()
                except Exception as caught:
                    log.warning("cannot delete old checkpoints: %s", caught)

    def _next(self) -> _Save | None:
        with self._changed:
            self._busy = False
            self._changed.notify_all()
            while not self._queue:
                if self._closed or not threading.main_thread().is_alive():
                    self._closed = True
                    return None
                self._changed.wait(0.25)
            self._busy = True
            return self._queue[0]

    def _is_agreed(self, save: _Save) -> bool:
        oldest, newest = self._coordinator.agree(
            lambda: save.id,
            SnapshotId,
            lambda ids: (min(ids), max(ids)),
            tuple[SnapshotId, SnapshotId],
        )
        with self._changed:
            self._oldest_wanted = newest
            self._drop_unwanted()
        return oldest == newest

    def _write(self, save: _Save) -> str:
        committing = False

        def write_shard() -> Part:
            shard = save.snapshot.slot.view[: save.snapshot.wait()]
            part = self._repository.write_shard(
                save.id, self._coordinator.rank, shard, self._cancel
            )
            save.snapshot.wait()  # An unfenced change that was under way has been counted by now.
            return part

        def commit(parts: list[Part]) -> str:
            nonlocal committing
            committing = True
            self._tenure.mark_branch(save.id)
            return self._repository.commit(save.id, parts, self._tenure.identity()).uri

        self._tenure.claim()
        try:
            return self._coordinator.agree(write_shard, Part, commit, str)
        except Error:
            # A failed commit may still have landed. Other shards would only keep a disk full.
            if self._coordinator.rank == 0 and not committing:
                with contextlib.suppress(Error):
                    self._repository.discard(save.id, self._coordinator.size)
            raise
