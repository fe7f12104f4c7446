"""Stands between a torch DataLoader and its iterators, for as long as a cursor is reading it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import IterableDataset

from slurmft.checkpoint.replay.workers import Stamped, WorkerSetup
from slurmft.torch_private.required import (
    DATASET_KIND,
    LOADER_ITERATOR,
    LOADER_ITERATOR_UNUSED,
    LOADER_NEW_ITERATOR,
)

Pull = Callable[[Iterator[Any]], Any]


class Tap:
    """Owns the last states that a loader's workers sent, and those that new workers start from.

    `on_batch` and `on_index` are asked for the next item of the loader and of its sampler.
    `around_start` is called to make each iterator.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.on_batch: Pull = next
        self.on_index: Pull | None = None
        self.around_start: Callable[[Callable[[], Any]], Any] = lambda start: start()
        self.states: dict[int, bytes] = {}
        self.openings: dict[int, bytes] = {}  # The states as the epoch began.
        self.active = self.passive = self.late = self.probes = False

    @property
    def is_stream(self) -> bool:
        return isinstance(self.loader.dataset, IterableDataset)

    @property
    def has_workers_left(self) -> bool:
        """Whether persistent workers of an earlier epoch will serve the next."""
        return self.loader.persistent_workers and self.has_iterator

    @property
    def has_iterator(self) -> bool:
        iterator = getattr(self.loader, LOADER_ITERATOR)
        return isinstance(iterator, _Iterator) and iterator.is_of(self)

    def reader(self, index: Any) -> Callable[[], Any]:
        """Makes the batch of a map-style dataset for one item of the sampler, in this process."""
        loader, kind = self.loader, getattr(torch.utils.data, DATASET_KIND)
        batched = loader.batch_sampler is not None
        fetcher = kind.create_fetcher(kind.Map, loader.dataset, batched, loader.collate_fn, False)
        return functools.partial(fetcher.fetch, index)

    def drop_iterator(self) -> None:
        setattr(self.loader, LOADER_ITERATOR, None)
        if hasattr(self.loader, "next_iter_state"):  # These are torchdata's.
            vars(self.loader).update({"next_iter_state": None, LOADER_ITERATOR_UNUSED: False})

    def start_workers(self) -> None:
        """Starts persistent workers, which take up their saved states in the epoch after this."""
        setattr(self.loader, LOADER_ITERATOR, self._new_iterator(idle_epochs=1))

    @contextmanager
    def attached(self) -> Iterator[None]:
        vars(self.loader)[LOADER_NEW_ITERATOR] = lambda: self.around_start(self._new_iterator)
        self.active = True
        try:
            yield
        finally:
            self.active = False
            del vars(self.loader)[LOADER_NEW_ITERATOR]

    def _new_iterator(self, idle_epochs: int = 0) -> Any:
        loader, fields = self.loader, vars(self.loader)
        changed: dict[str, Any] = {}
        if loader.num_workers:
            setup = WorkerSetup(loader, dict(self.states), self.passive, self.late)
            # What a worker's reads leave behind matters only if it can get a sample again.
            again = loader.persistent_workers or getattr(loader.sampler, "replacement", False)
            setup.probes = bool(self.probes and again)
            changed["worker_init_fn"], setup.idle_epochs = setup, idle_epochs
        if self.on_index:
            name = "sampler" if loader.batch_sampler is None else "batch_sampler"
            changed[name] = _Indices(fields[name], self)
        original = {name: fields[name] for name in changed}
        fields.update(changed)
        try:
            return _Iterator(getattr(type(loader), LOADER_NEW_ITERATOR)(loader), self)
        finally:
            fields.update(original)


class _Proxy:
    """Owns nothing. It passes for the object that it wraps, whose state torchdata may ask for."""

    _inner: Any = None

    def __init__(self, inner: Any, tap: Tap) -> None:
        self._inner, self._tap = inner, tap
        for name in ("state_dict", "load_state_dict"):  # `isinstance` does not see `__getattr__`.
            if hasattr(inner, name):
                setattr(self, name, getattr(inner, name))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __len__(self) -> int:
        return len(self._inner)

    def __iter__(self) -> Any:
        return self


class _Indices(_Proxy):
    def __iter__(self) -> Iterator[Any]:
        return _IndexIterator(iter(self._inner), self._tap)


class _IndexIterator(_Proxy):
    def __next__(self) -> Any:
        pull = self._tap.on_index if self._tap.active else None
        return (pull or next)(self._inner)


class _Iterator(_Proxy):
    def is_of(self, tap: Tap) -> bool:
        return self._tap is tap

    def __next__(self) -> Any:
        batches = _Unstamped(self._inner, self._tap)
        return self._tap.on_batch(batches) if self._tap.active else next(batches)


class _Unstamped(_Proxy):
    def __next__(self) -> Any:
        while isinstance(item := next(self._inner), Stamped):
            if self._tap.active:
                self._tap.states[item.worker] = item.after
                if item.opening:
                    self._tap.openings[item.worker] = item.opening
            if item.batches:
                return item.batches[0]
        return item
