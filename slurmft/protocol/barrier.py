"""Waiting until every member has reported a step. Agents tally ranks, the controller hosts."""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

M = TypeVar("M", bound=Hashable)
V = TypeVar("V")


class Barrier(Generic[M, V]):
    def __init__(self, members: Iterable[M]) -> None:
        self.members = frozenset(members)
        self._pending: dict[int, dict[M, V]] = {}

    def add(self, member: M, value: V, step: int = 0, everyone: bool = False) -> dict[M, V] | None:
        """Returns each member's value when this report is the step's last, or speaks for all."""
        if member not in self.members:
            return None
        if everyone:
            return {member: value}
        values = self._pending.setdefault(step, {})
        values[member] = value
        return self._pending.pop(step) if len(values) == len(self.members) else None


class SnapshotBarrier(Generic[M]):
    """A step is complete once all members took it, and void once one of them never will.

    Knowing that a step is void matters: until then its slots cannot be reused.
    """

    def __init__(self, members: Iterable[M], floor: int) -> None:
        self._count = len(frozenset(members))
        self._pending: dict[int, set[M]] = {}
        self._highest = floor
        self.floor = floor  # the newest complete step
        self.void: set[int] = set()  # only those above the floor

    def add(
        self, member: M, step: int, taken: bool, everyone: bool = False
    ) -> tuple[bool, list[int]]:
        """Returns whether `step` is now complete, and the steps that are now void."""
        if step <= self.floor or step in self.void:
            return False, []
        # Members report in order, so one that has gone past a step without it has skipped it.
        if not taken or (step <= self._highest and step not in self._pending):
            return False, self._make_void([step])
        self._highest = max(self._highest, step)
        self._pending.setdefault(step, set()).add(member)
        voided = self._make_void(
            [s for s, holders in self._pending.items() if s < step and member not in holders]
        )
        if len(self._pending[step]) < self._count and not everyone:
            return False, voided
        del self._pending[step]
        self.floor = step
        self.void = {s for s in self.void if s > step}
        return True, voided

    def _make_void(self, steps: list[int]) -> list[int]:
        for step in steps:
            self._pending.pop(step, None)
        self.void.update(steps)
        return steps
