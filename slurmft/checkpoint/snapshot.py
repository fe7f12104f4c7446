"""A snapshot in flight, from the start of its copies until the slot holds a sealed shard.

Until the fence, the sources of a lazy copy must not change. Torch counts each tensor's in-place
changes, so a loop that forgets to fence gets an error instead of a torn snapshot.
"""

import threading
from collections.abc import Callable, Sequence

from torch import Tensor

from slurmft.checkpoint import tensors
from slurmft.checkpoint._copy import Copy
from slurmft.checkpoint.slot import Slot
from slurmft.errors import CorruptError
from slurmft.torch_private import required


class Snapshot:
    """Owns the copies into one slot, and keeps their sources alive until they are done."""

    def __init__(self, slot: Slot, seal: Callable[[], int]) -> None:
        self.slot = slot
        self._seal = seal
        self._lock = threading.Lock()
        self._copies: list[tuple[Copy, int]] = []
        self._storages: list[object] = []
        self._watched: Sequence[Tensor] = []
        self._keys: list[str] = []
        self._versions: list[int] = []
        self._changed: str | None = None
        self._length = 0
        self.fenced = False

    @property
    def sealed(self) -> bool:
        return self._length > 0

    def hold(self, sources: Sequence[Tensor]) -> None:
        """Keeps the sources' memory alive until it is copied, even if the tensors are rebound."""
        self._storages = list(map(Tensor.untyped_storage, sources))

    def watch(self, keys: list[str], sources: Sequence[Tensor]) -> None:
        self._versions = list(map(required.version, sources))
        self._keys, self._watched = keys, sources

    def add(self, copy: Copy, device: int) -> None:
        self._copies.append((copy, device))

    def fence(self) -> None:
        """Makes it safe to change the state. On a GPU the current stream waits, not the host."""
        with self._lock:
            self._look_for_changes()
            self._watched = []
        for copy, device in self._copies:
            copy.fence(tensors.stream(device))
        if all(device < 0 for _, device in self._copies):
            self._storages = []
        self.fenced = True

    def wait(self) -> int:
        """Returns the shard's length once the slot holds all of it. Any thread may call it.

        Before the fence, each call looks for changes again. That is worth doing once the shard
        has been sent on, because torch counts a change only when the operation has finished.
        """
        for copy, _ in self._copies:
            copy.wait()
        with self._lock:
            self._copies, self._storages = [], []
            self._look_for_changes()
            if self._changed is not None:
                raise CorruptError(
                    f"{self._changed} was changed in place during a lazy save, so the save was "
                    "dropped: call fence() before changing it, or do not save lazily"
                )
            self._length = self._length or self._seal()
            return self._length

    def _look_for_changes(self) -> None:
        if self._watched and (now := list(map(required.version, self._watched))) != self._versions:
            pairs = zip(self._keys, now, self._versions, strict=True)
            self._changed = next(key for key, one, other in pairs if one != other)
