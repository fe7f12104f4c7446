"""A torch, torchdata or Accelerate loader that is in the state as it is, with no `Batches`.

The script iterates it, so it is given a subclass whose `iter` goes through a cursor. After a
restore the next `iter` gives the rest of the saved epoch. Its own `state_dict` stays as it was.
"""

import functools
import gc
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, dataloader

from slurmft.checkpoint import foreign
from slurmft.checkpoint.replay.cursor import END, Record, Start, has_own_state, parts_of
from slurmft.checkpoint.replay.frozen import Frozen, freeze, thaw
from slurmft.checkpoint.replay.saving import SavedCursor
from slurmft.errors import Error, InputError
from slurmft.torch_private import required

_MAX_DEPTH = 8
_cursors: dict[int, SavedCursor] = {}  # by the id of each loader, for as long as it lives


class Batched:
    """What owns a cursor and reads through it, as `Batches` does."""

    cursor: SavedCursor


def is_loader(value: Any) -> bool:
    return isinstance(value, DataLoader)


def unwatched(loader: Any) -> Any:
    """The loader as it was before `adopt`."""
    return _cursors[id(loader)].loader if id(loader) in _cursors else loader


def adopt(state: Any, name: str = "", depth: int = _MAX_DEPTH) -> None:
    """Starts to follow each loader in the state. No order is drawn, and no worker is started."""
    if is_loader(state):
        _cursor(state, name).in_state = True
    elif isinstance(state, Batched):
        state.cursor.in_state = True
    elif depth and isinstance(state, Mapping | list | tuple):
        for key, item in state.items() if isinstance(state, Mapping) else enumerate(state):
            if not isinstance(item, int | float | str):
                adopt(item, f"{name}/{key}" if name else str(key), depth - 1)


def places() -> list[tuple[int, int]]:
    """Something that changes whenever the script takes a batch from a loader in a state."""
    return [(id(cursor.record), cursor.record.position) for cursor in list(_cursors.values())]


def state_dict(owner: Any) -> Any:
    """`owner.state_dict()`, for any object."""
    return _cursor(owner).state_dict() if is_loader(owner) else foreign.state_dict(owner)


def load_state_dict(owner: Any, state: Any) -> None:
    """`owner.load_state_dict(state)`, for any object."""
    if not is_loader(owner):
        foreign.load_state_dict(owner, state)
        return
    cursor = _cursor(owner)
    _unguard_set_epoch(cursor)
    if {"format", "own"} <= state.keys():
        cursor.load_state_dict(state)
        _guard_set_epoch(cursor)
    else:  # The first format was the loader's own state, which is empty until it has started.
        cursor.take_up(Record(Start(quiet=True), trusted=freeze(state) if state else None))


class _Epoch:
    """What `iter` gives. It owns the iterator, which it reads alone once a newer one exists."""

    _iterator: Any = None

    def __init__(self, loader: Any, cursor: SavedCursor) -> None:
        self._loader, self._cursor, self._record = loader, cursor, cursor.record
        self._iterator = cursor.iterator

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        cursor = self._cursor
        if cursor.record is not self._record and cursor.iterator is None:
            self._follow_restore()
        if cursor.record is not self._record or self._record.finished:
            return next(self._iterator)
        self._iterator = None  # The cursor may replace it, and its workers must then end.
        try:
            batch = cursor.next()
        finally:
            self._iterator = cursor.iterator
        if batch is END:
            raise StopIteration
        cursor.note_use([cursor.name, cursor.design, self._record.position])
        return batch

    def _follow_restore(self) -> None:
        """The run has gone back while the script held this iterator, which goes back with it."""
        cursor = self._cursor
        if cursor.record.finished:
            raise Error(f"{cursor.name} has gone back to the end of an epoch: call iter() on it")
        self._iterator = None
        _prepare(cursor)
        self._record, self._iterator = cursor.record, cursor.iterator

    def __del__(self) -> None:
        if self._cursor.record is self._record:
            self._cursor.release()

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)


def _iterate(loader: Any, cursor: SavedCursor) -> Iterator[Any]:
    _prepare(cursor)
    return _Epoch(loader, cursor)


def _prepare(cursor: SavedCursor) -> None:
    """Resumes the restored epoch, or else begins the next."""
    record = cursor.record
    _unguard_set_epoch(cursor)
    if cursor.iterator is None and (record.start.values or record.trusted is not None):
        saved = record.start.values
        _, changes = cursor.resume_saved()
        later = record.trusted is None and _begins_a_later_epoch(saved, changes)
        if not cursor.record.finished and not later:
            # The script has prepared this epoch for a second time, and may have shuffled again.
            again = saved.keys() - set().union(*record.recording.changes.values())
            lists = {key for key in again if cursor.attributes.kind_of(key) == "containers"}
            cursor.redo({key: value for key, value in changes.items() if key not in lists})
            return
        if not cursor.record.finished and _is_at_its_end(cursor):
            cursor.next()
        cursor.redo(changes)
    cursor.open(None)


def _guard_set_epoch(cursor: SavedCursor) -> None:
    """The script calls `set_epoch` again for the epoch that it resumes, which must draw nothing."""

    def set_epoch(original: Any, *arguments: Any, **keywords: Any) -> Any:
        states = cursor.attributes.generator_states()
        result = original(*arguments, **keywords)
        cursor.attributes.apply(states)
        return result

    if cursor.record.start.values and not cursor.record.finished:
        for part in parts_of(cursor.loader):
            if hasattr(type(part), "set_epoch") and hasattr(part, "__dict__"):
                vars(part)["set_epoch"] = _Guard(set_epoch, part.set_epoch)


class _Guard(functools.partial[Any]):
    """A `set_epoch` that stands in for the class's own."""


def _unguard_set_epoch(cursor: SavedCursor) -> None:
    for part in parts_of(cursor.loader):
        if isinstance(getattr(part, "__dict__", {}).get("set_epoch"), _Guard):
            del vars(part)["set_epoch"]


def _begins_a_later_epoch(saved: Frozen, changes: Frozen) -> bool:
    """Whether the script has called `set_epoch` with a higher number since the restore."""
    for key in changes:
        if key.endswith("epoch"):
            old, new = thaw(saved[key]) if key in saved else 0, thaw(changes[key])
            if type(old) is type(new) is int and new > old:
                return True
    return False


def _is_at_its_end(cursor: SavedCursor) -> bool:
    try:
        return cursor.record.position == len(cursor.loader)
    except TypeError:
        return False


def _cursor(loader: Any, name: str = "") -> SavedCursor:
    if id(loader) not in _cursors:
        name = f"the loader {name!r}" if name else "the loader in the state"
        if not has_own_state(loader) and _is_being_read(loader):
            raise InputError(
                f"{name} is being read already, so its place is unknown: call iter() on it after "
                "the restore, or use slurmft.Batches"
            )
        # The cursor reads a twin with the same attributes, so it does not keep the loader alive.
        kind: Any = vars(type(loader)).get("unwatched_class", type(loader))
        twin = object.__new__(kind)
        object.__setattr__(twin, "__dict__", vars(loader))
        _cursors[id(loader)] = SavedCursor(twin, name)
        weakref.finalize(loader, lambda key: _cursors.pop(key).end(), id(loader)).atexit = False
        # Accelerate's loaders answer to `__class__` with that of the loader in them.
        vars(object)["__class__"].__set__(loader, _watched(kind))
    return _cursors[id(loader)]


def _is_being_read(loader: Any) -> bool:
    kind = getattr(dataloader, required.LOADER_ITERATOR_CLASS)
    kept = getattr(loader, required.LOADER_ITERATOR)
    sampler = getattr(loader, required.INDEX_SAMPLER)
    return any(
        issubclass(type(found), kind)
        and found is not kept
        and vars(found).get(required.INDEX_SAMPLER) is sampler
        for found in gc.get_objects()
    )


@functools.cache
def _watched(kind: Any) -> type:
    def iterate(loader: Any) -> Iterator[Any]:
        cursor = _cursors.get(id(loader))
        return _iterate(loader, cursor) if cursor else kind.__iter__(loader)

    def reduce(loader: Any, _protocol: int) -> Any:
        """A copy is of the original class, and has no cursor."""
        return object.__new__, (kind,), dict(vars(loader))

    methods = {"__iter__": iterate, "__reduce_ex__": reduce, "unwatched_class": kind}
    return type(kind.__name__, (kind,), methods | {"__module__": kind.__module__})
