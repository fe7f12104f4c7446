"""Virtual time, and connections that take some."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

EPOCH = 1_735_689_600.0  # 1 January 2025, UTC: fixed, so that a seed always gives the same run
T = TypeVar("T")


class Clock:
    """Owns the time, and the calls that are due later."""

    def __init__(self) -> None:
        self.now = EPOCH
        self._queue: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = itertools.count()

    def at(self, when: float, call: Callable[..., object], *arguments: Any) -> None:
        """Calls that are due together are made in the order that they were asked for."""
        heapq.heappush(self._queue, (max(when, self.now), next(self._order), call, arguments))

    def after(self, seconds: float, call: Callable[..., object], *arguments: Any) -> None:
        heapq.heappush(self._queue, (self.now + seconds, next(self._order), call, arguments))

    def advance(self) -> bool:
        """Makes the next call. False if there is none."""
        if not self._queue:
            return False
        self.now, _, call, arguments = heapq.heappop(self._queue)
        call(*arguments)
        return True


class Pipe(Generic[T]):
    """One direction of a connection. Owns the messages in flight, which keep their order."""

    def __init__(
        self, clock: Clock, open_at: Callable[[], float], deliver: Callable[[T], None]
    ) -> None:
        """Nothing is delivered before `open_at()`, and nothing is lost unless it is cleared."""
        self._clock = clock
        self._open_at = open_at
        self._deliver = deliver
        self.queue: deque[T] = deque()

    def put(self, item: T, delay_seconds: float) -> None:
        self.queue.append(item)
        self._clock.after(delay_seconds, self._pump, self.queue)

    def clear(self) -> None:
        self.queue = deque()

    def _pump(self, queue: deque[T]) -> None:
        if queue is not self.queue:
            return
        if (open_at := self._open_at()) > self._clock.now:
            self._clock.at(open_at, self._pump, queue)
        else:
            self._deliver(queue.popleft())
