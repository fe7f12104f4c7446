"""Spreads a test product's operands over all the magnitudes that training's values may have.

A chip may err only on small numbers, or only on large ones, and an error in a small term is lost in
a sum of large ones. So each row on the left and each column on the right gets a power of two of its
own. That is exact, and gives every pair of magnitudes its own elements of the output.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

# Random values fill the gaps between these. The usual ones come first, for operands with few rows,
# and their number is odd, so that each lane of a tile meets each of them.
EXPONENTS = (0, -8, -16, 8, -4, -24, -12, 4, -20, -32, 16, -28, -40, 12, -36, -44, 20)
FP16_EXPONENTS = (0, -4, -8, 3, -2, -12, -6)  # Sums of larger ones would overflow.


def spread(operands: Sequence[Tensor]) -> list[Tensor]:
    """Scaled copies, with the same strides, of a product's biases and its two factors."""
    *biases, left, right = operands
    rows = _powers(left.shape[-2], left.dtype, left.device).unsqueeze(1)
    columns = _powers(right.shape[-1], left.dtype, left.device)
    scaled = [_times(left, rows), _times(right, columns)]
    for bias in biases:  # It must not drown the smallest element that it is added to.
        is_full = bias.ndim > 1 and bias.shape[-2] > 1
        scaled.insert(0, _times(bias, (rows if is_full else rows.min()) * columns))
    return scaled


@functools.lru_cache(256)
def _powers(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    exponents = FP16_EXPONENTS if dtype == torch.float16 else EXPONENTS
    powers = [2.0 ** exponents[n % len(exponents)] for n in range(count)]
    return torch.tensor(powers, dtype=dtype, device="cpu").to(device)


def _times(operand: Tensor, powers: Tensor) -> Tensor:
    """What is broadcast has one value for all rows or columns, so it gets the first power."""
    result = operand.new_empty_strided(operand.shape, operand.stride())
    own = tuple(slice(None if stride else 1) for stride in operand.stride())
    factors, target = torch.broadcast_tensors(powers, operand)[0], result[own]
    factors = factors[(0,) * (factors.ndim - target.ndim) + tuple(map(slice, target.shape))]
    torch.mul(operand[own], factors, out=target)
    return result
