"""Brings a step's numbers from the GPU to the host, without making the training thread wait."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat

import torch
from torch import Tensor

Number = float | Tensor
"""A tensor here has one element, and nothing changes it later."""


def is_on_gpu(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cuda


def number(value: SupportsFloat) -> Number:
    """The value as it is now, though the caller may go on to change it in place."""
    if not isinstance(value, Tensor):
        return float(value)
    value = value.detach()
    return value.to(torch.float64, copy=True).reshape(()) if is_on_gpu(value) else float(value)


class Readback:
    """Owns tables of numbers, and one copy in flight from each GPU that has some of them."""

    def __init__(self, *tables: Mapping[str, Number]) -> None:
        self._tables: list[dict[str, Any]] = list(map(dict, tables))
        places: dict[torch.device, list[tuple[dict[str, Any], str]]] = defaultdict(list)
        for table in self._tables:
            for name, value in table.items():
                if is_on_gpu(value):
                    places[value.device].append((table, name))
                else:
                    table[name] = float(value)
        self._copies = [
            (
                own,
                start_copy(torch.stack([table[name].double().reshape(()) for table, name in own])),
            )
            for own in places.values()
        ]

    @property
    def is_in_flight(self) -> bool:
        return bool(self._copies)

    def wait(self) -> list[dict[str, float]]:
        """The tables, once the GPUs have got that far. Any one thread may call it."""
        while self._copies:
            places, wait = self._copies.pop()
            for (table, name), value in zip(places, wait(), strict=True):
                table[name] = value
        return self._tables


def start_copy(values: Tensor) -> Callable[[], list[float]]:
    """Returns what waits for the copy, which follows the work now on the current stream."""
    device = values.device
    copy, copied = values.to("cpu", non_blocking=True), torch.cuda.Event(blocking=True)
    copied.record(torch.cuda.current_stream(device))

    def wait() -> list[float]:
        with torch.cuda.device(device):  # A new thread starts on GPU 0, and would make a context.
            copied.synchronize()
        return copy.tolist()

    return wait
