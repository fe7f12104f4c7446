"""A place in a loader, which can be saved and gone back to.

An epoch is a function of how the loader stood as it began (`attributes`), and of what reached it
from outside on the way (`tape`). With those, any loader can be read again up to its place. Two
shortcuts spare the reading: a map-style DataLoader passes over indices, and a stream with a state
of its own loads that. Every way stops one batch short, and reads the last batch again. If its
fingerprint is not the saved one, the next way is tried, and after the last the run stops.

The first batch of a run is followed by such a resume, so a loader that cannot resume is refused
then, and not at the first fault.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal

import msgspec
from msgspec import Struct, field
from torch.utils.data import DataLoader

from slurmft.checkpoint.replay.attributes import GLOBALS, WAY_OUT, Attributes
from slurmft.checkpoint.replay.fingerprint import fingerprint, ledger
from slurmft.checkpoint.replay.frozen import Frozen, freeze, thaw
from slurmft.checkpoint.replay.probe import PROBED, Probe
from slurmft.checkpoint.replay.tap import Tap
from slurmft.checkpoint.replay.tape import Recording, Tape
from slurmft.errors import InputError, MismatchError
from slurmft.torch_private.required import LOADER_ITERATOR, LOADER_ITERATOR_UNUSED

END = object()
# A map-style dataset is read again only if it has hidden state, and changed data is more likely.
# Beyond this many batches, the run stops at once with that cause.
MAX_NEEDLESS_READS = 10_000
Way = Literal["indices", "indices and counters", "own state", "reading"]
log = logging.getLogger(__name__)

_STOCK_ITERATION = ("torch.utils.data.", "torchdata.stateful_dataloader.")


class Mark(Struct):
    """How things stood before one batch was read."""

    values: Frozen = {}
    left: Frozen = {}
    workers: dict[int, bytes] = {}
    own: bytes | None = None
    fingerprint: int | None = None  # Of the batch itself.


class Start(Struct):
    """How things stood before `set_epoch` and `iter`."""

    values: Frozen = {}
    epoch: int | None = None  # With None, the script calls `set_epoch` itself.
    quiet: bool = False  # The iterator replaces one that has drawn its seed already.


class Record(Struct):
    """All that is needed to go back to a place in an epoch. Checkpoints hold these names."""

    start: Start = field(default_factory=Start)
    position: int = 0
    finished: bool = False
    recording: Recording = field(default_factory=Recording)
    marks: dict[int, Mark] = {}
    spawned: dict[str, Start] = {}  # For each loader with persistent workers, their first epoch.
    openings: dict[str, dict[int, bytes]] = {}
    generators: Frozen = {}  # As they were when it was saved.
    driven: set[str] = set()
    first: bool = False  # It is the run's first epoch.
    trusted: bytes | None = None  # The loader's own state, in an epoch whose start nobody saw.


class Cursor:
    """Owns a loader's iterator, and the record of its current epoch."""

    def __init__(self, loader: Any, name: str, exact: bool = True) -> None:
        self.loader, self.name, self.exact = loader, name, exact
        self.attributes = Attributes(loader)
        self.record = Record()
        self.proven = not exact  # A resume has been seen to work.
        self.in_state = False  # Only then do its batches have to repeat when a step does.
        self.iterator: Iterator[Any] | None = None
        self._taps = {path: Tap(found) for path, found in self.attributes.loaders.items()}
        core = _core(loader)
        self._core = next((tap for tap in self._taps.values() if tap.loader is core), None)
        if self._core:
            self._core.on_batch = self._read
            self._core.on_index = None if self._core.is_stream else self._next_index
        for tap in self._taps.values():
            tap.around_start = self._start_iterator
        self._by_index = bool(self._core and not self._core.is_stream)
        # Asked for its state, torchdata makes an iterator, which draws a seed. Accelerate asks.
        self._made_early = any(
            getattr(tap.loader, LOADER_ITERATOR_UNUSED, False) for tap in self._taps.values()
        ) and not getattr(loader, "num_workers", 0)
        self._reset(0)
        if exact:
            self._refuse_the_unrepeatable()

    @property
    def fingerprint(self) -> int | None:
        mark = self.record.marks.get(self.record.position - 1)
        return mark.fingerprint if mark else None

    def open(self, epoch: int | None) -> None:
        """Begins an epoch. With a number, it calls `set_epoch` on each part that has it."""
        self._close()
        self.attributes.scan_driven(whole=True)
        previous, self.record = self.record, Record(Start(self.attributes.capture(), epoch))
        self.record.first = not (previous.start.values or previous.position or previous.trusted)
        self.record.start.quiet = self._made_early and not previous.start.values
        for path, tap in self._taps.items():
            if getattr(tap.loader, "next_iter_state", None):  # The script has loaded a state.
                self.record.trusted = freeze(tap.loader.next_iter_state)
            elif tap.has_workers_left:
                self.record.spawned[path] = previous.spawned.get(path, previous.start)
            else:
                tap.drop_iterator()
                tap.states = {}
            tap.openings = self.record.openings[path] = dict(tap.states)
        self._reset(0)
        self._begin(self.record.start)

    def next(self) -> Any:
        """The next batch, or END."""
        record = self.record
        self._tape.note(self.attributes.scan_driven())
        if (batch := self._pull()) is END:
            record.finished = True
            return END
        record.position += 1
        if not self.proven and record.position == 1 and record.trusted is None:
            self._prove()
        for old in [number for number in record.marks if number < self._first_reread()]:
            del record.marks[old]
        return batch

    def release(self) -> None:
        """Lets the workers end, once nobody will read the rest of the epoch."""
        if self.iterator is not None:
            self.iterator = iter(())

    def end(self) -> None:
        """Also ends the workers that the loader itself keeps, without waiting for the collector."""
        self.release()
        for tap in self._taps.values():
            if tap.has_iterator:
                tap.drop_iterator()

    def note_use(self, place: Any) -> None:
        """Counts the last batch towards the current step's fingerprint."""
        if self.exact and self.in_state and (content := self.fingerprint) is not None:
            ledger.add(place, content)

    def saved(self) -> Record:
        """The record as it is now, with no more in it than a resume needs."""
        record, attributes = self.record, self.attributes
        if self.iterator is None:
            if not record.start.values and self._was_begun_elsewhere():
                return Record(trusted=freeze(self.loader.state_dict()))
        elif record.trusted is not None:
            record.trusted = freeze(self.loader.state_dict())
        else:
            self._tape.note(attributes.scan_driven(whole=True))
        own = attributes.generators.items()
        first = self._first_reread()
        marks = {
            number: mark if number == first else Mark(mark.values, fingerprint=mark.fingerprint)
            for number, mark in record.marks.items()
        }
        return msgspec.structs.replace(
            record,
            marks=marks,
            generators={key: freeze(found) for key, found in own if key not in GLOBALS},
            driven=attributes.driven,
        )

    def load(self, record: Record) -> None:
        """Takes up a saved record. The reading waits for `resume`."""
        self._close()
        for tap in self._taps.values():
            tap.drop_iterator()
        self.record, attributes = record, self.attributes
        later = attributes.driven - record.start.values.keys()
        attributes.driven |= record.driven
        if not record.start.values and record.trusted is None:  # It was saved before any epoch.
            attributes.rewind(record.generators)
        driven = {key: value for key, value in record.start.values.items() if key in record.driven}
        for position in sorted(record.recording.changes):
            driven |= record.recording.changes[position]
        if record.marks:  # If the script makes these changes again, a scan must see them.
            attributes.undo(later - driven.keys())
        attributes.apply(driven | record.generators)
        attributes.scan(whole=True)

    def resume(self, complaint: Callable[[], str] | None) -> tuple[Any, Frozen]:
        """Reads up to the record's place. Returns the last batch, and the script's later changes.

        If no way gives the saved batch, `complaint` says why, or else the data may have changed.
        """
        attributes, record = self.attributes, self.record
        changes = attributes.scan_driven(whole=True)
        outer, batch = attributes.generator_states(), END
        if record.trusted is not None:
            self._resume_trusted()
        else:
            batch = self._replay(complaint if self.exact else None)
        # A generator whose state was not saved stays where the reading has left it.
        attributes.apply({k: outer[k] for k in outer if k in GLOBALS or k in record.generators})
        return batch, changes

    def redo(self, changes: Frozen) -> None:
        """Makes again the changes that `resume` took back."""
        self.attributes.apply(changes)
        self._tape.note(changes)

    def _prove(self) -> None:
        def complaint() -> str:
            return (
                f"{self.name} cannot be resumed exactly: started again from the same state, "
                f"{self._source()} gave another first batch. It draws from a generator that is not "
                "seeded, keeps its place outside its attributes, or reads data that changes. "
                f"{WAY_OUT}"
            )

        self.record.generators = self.attributes.generator_states()
        self.resume(complaint)
        self.proven = True

    def _replay(self, complaint: Callable[[], str] | None) -> Any:
        record = self.record
        marks, expected, ways = record.marks, self.fingerprint, self._ways()
        openings = {path: dict(states) for path, states in record.openings.items()}
        for way in ways:
            if way == "reading" and way != ways[0]:
                log.warning(
                    "slurmft: the state of %s does not give its last batch back, so %d batches of "
                    "the epoch are read again",
                    self.name,
                    record.position,
                )
            record.marks = {}
            batch = self._replay_by(way, marks, openings)
            if expected is None or not complaint or self.fingerprint == expected:
                if record.finished:
                    self._pull()
                self._tape.catch_up()
                return batch
        record.marks = marks
        self._close()
        assert complaint is not None
        raise MismatchError(complaint())

    def _ways(self) -> list[Way]:
        if self._by_index:
            ways: list[Way] = ["indices", "indices and counters", "reading"]
            return ways if self.record.position <= MAX_NEEDLESS_READS else ways[:2]
        mark = self.record.marks.get(self._first_reread())
        if not mark or mark.own is None:
            return ["reading"]
        return ["own state", "reading"] if self.record.position > 1 else ["reading", "own state"]

    def _replay_by(
        self, way: Way, marks: dict[int, Mark], openings: dict[str, dict[int, bytes]]
    ) -> Any:
        record, attributes, first = self.record, self.attributes, self._first_reread()
        if way == "reading" and self._by_index:
            first = 0
        mark, passive = marks.get(first, Mark()), way != "indices"
        self._close()
        for path, tap in self._taps.items():
            tap.drop_iterator()
            tap.openings = record.openings[path] = dict(openings.get(path, {}))
            jumps = tap is self._core and way != "reading" and first > 0
            tap.states = dict(mark.workers if jumps else tap.openings)
            tap.passive, tap.late = passive, jumps and way == "own state"
            if way != "own state" and (spawned := record.spawned.get(path)):
                attributes.rewind(spawned.values, passive=passive)
                self._set_epoch(spawned.epoch)
                tap.start_workers()
        self._reset(first, {number: found.values for number, found in marks.items()}, passive)
        if way == "own state":
            wanted = attributes.driven | attributes.generators.keys()
            attributes.apply({k: v for k, v in record.start.values.items() if k in wanted})
            self._set_epoch(record.start.epoch)
            self._tape.seek(first, mark.left)
            self._unread = 0
            self._owner().load_state_dict(thaw(mark.own or b""))
        else:
            attributes.rewind(record.start.values, passive=passive)
        self._begin(record.start)
        batch = END
        for _ in range(record.position - first):
            batch = self._pull()
            if self._count - 2 < self._first_reread():
                record.marks.pop(self._count - 3, None)
        return batch

    def _resume_trusted(self) -> None:
        self.loader.load_state_dict(thaw(self.record.trusted or b""))
        self.attributes.apply(self.record.start.values)
        self._reset(0)
        self._begin(self.record.start)

    def _reset(
        self, first: int, values: dict[int, Frozen] | None = None, passive: bool = True
    ) -> None:
        self._tape = Tape(self.attributes, self.record.recording)
        self._count = self._unread = first  # The batches before the next, and those to pass over.
        self._saved_values, self._passive = values or {}, passive
        self._quiet = self.record.start.quiet
        self._has_own_state: bool | None = None
        self._probe: Probe | None = None
        if self._core:
            is_early = self.record.first and self.record.position <= max(PROBED)
            self._core.probes = self._by_index and self.exact and is_early

    def _begin(self, start: Start) -> None:
        self._set_epoch(start.epoch)
        with self._attached():
            self.iterator = iter(self.loader)
        self.attributes.scan()

    def _close(self) -> None:
        # Accelerate counts a loader as being read until its iterator has run to the end.
        begun = self.iterator is not None and not self.record.finished
        if begun and hasattr(self.loader, "gradient_state"):
            with suppress(ValueError):
                self.loader.end()
        self.iterator = None

    def _set_epoch(self, epoch: int | None) -> None:
        if epoch is not None:
            self.attributes.scan()
            for part in parts_of(self.loader):
                if hasattr(part, "set_epoch"):
                    part.set_epoch(epoch)
            self.attributes.scan_driven()

    @contextmanager
    def _attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            for tap in self._taps.values():
                stack.enter_context(tap.attached())
            yield

    def _start_iterator(self, start: Callable[[], Any]) -> Any:
        states = self.attributes.generator_states() if self._quiet else {}
        self._quiet, iterator = False, start()
        self.attributes.apply(states)
        return iterator

    def _pull(self) -> Any:
        assert self.iterator is not None
        try:
            with self._attached():
                return next(self.iterator) if self._core else self._read(self.iterator)
        except StopIteration:
            return END
        finally:
            self.attributes.scan()

    def _read(self, batches: Iterator[Any]) -> Any:
        """Reads one batch from the innermost loader that gives exactly one for each of ours."""
        if self.record.trusted is not None:
            return next(batches)
        core, attributes = self._core, self.attributes
        saved = self._saved_values.get(self._count, {})
        if not self._by_index:
            self._pass_over(batches)
        if core and core.loader is not self.loader:  # A wrapper may read ahead.
            attributes.scan()
        if not self._unread:
            self._apply_saved_values()
        mark = Mark(left=dict(self._tape.left), own=self._own_state(batches))
        if core and core.loader.num_workers:
            mark.workers = dict(core.states)
        else:
            mark.values = saved or attributes.capture_small()
        batch = next(batches) if self._by_index else self._tape.next(batches)
        mark.fingerprint = fingerprint(batch)
        if probe := self._probe:
            self._probe = None
            mark.values |= probe.finish(batch, attributes)
        self.record.marks[self._count] = mark
        self._count += 1
        return batch

    def _next_index(self, indices: Iterator[Any]) -> Any:
        if self.record.trusted is not None:
            return next(indices)
        self._pass_over(indices)
        index, core = self._tape.next(indices), self._core
        assert core
        is_new = self._count in PROBED and self._count >= self.record.position
        if is_new and core.probes and not core.loader.num_workers:
            self._probe = Probe(core.loader.dataset, core.loader.collate_fn, core.reader(index))
        return index

    def _pass_over(self, items: Iterator[Any]) -> None:
        if count := self._unread:
            self._unread = 0
            self._tape.skip(items, count)
            self._apply_saved_values()

    def _apply_saved_values(self) -> None:
        self.attributes.apply(self._saved_values.pop(self._count, {}), passive=self._passive)

    def _first_reread(self) -> int:
        """Workers take batches in turn from the first, so a round of them is read again whole."""
        last = max(0, self.record.position - 1)
        workers = self._core.loader.num_workers if self._core and self._by_index else 0
        return last - last % max(1, workers)

    def _owner(self) -> Any:
        return self._core.loader if self._core else self.loader

    def _own_state(self, batches: Any) -> bytes | None:
        if self._has_own_state is None:
            if self._core:
                stateful = not self._by_index and hasattr(batches, "state_dict")
                self._has_own_state = stateful and has_stream_state(batches.state_dict())
            else:  # Accelerate's dispatcher reads ahead of its state, and on one rank only.
                wraps = "base_dataloader" in getattr(self.loader, "__dict__", ())
                self._has_own_state = has_own_state(self.loader) and not wraps
        return freeze(self._owner().state_dict()) if self._has_own_state else None

    def _was_begun_elsewhere(self) -> bool:
        """Whether the script made a stateful loader's iterator before this cursor existed."""
        return any(
            has_own_state(tap.loader)
            and getattr(tap.loader, LOADER_ITERATOR) is not None
            and not getattr(tap.loader, LOADER_ITERATOR_UNUSED, False)
            for tap in self._taps.values()
        )

    def _source(self) -> str:
        parts = [getattr(self.loader, name, None) for name in ("dataset", "sampler")]
        names = [type(part).__name__ for part in parts[: 1 + self._by_index] if part is not None]
        return " with ".join(names) or type(self.loader).__name__

    def _refuse_the_unrepeatable(self) -> None:
        reasons = [f"{key} is a random.SystemRandom" for key in self.attributes.unrepeatable]
        for path, tap in self._taps.items():
            if tap.loader.num_workers > 1 and not getattr(tap.loader, "in_order", True):
                reasons.append(f"{path} has in_order=False, so timing decides its order")
        if reasons:
            raise InputError(f"{self.name} cannot be resumed exactly: {reasons[0]}. {WAY_OUT}")


def has_own_state(loader: Any) -> bool:
    """Accelerate's wrapper has the methods even when the loader in it does not."""
    loader = getattr(loader, "__dict__", {}).get("base_dataloader", loader)
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def parts_of(loader: Any) -> list[Any]:
    inner = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    named = (getattr(loader, name, None) for name in ("sampler", "batch_sampler", "dataset"))
    return list({id(part): part for part in (loader, inner, *named)}.values())


def _core(loader: Any) -> Any:
    """The torch DataLoader whose batches are this loader's, one for one, if there is one."""
    iteration = getattr(type(loader), "__iter__", None)
    name = f"{getattr(iteration, '__module__', '')}.{getattr(iteration, '__qualname__', '')}"
    if name == "accelerate.data_loader.DataLoaderShard.__iter__" and not loader.skip_batches:
        return _core(loader.base_dataloader)
    stock = issubclass(type(loader), DataLoader) and name.startswith(_STOCK_ITERATION)
    return loader if stock else None


def has_stream_state(state: Any) -> bool:
    """Whether torchdata's state has any of the dataset's. If not, it only counts batches."""
    return isinstance(state, Mapping) and any(
        (name in ("dataset_state", "dataset_iter_state") and item is not None)
        or has_stream_state(item)
        for name, item in state.items()
    )
