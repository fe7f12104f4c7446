"""The fire drill for stragglers. Nothing that detects them can see this module."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from slurmft.torch_private import optional
from slurmft.worker.blocks import Undo, blocks_in, models_in, surround
from slurmft.worker.guards.clocks import CpuClock, GpuClock, clock_for

BACKWARD_COST = 2.0  # in forward passes


def slow_down(state: Mapping[str, Any], factor: float) -> Undo:
    """The `slow` fire drill: each block keeps its CPU or GPU busy for `factor` times as long.

    A forward pass is measured, and the backward pass is taken to cost twice as much. Call this
    after making any ComputeTimer, or the delay would fall outside of what that times.
    """
    blocks = blocks_in(list(dict.fromkeys(models_in(state))))
    clock = clock_for(blocks)
    clock.burn(0)  # If torch cannot do this, it fails here and not in a pass.
    drags = [_Drag(clock, factor - 1) for _ in blocks]
    undos = [surround(b, drag.begin, drag.end) for b, drag in zip(blocks, drags, strict=True)]

    def undo() -> None:
        while undos:
            undos.pop()()

    return undo


class _Drag:
    """Lengthens one block's passes. A GPU's pass is not over yet, so an earlier one stands in."""

    def __init__(self, clock: CpuClock | GpuClock, extra: float) -> None:
        self._clock, self._extra = clock, extra
        self._leaves = optional.tree_leaves
        self._began: Any = None
        self._passes: deque[tuple[Any, Any]] = deque()
        self._delay_seconds = 0.0

    def begin(self) -> None:
        self._began = self._clock.mark()

    def end(self, output: Any) -> None:
        if self._began is None:
            return
        clock = self._clock
        self._passes.append((self._began, clock.mark()))
        while self._passes and clock.reached(self._passes[0][1]):
            self._delay_seconds = self._extra * clock.seconds(*self._passes.popleft())
        delay = self._delay_seconds
        clock.burn(delay)
        for tensor in self._leaves(output):
            if torch.is_tensor(tensor) and tensor.grad_fn:
                tensor.grad_fn.register_prehook(lambda _: clock.burn(BACKWARD_COST * delay))
                break
