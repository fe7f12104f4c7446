"""Records what an iterator was given from outside, so that an epoch can be run again.

A sampler may draw from a generator that dropout draws from too, and a script may change a sampler
between batches. The tape keeps such a generator's state wherever the iterator drew from it after
someone else had, and each such change. For most loaders it has one entry or none.

The tape is in every snapshot, so its size is bounded. When it is full, the iterator gets a stream
of its own in place of the generator that it shares, until the epoch ends.
"""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from msgspec import Struct

from slurmft.checkpoint._copy import crc32c
from slurmft.checkpoint.replay.attributes import Attributes
from slurmft.checkpoint.replay.frozen import Frozen, reseeded

MAX_BYTES = 1 << 20


class Recording(Struct):
    """One epoch's inputs, by the number of items that the iterator had been asked for."""

    length: int = 0
    draws: dict[int, Frozen] = {}
    changes: dict[int, Frozen] = {}
    private: dict[str, int] = {}  # The generators that were given up, and from where on.


class Tape:
    """Owns a place in a recording, and the generators' states as the iterator last left them."""

    def __init__(self, attributes: Attributes, recording: Recording) -> None:
        self.position = 0
        self.left: Frozen = {}
        self._attributes = attributes
        self._recording = recording

    def note(self, changes: Frozen) -> None:
        """Records what the script has changed since the last item."""
        if not changes:
            return
        entries = self._recording.changes
        entries[self.position] = entries.get(self.position, {}) | changes
        excess = _size(entries) - MAX_BYTES
        for position in sorted(entries)[:-1] if excess > 0 else ():
            # Forget the oldest of the values that have just been replaced.
            for key in changes.keys() & entries[position].keys() if excess > 0 else ():
                excess -= len(entries[position].pop(key)) + len(key)
            if not entries[position]:
                del entries[position]

    def next(self, iterator: Iterator[Any]) -> Any:
        """The next item, as it was before if the recording reaches this far."""
        items = self._take(iterator, 1, keep_draws=True)
        if not items:
            raise StopIteration
        return items[0]

    def skip(self, iterator: Iterator[Any], count: int) -> None:
        """Passes over items at the iterator's own speed."""
        recording, end = self._recording, self.position + count
        stops = {*recording.draws, *recording.changes, recording.length, 1, end}
        for stop in sorted(stop for stop in stops if self.position < stop <= end):
            self._take(iterator, stop - self.position, self.position >= recording.length)
            self._attributes.scan()

    def seek(self, position: int, left: Frozen) -> None:
        """Moves on without the iterator, which has been put there by its own state."""
        for passed in sorted(self._recording.changes):
            if passed < position:
                self._attributes.apply(self._recording.changes[passed])
        self.position, self.left = position, dict(left)

    def catch_up(self) -> None:
        """Makes the changes that the script made after the last item."""
        self._attributes.apply(self._recording.changes.get(self.position, {}))

    def _take(self, iterator: Iterator[Any], count: int, keep_draws: bool) -> deque[Any]:
        attributes, recording, position = self._attributes, self._recording, self.position
        replaying = position < recording.length
        if replaying:
            self.catch_up()
        self.left |= recording.draws.get(position, {})
        private = {key for key, first in recording.private.items() if first <= position}
        outer = attributes.generator_states()
        given = self.left.keys() if replaying else private
        before = outer | {key: self.left[key] for key in given & outer.keys() & self.left.keys()}
        attributes.apply({key: state for key, state in before.items() if state != outer[key]})

        last = deque(islice(iterator, count), maxlen=1)

        after = attributes.generator_states()
        drawn = {key for key in before if before[key] != after.get(key, before[key])}
        self.position += count
        for key in drawn:
            if not replaying and self.left.get(key) != before[key]:
                self._record(position, key, before[key])
            self.left[key] = after[key]
        kept = drawn - private if keep_draws else set()
        attributes.apply(
            {
                key: outer[key]
                for key in outer.keys() & after.keys() - kept
                if outer[key] != after[key]
            }
        )
        recording.length = max(recording.length, self.position)
        return last

    def _record(self, position: int, key: str, state: bytes) -> None:
        draws = self._recording.draws
        draws.setdefault(position, {})[key] = state
        if _size(draws) > MAX_BYTES:
            self._recording.private[key] = self.position
            fresh = reseeded(self._attributes.generators[key], crc32c(state))
            draws.setdefault(self.position, {})[key] = fresh


def _size(entries: dict[int, Frozen]) -> int:
    return sum(len(key) + len(value) for entry in entries.values() for key, value in entry.items())
