"""Samples the matrix products that this process computes during one step.

The tap is a kernel for the dispatcher's BackendSelect key, the last stop before the device's own
kernel. So it sees plain local tensors, beneath autograd, autocast and DTensor, on any thread, and
also when compiled code calls the library. A dispatch mode would instead slow every operator, make
compiled blocks run eagerly, and switch some of autograd's formulas, which changes results.
"""

import random
import threading
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from slurmft.torch_private import optional
from slurmft.worker.guards import evidence, matmul_settings
from slurmft.worker.guards.checksum import checksum, digest, fetch
from slurmft.worker.guards.product import OPERATORS, Product, layout_of, plan
from slurmft.worker.guards.switch import Switch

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
    """Owns the tap and the products that it has sampled in one step.

    Products of one kind (direction, shapes and strides) run one kernel, and a fault may show only
    in that kernel. So each kind has its own sample: the products with the lowest random priority.
    """

    def __init__(self, step: int, device: torch.device, switch: Switch) -> None:
        self._step, self._device, self._switch = step, device, switch
        # These are looked up now, because inside the tap a missing name would fail the product.
        self._beneath = optional.dispatch_keys_after(optional.DispatchKey.BackendSelect)
        self._without_overrides = optional.DisableTorchFunction
        self._destroy = optional.destroy_library
        self._tracker = ModuleTracker()
        self._random = random.Random(step)
        self._kinds: dict[int, list[_Sample]] = {}
        self._busy = threading.Lock()
        self._library = torch.library.Library("aten", "IMPL")
        for name in OPERATORS:
            packet = getattr(torch.ops.aten, name)
            for overload in (packet.default, packet.out):
                kernel = torch.compiler.disable(partial(self._tap, name, overload.redispatch))
                self._library.impl(overload, kernel, "BackendSelect", with_keyset=True)

    def close(self) -> None:
        self._destroy(self._library)

    def finish(self, weights: Iterable[Tensor]) -> bytearray | None:
        """If the step showed no product, as under CUDA graphs, some of `weights` are multiplied."""
        observed = bool(self._kinds)
        if not observed:
            self._multiply([w for w in weights if w.ndim > 1 and w.is_floating_point()])
        self.close()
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
        header = evidence.Header(self._step, machine, observed, products, fetch(checksums))
        return evidence.encode(header, [tensor for sample in samples for tensor in sample.kept])

    def _multiply(self, weights: list[Tensor]) -> None:
        for weight in self._random.sample(weights, min(len(weights), MAX_KINDS)):
            matrix = weight.detach().flatten(1)[:FALLBACK_SIDE, :FALLBACK_SIDE].to(self._device)
            for dtype in dict.fromkeys([matrix.dtype, torch.bfloat16]):  # Each uses other hardware.
                torch.mm(matrix.to(dtype), matrix.to(dtype).T)

    def _tap(self, name: str, redispatch: Any, keys: Any, *operands: Tensor, **options: Any) -> Any:
        run = partial(redispatch, keys & self._beneath, *operands, **options)
        with self._without_overrides():
            # A product is passed over if it is part of another, or runs at the same time.
            if not self._is_readable(operands, options) or not self._busy.acquire(blocking=False):
                return run()
            try:
                output = run()  # This comes first, so that bad operands raise their own error.
                with self._switch:
                    self._sample(name, operands, options, output)
                return output
            finally:
                self._busy.release()

    def _is_readable(self, operands: tuple[Tensor, ...], options: dict[str, Any]) -> bool:
        out = options.get("out")
        return all(
            type(tensor) in (Tensor, torch.nn.Parameter)  # The compiler's fake tensors are not.
            and tensor.device == self._device
            and tensor.layout == torch.strided
            and not tensor.is_nested
            and not (out is not None and out.untyped_storage() is tensor.untyped_storage())
            for tensor in operands
        ) and not (self._device.type == "cuda" and torch.cuda.is_current_stream_capturing())

    def _sample(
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
