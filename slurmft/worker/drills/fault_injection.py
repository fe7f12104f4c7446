"""Fire drills for silent data corruption. They flip bits in products and parameters."""

import threading
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from slurmft.errors import InputError
from slurmft.torch_private import optional, required
from slurmft.worker.blocks import Undo, models_in

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_kernels: list[torch.library.Library] = []  # A kernel stays registered while it is in this list.
_inside = threading.local()


def corrupt_products(
    bit: int = 0, place: float = 0.5, when: Callable[..., bool] = lambda *operands: True
) -> Undo:
    """From now on, the device's own kernels flip `bit` of one element of each product's output.

    `place`, from 0 up to 1, says how far into the output, and `when` picks products by their
    operands. A second call replaces the first.
    """

    def kernel(original: Any, keys: Any, *operands: Any, **options: Any) -> Tensor:
        outer, _inside.now = getattr(_inside, "now", False), True
        try:
            output = original.call_boxed(keys, *operands, **options)
        finally:
            _inside.now = outer
        # Some kernels call others, and a second flip would undo the first.
        if not outer and output.is_floating_point() and output.numel() and when(*operands):
            _flip(output, int(place * output.numel()), bit)
        return output

    _repair_products()
    _kernels.append(torch.library.Library("aten", "IMPL"))
    aten = torch.ops.aten
    with warnings.catch_warnings(action="ignore"):  # torch warns of each overridden kernel.
        for backend in ("CPU", "CUDA") if torch.backends.cuda.is_built() else ("CPU",):
            for packet in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm):
                for overload in (packet.default, packet.out):
                    faulty = partial(kernel, torch.library.get_kernel(overload, backend))
                    _kernels[0].impl(
                        overload, torch.compiler.disable(faulty), backend, with_keyset=True
                    )
    return _repair_products


def flip_parameter(state: Mapping[str, Any], bit: int = 2, place: float = 0.0) -> None:
    """Flips `bit` in this rank's part of a parameter. `place`, from 0 up to 1, says in which.

    The flip is in the largest element, where the next update is least likely to round it away.
    """
    models = list(models_in(state))
    weights = (w for model in models for w in model.parameters() if w.requires_grad)
    copies = [required.local_tensor(w) if isinstance(w, DTensor) else w for w in weights]
    if not (copies := [copy for copy in copies if copy.numel()]):
        raise InputError("the Worker's state has no parameter to corrupt")
    chosen = copies[int(place * len(copies))]
    _flip(chosen, int(chosen.detach().abs().argmax()), bit)


def _repair_products() -> None:
    while _kernels:
        optional.destroy_library(_kernels.pop())


def _flip(tensor: Tensor, element: int, bit: int) -> None:
    index: list[int] = []
    for size in reversed(tensor.shape):
        element, within = divmod(element, size)
        index.insert(0, within)
    sign = bit == 8 * tensor.itemsize - 1
    # Writing through `data` hides the flip from autograd, as a real fault is hidden.
    bits = tensor.data.view(_INTEGERS[tensor.itemsize])
    bits[tuple(index)].bitwise_xor_(-(1 << bit) if sign else 1 << bit)
