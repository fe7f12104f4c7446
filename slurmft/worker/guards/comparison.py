"""Checksums, in one step, of the parameters that must be the same on several ranks.

Shards are compared between replicas, and gathered copies only within the group that gathered them.
Comparing gathered copies between replicas would blame a whole group for one rank's bad shard.
"""

from collections.abc import Iterable
from functools import partial

from torch import Tensor

from slurmft.worker.guards.checksum import checksum, digest, fetch
from slurmft.worker.guards.replicas import Ranks, Replicated, Sharded, is_plain, local
from slurmft.worker.guards.switch import Switch


class Comparison:
    """Owns one step's checksums, and the hooks that take them as FSDP gathers."""

    def __init__(
        self, sharded: list[Sharded], replicated: list[Replicated], switch: Switch
    ) -> None:
        self._sharded, self._replicated, self._switch = sharded, replicated, switch
        self._parts: dict[tuple[str, Ranks], dict[int, list[tuple[int, Tensor]]]] = {}
        self._undo = [
            part.group.after_gather(partial(self._after_gather, index))
            for index, part in enumerate(sharded)
            if len(part.gatherers) > 1
        ]

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()

    def finish(self) -> list[tuple[int, int]]:
        """One (key, checksum) for each set of ranks. The key also identifies what was summed, so
        ranks that saw different parameters are never compared."""
        self.close()
        for index, part in enumerate(self._sharded):
            shards = part.group.shards()
            self._add("shards", part.replicas, index, (s for s in shards if s.requires_grad))
        for index, whole in enumerate(self._replicated):
            self._add("replicas", whole.replicas, index, whole.parameters)
        readings = []
        for label, parts in self._parts.items():
            entries = [(index, *entry) for index in sorted(parts) for entry in parts[index]]
            if entries:
                key = digest(label, [(index, nbytes) for index, nbytes, _ in entries])
                readings.append((key, digest(fetch([value for *_, value in entries]))))
        return readings

    def _after_gather(self, index: int) -> None:
        part = self._sharded[index]
        with self._switch:
            if (copies := part.group.gathered()) is not None:
                self._add("gathered", part.gatherers, index, copies)

    def _add(self, what: str, ranks: Ranks, index: int, tensors: Iterable[Tensor]) -> None:
        if len(ranks) < 2:
            return
        parts = self._parts.setdefault((what, ranks), {})
        if index not in parts:  # Only a step's first gather is checked.
            parts[index] = [(t.nbytes, checksum(t)) for t in map(local, tensors) if is_plain(t)]
