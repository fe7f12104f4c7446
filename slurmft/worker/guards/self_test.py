"""Matrix products whose right answer is known, which a rank computes after every step.

An audit needs the host to be there, and a host may be lost at any moment. So no snapshot is taken
of a step unless the chip still multiplies correctly after it. The operands are small integers, so
every partial sum is exact: the answer is the same on any chip, in any order, and under TF32.
"""

import math
from collections.abc import Callable
from functools import reduce
from operator import add

import numpy as np
import torch
from torch import Tensor

from slurmft.checkpoint.tensors import small_bytes
from slurmft.worker.guards import matmul_settings

SIDE, DEPTH = 64, 256
RIGHT_SCALE = 2.0**-16  # It is exact, and makes one operand as small as weights are.
GPU_REPEATS = 32  # of the rows and of the columns, so that every multiprocessor gets a tile
TRIALS = 32  # of a test that has failed, to learn how often it does
MISS_CHANCE = 1e-4
MAX_STEPS_UNSEEN = 500


def steps_unseen(fails: Callable[[], bool], period: int = 1) -> int:
    """For how many steps a fault may have lasted, if a test that is run every `period` has failed.

    One that shows every time began after the last test. One that comes and goes may have passed
    many, the more the rarer it is.
    """
    failures = sum(fails() for _ in range(TRIALS))
    if failures == TRIALS:
        return period
    tests = math.ceil(math.log(MISS_CHANCE) / math.log(1 - max(failures, 1) / (TRIALS + 1)))
    return max(period, min(tests * period, MAX_STEPS_UNSEEN))


def exact_operands(dtype: torch.dtype, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Integers for `left @ right.T`, whose sums fit the 24 bits of fp32 or the 8 of bf16."""
    largest = 255 if dtype == torch.float32 else 1
    rng, shape = np.random.default_rng(0), (2, rows, DEPTH)
    left, right = rng.integers(1, largest + 1, shape) * rng.choice([-1, 1], shape)
    return left, right


class KnownProduct:
    """Owns one product's operands and its right answer, on the device."""

    def __init__(self, dtype: torch.dtype, device: torch.device, repeats: int) -> None:
        left, right = exact_operands(dtype, SIDE)
        right = right * RIGHT_SCALE
        self._left, rows = (
            torch.from_numpy(np.tile(operand, (repeats, 1))).to(device, dtype)
            for operand in (left, right)
        )
        self._right, self._device_type = rows.T, device.type
        self._answer = torch.from_numpy(left @ right.T).to(device, dtype).view(1, SIDE, 1, SIDE)
        self._tiles = (repeats, SIDE, repeats, SIDE)
        self._answer_bytes = small_bytes(self._answer)

    def count_wrong(self) -> Tensor | int:
        with matmul_settings.without_autocast(self._device_type):
            output = torch.mm(self._left, self._right)
        if self._answer_bytes and small_bytes(output) == self._answer_bytes:
            return 0
        return torch.count_nonzero(output.view(self._tiles) != self._answer)


class SelfTest:
    """Owns the known products of one device. On a GPU, bf16 runs on other units than fp32."""

    def __init__(self, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        dtypes = (torch.float32, torch.bfloat16) if on_gpu else (torch.float32,)
        self._products = [KnownProduct(d, device, GPU_REPEATS if on_gpu else 1) for d in dtypes]

    def count_wrong(self) -> Tensor | int:
        """How many elements come out wrong. The count stays on the device."""
        return reduce(add, [product.count_wrong() for product in self._products])
