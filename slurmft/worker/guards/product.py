"""One matrix product, described well enough for another process to get the same bits.

A large product's operands are too big to send, and a smaller product would get another kernel. But
an element of the output depends only on its own row and column. So every n-th row and column is
kept, and put back in its place in operands of the true shape, among filler made of the same values.
Where the kept ones cross, the output must equal what training got. All of it must equal the same
filled product on the audited chip, so that a lasting fault shows wherever in the output it strikes.
"""

import math
import random
from collections.abc import Sequence

import torch
from msgspec import Struct
from torch import Tensor

from slurmft.worker.guards import matmul_settings
from slurmft.worker.guards.checksum import checksum

OPERATORS = ("mm", "addmm", "bmm", "baddbmm")
DTYPES = {str(d): d for d in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}
ALIGNMENT_BYTES = 256  # the most that cuBLAS looks at when it chooses a kernel
MAX_SPAN_BYTES = 4 << 30  # of one operand or output

Cut = tuple[int, int]  # along one dimension, the first index that is kept and the step to the next


class Layout(Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment_bytes: int
    cuts: tuple[Cut, ...]

    @property
    def kept_shape(self) -> list[int]:
        pairs = zip(self.shape, self.cuts, strict=True)
        return [len(range(first, size, step)) for size, (first, step) in pairs]

    @property
    def kept_bytes(self) -> int:
        return math.prod(self.kept_shape) * DTYPES[self.dtype].itemsize

    def window(self, tensor: Tensor) -> Tensor:
        return tensor[tuple(slice(first, None, step) for first, step in self.cuts)]

    def tiled(self, tile: Tensor) -> Tensor:
        """A new tensor with this layout, on memory that repeats the flat `tile`."""
        length = len(tile) * math.ceil(span(self.shape, self.strides) / len(tile))
        memory = tile.new_empty(length + ALIGNMENT_BYTES)
        skip = (self.misalignment_bytes - memory.data_ptr()) % ALIGNMENT_BYTES // tile.itemsize
        memory[skip : skip + length].view(-1, len(tile)).copy_(tile)
        return memory.as_strided(self.shape, self.strides, skip)

    def fill(self, kept: Tensor) -> Tensor:
        """An operand whose window is `kept`. An odd tile makes the other rows differ from it."""
        operand = self.tiled(kept.view(-1)[: (kept.numel() - 1) | 1])
        self.window(operand).copy_(kept)
        return operand


class Product(Struct, frozen=True):
    operator: str
    scalars: dict[str, int | float]  # alpha and beta
    operands: list[Layout]
    output: Layout
    preallocated: bool  # the caller passed `out`
    settings: matmul_settings.Settings

    @property
    def is_cut(self) -> bool:
        return any(step > 1 for _, step in self.output.cuts)

    def compute(self, kept: Sequence[Tensor]) -> list[Tensor]:
        """Checksums of the output's window and, if that is not all of it, of the whole."""
        device = kept[0].device
        with (
            matmul_settings.applied(device.type, self.settings),
            torch.autocast(device.type, enabled=False),
        ):
            operands = map(Layout.fill, self.operands, kept)
            packet = getattr(torch.ops.aten, self.operator)
            if self.preallocated:
                out = self.output.tiled(kept[0].new_zeros(ALIGNMENT_BYTES))
                output = packet.out(*operands, **self.scalars, out=out)
            else:
                output = packet.default(*operands, **self.scalars)
        return [checksum(self.output.window(output)), *([checksum(output)] if self.is_cut else [])]


def layout_of(tensor: Tensor, cuts: Sequence[Cut]) -> Layout:
    shape, strides = tuple(tensor.shape), tensor.stride()
    cuts = [
        (0, size) if size == 1 or stride == 0 else cut  # all of a broadcast dimension is the same
        for size, stride, cut in zip(shape, strides, cuts, strict=True)
    ]
    misalignment_bytes = tensor.data_ptr() % ALIGNMENT_BYTES
    return Layout(str(tensor.dtype), shape, strides, misalignment_bytes, tuple(cuts))


def plan(
    operands: Sequence[Tensor], limit_bytes: int, rng: random.Random
) -> tuple[list[Layout], list[Cut]] | None:
    """The operands' layouts and the output's cuts. None if they cannot be kept that small."""
    *biases, left, right = operands
    shape = [*left.shape[:-1], right.shape[-1]]
    if math.prod(shape) * left.itemsize > MAX_SPAN_BYTES or not all(map(is_plain, operands)):
        return None
    steps = [1] * len(shape)
    while True:
        cuts = [(rng.randrange(min(pair)), pair[1]) for pair in zip(shape, steps, strict=True)]
        *batch, rows, columns = cuts
        layouts = [
            *(layout_of(bias, cuts[len(cuts) - bias.ndim :]) for bias in biases),
            layout_of(left, [*batch, rows, (0, 1)]),
            layout_of(right, [*batch, (0, 1), columns]),
        ]
        if sum(layout.kept_bytes for layout in layouts) <= limit_bytes:
            return layouts, cuts
        fullest = max(range(len(shape)), key=lambda dim: shape[dim] / steps[dim])
        if steps[fullest] >= shape[fullest]:
            return None
        steps[fullest] = 2 * steps[fullest] + 1  # odd, so as to land on varying places in a tile


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def is_plain(tensor: Tensor) -> bool:
    """Whether `fill` can rebuild it: apart from broadcasting, no two elements share memory."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and 0 < stride <= reach:
            return False
        reach += (size - 1) * stride
    return (
        str(tensor.dtype) in DTYPES
        and tensor.numel() > 0
        and not tensor.is_neg()
        and reach * tensor.itemsize < MAX_SPAN_BYTES
    )
