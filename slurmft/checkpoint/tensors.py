"""What the engine needs to know of a tensor: where its bytes are, and which box they hold."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from slurmft.checkpoint import _copy
from slurmft.checkpoint.boxes import Box
from slurmft.errors import InputError
from slurmft.torch_private import required

ORDINARY = frozenset({Tensor, nn.Parameter})
SMALL_BYTES = 1 << 20


class Piece(Tensor):
    """Stands for a whole tensor, of which this rank has one box. It has no memory of its own."""

    __torch_function__ = nn.Parameter.__torch_function__  # That is, none.
    local: Tensor
    box: Box

    @staticmethod
    def of(local: Tensor, shape: Sequence[int], box: Box) -> "Piece":
        piece = torch.empty(shape, dtype=local.dtype, device="meta").as_subclass(Piece)
        piece.local, piece.box = local, box
        return piece


def dtensor_type() -> type | None:
    # The import takes most of a second, and no DTensor exists until the script has made it.
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_distributed(tensor: Any) -> bool:
    return type(tensor) not in ORDINARY and isinstance(tensor, dtensor_type() or ())


def local(tensor: Any, key: str) -> Tensor:
    """The ordinary tensor that holds this rank's elements."""
    if is_distributed(tensor):
        return local(required.local_tensor(tensor), key)
    if type(tensor) is Piece:
        return local(tensor.local, key)
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        if hasattr(tensor, "trigger_wait"):  # The result of a collective.
            return local(tensor.trigger_wait(), key)
        if not hasattr(tensor, "__tensor_flatten__") or inner(tensor):
            raise _refusal(key, f"is a {type(tensor).__name__}", "keep its inner tensors instead")
        return local(getattr(tensor, tensor.__tensor_flatten__()[0][0]), key)
    if tensor.is_meta or nn.parameter.is_lazy(tensor):
        raise _refusal(key, "has no memory yet", "materialize it first")
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise _refusal(key, "is sparse, quantized or nested", "keep dense tensors instead")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise _refusal(key, f"is on {tensor.device}", "only the CPU and CUDA are supported")
    if tensor.numel() and not tensor.data_ptr():
        raise _refusal(key, "has had its storage freed", "materialize it first")
    return tensor


def undistributed(tensor: Any) -> Any:
    return required.local_tensor(tensor) if is_distributed(tensor) else tensor


def address(item: Any) -> int:
    """Where an ordinary tensor's elements on this rank begin. For anything else, 0."""
    held = undistributed(item)
    ordinary = type(held) in ORDINARY and held.layout is torch.strided
    return held.data_ptr() if ordinary and held.numel() else 0


def inner(tensor: Any) -> dict[str, Tensor]:
    """The tensors in a subclass that encodes its elements, such as 8-bit codes and their scales."""
    held = undistributed(tensor)
    if type(held) in ORDINARY or not hasattr(held, "__tensor_flatten__"):
        return {}
    found = {name: getattr(held, name) for name in held.__tensor_flatten__()[0]}
    kinds = [(part.shape, part.dtype) for part in found.values()]
    return {} if kinds == [(held.shape, held.dtype)] else found


def subclass_named(name: str) -> Any:
    """A tensor subclass, as "module:class", or None. Nothing is imported for a checkpoint."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    is_subclass = isinstance(found, type) and issubclass(found, Tensor)
    return found if is_subclass and hasattr(found, "__tensor_unflatten__") else None


def is_dense(tensor: Tensor) -> bool:
    """Whether the bytes at its address are its elements in row-major order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def as_bytes(dense: Tensor) -> Tensor:
    """The same memory, with a last dimension for the bytes of an item."""
    flat = dense.detach().as_strided((dense.numel(),), (1,))
    return flat.view(torch.uint8).view(*dense.shape, dense.itemsize)


def small_bytes(tensor: Tensor) -> bytes | None:
    """The memory of a small, contiguous and ordinary tensor on the CPU. None for any other.

    After a step has emptied the processor's caches, the way through numpy takes ten times as long.
    """
    return _copy.small_bytes(tensor, Tensor, SMALL_BYTES) if type(tensor) is Tensor else None


def stream(device: int) -> int:
    return 0 if device < 0 else torch.cuda.current_stream(device).cuda_stream


def box(tensor: Any, key: str) -> Box | None:
    """The part of the global tensor that is on this rank. None outside a DTensor's mesh."""
    if not is_distributed(tensor):
        return tensor.box if type(tensor) is Piece else Box.whole(tensor.shape)
    found = cut(tensor.shape, tensor.device_mesh, tensor.placements, key)
    held = required.local_tensor(tensor)
    if found and found.shape != held.shape and (found.volume or held.numel()):
        problem = (
            f"has local shape {list(held.shape)} where its placements give {list(found.shape)}"
        )
        raise _refusal(key, problem, "shard it as torch.chunk would")
    return found


def cut(shape: Sequence[int], mesh: Any, placements: Sequence[Any], key: str) -> Box | None:
    """The part of a tensor that these placements give to this rank."""
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    # For each tensor dimension, the mesh dimensions that cut it, outermost first. They cut from
    # left to right, except that a strided one (FSDP2's, over tensor parallelism) comes after
    # those to its right that make `split_factor` parts.
    cuts: list[list[int]] = [[] for _ in shape]
    for axis, placement in reversed(list(enumerate(placements))):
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
    found = Box.whole(shape)
    for dim, order in enumerate(cuts):
        for axis in order:
            size = found.shape[dim]
            each = -(-size // mesh.size(axis))
            start = min(size, each * coordinate[axis])
            found = found.narrow(dim, start, min(each, size - start))
    return found


def _refusal(key: str, problem: str, remedy: str) -> InputError:
    return InputError(f"cannot save or restore {key}, which {problem}: {remedy}")
