"""The blocks of one path that a stream of several paths has yet to read in its epoch.

A phase that weights the stream's paths, or reads just some, takes these first. Counting them would
take time that grows with the data. So a long path is dealt into windows, and each window gives the
number of unread blocks that it is all but sure to have. The rest wait for the next epoch.

Running jobs depend on this exact order.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from slurmft.data.order import positions_of

WINDOW_BLOCKS = 1 << 18
_DEVIATIONS = 7  # A window falls short, and repeats a block, less than once in 10^11.


@dataclass(frozen=True)
class Unread:
    """Owns the window that is being read. Blocks count from the path's first."""

    first: int  # the stream's number for the path's first block
    blocks: int
    stream_blocks: int
    stream_seed: int
    stream_position: int  # how many blocks the stream has read, in all its epochs
    _kept: dict[int, np.ndarray] = field(default_factory=dict, compare=False, repr=False)

    def __len__(self) -> int:
        return self._windows * self._quota

    def __getitem__(self, number: int) -> int:
        window, index = divmod(number, self._quota)
        found = self._window(window)
        return int(found[index % len(found)])

    @property
    def _windows(self) -> int:
        return -(-self.blocks // WINDOW_BLOCKS)

    @property
    def _quota(self) -> int:
        if self._windows == 1:
            return len(self._window(0))
        total, read = self.stream_blocks, self.stream_position % self.stream_blocks
        mean = self.blocks // self._windows * (total - read) // total
        return max(0, mean - _DEVIATIONS * (math.isqrt(mean * read // total) + 2))

    def _window(self, number: int) -> np.ndarray:
        """Its unread blocks, in the order in which the stream would have come to them."""
        if number not in self._kept:
            epoch, read = divmod(self.stream_position, self.stream_blocks)
            blocks = np.arange(number, self.blocks, self._windows)
            places = positions_of(blocks + self.first, self.stream_blocks, self.stream_seed, epoch)
            is_unread = places >= read
            # A batch may lie in two neighbours, and is looked at twice.
            for old in [old for old in self._kept if abs(old - number) > 1]:
                del self._kept[old]
            self._kept[number] = blocks[is_unread][np.argsort(places[is_unread])]
        return self._kept[number]
