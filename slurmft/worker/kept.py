"""Puts the objects that outlive an aborted step back as a new process would have them.

A restore overwrites all that a snapshot holds. This deals with the rest: gradients, modes, FSDP's
gathered weights and passes in flight, and references to the process groups that are gone.
"""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from slurmft.errors import Error
from slurmft.torch_private import optional
from slurmft.worker.blocks import models_in, tensors_in, values_in

_MAKE_ANEW = (
    "the state has {} whose process groups were aborted, so this rank will be forked: {} in each "
    "call of the function that is marked slurmft.in_place"
)


class Kept:
    """Owns what each object was like when it first entered a Worker. It keeps none alive."""

    def __init__(self) -> None:
        self._settings = WeakIdKeyDictionary()  # each object's attributes, by name
        self._gradients = WeakIdKeyDictionary()  # each leaf's own buffer, if the script gave one
        self._detached: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._meshes: weakref.WeakValueDictionary[int, DeviceMesh] = weakref.WeakValueDictionary()

    def enter(self, state: Mapping[str, Any]) -> None:
        """Notes the objects that are new, and gives the others this generation's groups."""
        modules = [part for model in models_in(state) for part in model.modules()]
        leaves = _leaves(state, modules)
        meshes = {id(t.device_mesh): t.device_mesh for t in leaves if isinstance(t, DTensor)}
        if not self._detached.isdisjoint(modules):
            raise Error(_MAKE_ANEW.format("a DistributedDataParallel wrapper", "wrap the model"))
        try:
            for key in meshes.keys() & self._meshes.keys():
                meshes[key].get_all_groups()
        except RuntimeError:
            raise Error(_MAKE_ANEW.format("a mesh", "call init_device_mesh")) from None
        # DTensor's caches may keep the mesh of a model that has been built anew.
        self._meshes.update(meshes)
        settings = [(module, ("training",)) for module in modules] + optional.fsdp_settings()
        for owner, names in settings:
            if owner not in self._settings:
                self._settings[owner] = {name: getattr(owner, name) for name in names}
        for leaf in leaves:
            if leaf not in self._gradients:
                self._gradients[leaf] = None if leaf.grad is None else weakref.ref(leaf.grad)
        optional.rebind_groups(list(self._meshes.values()))

    @torch.no_grad()
    def reset(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # This raises a sticky error.
        optional.reset_fsdp()
        for owner, settings in list(self._settings.items()):
            for name, value in settings.items():
                setattr(owner, name, value)
            if isinstance(owner, DistributedDataParallel):
                optional.detach_ddp(owner)
                del self._settings[owner]
                self._detached.add(owner)
        for leaf, reference in list(self._gradients.items()):
            buffer = reference() if reference else None
            leaf.grad = None if buffer is None else buffer.zero_()


def _leaves(state: Mapping[str, Any], modules: list[nn.Module]) -> list[Tensor]:
    found = tensors_in(state) + [p for module in modules for p in module.parameters(recurse=False)]
    for value in values_in(state):
        if isinstance(value, torch.optim.Optimizer):
            found += [parameter for group in value.param_groups for parameter in group["params"]]
    return [tensor for tensor in found if tensor.is_leaf]
