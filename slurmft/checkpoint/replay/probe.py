"""Finds out whether reading a map-style dataset leaves something behind that later reads use.

Most of what a read leaves is a cache, which a resume can do without. But a dataset may rewrite its
samples, or remember a random draw for later epochs, and the last batch before a save need not show
that. So a few early batches are read again with the same random draws: first as the dataset then
stands and, unless that settles it, from the state that they were first read from.
"""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from slurmft.checkpoint.replay.attributes import WAY_OUT, Attributes
from slurmft.checkpoint.replay.fingerprint import fingerprint
from slurmft.checkpoint.replay.frozen import Frozen
from slurmft.errors import InputError

PROBED = frozenset({0, 3, 15, 63})  # These batches of a run's first epoch are read again.


def readers(dataset: Any, collate: Any) -> Any:
    """A loader that has only the parts that make a batch of its indices."""
    parts = object.__new__(DataLoader)
    vars(parts).update(dataset=dataset, collate_fn=collate)
    return parts


class Probe:
    """Owns copies of how a dataset stood just before one batch was read."""

    def __init__(self, dataset: Any, collate: Any, read: Callable[[], Any]) -> None:
        self._name, self._read = type(dataset).__name__, read
        self._attributes = Attributes(readers(dataset, collate), thorough=True)
        self._generators = self._attributes.generator_states()
        self._error: Exception | None = None  # What the last read raised.

    def finish(self, batch: Any, owner: Attributes) -> Frozen:
        """Has `owner` save the containers that later batches depend on, or refuses the dataset.

        Returns those containers as they were before the batch.
        """
        attributes, essential = self._attributes, {}
        attributes.scan()
        after, expected = attributes.capture(), self._outcome(batch)
        kept = {key: after[key] for key in after if attributes.kind_of(key) == "containers"}
        # An open file cannot be taken back, and a dataset that is only partly taken back may break.
        is_rewindable = attributes.can_rewind(after)
        attributes.apply(self._generators)
        repeats = self._gives(expected)
        if repeats and not (kept and is_rewindable):
            now = attributes.capture()
            attributes.apply({key: after[key] for key in after if now.get(key) != after[key]})
            return {}
        attributes.rewind(self._generators)
        if not self._gives(expected):
            raise InputError(
                f"the dataset {self._name} cannot be resumed exactly: read again from the same "
                "state, a batch had other contents or made other random draws. It draws from a "
                "generator that is not seeded or that it makes as it opens a file, rewrites its "
                f"samples, or caches random results where they cannot be saved. {WAY_OUT}"
            ) from self._error
        if kept and not repeats:  # If it is only a counter that matters, the containers are caches.
            attributes.rewind(self._generators | kept)
            if not self._gives(expected):
                attributes.rewind(self._generators)
                essential = owner.make_essential(attributes, kept)
            attributes.rewind(after)
        return essential

    def _gives(self, expected: tuple[int, Frozen]) -> bool:
        self._error = None
        try:
            batch = self._read()
        except Exception as error:  # The first read has used something up.
            self._error = error
            return False
        return self._outcome(batch) == expected

    def _outcome(self, batch: Any) -> tuple[int, Frozen]:
        self._attributes.scan()
        return fingerprint(batch), self._attributes.generator_states()
