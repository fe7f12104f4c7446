"""A checksum of a batch, cheap enough for every step, and the same in every process.

A tensor on a GPU counts only by its shape and type, since reading it would make the host wait.
"""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from slurmft.checkpoint._copy import crc32c
from slurmft.checkpoint.tensors import small_bytes

PIECES, PIECE_BYTES = 256, 4096  # Of a larger array, only so many evenly spaced pieces are read.
MAX_DEPTH = 8


def fingerprint(batch: Any) -> int:
    return _add(batch, 0, MAX_DEPTH)


class StepLedger:
    """Owns the sums of the batches that this process has handed out in the current step."""

    def __init__(self) -> None:
        self.setup = ""  # What a person has chosen for this launch. Other data may follow from it.
        self._sums: tuple[int, int] | None = None

    def add(self, place: Any, content: int) -> None:
        """`place` says which batch was asked for, and `content` is its fingerprint."""
        places, contents = self._sums or (0, 0)
        self._sums = (_add([self.setup, place], places, MAX_DEPTH), _add(content, contents, 1))

    def take(self) -> tuple[int, int] | None:
        sums, self._sums = self._sums, None
        return sums


ledger = StepLedger()


def _add(value: Any, crc: int, depth: int) -> int:
    if value is None or isinstance(value, int | float | str | PurePath | np.generic):
        return crc32c(f"{value},".encode(errors="surrogatepass"), crc)
    if isinstance(value, bytes | bytearray):
        return _add_bytes(np.frombuffer(value, np.uint8), crc)
    if isinstance(value, torch.Tensor):
        return _add_tensor(value, crc)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        crc = _add(f"{value.dtype}{value.shape}", crc, 0)
        return _add_bytes(np.ascontiguousarray(value).reshape(-1).view(np.uint8), crc)
    if not depth:
        return crc
    if isinstance(value, list | tuple | np.ndarray):
        items = value.reshape(-1) if isinstance(value, np.ndarray) else value
        if set(map(type, items)) <= {int, float, str}:
            return crc32c(repr(list(items)).encode(errors="surrogatepass"), crc)
        for item in items:
            crc = _add(item, crc, depth - 1)
        return crc
    # The order of keys and of a set's members may depend on the process.
    fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    members = value if isinstance(value, set | frozenset) else fields.items()
    if not isinstance(value, Mapping | set | frozenset):
        members = [(name, item) for name, item in members if _is_content(name, item)]
    return _add(sum(_add(member, 0, depth) if depth > 1 else 0 for member in members), crc, 0)


def _is_content(name: str, item: Any) -> bool:
    """An object's private numbers and texts may be handles and addresses."""
    return not (name.startswith("_") and isinstance(item, int | float | str))


def _add_tensor(tensor: torch.Tensor, crc: int) -> int:
    if tensor.is_nested or tensor.layout is not torch.strided:
        return _add(str(tensor.dtype), crc, 0)
    crc = _add(f"{tensor.dtype}{tuple(tensor.shape)}", crc, 0)
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if not tensor.is_cpu or tensor.is_quantized or wraps or not tensor.numel():
        return crc
    is_as_stored = not (tensor.is_conj() or tensor.is_neg()) and tensor.data_ptr()
    if is_as_stored and (data := small_bytes(tensor)) and len(data) <= PIECES * PIECE_BYTES:
        return crc32c(data, crc)
    flat = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg().reshape(-1)
    flat = flat.contiguous().as_strided((len(flat),), (1,))
    return _add_bytes(flat.view(torch.uint8).numpy(), crc)


def _add_bytes(data: np.ndarray, crc: int) -> int:
    if len(data) > PIECES * PIECE_BYTES:
        data = data[: len(data) // PIECES * PIECES].reshape(PIECES, -1)[:, :PIECE_BYTES]
    return crc32c(np.ascontiguousarray(data).reshape(-1).data, crc)
