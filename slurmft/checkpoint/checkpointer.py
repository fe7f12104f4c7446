"""`Checkpointer`, the public engine without a controller, for one process or a distributed job."""

import contextlib
import logging
import operator
import os
from collections.abc import Iterator, Mapping
from typing import Any, Self

from slurmft.checkpoint.catalog import CheckpointCatalog
from slurmft.checkpoint.coordinator import GRACE_SECONDS, PATIENCE_SECONDS, Coordinator
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.manifest import Manifest
from slurmft.checkpoint.repository import Repository
from slurmft.checkpoint.restore import Restore, extra, mismatch, unclaimed
from slurmft.checkpoint.snapshotter import Snapshotter
from slurmft.checkpoint.store import Compression
from slurmft.checkpoint.tenure import Tenure
from slurmft.checkpoint.writer import SaveRef, Writer
from slurmft.errors import CorruptError, Error, InputError

log = logging.getLogger(__name__)


class Checkpointer:
    """Saves `state` to a directory or s3://bucket/prefix in the background, and restores it.

    In a distributed job, make it after `init_process_group`, and make the same calls on every
    rank. It keeps the last `keep_last` checkpoints and, with `keep_daily`, the last of each day.
    By default `keep_last` is 3, or what the store's last writer had if that is more.
    Its first save takes the place over from any earlier Checkpointer, whose saves then raise.
    It owns two slots of memory and a thread that writes them, until `close`.
    """

    _keeps_modes = False  # A script may save amid an evaluation, and expect to resume in training.

    def __init__(
        self,
        uri: str | os.PathLike[str],
        state: Mapping[Any, Any],
        *,
        keep_last: int | None = None,
        keep_daily: bool = True,
        compression: Compression = "auto",
    ) -> None:
        keep_last = None if keep_last is None else _whole_number("keep_last", keep_last, 1)
        self._repository = Repository(os.fspath(uri), compression)
        self._coordinator = coordinator = Coordinator()
        self._last: SaveRef | None = None
        self._closed = False
        with contextlib.ExitStack() as self._resources:
            self._resources.callback(coordinator.leave)
            self._snapshotter = Snapshotter(
                state, coordinator.rank, coordinator.size, keeps_modes=self._keeps_modes
            )
            self._resources.callback(self._snapshotter.close)
            self._tenure = Tenure(self._repository, coordinator, keep_last, keep_daily)
            self._writer = Writer(self._repository, self._snapshotter, coordinator, self._tenure)
            self._resources.callback(self._writer.close)
            self._resources = self._resources.pop_all()
        coordinator.patience_seconds = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        elif not self._closed:
            # Keep the script's error, and wait only briefly: other ranks may never close.
            with self._resources, self._idle(GRACE_SECONDS):
                self._closed = True

    def restore(
        self, step: int | None = None, *, warm_start: str | os.PathLike[str] | None = None
    ) -> int | None:
        """Fills the state from the newest usable checkpoint, or that of `step`; returns its step.

        None means that there are no checkpoints. The tensors, and nothing else, then come from the
        newest one at `warm_start`, if that is given. If all are damaged, it raises.
        """
        step = step if step is None else _whole_number("step", step, 0)
        self._snapshotter.begin()
        with self._idle(PATIENCE_SECONDS):
            self._tenure.look()
            id = self._restore_best(self._repository, step, warm_start=False)
            if id is None and warm_start is not None:
                other = Repository(os.fspath(warm_start))
                if not self._restore_best(other, None, warm_start=True):
                    raise InputError(f"cannot warm-start from {other.uri}: it has no checkpoint")
        self._tenure.on_restored(id)
        return id.step if id else None

    def save(self, step: int, *, lazy: bool = False) -> SaveRef:
        """Takes a snapshot, which is then written. If two saves are unwritten, it waits for one.

        A lazy save returns before its copy is done. Optimizers then wait for it by themselves;
        call `fence` before changing the state in any other way. It is for saving as often as
        the store allows, so it gives way to a newer save if its write has not begun.
        """
        step = _whole_number("step", step, 0)
        self._check_open()
        with self._patience(PATIENCE_SECONDS):
            self._last = self._writer.save(self._tenure.next_id(step), lazy)
        return self._last

    def fence(self) -> None:
        """Returns once the state may change without spoiling a lazy save."""
        self._snapshotter.fence()

    def wait(self) -> None:
        """Returns once the last save is durable, and raises if it failed."""
        self._check_open()
        self.fence()
        with self._patience(PATIENCE_SECONDS):
            if self._last:
                self._last.wait()

    def close(self) -> None:
        """Waits for the last save, and frees the memory."""
        if not self._closed:
            with self._resources, self._idle(PATIENCE_SECONDS):
                self._closed = True
                if self._last:
                    self._last.wait()

    def _restore_best(
        self, repository: Repository, step: int | None, warm_start: bool
    ) -> SnapshotId | None:
        """Restores the best checkpoint that is sound on every rank. None if the store is empty."""
        problems: dict[SnapshotId, str] = {}

        def untried() -> SnapshotId | None:
            # List them each time: a job that is still writing may have pruned the last choice.
            catalog = CheckpointCatalog(repository)
            if not (ids := catalog.candidates(step)) and (best := catalog.choose(step)):
                ids = [best]  # `choose` raises if all are abandoned: that is no empty store.
            return next((id for id in ids if id not in problems), None)

        while id := self._coordinator.ask(untried, SnapshotId | None):
            try:
                self._load(repository, id, warm_start)
                return id
            except CorruptError as error:
                if not warm_start:
                    self._tenure.damaged.add(id)
                problems[id] = f"{id}: {error}"
                if self._coordinator.rank == 0:
                    log.warning("cannot restore %s", problems[id])
        if not problems:
            return None
        advice = "to start from scratch, move it away" if step is None else "try another step"
        summary = f"no usable checkpoint in {repository.uri} ({advice}):"
        raise CorruptError("\n  ".join([summary, *list(problems.values())[:10]]))

    def _load(self, repository: Repository, id: SnapshotId, warm_start: bool) -> None:
        """No rank changes its state until all have found that the checkpoint fits."""
        opened: Restore
        manifest: Manifest

        def find() -> None:
            nonlocal manifest
            stack.enter_context(repository.reading(id))
            manifest = repository.manifest(id)

        def open_own() -> bool:
            nonlocal opened
            opened = self._snapshotter.open_checkpoint(repository, id, warm_start)
            stack.enter_context(opened)
            return opened.resharded

        def check_keys(claims: list[list[str]]) -> None:
            saved = {key for group in manifest.tensors for key in group.keys}
            if left := unclaimed(saved, set().union(*claims), warm_start):
                raise mismatch(f"{id} in {repository.uri}", extra(left))

        def run() -> None:
            self._snapshotter.fill(opened, warm_start)

        agree = self._coordinator.agree
        with contextlib.ExitStack() as stack:
            self._coordinator.ask(find, None)
            if agree(open_own, bool, any, bool):
                # After resharding, no rank can tell by itself that a tensor belongs to none.
                agree(lambda: opened.keys, list[str], check_keys, None)
            agree(run, None, lambda _: None, None)

    def _check_open(self) -> None:
        if self._closed:
            raise Error("the Checkpointer is closed")

    @contextlib.contextmanager
    def _patience(self, seconds: float) -> Iterator[None]:
        self._coordinator.patience_seconds = seconds
        try:
            yield
        finally:
            self._coordinator.patience_seconds = None

    @contextlib.contextmanager
    def _idle(self, patience_seconds: float) -> Iterator[None]:
        self._check_open()
        self.fence()
        with self._patience(patience_seconds):
            self._writer.drain()
            yield


class StepCheckpointer(Checkpointer):
    """For saves that come exactly between two steps, where submodules' modes are state too."""

    _keeps_modes = True


def _whole_number(name: str, value: Any, least: int) -> int:
    with contextlib.suppress(TypeError):
        if least <= (number := operator.index(value)) < 1 << 63:
            return number
    raise InputError(f"{name} is {value!r}, but must be a whole number, {least} or more")
