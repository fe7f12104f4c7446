"""Measures a rank's own compute time, without the time that it waits for others.

Every rank's step takes as long as the slowest's, so step times name nobody. Instead this times the
forward passes of a few of the model's repeated blocks, from after FSDP has waited for their
weights. Collectives inside a block, as tensor parallelism has, do count on a GPU: there a slow rank
shows as a slow group, which is one reason why verdicts are on hosts.
"""

import zlib
from collections import deque
from collections.abc import Mapping
from typing import Any

from torch import nn

from slurmft.worker.blocks import blocks_in, models_in, surround
from slurmft.worker.guards.clocks import clock_for
from slurmft.worker.guards.switch import Switch

TIMED_BLOCKS = 4
MAX_PASSES = 32  # timed in one step, however many microbatches it has


class ComputeTimer:
    """Owns the hooks around the timed blocks, and the marks that have not been read yet.

    Ranks with equal `work` do the same computation, so their times can be compared.
    A block that is called from inside compiled code cannot be timed, and is left alone.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        models = list(dict.fromkeys(models_in(state)))
        blocks = blocks_in(models)
        self.work = _fingerprint(models)
        self._clock = clock_for(blocks)
        self._began: Any = None
        self._passes: list[tuple[Any, Any]] = []
        self._steps: deque[list[tuple[Any, Any]]] = deque(maxlen=4)
        spread = blocks[:: max(1, len(blocks) // TIMED_BLOCKS)][:TIMED_BLOCKS]
        self._undo = []
        with Switch("straggler detection"):
            self._undo = [surround(block, self._begin, self._end) for block in spread]

    def take(self) -> float | None:
        """Seconds in the timed passes since the last call, or None if there were none.

        While the GPU is still at work on them, this gives the newest step that it has finished.
        """
        if self._passes:
            self._steps.append(self._passes)
            self._passes = []
        passes = None
        while self._steps and all(self._clock.reached(end) for _, end in self._steps[0]):
            passes = self._steps.popleft()
        return sum(self._clock.seconds(*ends) for ends in passes) if passes else None

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _begin(self) -> None:
        self._began = self._clock.mark() if len(self._passes) < MAX_PASSES else None

    def _end(self, output: Any) -> None:
        if self._began is not None:
            self._passes.append((self._began, self._clock.mark()))
            self._began = None


def _fingerprint(models: list[nn.Module]) -> int:
    """Hashes the parameters' names, which tell pipeline stages apart, and their global shapes."""
    weights = [(name, *w.shape) for model in models for name, w in model.named_parameters()]
    return zlib.crc32(repr(weights).encode())
