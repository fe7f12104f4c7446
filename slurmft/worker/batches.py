"""`Batches`, the public class that numbers any loader's batches across epochs.

A loader draws its seeds as an epoch begins. So the state is the position in the epoch, and the
generators as they were at its start. A resume begins that epoch again, without disturbing the
global generators, and advances to the position. A stateful loader restores its own position.
"""

import copy
import random
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from slurmft.checkpoint import loaders, rng
from slurmft.errors import InputError
from slurmft.torch_private import required

_END = object()
_GLOBALS = [torch.default_generator, random, np.random]


class Batches:
    """Put it in the state, and train on `batches.at(worker.batch_index)`.

    It owns the iterator of `loader`, which it restarts for each epoch, and it calls `set_epoch` on
    the loader's sampler or dataset.
    """

    def __init__(self, loader: Iterable[Any]) -> None:
        required.check()
        self._stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        if isinstance(loader, Iterator) and not self._stateful:
            raise InputError("Batches needs a loader that it can start again, not an iterator")
        inner = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        named = (getattr(loader, name, None) for name in ("sampler", "batch_sampler", "dataset"))
        self._parts: list[Any] = list({id(part): part for part in (loader, inner, *named)}.values())
        # A stateful loader saves its sampler's generator and its workers' seed, but no more.
        holders = [loader] if self._stateful else self._parts
        found = [getattr(part, "generator", None) for part in holders]
        for part in holders[1:]:
            if part is not getattr(loader, "dataset", None):
                found += getattr(part, "__dict__", {}).values()
        self._generators = list({id(g): g for g in found if isinstance(g, rng.GENERATORS)}.values())
        self._starts = copy.deepcopy(self._generators)
        self._global_starts = [torch.Generator(), random.Random(), np.random.RandomState()]
        self._loader: Any = loader
        self._indices: _Indices | None = None
        if type(loader) is DataLoader and not isinstance(loader.dataset, IterableDataset):
            name = "sampler" if loader.batch_sampler is None else "batch_sampler"
            self._loader, self._indices = copy.copy(loader), _Indices(getattr(loader, name))
            vars(self._loader).update({name: self._indices, required.LOADER_ITERATOR: None})
        self._iterator: Iterator[Any] | None = None
        self._index = self._epoch = self._position = 0  # of the next batch

    @property
    def epoch(self) -> int:
        """The epoch of the last batch, from 0."""
        return self._epoch

    def at(self, index: int) -> Any:
        """Batch `index`, from 0. Indices must rise, and batches in between are read and dropped."""
        if self._iterator is None and index == self._index - 1:
            self._index = index  # The state was saved after a `break`, with this batch unused.
        if index < self._index:
            raise InputError(f"batch {index} was asked for after batch {self._index - 1}")
        while self._index < index:
            self._next()
        return self._next()

    def state_dict(self) -> dict[str, Any]:
        place = (self._index, self._epoch, self._position)
        state = {"place": place, "globals": self._global_starts}
        if not self._stateful:
            return state | {"generators": self._starts}
        inner = [loaders.state_dict(self._loader)]  # Tensors in a list may change in number.
        return state | {"generators": self._generators, "loader": inner, "ranks": _ranks()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if ("loader" in state) != self._stateful:
            raise ValueError("of the saved loader and this one, only one has a state of its own")
        if state.get("ranks", _ranks()) != _ranks():
            raise ValueError(f"its loader's state is for {state['ranks']} ranks, not {_ranks()}")
        _copy(state["generators"], self._generators if self._stateful else self._starts)
        _copy(state["globals"], self._global_starts)
        self._index, self._epoch, self._position = state["place"]
        self._iterator = None
        self._set_epoch()
        if self._stateful:
            loaders.load_state_dict(self._loader, state["loader"][0])
        elif isinstance(self._loader, DataLoader):
            # Persistent workers start again, as they would in a new process.
            setattr(self._loader, required.LOADER_ITERATOR, None)

    def _next(self) -> Any:
        if self._iterator is None:
            self._iterator = self._resume() if self._position else self._begin()
        batch = next(self._iterator, _END)
        if batch is _END and self._position:
            self._epoch, self._position = self._epoch + 1, 0
            self._iterator = self._begin()
            batch = next(self._iterator, _END)
        if batch is _END:
            raise InputError(f"the loader has no batches in epoch {self._epoch}")
        self._index, self._position = self._index + 1, self._position + 1
        return batch

    def _begin(self) -> Iterator[Any]:
        _copy([*_GLOBALS, *self._generators], [*self._global_starts, *self._starts])
        return self._open(0)

    def _resume(self) -> Iterator[Any]:
        with rng.preserved():
            if self._stateful:
                _copy(self._global_starts, _GLOBALS)  # The loader may replay its sampler.
                iterator = self._begin()
                _copy(self._starts, self._generators)
                return iterator
            if self._epoch and getattr(self._loader, "persistent_workers", False):
                self._open(0)  # Only the first iterator draws the seed of persistent workers.
            _copy([*self._global_starts, *self._starts], [*_GLOBALS, *self._generators])
            # One batch at least is read, since a sampler draws its seed only then.
            unread = self._position - 1 if self._indices else 0
            iterator = self._open(unread)
            for _ in islice(iterator, self._position - unread):
                pass
            return iterator

    def _set_epoch(self) -> None:
        for part in self._parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(self._epoch)

    def _open(self, unread: int) -> Iterator[Any]:
        self._set_epoch()
        if self._indices:
            self._indices.first = unread
        return iter(self._loader)


class _Indices:
    """A sampler that can start late, so that resuming reads none of the data that it passes."""

    def __init__(self, sampler: Iterable[Any]) -> None:
        self._sampler = sampler
        self.first = 0

    def __iter__(self) -> Iterator[Any]:
        return islice(self._sampler, self.first, None)


def _copy(sources: list[Any], targets: list[Any]) -> None:
    for source, target in zip(sources, targets, strict=True):
        rng.set_state(target, rng.state_of(source))


def _ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1
