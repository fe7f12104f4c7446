"""Takes a rank's snapshots into its agent's slots, and keeps all waiting off the training thread.

After each snapshot a background thread waits for the copy and for the verdict on its step, tells
the agent, then reserves and warms the next slot, so that it is ready by the end of the next step.
"""

import os
import queue
import threading
from concurrent.futures import Future
from typing import Any, NamedTuple

from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.slot import Slot
from slurmft.checkpoint.snapshotter import Snapshot, Snapshotter
from slurmft.protocol import local
from slurmft.worker.link import Interrupted, Link

# A slot comes free when the controller hears that every rank has a newer snapshot. If that takes
# longer than this, the controller is away, and training goes on without snapshots until it is back.
PATIENCE_SECONDS = 5.0


class _Taken(NamedTuple):
    snapshot: Snapshot
    step: int
    kept: Future[bool]
    sealed: threading.Event


class Slots:
    """Owns this process's mappings of the slots, and the thread that seals and reserves them."""

    def __init__(self, link: Link, snapshotter: Snapshotter) -> None:
        self._link = link
        self._snapshotter = snapshotter
        self._mapped: dict[int, Slot] = {}
        self._prepared: set[int] = set()
        self._jobs: queue.SimpleQueue[tuple[_Taken | None, int, Future[Slot]]] = queue.SimpleQueue()
        self._next: Future[Slot] | None = None
        self._starved = False
        self.sealed = threading.Event()  # set once the last snapshot is sealed or given up
        self.sealed.set()
        threading.Thread(target=self._serve, name="slurmft_slots", daemon=True).start()

    def adopt(self, number: int, fd: int) -> Slot:
        if number in self._mapped:
            os.close(fd)
        else:
            self._mapped[number] = Slot(fd)
        return self._mapped[number]

    def reserve_ahead(self) -> None:
        if self._next is None:
            self._submit(None, self._snapshotter.expected_nbytes())

    def take(
        self,
        id: SnapshotId,
        data_state: dict[str, Any],
        kept: Future[bool],
        *,
        lazy: bool,
        required: bool,
    ) -> bool:
        """Returns False if no slot came free in time, which `required` rules out."""
        patience = None if required else 0.0 if self._starved else PATIENCE_SECONDS

        def acquire(nbytes: int) -> Slot | None:
            try:
                if self._next is None or self._next.result(patience).capacity < nbytes:
                    return self._submit(None, nbytes).result(patience)
                return self._next.result()
            except TimeoutError:
                return None

        snapshot = self._snapshotter.take(
            id, acquire, lazy=lazy, data_state=data_state, with_gradients=required
        )
        self._starved = snapshot is None
        if snapshot is None:
            self._link.send(local.Skipped(id.step))
        else:
            self.sealed = threading.Event()
            self._submit(_Taken(snapshot, id.step, kept, self.sealed), 0)
        return snapshot is not None

    def flush(self, timeout_seconds: float | None = None) -> None:
        """Waits until the agent has been told of the last snapshot."""
        self.sealed.wait(timeout_seconds)

    def start_over(self) -> None:
        """Waits for the thread, and gives up the next slot, which the agent has taken back."""
        if self._next:
            self._next.exception()
        self._next, self._starved = None, False

    def _submit(self, taken: _Taken | None, nbytes: int) -> Future[Slot]:
        self._next = Future()
        self._jobs.put((taken, nbytes, self._next))
        return self._next

    def _serve(self) -> None:
        while True:
            taken, nbytes, result = self._jobs.get()
            try:
                result.set_result(self._reserve(self._seal(taken) if taken else nbytes))
            except (Exception, Interrupted) as error:
                result.set_exception(error)  # The next snapshot raises it in the training thread.

    def _seal(self, taken: _Taken) -> int:
        """The agent knows of a snapshot only from this, so a bad step's is never restored."""
        try:
            nbytes = taken.snapshot.wait()
            if taken.kept.result():
                self._link.send(local.Sealed(taken.step, nbytes))
            return nbytes
        finally:
            taken.sealed.set()

    def _reserve(self, nbytes: int) -> Slot:
        self._link.send(local.Reserve(nbytes))
        grant, fd = self._link.take(self._link.grants)
        assert fd is not None
        slot = self.adopt(grant.slot_number, fd)
        for number in self._mapped.keys() - grant.live_slots:
            retired = self._mapped.pop(number)
            self._snapshotter.forget(retired)
            retired.close()
        if grant.slot_number not in self._prepared:
            self._snapshotter.prepare(slot)
            self._prepared.add(grant.slot_number)
        return slot
