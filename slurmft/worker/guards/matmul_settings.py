"""Everything besides its operands that decides the bits of a matrix product."""

import functools
import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from slurmft.torch_private import optional

Settings = dict[str, bool | int | str | list[bool] | None]
Knob = tuple[Callable[[], Any], Callable[[Any], object]]


def _attribute(owner: Any, name: str) -> Knob:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


def _reduction(dtype: str) -> Knob:
    matmul, name = torch.backends.cuda.matmul, f"allow_{dtype}_reduced_precision_reduction"
    return (
        lambda: [getattr(matmul, name), getattr(matmul, f"{name}_split_k")],
        lambda value: setattr(matmul, name, tuple(value)),
    )


def _variable(name: str) -> Knob:
    """cuBLAS reads its variables once, when it starts, so a replay needs a fresh process."""

    def put(value: str | None) -> None:
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = value

    return lambda: os.environ.get(name), put


_DETERMINISTIC: Knob = (
    torch.are_deterministic_algorithms_enabled,
    lambda on: torch.set_deterministic_debug_mode("error" if on else "default"),
)
_KNOBS: dict[str, dict[str, Knob]] = {
    "cpu": {
        "deterministic": _DETERMINISTIC,
        "threads": (torch.get_num_threads, torch.set_num_threads),
        "flush_denormal": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
        "mkldnn": _attribute(torch.backends.mkldnn, "enabled"),
        "fp32_precision": _attribute(torch.backends.mkldnn.matmul, "fp32_precision"),  # type: ignore[attr-defined]
    },
    "cuda": {
        "deterministic": _DETERMINISTIC,
        "fp32_precision": _attribute(torch.backends.cuda.matmul, "fp32_precision"),
        "fp16_accumulation": _attribute(torch.backends.cuda.matmul, "allow_fp16_accumulation"),
        "fp16_reduction": _reduction("fp16"),
        "bf16_reduction": _reduction("bf16"),
        "library": (
            lambda: str(torch.backends.cuda.preferred_blas_library()).rpartition(".")[2].lower(),
            torch.backends.cuda.preferred_blas_library,
        ),
        "sm_carveout": (
            lambda: optional.get_sm_carveout(),
            lambda count: optional.set_sm_carveout(count),
        ),
        **{
            name: _variable(name)
            for name in (
                "CUBLAS_WORKSPACE_CONFIG",
                "CUBLASLT_WORKSPACE_SIZE",
                "DISABLE_ADDMM_CUDA_LT",
                "NVIDIA_TF32_OVERRIDE",
            )
        },
    },
}


def current(device_type: str) -> Settings:
    return {name: get() for name, (get, _) in _KNOBS[device_type].items()}


def without_autocast(device_type: str) -> AbstractContextManager[object]:
    is_on = torch.is_autocast_enabled(device_type)
    return torch.autocast(device_type, enabled=False) if is_on else nullcontext()


def applied(device_type: str, settings: Settings) -> AbstractContextManager[None]:
    """Applies the settings that differ. In the process that recorded them, usually none does."""
    return nullcontext() if current(device_type) == settings else _changed(device_type, settings)


@contextmanager
def _changed(device_type: str, settings: Settings) -> Iterator[None]:
    with ExitStack() as stack:
        for name, (get, put) in _KNOBS[device_type].items():
            if (before := get()) != settings[name]:
                put(settings[name])
                stack.callback(put, before)
        yield


@functools.cache
def machine(device: torch.device) -> str:
    """Names the chip and the libraries. A product gives the same bits only where these match."""
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        chip = f"{gpu.name} with {gpu.multi_processor_count} SMs, CUDA {torch.version.cuda}"
    else:
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        fields = (line.partition(":") for line in first.splitlines())
        wanted = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
        model = " ".join(value.strip() for name, _, value in fields if name.strip() in wanted)
        chip = f"{platform.machine()} {model}, {torch.backends.cpu.get_cpu_capability()}"
    return f"{chip}, torch {torch.__version__}"
