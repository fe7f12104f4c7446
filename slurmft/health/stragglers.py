"""Finds the host that computes more slowly than others with the same work.

Each step, a rank's time is set against the median of the other hosts that do its work, so what
slows them all cancels out. A straggler is slower in nearly every step of a window, by enough to
matter, and by far more than its own noise could explain. Pauses pass none of the three.
"""

import math
from collections import deque
from collections.abc import Iterable
from itertools import islice

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

WINDOW_STEPS, MIN_WINDOW_STEPS = 64, 32
CONSISTENCY = 7 / 8  # the share of a window's steps in which it must be the slower
OVER_THE_BAR = 7 / 16  # and the share in which it must be so by the whole threshold
STANDARD_ERRORS = 6.0
MARGIN = 0.85  # or a rank that is exactly at the threshold would be measured below it half the time
GROSS = 5.0  # this many times the threshold needs only a short window
GAP_STEPS = 2 * WINDOW_STEPS  # a host that is not named again in so many steps has recovered
BEYOND_DOUBT = 1.0  # a host that is twice as slow is confirmed at once


class Straggler(Struct, frozen=True):
    ranks: tuple[int, ...]  # the slow ones of one host
    slowdown: float  # of the slowest: 0.05 is 5% more time than its peers take
    evidence: str
    steps: int  # over which that was measured


class _Window:
    def __init__(self, steps: int, slowdown: float, world_size: int) -> None:
        self.steps = steps
        self.bar = np.float32(math.log1p(slowdown))
        self.over = np.zeros(world_size, np.int32)  # steps over the bar, so that few need a look


class Stragglers:
    """Owns each rank's recent lag behind the ranks that have the same work."""

    def __init__(
        self,
        world_size: int,
        ranks_per_host: int,
        slowdown: float = 0.05,
        window_steps: int = WINDOW_STEPS,
    ) -> None:
        if not slowdown > 0 or window_steps < MIN_WINDOW_STEPS:
            raise ValueError(f"needs slowdown > 0 and window_steps >= {MIN_WINDOW_STEPS}")
        self._ranks_per_host = ranks_per_host
        self._work: list[int | None] = [None] * world_size
        self._seconds = np.full(world_size, np.nan)
        self._peers: _Peers | None = None
        # The logarithm of each rank's time over its peers', in a ring of steps; NaN where unknown.
        self._lags = np.full((window_steps, world_size), np.nan, np.float32)
        self._steps = 0
        self._windows = (
            _Window(window_steps, MARGIN * slowdown, world_size),
            _Window(window_steps * 3 // 8, GROSS * slowdown, world_size),
        )

    def add(self, rank: int, work: int, seconds: float) -> None:
        if self._work[rank] != work:
            self._work[rank], self._peers = work, None
        self._seconds[rank] = seconds

    def end_step(self) -> list[Straggler]:
        """The slowest first. A host that stays slow is named again after each further window."""
        timed = np.isfinite(self._seconds) & (self._seconds > 0)
        if not timed.any():
            return []
        self._peers = self._peers or _Peers(self._work, self._ranks_per_host)
        lags = self._peers.lags(self._seconds, np.flatnonzero(timed))
        self._seconds.fill(np.nan)
        for window in self._windows:
            window.over += lags > window.bar
            window.over -= self._lags[(self._steps - window.steps) % len(self._lags)] > window.bar
        self._lags[self._steps % len(self._lags)] = lags
        self._steps += 1

        found = []
        for window in self._windows:
            for host in np.unique(self._slow_ranks(window) // self._ranks_per_host):
                ranks = np.arange(self._ranks_per_host) + host * self._ranks_per_host
                found.append(self._verdict(ranks, window))
                self.forget(ranks)
        return sorted(found, key=lambda straggler: -straggler.slowdown)

    def forget(self, ranks: Iterable[int]) -> None:
        """Other hardware runs these ranks from now on."""
        index = list(ranks)
        self._lags[:, index] = self._seconds[index] = np.nan
        for window in self._windows:
            window.over[index] = 0

    def _recent(self, ranks: np.ndarray, steps: int) -> np.ndarray:
        rows = np.arange(self._steps - steps, self._steps) % len(self._lags)
        return self._lags[np.ix_(rows, ranks)]

    def _slow_ranks(self, window: _Window) -> np.ndarray:
        ranks = np.flatnonzero(window.over >= OVER_THE_BAR * window.steps)
        lags = self._recent(ranks, window.steps)
        steady = (lags > 0).sum(axis=0) >= CONSISTENCY * window.steps
        ranks, lags = ranks[steady], lags[:, steady]
        if not len(ranks):
            return ranks
        # From one step to the next, so that the slowdown itself does not count as noise.
        changes = np.abs(np.diff(self._recent(ranks, len(self._lags)), axis=0))
        error = 1.15 * np.nanmedian(changes, axis=0) / math.sqrt(window.steps)
        level = _trimmed_mean(lags)
        # A burst, and some luck around it, could pass for the rest.
        lowest = np.min([np.median(part, 0) for part in np.array_split(np.nan_to_num(lags), 4)], 0)
        lasting = lowest >= window.bar / 2
        return ranks[lasting & (level >= window.bar) & (level >= STANDARD_ERRORS * error)]

    def _verdict(self, ranks: np.ndarray, window: _Window) -> Straggler:
        lags = self._recent(ranks, window.steps)
        levels = _trimmed_mean(lags)
        slow = np.flatnonzero(levels >= window.bar)
        evidence = "\n".join(
            f"rank {ranks[i]} computed for {math.expm1(levels[i]):.1%} longer than others with the "
            f"same work, and was slower in {(lags[:, i] > 0).sum()} of the last {len(lags)} steps"
            for i in slow
        )
        return Straggler(tuple(ranks[slow].tolist()), math.expm1(levels.max()), evidence, len(lags))


def _trimmed_mean(lags: np.ndarray) -> np.ndarray:
    """Of each column, without its highest and lowest eighths. A missing step counts as on time."""
    cut = len(lags) // 8
    return np.sort(np.nan_to_num(lags), axis=0)[cut:-cut].mean(axis=0)


class _Peers:
    """Owns the division of ranks into the groups that are compared with each other.

    A rank group is the ranks of one host that have the same work. If no other host has that work,
    each of them is a group. A rank's peers are the other groups with its work.
    """

    def __init__(self, work: list[int | None], ranks_per_host: int) -> None:
        numbers = {each: number for number, each in enumerate(dict.fromkeys(work))}
        kinds, ranks = np.array([numbers[each] for each in work]), np.arange(len(work))
        on_host = kinds * len(work) + ranks - ranks % ranks_per_host
        hosts = np.bincount(np.unique(on_host) // len(work))
        keys = np.where(hosts[kinds] > 1, on_host, kinds * len(work) + ranks)
        groups, self._group = np.unique(keys, return_inverse=True)
        self._kind = groups // len(work)

    def lags(self, seconds: np.ndarray, timed: np.ndarray) -> np.ndarray:
        logs, group, count = np.log(seconds[timed]), self._group[timed], len(self._kind)
        sizes = np.bincount(group, minlength=count)
        present = np.flatnonzero(sizes)
        means = np.bincount(group, logs, count)[present] / sizes[present]
        usual = np.full(count, np.nan)
        usual[present] = _median_of_others(means, self._kind[present])
        lags = np.full(len(seconds), np.nan, np.float32)
        lags[timed] = logs - usual[group]
        return lags


def _median_of_others(values: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """For each value, the median of the rest of its kind, or NaN. `kinds` is in order."""
    order = np.argsort(kinds * (np.ptp(values) + 1) + values)
    ordered, sizes = values[order], np.bincount(kinds)
    first, others = (np.cumsum(sizes) - sizes)[kinds], sizes[kinds] - 1
    own = np.arange(len(values))
    low, high = (
        ordered.take(middle + (middle >= own), mode="clip")
        for middle in (first + (others - 1) // 2, first + others // 2)
    )
    medians = np.empty_like(values)
    medians[order] = np.where(others > 0, (low + high) / 2, np.nan)
    return medians


class _Slowdown(Struct):
    named_at: int = 0
    seconds: float = 0.0
    unreported_steps: int = 0


class SustainedSlowdowns:
    """Owns how long each straggler has been slow, and confirms it once that is long enough.

    With short steps the detector's window is over in seconds, and sound hardware is slow for that
    long whenever its clock dips or a neighbour is busy.
    """

    def __init__(self, min_seconds: float) -> None:
        self._min_seconds = min_seconds
        self._steps = 0
        self._durations: deque[float] = deque(maxlen=WINDOW_STEPS)  # the newest first
        self._slowdowns: dict[str, _Slowdown] = {}

    def on_step(self, seconds: float) -> None:
        self._steps += 1
        self._durations.appendleft(seconds)

    def confirm(self, host: str, straggler: Straggler) -> Straggler | None:
        """Returns the straggler once it is confirmed, with the steps that were held back."""
        slow = self._slowdowns.get(host)
        if slow is None or self._steps - slow.named_at > GAP_STEPS:
            self._slowdowns[host] = slow = _Slowdown(self._steps - straggler.steps)
        steps = min(straggler.steps, self._steps - slow.named_at)
        slow.named_at = self._steps
        slow.seconds += sum(islice(self._durations, steps))
        slow.unreported_steps += steps
        if slow.seconds < self._min_seconds and straggler.slowdown < BEYOND_DOUBT:
            return None
        steps, slow.unreported_steps = slow.unreported_steps, 0
        return replace(straggler, steps=steps)
