"""The shuffled order of samples, computed one position at a time.

Each epoch is a keyed permutation: a Feistel network over the smallest power of four that covers
the samples, applied again until the result is one of them. There is no table to build or store.

Running jobs depend on this exact order, so it must never change. That is why its only ingredient
is BLAKE2b, and not a library's random numbers.
"""

import functools
import itertools
import math
import struct
from collections.abc import Sequence
from fractions import Fraction
from hashlib import blake2b

import numpy as np

_ROUNDS = 6


def sample_at(position: int, samples: int, seed: int) -> int:
    """Which of `samples` samples comes at `position`, counted from the start of the run."""
    epoch, index = divmod(position, samples)
    bits = _half_bits(samples)
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(_ROUNDS):
            left, right = right, left ^ (_hash(seed, epoch, turn, right) & mask)
        index = left << bits | right
        if index < samples:
            return index


def positions_of(wanted: np.ndarray, samples: int, seed: int, epoch: int) -> np.ndarray:
    """Where in an epoch each of these samples comes. It undoes `sample_at`, for many at once."""
    bits = _half_bits(samples)
    tables, found, pending = _tables(seed, epoch, bits), wanted.copy(), np.arange(len(wanted))
    while len(pending):
        left, right = np.divmod(found[pending], 1 << bits)
        for table in tables[::-1]:
            left, right = right ^ table[left], left
        found[pending] = left << bits | right
        pending = pending[found[pending] >= samples]
    return found


def _half_bits(samples: int) -> int:
    return max(1, ((samples - 1).bit_length() + 1) // 2)


def _hash(seed: int, epoch: int, turn: int, half: int) -> int:
    digest = blake2b(struct.pack("<4Q", seed, epoch, turn, half), digest_size=8).digest()
    return int.from_bytes(digest, "little")


@functools.lru_cache(maxsize=1024)  # The sources of a blend take turns.
def _tables(seed: int, epoch: int, bits: int) -> np.ndarray:
    """Each round's hash of every half, of which there are about the root of the samples."""
    size = 1 << bits
    return np.array(
        [[_hash(seed, epoch, turn, half) % size for half in range(size)] for turn in range(_ROUNDS)]
    )


class Blend:
    """Interleaves parts by weight, exactly, with no table of positions.

    The parts are halved again and again. At each split the first half is due its share of the
    positions so far, rounded, and takes a position whenever that number goes up. So after any
    number of positions, a part is within half a sample per split of its share.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        # By their decimal digits, so that 0.7 and 0.3 give the very order of 7 and 3.
        exact = [Fraction(repr(float(weight))) for weight in weights]
        scale = math.lcm(*(weight.denominator for weight in exact))
        divisor = math.gcd(*(int(weight * scale) for weight in exact))
        self.weights = [int(weight * scale) // divisor for weight in exact]
        self._sums = [0, *itertools.accumulate(self.weights)]
        self.total = self._sums[-1]

    def at(self, position: int) -> tuple[int, int]:
        """The part that `position` draws from, and how many draws it has had before."""
        low, high = 0, len(self.weights)
        while high - low > 1:
            middle = (low + high) // 2
            first, both = self._sums[middle] - self._sums[low], self._sums[high] - self._sums[low]
            due, remainder = divmod(position * first + both // 2, both)
            if remainder + first >= both:
                high, position = middle, due
            else:
                low, position = middle, position - due
        return low, position

    def draws(self, positions: int, low: int = 0, high: int | None = None) -> list[int]:
        """How many of the first `positions` each part has had."""
        high = len(self.weights) if high is None else high
        if high - low == 1:
            return [positions]
        middle = (low + high) // 2
        first, both = self._sums[middle] - self._sums[low], self._sums[high] - self._sums[low]
        due = (positions * first + both // 2) // both
        return [*self.draws(due, low, middle), *self.draws(positions - due, middle, high)]


def part_seed(seed: int, part: int) -> int:
    """Parts of one size must not be shuffled alike. The first keeps the run's own seed."""
    return (seed + part * 0x9E3779B97F4A7C15) % 2**64
