"""Remembers which memory a script has clamped through `data`, where torch counts no change.

The first weight to pass its bound is put back by a unit or two of its last place, above all in
bf16. No sum can tell that from a flipped bit.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from slurmft.torch_private import optional
from slurmft.worker.guards.replicas import is_plain, local


class Clamps:
    """Owns a kernel in front of each clamp, like those of `tap.py`, for the process's life."""

    def __init__(self) -> None:
        self._storages = weakref.WeakSet[torch.UntypedStorage]()
        self._beneath = optional.dispatch_keys_after(optional.DispatchKey.BackendSelect)
        self._without_overrides = optional.DisableTorchFunction
        self._library = torch.library.Library("aten", "IMPL")
        for packet in (torch.ops.aten.clamp_, torch.ops.aten.clamp):
            for overload in (packet.default, packet.Tensor):
                kernel = torch.compiler.disable(functools.partial(self._note, overload.redispatch))
                self._library.impl(overload, kernel, "BackendSelect", with_keyset=True)

    def __contains__(self, tensor: Tensor) -> bool:
        return local(tensor).untyped_storage() in self._storages

    def _note(self, redispatch: Any, keys: Any, tensor: Tensor, *bounds: Any) -> Any:
        with self._without_overrides():
            if is_plain(tensor) and not tensor.requires_grad:
                self._storages.add(tensor.untyped_storage())
            return redispatch(keys & self._beneath, tensor, *bounds)


clamps = functools.cache(Clamps)
