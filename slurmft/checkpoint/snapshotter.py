"""Copies one rank's state into a slot, and back from a slot or a store."""

import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from slurmft.checkpoint import (
    buckets,
    corpora,
    declared,
    gradients,
    loaders,
    restore,
    rng,
    shard,
    tensors,
    values,
)
from slurmft.checkpoint._copy import Engine, Pinned
from slurmft.checkpoint.capture import Capture
from slurmft.checkpoint.changes import Form, History
from slurmft.checkpoint.contents import Finder
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.layout import Layout
from slurmft.checkpoint.repository import Repository
from slurmft.checkpoint.restore import Restore
from slurmft.checkpoint.shard import CHUNK_BYTES, Sections, chunk_count
from slurmft.checkpoint.slot import Slot
from slurmft.checkpoint.snapshot import Snapshot
from slurmft.errors import CorruptError, InputError
from slurmft.torch_private import required

_MAX_THREADS = 8  # More threads would only compete for memory bandwidth.
_RANKS_PER_MARKER = 1024

_lazy: "weakref.WeakSet[Snapshotter]" = weakref.WeakSet()


@functools.cache
def _fence_optimizers() -> None:
    """Makes every optimizer's step fence, as one may be hidden inside an object in the state."""

    def fence(*_: object) -> None:
        for snapshotter in list(_lazy):
            snapshotter.fence()

    # A compiled step must run the hook, not trace it.
    register_optimizer_step_pre_hook(torch.compiler.disable(fence))


def _automatic_threads() -> int:
    share = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(1, min(share, _MAX_THREADS))


class Snapshotter:
    """Owns the copy engine, the pinning of slots, the state's history and the snapshots in flight.

    Only the training thread may call it, except where a method says otherwise.
    """

    def __init__(
        self,
        state: Mapping[Any, Any],
        rank: int,
        world_size: int,
        threads: int = 0,
        keeps_modes: bool = True,
    ) -> None:
        required.check()
        self._keeps_modes = keeps_modes
        self.declared: declared.Declared | None = None  # Rank 0's speaks for all.
        self._rank = rank
        buckets.watch(world_size)
        gradients.watch()
        self._begun = self._rebound = self._has_run = False
        self._first: dict[str, Form] | None = None  # as it was built, if it has started over
        self._finder = Finder()
        self.bind(state)
        self.fence_seconds = 0.0
        self.unclaimed: set[str] = set()  # the keys that the last load left for other ranks
        self._world_size = world_size
        self.engine = Engine(threads or _automatic_threads())
        self._snapshots: list[Snapshot] = []  # The newest, and older ones that are not sealed.
        self._pinned: dict[Slot, Pinned] = {}
        self._pinning = threading.Lock()

    def bind(self, state: Mapping[Any, Any]) -> None:
        """Sets the state that later calls save and fill."""
        if not isinstance(state, Mapping):
            raise InputError(
                f"the state must be a dict such as {{'model': model}}, not a {type(state).__name__}"
            )
        loaders.adopt(state)
        self._state = state
        self._finder.forget_walk()
        if state and self._rank == 0 and not self.declared:
            self.declared = declared.Declared(state)
        # What a script changes between two blocks is no part of training, and is never undone.
        self._rebound = self._begun
        if not self._begun:
            self._history = History(Capture(state, survey=True), self._keeps_modes)
            if self._first is not None:
                self._history.start = self._first

    def start_over(self) -> None:
        """Lets go of the state. The next one is the same run's, built anew or kept in part."""
        for slot in {snapshot.slot for snapshot in self._snapshots}:
            self._settle(slot)
        self._first, self._finder = self._history.start, Finder()
        self._begun = self._has_run = False
        buckets.forget()
        self.bind({})

    def begin(self) -> None:
        """The first call takes the state, as it is now, for the one that a new process builds."""
        if not self._begun:
            self.bind(self._state)
            self._begun = True

    def take(
        self,
        id: SnapshotId,
        acquire: Callable[[int], Slot | None],
        *,
        lazy: bool,
        data_state: dict[str, Any] | None = None,
        with_gradients: bool = True,
    ) -> Snapshot | None:
        """`acquire(nbytes)` gives a slot of at least that size, or None to skip the snapshot.

        Looking for gradients that await their optimizer may make the host wait for the GPU.
        """
        self.fence()
        self._begun, self._rebound, self._has_run = True, False, True
        contents = self._finder.find(self._state, self._history, with_gradients)
        layout = contents.layout
        sections = self._sections(layout, contents.values, data_state)
        nbytes = shard.length(layout.data_bytes, sections)
        if (slot := acquire(nbytes)) is None:
            return None
        if slot.capacity < nbytes:
            raise ValueError(f"a shard of {nbytes} bytes cannot go in a slot of {slot.capacity}")
        self._settle(slot)
        self._pin(slot)
        seal = functools.partial(
            shard.seal, slot.view, id, self._rank, self._world_size, layout.data_bytes, sections
        )
        snapshot = Snapshot(slot, seal)
        self._snapshots = [*(old for old in self._snapshots if not old.sealed), snapshot]
        if lazy or layout.on_gpu:
            snapshot.hold(contents.read_later)
        if lazy:
            snapshot.watch(contents.watched_keys, contents.watched)
            _fence_optimizers()
            _lazy.add(self)
        for region, plan in zip(layout.regions, contents.plans, strict=True):
            table = layout.data_bytes + 4 * (region.start // CHUNK_BYTES)
            copy = self.engine.save(
                plan,
                slot.view[region.start : region.start + region.size],
                slot.view[table : table + 4 * chunk_count(region.size)],
                lazy and region.lazy,
                tensors.stream(region.device),
            )
            snapshot.add(copy, region.device)
        snapshot.fenced = not lazy
        return snapshot

    def fence(self) -> None:
        """Returns once the state may change without spoiling a lazy snapshot."""
        if self._snapshots and not self._snapshots[-1].fenced:
            start = time.perf_counter()
            self._snapshots[-1].fence()
            self.fence_seconds += time.perf_counter() - start

    def nbytes(self) -> int:
        """The size of a shard of the state as it is now."""
        return self._nbytes(Capture(self._state))

    def expected_nbytes(self) -> int:
        """`nbytes`, plus the moments that fresh optimizers will make in their first step.

        Before the first save or restore it leaves objects out, so as not to call their methods.
        """
        total = self._nbytes(capture := Capture(self._state, survey=not self._has_run))
        for _, optimizer in capture.optimizers:
            for group in optimizer.param_groups:
                moments = 2 if "betas" in group else bool(group.get("momentum"))
                for parameter in group["params"]:
                    if parameter.requires_grad and not optimizer.state.get(parameter):
                        # The allowance is for index entries, alignment and a step count.
                        total += moments * (tensors.undistributed(parameter).nbytes + 512)
        return total

    def prepare(self, slot: Slot) -> None:
        """Makes the first copy into a slot as fast as later ones. Any thread may call it."""
        slot.warm()
        self._pin(slot)

    def forget(self, slot: Slot) -> None:
        """Waits for copies into a slot and unpins it. Call this before closing the slot."""
        self._settle(slot)
        with self._pinning:
            if pinned := self._pinned.pop(slot, None):
                pinned.close()

    def close(self) -> None:
        for slot in {*(snapshot.slot for snapshot in self._snapshots), *self._pinned}:
            self.forget(slot)
        self._finder.forget_walk()
        _lazy.discard(self)

    def load(self, shard: memoryview) -> dict[str, Any]:
        """Fills the state from this rank's shard, and returns its data state.

        Bytes are verified as they are copied, so after CorruptError another load must follow.
        """
        self.fence()
        return self.fill(restore.from_memory(self._target(), shard))

    def load_checkpoint(
        self, repository: Repository, id: SnapshotId, *, warm_start: bool = False
    ) -> dict[str, Any]:
        """Fills the state from a checkpoint of any layout. A warm start takes only its tensors."""
        with contextlib.ExitStack() as stack:
            if self._rank % _RANKS_PER_MARKER == 0:
                # Another run may prune what a warm start reads, after this rank has finished.
                stack.enter_context(repository.reading(id, warm_start and self._world_size > 1))
            opened = stack.enter_context(self.open_checkpoint(repository, id, warm_start))
            self.unclaimed = opened.unclaimed
            return self.fill(opened, warm_start)

    def open_checkpoint(
        self, repository: Repository, id: SnapshotId, warm_start: bool = False
    ) -> Restore:
        """The first half of `load_checkpoint`, which changes nothing."""
        self.fence()
        return restore.from_store(self._target(), repository, id, warm_start)

    def fill(self, opened: Restore, warm_start: bool = False) -> dict[str, Any]:
        """The second half of a load, which changes the state. Returns the data state."""
        data_state = dict(opened.run())
        saved = data_state.pop(declared.KEY, None)
        listed = data_state.pop(corpora.KEY, {})
        corpora.on_restored({} if warm_start else listed)
        if self.declared and not warm_start:
            self.declared.on_restored(self._state, saved)
        return data_state

    def _target(self) -> restore.Target:
        self._begun = self._has_run = True
        self._finder.forget_walk()
        history = None if self._rebound else self._history
        return restore.Target(self._state, self._rank, self._world_size, self.engine, history)

    def _nbytes(self, capture: Capture) -> int:
        _, layout, encoded = self._finder.lay_out(capture, self._history)
        return shard.length(layout.data_bytes, self._sections(layout, encoded, None))

    def _sections(
        self, layout: Layout, plain_values: bytes, data_state: dict[str, Any] | None
    ) -> Sections:
        if self.declared and self.declared.at_start:
            data_state = (data_state or {}) | {declared.KEY: self.declared.at_start}
        if listed := corpora.in_use():
            data_state = (data_state or {}) | {corpora.KEY: listed}
        generators = rng.capture() | {"ddp": self._history.buckets.capture()}
        return Sections(
            layout.entries,
            plain_values,
            values.encode(generators, "the RNG states"),
            msgspec.json.encode(data_state or {}),
        )

    def _settle(self, slot: Slot) -> None:
        """Ends earlier snapshots' use of a slot, so that none of them writes to it later."""
        for snapshot in [snapshot for snapshot in self._snapshots if snapshot.slot is slot]:
            snapshot.fence()
            with contextlib.suppress(CorruptError):  # The snapshot's own waiter gets the error.
                snapshot.wait()
            self._snapshots.remove(snapshot)

    def _pin(self, slot: Slot) -> None:
        if (layout := self._finder.layout) and layout.on_gpu and slot not in self._pinned:
            # A new thread starts on GPU 0, where it would make a context that this rank never uses.
            device = max(region.device for region in layout.regions)
            with self._pinning, torch.cuda.device(device):
                if slot not in self._pinned:
                    self._pinned[slot] = Pinned(slot.view)
