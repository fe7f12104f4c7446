"""The endless order in which one source's blocks are read, from its start or after other reads.

A source begins as a `Tape`, whose blocks are shuffled anew for each epoch. A phase may need other
blocks: longer ones, or those of just one path of a stream. It gets a `Recut`, which always gives
the block that has been read least. So blocks that are wholly unread come first, and none is lost.

Sorting all the blocks would take time that grows with the data. So a long source is cut into
tiles, which take turns in a shuffled order, and each gives its own least read block.

Running jobs depend on this exact order.
"""

import functools
from dataclasses import dataclass, field

import numpy as np

from slurmft.data.order import Blend, part_seed, positions_of, sample_at
from slurmft.errors import InputError

# Both count the blocks that the source began with.
ONE_TILE_BLOCKS = 1 << 18
TILE_BLOCKS = 1 << 12
MAX_RECUTS = 12  # of a source of many tiles, where each sample looks through all the earlier ones
_KEPT_TILES = 32
_ESTIMATED_FROM_BLOCKS = 32


@dataclass(frozen=True)
class Tape:
    """One source's tokens for training or for validation. An offset counts the tokens read."""

    name: str
    first: int  # in the stream
    tokens: int
    block_len: int
    seed: int

    @property
    def blocks(self) -> int:
        return max(0, self.tokens - 1) // self.block_len  # The last token is only a target.

    @property
    def recuts(self) -> int:
        return 0

    def start(self, offset: int) -> int:
        """Where in the stream the token at this offset lies."""
        number, skipped = divmod(offset, self.block_len)
        return self.first + self._block(number) * self.block_len + skipped

    def recut(self, block_len: int, earlier: "Tape", offset: int) -> "Recut":
        """These tokens in other blocks, after `earlier` has been read as far as `offset`."""
        blocks = ONE_TILE_BLOCKS if self.blocks <= ONE_TILE_BLOCKS else TILE_BLOCKS
        if blocks < self.blocks and earlier.recuts >= MAX_RECUTS:
            raise InputError(
                f"the phases would cut {self.name} anew more than {MAX_RECUTS} times, and finding "
                "its samples would slow each step: use fewer lengths, or ones that divide its "
                f"blocks of {self.block_len:,} tokens"
            )
        tile_blocks = max(1, blocks * self.block_len // block_len)
        seed = part_seed(self.seed, offset + 1)
        return Recut(
            self.name, self.first, self.tokens, block_len, seed, earlier, offset, tile_blocks
        )

    def reads_between(self, edges: np.ndarray, offset: int) -> np.ndarray:
        """How many tokens were read between each two places of the stream, repeats included.

        A block that has been begun counts as read.
        """
        length = self.block_len
        blocks, rests = np.divmod(np.clip(edges - self.first, 0, self.blocks * length), length)
        low, high = int(blocks[0]), min(int(blocks[-1]) + 1, self.blocks)
        times = np.zeros(int(blocks[-1]) + 1 - low, np.int64)
        if low < high:
            times[: high - low] = self._times(low, high, -(-offset // length))
        before = np.cumsum(times) - times
        return np.diff(before[blocks - low] * length + times[blocks - low] * rests)

    def _block(self, number: int) -> int:
        return sample_at(number, self.blocks, self.seed)

    def _times(self, low: int, high: int, count: int) -> np.ndarray:
        """How often each of the blocks from `low` to `high` is among the first `count`."""
        return _times_shuffled(np.arange(low, high), self.blocks, self.seed, count)


class _Tile:
    """Owns the order of some neighbouring blocks, which it gives in rounds.

    The first round has only the blocks that have been read whole the fewest times. Each further
    one adds those that come next by that count. In a round, the less of a block has been read
    beyond that, the sooner it comes.
    """

    def __init__(self, reads: np.ndarray, block_len: int, seed: int) -> None:
        times, partly = np.divmod(reads, block_len)
        _, first_rounds, counts = np.unique(times, return_inverse=True, return_counts=True)
        self.partly_read = partly.astype(np.int32)
        self._first_rounds = first_rounds.astype(np.int32)
        self._sizes, self._seed = np.cumsum(counts).tolist(), seed
        self._orders: dict[int, np.ndarray] = {}

    def block(self, draw: int) -> int:
        round, index = self._find(draw)
        return int(self._order(round)[index])

    def times(self, draws: int) -> np.ndarray:
        round, index = self._find(draws)
        times = np.maximum(0, round - self._first_rounds.astype(np.int64))
        times[self._order(round)[:index]] += 1
        return times

    def _find(self, draw: int) -> tuple[int, int]:
        for round, size in enumerate(self._sizes[:-1]):
            if draw < size:
                return round, draw
            draw -= size
        whole_rounds, index = divmod(draw, self._sizes[-1])
        return len(self._sizes) - 1 + whole_rounds, index

    def _order(self, round: int) -> np.ndarray:
        if round not in self._orders:
            shuffled = _shuffled(self._sizes[-1], self._seed, round)
            due = shuffled[self._first_rounds[shuffled] <= round]
            # A batch may lie in two rounds, and is looked at twice.
            self._orders = {r: old for r, old in self._orders.items() if abs(r - round) == 1}
            self._orders[round] = due[np.argsort(self.partly_read[due], kind="stable")]
        return self._orders[round]


@dataclass(frozen=True)
class Recut(Tape):
    """Owns the tiles that were last read. The last tile also has the blocks that are left over."""

    earlier: Tape
    earlier_offset: int
    tile_blocks: int
    _kept: dict[int, _Tile] = field(default_factory=dict, compare=False, repr=False)

    @property
    def recuts(self) -> int:
        return self.earlier.recuts + 1

    def reads_between(self, edges: np.ndarray, offset: int) -> np.ndarray:
        before = self.earlier.reads_between(edges, self.earlier_offset)
        return before + super().reads_between(edges, offset)

    def share_read_before(self, offset: int) -> float:
        """An estimate of how much of the tape up to `offset` comes again before its time."""
        count = min(self.blocks, -(-offset // self.block_len))
        numbers = range(count - 1, -1, -max(1, count // _ESTIMATED_FROM_BLOCKS))
        tiles = ((self._tile(tile), draw) for tile, draw in map(self._turn, numbers))
        read = sum(int(tile.partly_read[tile.block(draw)]) for tile, draw in tiles)
        return read / self.block_len / max(1, len(numbers))

    @property
    def _last_tile(self) -> int:
        return max(0, self.blocks // self.tile_blocks - 1)

    @functools.cached_property
    def _turns(self) -> Blend:
        """Between the other tiles, which are of one size, and the last."""
        others = self._last_tile * self.tile_blocks
        return Blend([others, self.blocks - others])

    def _turn(self, number: int) -> tuple[int, int]:
        """The tile that gives this block of the tape, and how many it has given before."""
        (is_last, draw), last = self._turns.at(number), self._last_tile
        return (last, draw) if is_last else (sample_at(draw, last, self.seed), draw // last)

    def _block(self, number: int) -> int:
        tile, draw = self._turn(number)
        return tile * self.tile_blocks + self._tile(tile).block(draw)

    def _times(self, low: int, high: int, count: int) -> np.ndarray:
        (of_others, of_last), last = self._turns.draws(count), self._last_tile
        first, final = (min(block // self.tile_blocks, last) for block in (low, high - 1))
        draws = [of_last]
        if first < last:
            others = np.arange(first, min(final + 1, last))
            draws[:0] = _times_shuffled(others, last, self.seed, of_others).tolist()
        tiles = zip(range(first, final + 1), draws, strict=False)
        times = np.concatenate([self._tile(tile).times(number) for tile, number in tiles])
        return times[low - first * self.tile_blocks :][: high - low]

    def _tile(self, number: int) -> _Tile:
        if (tile := self._kept.pop(number, None)) is None:
            end = self.blocks if number == self._last_tile else (number + 1) * self.tile_blocks
            edges = self.first + np.arange(number * self.tile_blocks, end + 1) * self.block_len
            reads = self.earlier.reads_between(edges, self.earlier_offset)
            tile = _Tile(reads, self.block_len, self.seed)
            if len(self._kept) == _KEPT_TILES:
                del self._kept[next(iter(self._kept))]
        self._kept[number] = tile  # The most recently used is last.
        return tile


def _times_shuffled(wanted: np.ndarray, total: int, seed: int, count: int) -> np.ndarray:
    """How often each of these comes in the first `count` positions of `sample_at`."""
    epoch, rest = divmod(count, total)
    return epoch + (positions_of(wanted, total, seed, epoch) < rest)


@functools.lru_cache(maxsize=64)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return positions_of(np.arange(count), count, seed, epoch).astype(np.int32)
