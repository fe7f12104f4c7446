"""Sees when a step ends with gradients that still await their optimizer.

A snapshot holds no gradients, so a run cannot resume exactly from such a step.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from slurmft.torch_private import optional, required
from slurmft.worker.blocks import models_in, values_in

# After so many steps with no update, the script must be applying its gradients in some other way.
MAX_STEPS = 1024


class Accumulation:
    """Owns what has been seen of the gradients since an optimizer last stepped."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self.restart(updated=False)

    def restart(self, updated: bool) -> None:
        self._updated, self._steps = updated, 0
        self._seen: list[tuple[int, int]] = []

    def ends_midway(self) -> bool:
        """Call this once at the end of each step."""
        if self._updated:
            self._updated = False
            return False
        self._steps += 1
        optimizers = [v for v in values_in(self._state) if isinstance(v, torch.optim.Optimizer)]
        if not optimizers or self._steps > MAX_STEPS:
            return False
        gradients = (p.grad for o in optimizers for g in o.param_groups for p in g["params"])
        before = self._seen
        self._seen = [(id(each), required.version(each)) for each in gradients if each is not None]
        # Gradients that stand still are left over from an update, or belong to a CUDA graph.
        return (bool(self._seen) and self._seen != before) or self._fsdp_holds_gradients()

    def _fsdp_holds_gradients(self) -> bool:
        with suppress(*optional.ERRORS):
            modules = (module for model in models_in(self._state) for module in model.modules())
            return any(group.defers_reduction() for group in optional.fsdp_groups(modules))
        return False
