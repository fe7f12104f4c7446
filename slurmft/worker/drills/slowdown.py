"""The fire drill for stragglers. It lengthens the passes of a model's blocks."""

from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from slurmft.torch_private import optional
from slurmft.worker.blocks import Undo, blocks_in, models_in, surround
from slurmft.worker.guards.clocks import CpuClock, GpuClock, clock_for

BACKWARD_COST = 2.0  # in forward passes


def slow_down(state: Mapping[str, Any], factor: float) -> Undo:
    """The `slow` fire drill: each block keeps its CPU or GPU busy for `factor` times as long.

    A forward pass is measured, and the backward pass is taken to cost twice as much. Call this
    after making any ComputeTimer, or the delay would fall outside the timed spans.
    """
    blocks = blocks_in(list(dict.fromkeys(models_in(state))))
    clock = clock_for(blocks)
    clock.burn(0)  # If torch cannot do this, it fails here and not in a pass.
    hooks = ExitStack()
    for block in blocks:
        delay = _Delay(clock, factor - 1)
        hooks.callback(surround(block, delay.begin, delay.end))
    return hooks.close


class _Delay:
    """Owns one block's delay. On a GPU it follows an earlier pass, as this one is not over."""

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
