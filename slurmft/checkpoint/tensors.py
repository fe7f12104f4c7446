"""What the engine needs to know of a tensor: where its bytes are, and which box they hold."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from slurmft.checkpoint.boxes import Box
from slurmft.errors import InputError
from slurmft.torch_private import required

ORDINARY = frozenset({Tensor, nn.Parameter})


def dtensor_type() -> type | None:
    # The import takes most of a second, and no DTensor exists until the script has made it.
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_distributed(tensor: Any) -> bool:
    return isinstance(tensor, dtensor_type() or ())


def local(tensor: Any, key: str) -> Tensor:
    """The ordinary tensor that holds this rank's elements."""
    if is_distributed(tensor):
        return local(required.local_tensor(tensor), key)
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        if hasattr(tensor, "trigger_wait"):  # The result of a collective.
            return local(tensor.trigger_wait(), key)
        names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else []
        inner = getattr(tensor, names[0]) if len(names) == 1 else None
        if inner is None or (inner.shape, inner.dtype) != (tensor.shape, tensor.dtype):
            raise _refusal(key, f"is a {type(tensor).__name__}", "keep its inner tensors instead")
        return local(inner, key)
    if tensor.is_meta or nn.parameter.is_lazy(tensor):
        raise _refusal(key, "has no memory yet", "materialize it first")
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise _refusal(key, "is sparse, quantized or nested", "keep dense tensors instead")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise _refusal(key, f"is on {tensor.device}", "only the CPU and CUDA are supported")
    if tensor.numel() and not tensor.data_ptr():
        raise _refusal(key, "has had its storage freed", "materialize it first")
    return tensor


def is_dense(tensor: Tensor) -> bool:
    """Whether the bytes at its address are its elements in row-major order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def as_bytes(dense: Tensor) -> Tensor:
    """The same memory, with a last dimension for the bytes of an item."""
    flat = dense.detach().as_strided((dense.numel(),), (1,))
    return flat.view(torch.uint8).view(*dense.shape, dense.itemsize)


def stream(device: int) -> int:
    return 0 if device < 0 else torch.cuda.current_stream(device).cuda_stream


def box(tensor: Any, key: str) -> Box | None:
    """The part of the global tensor that is on this rank. None outside a DTensor's mesh."""
    if not is_distributed(tensor):
        return Box.whole(tensor.shape)
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    # For each tensor dimension, the mesh dimensions that cut it, outermost first. They cut from
    # left to right, except that a strided one (FSDP2's, over tensor parallelism) comes after
    # those to its right that make `split_factor` parts.
    cuts: list[list[int]] = [[] for _ in tensor.shape]
    for axis, placement in reversed(list(enumerate(tensor.placements))):
        if placement.is_replicate():
            continue
        if placement.is_partial():
            raise _refusal(key, "has a Partial placement", "redistribute it first")
        order, parts, place = cuts[placement.dim], 1, 0
        split_factor = getattr(placement, required.SPLIT_FACTOR, 1)
        while parts < split_factor and place < len(order):
            parts *= mesh.size(order[place])
            place += 1
        if parts != split_factor and mesh.size(axis) > 1:
            raise _refusal(key, "is sharded in stripes", "redistribute it to Shard placements")
        order.insert(place, axis)
    found = Box.whole(tensor.shape)
    for dim, order in enumerate(cuts):
        for axis in order:
            size = found.shape[dim]
            each = -(-size // mesh.size(axis))
            start = min(size, each * coordinate[axis])
            found = found.narrow(dim, start, min(each, size - start))
    held = required.local_tensor(tensor)
    if found.shape != held.shape and (found.volume or held.numel()):
        problem = (
            f"has local shape {list(held.shape)} where its placements give {list(found.shape)}"
        )
        raise _refusal(key, problem, "shard it as torch.chunk would")
    return found


def _refusal(key: str, problem: str, remedy: str) -> InputError:
    return InputError(f"cannot save or restore {key}, which {problem}: {remedy}")
