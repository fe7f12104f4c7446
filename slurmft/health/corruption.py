"""Finds ranks that differ from their peers, by votes on checksums and by gradient norms."""

import math
from collections.abc import Iterable, Mapping, Sized
from typing import NamedTuple

import numpy as np

CLEAR_MAJORITY = (2, 3)  # two in three

# What each half of the kernel test may cost in a step, in FLOPs: this share of the step's own
# products, or the floor if that is more. The floors take about 2 ms on a core and 0.2 ms on a GPU.
KERNEL_TEST_SHARE = 0.0002
KERNEL_TEST_FLOORS = {"cpu": 1.5e8, "cuda": 1e11}

WARM_UP_STEPS = 8
MIN_FACTOR = 2.0  # a norm within this factor of what was expected is never an outlier
DEVIATIONS = 10.0  # mean absolute ones: 8 standard deviations of normal noise
LEVEL_RATE = 0.2
NOISE_RATE = 0.02
QUIET_STEPS = 100  # before the same rank is named again
MAX_NAMED = 8  # in one step
RAISE = 0.25  # what each step that names a rank adds to the bar, as a share of it
RELAX_STEPS = 500  # how long such a raise takes to wear off
_LOG_LIMIT = 100.0  # zero and non-finite norms are clipped to this, beyond any fp32 number


class Dissent(NamedTuple):
    wrong: list[int]  # ranks that at least two in three of their group outvote
    tied: list[int]  # the other ranks of groups that disagree with no such majority


def dissenters(readings: Iterable[tuple[int, int, int]]) -> Dissent:
    """Takes (rank, key, checksum). Ranks with the same key should have the same checksum."""
    groups: dict[int, dict[int, dict[int, None]]] = {}
    for rank, key, checksum in readings:
        groups.setdefault(key, {}).setdefault(checksum, {})[rank] = None  # one vote for each rank
    wrong: set[int] = set()
    tied: set[int] = set()
    votes, among = CLEAR_MAJORITY
    for subsets in (list(group.values()) for group in groups.values() if len(group) > 1):
        largest = max(subsets, key=len)
        if len(largest) * among >= sum(map(len, subsets)) * votes:
            wrong.update(*(subset for subset in subsets if subset is not largest))
        else:
            tied.update(*subsets)
    return Dissent(sorted(wrong), sorted(tied - wrong))


def kernel_test_budget(step_flops: float, device_type: str) -> float:
    return max(KERNEL_TEST_SHARE * step_flops, KERNEL_TEST_FLOORS[device_type])


def kernel_test_period(flops: float, budget: float) -> int:
    """The steps between runs of the large forms. It is a power of two, so that ranks coincide."""
    return 1 << math.ceil(math.log2(max(flops / budget, 1)))


def right_answer(votes: Mapping[int, Sized], known: int | None) -> int | None:
    """The checksum that a clear majority of hosts got, if any.

    The one that hosts have agreed on before counts for two, but gives way to any majority of those
    here now, which may all have a new driver.
    """
    needed, among = CLEAR_MAJORITY
    counts = {checksum: len(hosts) for checksum, hosts in votes.items()}
    best, total = max(counts, key=counts.__getitem__), sum(counts.values())
    if counts[best] * among >= total * needed and (counts[best] > 1 or known is None):
        return best
    if known is not None and (counts.get(known, 0) + 2) * among >= (total + 2) * needed:
        return known
    return None


class NormOutliers:
    """Names ranks whose gradient norm moved far more than those of their peers did.

    It owns each rank's recent level and noise, and the bar that they must pass.

    Each norm is set against the rank's own recent level, in logarithms. What the peers share of
    that change is the model's or the optimizer's doing and is taken off: the median, or of two
    peers the smaller change. The rest is measured in the group's usual noise. Odd batches give
    healthy norms a long tail that no fixed bar suits, so each alarm raises the bar for a while.
    """

    def __init__(self, world_size: int) -> None:
        self._keys: list[int | None] = [None] * world_size
        self._groups: list[np.ndarray] | None = None  # for each size of group, one a row
        self._norms = np.full(world_size, -1.0)
        self._level = np.zeros(world_size)
        self._noise = np.zeros(world_size)
        self._seen_steps = np.zeros(world_size, np.int64)
        self._quiet_until = np.zeros(world_size, np.int64)
        self._steps = 0
        self._raised = 0.0

    def add(self, rank: int, key: int, norm: float) -> None:
        if self._keys[rank] != key:
            self._keys[rank], self._groups = key, None
            self._seen_steps[rank] = 0
        self._norms[rank] = norm

    def forget(self, ranks: Iterable[int]) -> None:
        """Forgets ranks that moved to another host, or went back to an earlier step."""
        chosen = list(ranks)
        self._norms[chosen] = -1.0
        self._seen_steps[chosen] = self._quiet_until[chosen] = 0

    def end_step(self) -> list[int]:
        """The ranks worth an audit, the furthest out first."""
        self._steps += 1
        given = ~(self._norms < 0)
        with np.errstate(divide="ignore", invalid="ignore"):
            logs = np.fmin(np.log(self._norms), _LOG_LIMIT).clip(min=-_LOG_LIMIT)
        self._norms.fill(-1.0)
        usable = given & (np.abs(logs) < _LOG_LIMIT)
        known = given & (self._seen_steps > 0)
        change = np.where(known, logs - self._level, np.nan)
        shared, spread = self._against_peers(change)
        excess = np.nan_to_num(change - shared)
        bar = np.maximum(math.log(MIN_FACTOR), DEVIATIONS * self._noise)
        warm = self._seen_steps > WARM_UP_STEPS
        scores = np.abs(excess) / bar * (warm & (self._quiet_until <= self._steps))

        # What is learnt from an outlier is capped, so that it cannot hide the next one.
        learn = usable & known & np.isfinite(shared)
        cap = np.where(warm, bar, _LOG_LIMIT)
        self._level += np.where(learn, LEVEL_RATE * (shared + excess.clip(-cap, cap)), 0)
        rate = np.maximum(NOISE_RATE, 1 / np.maximum(self._seen_steps, 1))
        self._noise += np.where(learn, rate * (np.minimum(spread, cap) - self._noise), 0)
        first = usable & ~known
        self._level[first], self._noise[first] = logs[first], 0
        self._seen_steps += learn | first
        return self._name(scores)

    def _name(self, scores: np.ndarray) -> list[int]:
        ranks = np.flatnonzero(scores > 1 + self._raised)
        self._raised = max(0.0, self._raised + RAISE * (bool(len(ranks)) - 1 / RELAX_STEPS))
        ranks = ranks[np.argsort(-scores[ranks], kind="stable")[:MAX_NAMED]]
        self._quiet_until[ranks] = self._steps + QUIET_STEPS
        return ranks.tolist()

    def _against_peers(self, change: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each rank, its group's shared change and the usual gap from it. NaN with no peer."""
        if self._groups is None:
            self._groups = _by_size(self._keys)
        shared, spread = np.full((2, len(change)), np.nan)
        for members in self._groups:
            changes = np.sort(change[members])  # those that are missing go last
            counts = (changes == changes).sum(1, keepdims=True)
            low = np.take_along_axis(changes, (counts - 1) // 2, 1)
            high = np.take_along_axis(changes, counts // 2, 1)
            middle = np.where(counts < 2, np.nan, np.where(abs(low) < abs(high), low, high))
            # Cap the gaps, or one outlier would set the noise of all its peers.
            gaps = np.minimum(abs(changes - middle), math.log(MIN_FACTOR))
            shared[members] = middle
            spread[members] = np.nansum(gaps, 1, keepdims=True) / np.maximum(counts - 1, 1)
        return shared, spread


def _by_size(keys: list[int | None]) -> list[np.ndarray]:
    groups: dict[int | None, list[int]] = {}
    for rank, key in enumerate(keys):
        groups.setdefault(key, []).append(rank)
    sizes: dict[int, list[list[int]]] = {}
    for key, ranks in groups.items():
        if key is not None and len(ranks) > 1:
            sizes.setdefault(len(ranks), []).append(ranks)
    return [np.array(rows) for rows in sizes.values()]
