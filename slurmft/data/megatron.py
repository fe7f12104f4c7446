"""Megatron's indexed dataset: bare tokens in a .bin, and in an .idx their type and three tables.

The tables are each sequence's length (int32) and byte offset (int64), and the number of sequences
before each document boundary (int64).
"""

import contextlib
import os
import shutil
import struct
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from slurmft.data import vocabulary
from slurmft.data.source import Source, check_size
from slurmft.errors import InputError

MAX_SEQUENCE_TOKENS = 2**31 - 1

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def read(data: str, index: str) -> Source:
    """Sequences lie end to end in the .bin, so the last table entry gives the token count."""
    with open(index, "rb") as file:
        header = file.read(_HEADER.size)
        if not _MAGIC.startswith(header[: len(_MAGIC)]):
            raise InputError(f"{index} is not a Megatron index: it does not start with MMIDIDX")
        if len(header) < _HEADER.size:
            raise InputError(f"{index} is truncated inside its header: copy it again")
        _, version, code, sequences, bounds = _HEADER.unpack(header)
        if version != 1:
            raise InputError(f"{index} has version {version}, and only version 1 is known")
        if code not in _DTYPES:
            kind = "a floating-point" if code in (6, 7) else "an unknown"
            raise InputError(f"{index} has {kind} dtype (code {code}): tokens must be integers")
        dtype = np.dtype(_DTYPES[code])
        expected = len(header) + 12 * sequences + 8 * bounds
        size = os.fstat(file.fileno()).st_size
        if size != expected + sequences:  # the optional table of modes
            check_size(index, size, expected, "its header")

        data_bytes = 0
        if sequences:
            file.seek(len(header) + 4 * (sequences - 1))
            (length,) = struct.unpack("<i", file.read(4))
            file.seek(len(header) + 12 * sequences - 8)
            (start,) = struct.unpack("<q", file.read(8))
            if length < 0 or start < 0 or start % dtype.itemsize:
                raise InputError(f"{index} is damaged: its last sequence is at no valid place")
            data_bytes = start + length * dtype.itemsize
    check_size(data, os.path.getsize(data), data_bytes, index)
    tokens = data_bytes // dtype.itemsize
    return Source(data, tokens, dtype.str, vocabulary=vocabulary.read(data[:-4], tokens))


class Writer:
    """Owns a pair's counts while it is written. The tables grow on disk, and not in memory."""

    def __init__(self, data: BinaryIO, tables: Sequence[BinaryIO], dtype: np.dtype) -> None:
        self.tokens = self.documents = 0
        self._data, self._dtype = data, dtype
        self._lengths, self._offsets, self._bounds = tables
        self._bounds.write(bytes(8))
        self._sequences = self._indexed_tokens = 0

    def add(self, tokens: np.ndarray, ends: Sequence[int]) -> None:
        """A document ends after each of `ends` tokens. The rest begin one that goes on."""
        self._data.write(tokens.astype(self._dtype, copy=False).data)
        for end in ends:
            while length := min(self.tokens + end - self._indexed_tokens, MAX_SEQUENCE_TOKENS):
                self._lengths.write(struct.pack("<i", length))
                self._offsets.write(struct.pack("<q", self._indexed_tokens * self._dtype.itemsize))
                self._indexed_tokens += length
                self._sequences += 1
            self._bounds.write(struct.pack("<q", self._sequences))
        self.tokens += len(tokens)
        self.documents += len(ends)

    def write_index(self, index: BinaryIO) -> None:
        code = next(code for code, name in _DTYPES.items() if name == self._dtype.str)
        index.write(_HEADER.pack(_MAGIC, 1, code, self._sequences, self.documents + 1))
        for table in (self._lengths, self._offsets, self._bounds):
            table.seek(0)
            shutil.copyfileobj(table, index)


@contextlib.contextmanager
def create(prefix: Path, vocab_size: int, made_with: vocabulary.Vocabulary) -> Iterator[Writer]:
    """The pair gets its final name only if the block ends without an error."""
    dtype = np.dtype("u1" if vocab_size <= 2**8 else "<u2" if vocab_size <= 2**16 else "<i4")
    with contextlib.ExitStack() as stack:
        scratch = tempfile.TemporaryDirectory(dir=prefix.parent, prefix=".tokenizing-")
        folder = Path(stack.enter_context(scratch))
        data, index, label, *tables = (
            stack.enter_context((folder / name).open("w+b"))
            for name in ("bin", "idx", vocabulary.SUFFIX, "lengths", "offsets", "bounds")
        )
        writer = Writer(data, tables, dtype)
        yield writer
        writer.write_index(index)
        label.write(vocabulary.encode(made_with, writer.tokens))
        for file in (data, index, label):
            file.flush()
            os.fsync(file.fileno())
        # After a crash between the two, an .idx alone is refused. A .bin alone might be read.
        for name in (vocabulary.SUFFIX, "idx", "bin"):
            os.replace(folder / name, f"{prefix}.{name}")
