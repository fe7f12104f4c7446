"""Shows the guards each matrix product that this process computes.

The tap is a kernel for the dispatcher's BackendSelect key, the last stop before the device's own
kernel. So it sees plain local tensors, beneath autograd, autocast and DTensor, on any thread, and
also when compiled code calls the library. A dispatch mode would instead slow every operator, make
compiled blocks run eagerly, and switch some of autograd's formulas, which changes results.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from slurmft.torch_private import optional
from slurmft.worker.guards.product import OPERATORS
from slurmft.worker.guards.switch import Switch

Observer = Callable[[str, tuple[Tensor, ...], dict[str, Any], Tensor], None]
"""It is given an operator's name, its operands, its options and its output."""


class Tap:
    """Owns the kernels that it has registered, until it is closed."""

    def __init__(self, device: torch.device, observers: list[Observer], switch: Switch) -> None:
        self._device, self._observers, self._switch = device, observers, switch
        # These are looked up now, because inside the tap a missing name would fail the product.
        self._beneath = optional.dispatch_keys_after(optional.DispatchKey.BackendSelect)
        self._without_overrides = optional.DisableTorchFunction
        self._destroy = optional.destroy_library
        self._busy = threading.Lock()
        self._library = torch.library.Library("aten", "IMPL")
        for name in OPERATORS:
            packet = getattr(torch.ops.aten, name)
            for overload in (packet.default, packet.out):
                kernel = torch.compiler.disable(partial(self._tap, name, overload.redispatch))
                self._library.impl(overload, kernel, "BackendSelect", with_keyset=True)

    def close(self) -> None:
        self._destroy(self._library)

    def _tap(self, name: str, redispatch: Any, keys: Any, *operands: Tensor, **options: Any) -> Any:
        run = partial(redispatch, keys & self._beneath, *operands, **options)
        with self._without_overrides():
            # A product is passed over if it is part of another, or runs at the same time.
            if not self._is_readable(operands, options) or not self._busy.acquire(blocking=False):
                return run()
            try:
                output = run()  # This comes first, so that bad operands raise their own error.
                with self._switch:
                    for observe in self._observers:
                        observe(name, operands, options, output)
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
