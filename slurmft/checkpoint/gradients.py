"""Gradients that still await their optimizer, as they do amid an accumulation.

Those that an update has used already, or that have been zeroed since, are no part of the state.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from slurmft.checkpoint import tensors
from slurmft.torch_private import required

MARK = "/%gradients/"  # It is in their keys, and no name is escaped to "%g".

_used = WeakIdKeyDictionary()  # By optimizer, its first gradient and its version at the last step.


def key_of(key: str, number: int) -> str:
    return f"{key}{MARK}[{number}]"


@functools.cache
def watch() -> None:
    def note(optimizer: Optimizer, *_: object) -> None:
        for _number, gradient in _gradients(optimizer):
            _used[optimizer] = weakref.ref(gradient), required.version(gradient)
            break

    register_optimizer_step_post_hook(torch.compiler.disable(note))


def pending(optimizer: Optimizer) -> list[tuple[int, Tensor]]:
    """Each with its parameter's number. Only the first and the last are looked at, for speed."""
    if not (found := list(_gradients(optimizer))):
        return []
    first, last = found[0][1], found[-1][1]
    # A wrapper's `step` may leave the hooks to the optimizer in it, which has the same gradients.
    if any(
        used() is first and version == required.version(first) for used, version in _used.values()
    ):
        return []
    return found if tensors.undistributed(first).any() or tensors.undistributed(last).any() else []


def _gradients(optimizer: Optimizer) -> Iterator[tuple[int, Tensor]]:
    """Only those that are laid out as their parameters are, since a restore makes them so."""
    parameters: Any = (p for group in optimizer.param_groups for p in group["params"])
    for number, parameter in enumerate(parameters):
        gradient = parameter.grad
        is_dense = gradient is not None and gradient.layout is torch.strided
        if is_dense and _placements(gradient) == _placements(parameter):
            yield number, gradient


def _placements(tensor: Tensor) -> object:
    return getattr(tensor, "placements", None)
