"""`Batches`, the public class that numbers any loader's batches across epochs."""

import copy
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from slurmft.checkpoint import loaders, rng
from slurmft.checkpoint.replay.attributes import GLOBALS
from slurmft.checkpoint.replay.cursor import (
    END,
    Record,
    Start,
    has_own_state,
    has_stream_state,
    parts_of,
)
from slurmft.checkpoint.replay.frozen import freeze
from slurmft.checkpoint.replay.saving import SavedCursor, ranks
from slurmft.errors import InputError
from slurmft.torch_private import required


class Batches(loaders.Batched):
    """Put it in the state, and train on `batches.at(worker.batch_index)`.

    It owns the iterator of `loader`, which it restarts for each epoch, and it calls `set_epoch` on
    the loader's sampler or dataset. After a restore it checks that the loader gives its last batch
    again. Give another `version` when the data changes on purpose. With `exact=False` nothing is
    checked, and a loader that cannot repeat itself is accepted.
    """

    def __init__(self, loader: Iterable[Any], *, version: str = "", exact: bool = True) -> None:
        required.check()
        self._stateful = has_own_state(loader)
        if isinstance(loader, Iterator) and not self._stateful:
            raise InputError("Batches needs a loader that it can start again, not an iterator")
        loader = loaders.unwatched(loader)
        if type(loader) is DataLoader:  # Its persistent workers must serve nobody else.
            loader = copy.copy(loader)
            setattr(loader, required.LOADER_ITERATOR, None)
        self.cursor = SavedCursor(loader, "the loader of slurmft.Batches", exact, str(version))
        weakref.finalize(self, self.cursor.end).atexit = False
        self._generators = [*GLOBALS.values(), *_named_generators(loader, self._stateful)]
        self._starts = list(map(rng.state_of, self._generators))
        self._index = self._epoch = 0  # of the next batch

    @property
    def epoch(self) -> int:
        """The epoch of the last batch, from 0."""
        return self._epoch

    def at(self, index: int) -> Any:
        """Batch `index`, from 0. Indices must rise, and batches in between are read and dropped."""
        cursor, batch = self.cursor, END
        # A state that was saved after a `break` has a batch that was read and not used.
        if index < self._index - (cursor.iterator is None and self._index > 0):
            raise InputError(f"batch {index} was asked for after batch {self._index - 1}")
        if cursor.iterator is None and cursor.record.position:
            batch, changes = cursor.resume_saved()
            cursor.redo(changes)
        if batch is END:
            self._index = min(self._index, index)
        while self._index <= index:
            batch = self._next()
        cursor.note_use([cursor.design, index])
        return batch

    def state_dict(self) -> dict[str, Any]:
        # Each generator is also saved by itself, to be restored wherever the ranks agree on it.
        starts = [rng.PerRank(state) for state in self._starts]
        return {
            "place": (self._index, self._epoch, self.cursor.record.position),
            "globals": starts[: len(GLOBALS)],
            "generators": starts[len(GLOBALS) :],
            "cursor": self.cursor.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        cursor = self.cursor
        index, epoch, position = state["place"]
        starts = list(map(rng.state_of, [*state["globals"], *state["generators"]]))
        place = Record(Start(epoch=epoch), position)
        paths = {id(generator): path for path, generator in cursor.attributes.generators.items()}
        for generator, start in zip(self._generators, starts, strict=True):
            if path := paths.get(id(generator)):
                rng.set_state(twin := copy.deepcopy(generator), start)
                place.start.values[path] = freeze(twin)
        for path, loader in cursor.attributes.loaders.items():
            if epoch and loader.persistent_workers:  # Only their first epoch draws their seed.
                place.spawned[path] = place.start
        if "cursor" in state:
            cursor.load_state_dict(state["cursor"], None if self._stateful else place)
        else:
            self._load_first_format(state, place)
        self._index, self._epoch, self._starts = index, epoch, starts

    def _load_first_format(self, state: dict[str, Any], place: Record) -> None:
        """It has the generators at the start of the epoch, and any stateful loader's own state."""
        if ("loader" in state) != self._stateful:
            raise ValueError("it was saved with another kind of loader: only one has state_dict()")
        if state.get("ranks", ranks()) != ranks():
            raise ValueError(f"its loader's state is for {state['ranks']} ranks, not {ranks()}")
        if self._stateful:  # Its generators were saved as they stood, not as the epoch began.
            place.generators = {k: v for k, v in place.start.values.items() if k not in GLOBALS}
            own, loader = state["loader"][0], self.cursor.loader
            # If a stream has no state, torchdata only counts its batches, and may count wrongly.
            is_stream = isinstance(getattr(loader, "dataset", None), IterableDataset)
            counted = is_stream and required.LOADER_FINISHED in own and not has_stream_state(own)
            place.trusted = freeze(own) if place.position and not counted else None
        self.cursor.take_up(place)

    def _next(self) -> Any:
        cursor = self.cursor
        batch = END if cursor.iterator is None else cursor.next()
        if batch is END:
            self._epoch += bool(cursor.record.position)
            self._starts = list(map(rng.state_of, self._generators))
            cursor.open(self._epoch)
            batch = cursor.next()
        if batch is END:
            raise InputError(f"the loader has no batches in epoch {self._epoch}")
        self._index += 1
        return batch


def _named_generators(loader: Any, stateful: bool) -> list[Any]:
    """Checkpoints list a loader's generators in this order, so it must never change."""
    holders = [loader] if stateful else parts_of(loader)
    found = [getattr(part, "generator", None) for part in holders]
    for part in holders[1:]:
        if part is not getattr(loader, "dataset", None):
            found += getattr(part, "__dict__", {}).values()
    return list({id(g): g for g in found if isinstance(g, rng.GENERATORS)}.values())
