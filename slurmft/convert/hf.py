"""Hugging Face's sharded safetensors.

The library writes a file from tensors that are all in memory. Here the headers are written first,
since shapes alone decide them, and each slab then goes straight to its place.
"""

import json
import logging
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

from slurmft.checkpoint import boxes, tensors
from slurmft.checkpoint.reader import Reader
from slurmft.checkpoint.values import dtype_name, dtype_named
from slurmft.config.llama import EMBEDDING, HEAD
from slurmft.config.pretrained import CONFIG, INDEX
from slurmft.convert import slabs
from slurmft.convert.export import Job
from slurmft.errors import InputError

FILE_BYTES = 5 * 10**9
_CODES = {
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    **{dtype_named(f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{dtype_named(f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{dtype_named(f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}

log = logging.getLogger(__name__)


class _Tensor(NamedTuple):
    name: str
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write(reader: Reader, job: Job) -> None:
    folder, names, config = Path(job.folder), dict(job.names), job.config
    slabs.check_copies(reader, set(names.values()))
    if job.two_tied_copies and config:
        if _equal(reader, names[EMBEDDING], names[HEAD]):
            del names[HEAD]
        else:
            log.warning("the tied embedding and head differ, so they are exported untied")
            config = config | {"tie_word_embeddings": False}
    listed = [_describe(reader, name, names[name], job.dtype) for name in sorted(names, key=_order)]

    places: dict[str, tuple[_Tensor, Path, int]] = {}
    files = _pack(listed)
    for number, members in enumerate(files, 1):
        path = folder / f"model-{number:05}-of-{len(files):05}.safetensors"
        places |= {tensor.key: (tensor, path, start) for tensor, start in _begin(path, members)}
    buffer = slabs.Buffer()
    for key, box, slab in slabs.stream(reader, places):
        tensor, path, start = places[key]
        if slab.dtype != tensor.dtype and slab.numel():
            exact, slab = slab, buffer.tensor(box.shape, tensor.dtype).copy_(slab)
            suspect = not all(map(math.isfinite, slab.aminmax()))
            if suspect and (slab.isinf() & exact.isfinite()).any():
                raise InputError(f"{tensor.name} has values too large for {job.dtype}")
        steps = boxes.strides(tensor.shape, tensor.dtype.itemsize)
        with path.open("r+b") as file:
            file.seek(start + sum(at * step for at, step in zip(box.offset, steps, strict=True)))
            file.write(tensors.as_bytes(slab).view(-1).numpy().data)

    if config is not None:
        dtype = dtype_name(max(listed, key=lambda tensor: tensor.nbytes).dtype)
        _write_json(folder / CONFIG, config | {"dtype": dtype, "torch_dtype": dtype})
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in listed)},
        "weight_map": {tensor.name: path.name for tensor, path, _ in places.values()},
    }
    _write_json(folder / INDEX, index)


def _equal(reader: Reader, one: str, other: str) -> bool:
    first, second = slabs.Buffer(), slabs.Buffer()
    return all(
        torch.equal(first.read(reader, one, box), second.read(reader, other, box))
        for box in slabs.cut(reader.groups[one][0])
    )


def _order(name: str) -> str:
    """A sort key that puts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(8), name)


def _describe(reader: Reader, name: str, key: str, wanted: str | None) -> _Tensor:
    group = reader.groups[key][0]
    dtype = dtype_named(group.dtype)
    if wanted and dtype.is_floating_point and dtype.itemsize > 1:  # FP8 needs its scales.
        dtype = dtype_named(wanted)
    if dtype not in _CODES:
        raise InputError(f"{key} is {group.dtype}, which safetensors lacks: use --format dcp")
    return _Tensor(name, key, group.shape, dtype)


def _pack(listed: list[_Tensor]) -> list[list[_Tensor]]:
    files: list[list[_Tensor]] = [[]]
    used = 0
    for tensor in listed:
        if used and used + tensor.nbytes > FILE_BYTES:
            files.append([])
            used = 0
        files[-1].append(tensor)
        used += tensor.nbytes
    return files


def _begin(path: Path, members: list[_Tensor]) -> list[tuple[_Tensor, int]]:
    """Writes a file's header, and says where each tensor starts."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in sorted(members, key=lambda t: -t.dtype.itemsize):  # so that all are aligned
        span = [end, end := end + tensor.nbytes]
        code = _CODES[tensor.dtype]
        header[tensor.name] = {"dtype": code, "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    return [(tensor, 8 + len(text) + header[tensor.name]["data_offsets"][0]) for tensor in members]


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")
