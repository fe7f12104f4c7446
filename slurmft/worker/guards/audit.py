"""Samples the matrix products that this process computes during one step."""

import random
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from slurmft.worker.guards import evidence, matmul_settings
from slurmft.worker.guards.checksum import checksum, digest, fetch
from slurmft.worker.guards.product import Product, layout_of, plan

MAX_KINDS = 16
PER_KIND = 2
HEADER_BYTES = 4096  # allowed for each product
PRODUCT_BYTES = evidence.MAX_EVIDENCE_BYTES // (MAX_KINDS * PER_KIND) - HEADER_BYTES
FALLBACK_SIDE = 2048  # the rows and columns of a weight that are used if no product was seen


class _Sample(NamedTuple):
    priority: float
    product: Product
    kept: list[Tensor]
    checksum: Tensor


class Audit:
    """Owns the products that it has sampled in one step.

    Products of one kind (direction, shapes and strides) run one kernel, and a fault may show only
    in that kernel. So each kind has its own sample: the products with the lowest random priority.
    """

    def __init__(self, step: int, device: torch.device) -> None:
        self._step, self._device = step, device
        self._tracker = ModuleTracker()
        self._random = random.Random(step)
        self._kinds: dict[int, list[_Sample]] = {}
        self._observed = True

    def make_up_for_none(self, weights: Iterable[Tensor]) -> None:
        """If the step showed no product, as under CUDA graphs, some of `weights` are multiplied."""
        if not self._kinds:
            self._observed = False
            self._multiply([w for w in weights if w.ndim > 1 and w.is_floating_point()])

    def finish(self) -> bytearray | None:
        """The tap must be closed by now."""
        samples = [sample for kind in self._kinds.values() for sample in kind]
        if not samples:
            return None
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # The samples may be on any stream.
        checksums = []
        for sample in samples:
            checksums.append(sample.checksum)
            if sample.product.is_cut:
                checksums.append(sample.product.compute(sample.kept)[1])
        machine = matmul_settings.machine(self._device)
        products = [sample.product for sample in samples]
        header = evidence.Header(self._step, machine, self._observed, products, fetch(checksums))
        return evidence.encode(header, [tensor for sample in samples for tensor in sample.kept])

    def _multiply(self, weights: list[Tensor]) -> None:
        for weight in self._random.sample(weights, min(len(weights), MAX_KINDS)):
            matrix = weight.detach().flatten(1)[:FALLBACK_SIDE, :FALLBACK_SIDE].to(self._device)
            for dtype in dict.fromkeys([matrix.dtype, torch.bfloat16]):  # Each uses other hardware.
                torch.mm(matrix.to(dtype), matrix.to(dtype).T)

    def observe(
        self, name: str, operands: tuple[Tensor, ...], options: dict[str, Any], output: Tensor
    ) -> None:
        forms = [(*tensor.shape, *tensor.stride(), tensor.dtype) for tensor in operands]
        kind = digest(self._step, name, self._tracker.is_bw, forms)  # The lowest kinds are kept.
        priority, sampled = self._random.random(), self._kinds.get(kind, [])
        if len(sampled) == PER_KIND and priority > sampled[-1].priority:
            return
        if len(self._kinds) == MAX_KINDS and kind > max(self._kinds):
            return
        if not (planned := plan(operands, PRODUCT_BYTES, self._random)):
            return
        layouts, cuts = planned
        product = Product(
            name,
            {key: +value for key, value in options.items() if key != "out"},
            layouts,
            layout_of(output, cuts),
            "out" in options,
            matmul_settings.current(self._device.type),
        )
        kept = [
            layout.window(tensor.detach()).clone(memory_format=torch.contiguous_format)
            for layout, tensor in zip(layouts, operands, strict=True)
        ]
        sample = _Sample(priority, product, kept, checksum(product.output.window(output)))
        self._kinds[kind] = sorted([*sampled, sample], key=lambda one: one.priority)[:PER_KIND]
        if len(self._kinds) > MAX_KINDS:
            del self._kinds[max(self._kinds)]
