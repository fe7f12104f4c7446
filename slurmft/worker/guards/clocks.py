"""Clocks for the time that a CPU or a GPU spends. They are read without waiting for the device."""

import time
from typing import Any

import torch
from torch import nn

from slurmft.torch_private import optional

SPIN_CYCLES = 10_000_000


class CpuClock:
    """This thread's CPU time, which stands still while it waits or another process has its core."""

    def mark(self) -> Any:
        return time.thread_time()

    def reached(self, mark: Any) -> bool:
        return True

    def seconds(self, begin: Any, end: Any) -> float:
        return end - begin

    def burn(self, seconds: float) -> None:
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            pass


class GpuClock:
    """Time between CUDA events on the current stream. It owns the calibration of `burn`."""

    def __init__(self) -> None:
        self._cycles_per_second = 0.0

    def mark(self) -> Any:
        if torch.cuda.is_current_stream_capturing():  # An event in a CUDA graph cannot be read.
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def reached(self, mark: Any) -> bool:
        return mark.query()

    def seconds(self, begin: Any, end: Any) -> float:
        return begin.elapsed_time(end) / 1000

    def burn(self, seconds: float) -> None:
        if not self._cycles_per_second:
            optional.spin_gpu(1)  # loads the kernel
            begin = self.mark()
            optional.spin_gpu(SPIN_CYCLES)
            end = self.mark()
            end.synchronize()
            self._cycles_per_second = SPIN_CYCLES / self.seconds(begin, end)
        optional.spin_gpu(int(seconds * self._cycles_per_second))


def clock_for(blocks: list[nn.Module]) -> CpuClock | GpuClock:
    # With FSDP's offloading the weights rest on the CPU, but their mesh is still the GPUs'.
    weights = (weight for block in blocks for weight in block.parameters())
    on_gpu = any(
        weight.is_cuda
        or (hasattr(weight, "device_mesh") and weight.device_mesh.device_type == "cuda")
        for weight in weights
    )
    return GpuClock() if on_gpu else CpuClock()
