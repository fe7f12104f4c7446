"""Files that are one array of tokens: llm.c's, NumPy's, datatrove's, and bare ones."""

import io
import math
import os
import re
import struct
import warnings

import numpy as np

from slurmft.data.source import Source, check_size
from slurmft.errors import InputError
from slurmft.system import lookup

_HEAD_BYTES = 8 << 10
_LLMC_HEADER_BYTES = 1024
_LLMC_KINDS = {struct.pack("<i", 20240520): (1, "<u2"), struct.pack("<i", 20240801): (7, "<u4")}
_NOT_TOKENS = {
    b"version https://git-lfs": "a Git LFS pointer: fetch the file itself, with `git lfs pull`",
    b"PK\3\4": "a zip archive, as torch.save and numpy.savez write: it is not a token file",
}
# The tokenizer's name, then its width unless datatrove is old, then the number of tokens.
_DATATROVE_METADATA = re.compile(rb"[^\n]*?(?:\|(\d{1,9}))?\r?\n(\d{1,18})(?:\r?\n|\Z)")


def read(path: str, dtype: str) -> Source:
    """`dtype` is used only if neither the file nor one beside it states the type."""
    with open(path, "rb") as file:
        head, size = file.read(_HEAD_BYTES), os.fstat(file.fileno()).st_size
    for start, what in _NOT_TOKENS.items():
        if head.startswith(start):
            raise InputError(f"{path} is {what}")
    if path.lower().endswith(".ds"):
        return _datatrove(path, head, size, dtype)
    if head[:4] in _LLMC_KINDS:
        return _llmc(path, head, size)
    if head.startswith(b"\x93NUMPY") or b"{'descr':" in head[:32]:
        return _numpy(path, head, size)
    if not size:
        raise InputError(f"{path} is empty: copy it again, or remove it")
    if path.lower().endswith(".npy"):
        return _bare(path, head, size, dtype, "has no NumPy header, like OLMo's files,")
    lack = f"has no header, like nanoGPT's uint16 files, and no {path[:-4]}.idx beside it,"
    return _bare(path, head, size, dtype, lack)


def _llmc(path: str, head: bytes, size: int) -> Source:
    if size < _LLMC_HEADER_BYTES:
        raise InputError(f"{path} is truncated inside its llm.c header: copy it again")
    known, dtype = _LLMC_KINDS[head[:4]]
    version, tokens = struct.unpack_from("<II", head, 4)
    if version != known:
        raise InputError(f"{path} has llm.c version {version}, where only {known} is known")
    expected = _LLMC_HEADER_BYTES + tokens * np.dtype(dtype).itemsize
    check_size(path, size, expected, "its llm.c header")
    return Source(path, tokens, dtype, _LLMC_HEADER_BYTES)


def _numpy(path: str, head: bytes, size: int) -> Source:
    file, npy = io.BytesIO(head), np.lib.format
    readers = {1: npy.read_array_header_1_0, 2: npy.read_array_header_2_0}
    readers[3] = readers[2]  # they differ only in how the names of fields are encoded
    try:
        with warnings.catch_warnings(action="ignore"):
            shape, by_column, dtype = readers[npy.read_magic(file)[0]](file)
    except Exception:  # NumPy lets out whatever Python's own parser raises
        raise InputError(f"{path} has a damaged or truncated NumPy header") from None
    if dtype.kind not in "iu":
        raise InputError(f"{path} has dtype {dtype}: tokens must be integers")
    if any(not 0 <= length < 2**60 for length in shape) or len(shape) > 64:
        raise InputError(f"{path} has a damaged NumPy header: no array has its shape")
    if by_column and sum(length > 1 for length in shape) > 1:
        raise InputError(f"{path} is in Fortran order: save numpy.ascontiguousarray of it")
    tokens = math.prod(shape)
    check_size(path, size, file.tell() + tokens * dtype.itemsize, "its NumPy header")
    return Source(path, tokens, dtype.str, file.tell())


def _datatrove(path: str, head: bytes, size: int, dtype: str) -> Source:
    metadata, index, tokens = f"{path}.metadata", f"{path}.index", None
    if lookup.is_file(metadata):
        with open(metadata, "rb") as file:
            stated = _DATATROVE_METADATA.match(file.read(_HEAD_BYTES))
        if not stated or stated[1] not in (None, b"2", b"4"):
            raise InputError(
                f"{metadata} is damaged: it should have a line TOKENIZER|2 or TOKENIZER|4, "
                "then the number of tokens"
            )
        tokens = int(stated[2])
        if stated[1]:
            check_size(path, size, tokens * int(stated[1]), metadata)
            return Source(path, tokens, f"<u{int(stated[1])}")
    source = _bare(path, head, size, dtype, f"has no {metadata} with a token width,")
    if tokens is not None:
        check_size(path, size, tokens * np.dtype(dtype).itemsize, f"{metadata}, as {dtype},")
    elif lookup.is_file(index) and os.path.getsize(index) >= 8:
        with open(index, "rb") as file:
            file.seek(-8, os.SEEK_END)
            last_end = int.from_bytes(file.read(), "little") * np.dtype(dtype).itemsize
        check_size(path, min(size, last_end), last_end, f"{index}, as {dtype},")
    return source


def _bare(path: str, head: bytes, size: int, name: str, lack: str) -> Source:
    if not name:
        raise InputError(
            f"{path} {lack} so its token type is unknown: set data.dtype to the type that it "
            "was written with, usually uint16 for a vocabulary up to 65,536 and uint32 above"
        )
    dtype = np.dtype(name).newbyteorder("<")
    if size % dtype.itemsize:
        raise InputError(
            f"{path} is truncated, or is not {name}: "
            f"its {size:,} bytes are not a whole number of tokens"
        )
    if doubt := _wrong_width(np.frombuffer(head, dtype)):
        raise InputError(
            f"{path} does not look like data.dtype = {name}: {doubt}. "
            "If it is, save it with numpy.save, whose header states the type"
        )
    return Source(path, size // dtype.itemsize, np.dtype(dtype.str).str)


def _wrong_width(tokens: np.ndarray) -> str | None:
    """Looks for signs of a wrong dtype. Wide tokens read as narrow ones pass every other check."""
    if len(tokens) >= 64 and tokens[1::2].max() < 4 and tokens[::2].max() >= 32:
        return "every second token is near 0, as when the real type is wider"
    if len(tokens) and (largest := int(tokens.max())) >= 2**24:
        return f"it would hold token {largest:,}, as when the real type is narrower"
    return None
