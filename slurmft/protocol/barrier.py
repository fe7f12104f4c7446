"""Waits until every member has reported: an agent's ranks, or the controller's hosts.

A report that is already merged over several members arrives under one of their names, with their
`count`. Such groups never overlap.
"""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

M = TypeVar("M", bound=Hashable)
V = TypeVar("V")


class Barrier(Generic[M, V]):
    """Owns the values of each step that some members have reported, but not yet all."""

    def __init__(self, members: Iterable[M]) -> None:
        self.members = frozenset(members)
        self._pending: dict[int, tuple[dict[M, V], int]] = {}

    def add(self, member: M, value: V, step: int = 0, count: int = 1) -> dict[M, V] | None:
        """Returns the step's values, by sender, once every member is accounted for."""
        if member not in self.members:
            return None
        values, arrived = self._pending.pop(step, ({}, 0))
        arrived += 0 if member in values else count
        values[member] = value
        if arrived >= len(self.members):
            return values
        self._pending[step] = values, arrived
        return None


class SnapshotBarrier(Generic[M]):
    """Owns which steps' snapshots are complete (all members took it) or void (one never will).

    A snapshot's slots cannot be reused until it is known to be void or is superseded.
    """

    def __init__(self, members: Iterable[M], floor: int) -> None:
        self._count = len(frozenset(members))
        self._holders: dict[int, tuple[set[M], int]] = {}  # and how many members they stand for
        self._highest = floor
        self.floor = floor  # the newest complete step
        self.void: set[int] = set()  # only those above the floor

    def add(self, member: M, step: int, taken: bool, count: int = 1) -> tuple[bool, list[int]]:
        """Returns whether `step` is now complete, and the steps that are now void."""
        if step <= self.floor or step in self.void:
            return False, []
        # Members report in order, so one that has gone past a step without it has skipped it.
        if not taken or (step <= self._highest and step not in self._holders):
            return False, self._make_void([step])
        self._highest = max(self._highest, step)
        holders, arrived = self._holders.pop(step, (set(), 0))
        arrived += 0 if member in holders else count
        holders.add(member)
        passed = [s for s, (some, _) in self._holders.items() if s < step and member not in some]
        voided = self._make_void(passed)
        if arrived < self._count:
            self._holders[step] = holders, arrived
            return False, voided
        self.floor = step
        self.void = {s for s in self.void if s > step}
        return True, voided

    def _make_void(self, steps: list[int]) -> list[int]:
        for step in steps:
            self._holders.pop(step, None)
        self.void.update(steps)
        return steps
