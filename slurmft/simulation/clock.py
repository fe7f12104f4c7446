"""Virtual time."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any

EPOCH = 1_735_689_600.0  # 1 January 2025, UTC: fixed, so that a seed always gives the same run


class Clock:
    def __init__(self) -> None:
        self.now = EPOCH
        self._queue: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = itertools.count()

    def at(self, when: float, call: Callable[..., object], *arguments: Any) -> None:
        """Calls that are due together are made in the order that they were asked for."""
        heapq.heappush(self._queue, (max(when, self.now), next(self._order), call, arguments))

    def after(self, seconds: float, call: Callable[..., object], *arguments: Any) -> None:
        self.at(self.now + seconds, call, *arguments)

    def advance(self) -> bool:
        """Makes the next call. False if there is none."""
        if not self._queue:
            return False
        self.now, _, call, arguments = heapq.heappop(self._queue)
        call(*arguments)
        return True
