"""One way of an agent's connection. It keeps its order, but may be slow, or cut off."""

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from slurmft.simulation.clock import Clock

T = TypeVar("T")


class Pipe(Generic[T]):
    def __init__(
        self, clock: Clock, open_at: Callable[[], float], deliver: Callable[[T], None]
    ) -> None:
        """Nothing is delivered before `open_at()`, and nothing is lost unless it is cleared."""
        self._clock = clock
        self._open_at = open_at
        self._deliver = deliver
        self._queue: deque[T] = deque()

    def put(self, item: T, delay_seconds: float) -> None:
        self._queue.append(item)
        self._clock.after(delay_seconds, self._pump, self._queue)

    def clear(self) -> None:
        self._queue = deque()

    def _pump(self, queue: deque[T]) -> None:
        if queue is not self._queue:
            return
        if (open_at := self._open_at()) > self._clock.now:
            self._clock.at(open_at, self._pump, queue)
        else:
            self._deliver(queue.popleft())
