"""Where a run departs from its plain schedule: batches that it skips, and steps at a lower rate.

With the step, this is all the data state there is.
"""

from collections.abc import Iterable
from typing import Self

from msgspec import Struct

Span = tuple[int, int]  # the first, and how many


class ScheduleOverrides(Struct, frozen=True):
    skips: tuple[Span, ...] = ()  # of batches; in order, and apart
    cooldowns: tuple[tuple[int, int, float], ...] = ()  # first step, steps, and the rate's factor

    def batch_of(self, step: int) -> int:
        batch = step - 1
        for first, count in self.skips:
            if first > batch:
                break
            batch += count
        return batch

    def batches_of(self, first_step: int, last_step: int) -> Span:
        first = self.batch_of(first_step)
        return first, self.batch_of(last_step) - first + 1

    def lr_factor(self, step: int) -> float:
        factors = (factor for first, steps, factor in self.cooldowns if 0 <= step - first < steps)
        return min(factors, default=1.0)

    def skipping(self, spans: Iterable[Span]) -> Self:
        merged: list[Span] = []
        for first, count in sorted([*self.skips, *spans]):
            if merged and first <= sum(merged[-1]):
                start = merged[-1][0]
                merged[-1] = (start, max(sum(merged[-1]), first + count) - start)
            elif count:
                merged.append((first, count))
        return type(self)(tuple(merged), self.cooldowns)

    def cooling(self, first_step: int, steps: int, factor: float) -> Self:
        return type(self)(self.skips, (*self.cooldowns, (first_step, steps, factor)))
