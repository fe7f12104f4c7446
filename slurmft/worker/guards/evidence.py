"""The record that an audited rank hands over, and its replay on another chip.

8 bytes   MAGIC
3 x u32   version, CRC-32 of all that follows it, length of the header; little-endian
header    `Header`, in MessagePack
operands  the kept elements of each product's operands in turn, in row-major order
"""

import struct
import zlib
from collections.abc import Iterator, Sequence

import msgspec
import torch
from torch import Tensor

from slurmft.errors import CorruptError, Error
from slurmft.worker.guards import matmul_settings
from slurmft.worker.guards.checksum import fetch
from slurmft.worker.guards.product import DTYPES, OPERATORS, Layout, Product

MAGIC = b"SFTAUDIT"
VERSION = 1
MAX_EVIDENCE_BYTES = 32 << 20
_PREFIX = struct.Struct("<8sIII")
_CHECKED_FROM = 16

Bytes = bytes | bytearray | memoryview


class IncomparableError(Error):
    """The evidence is sound, but healthy hardware of this kind need not give the same bits."""


class Header(msgspec.Struct, frozen=True):
    step: int
    machine: str
    observed: bool  # False if the step showed no product, so that weights were multiplied instead
    products: list[Product]
    checksums: list[int]


def encode(header: Header, kept: Sequence[Tensor]) -> bytearray:
    head = msgspec.msgpack.encode(header)
    start = _PREFIX.size + len(head)
    evidence = bytearray(start + sum(tensor.nbytes for tensor in kept))
    evidence[:start] = _PREFIX.pack(MAGIC, VERSION, 0, len(head)) + head
    places = torch.frombuffer(evidence, dtype=torch.uint8, offset=start)
    for place, tensor in zip(places.split([tensor.nbytes for tensor in kept]), kept, strict=True):
        place.copy_(tensor.view(-1).view(torch.uint8))
    crc = zlib.crc32(memoryview(evidence)[_CHECKED_FROM:])
    _PREFIX.pack_into(evidence, 0, MAGIC, VERSION, crc, len(head))
    return evidence


def decode(evidence: Bytes) -> tuple[Header, memoryview]:
    """The header, and the operands' bytes."""
    view = memoryview(evidence).cast("B")
    if not _PREFIX.size <= len(view) <= MAX_EVIDENCE_BYTES:
        raise CorruptError(f"an audit's evidence cannot be {len(view)} bytes long")
    magic, version, crc, head_bytes = _PREFIX.unpack_from(view)
    if (magic, version) != (MAGIC, VERSION):
        raise CorruptError(f"this is not an audit's evidence of version {VERSION}")
    if zlib.crc32(view[_CHECKED_FROM:]) != crc:
        raise CorruptError("an audit's evidence fails its CRC")
    start = _PREFIX.size + head_bytes
    try:
        header = msgspec.msgpack.decode(view[_PREFIX.size : start], type=Header)
        expected = sum(part.kept_bytes for product in header.products for part in product.operands)
    except (msgspec.DecodeError, KeyError, ValueError) as error:
        raise CorruptError(f"an audit's evidence has a bad header: {error}") from None
    if expected != len(view) - start or any(p.operator not in OPERATORS for p in header.products):
        raise CorruptError("an audit's evidence does not match its header")
    return header, view[start:]


def claimed(evidence: Bytes) -> list[int]:
    """Checksums of what the audited rank computed."""
    return decode(evidence)[0].checksums


def replay(evidence: Bytes, device: torch.device) -> list[int]:
    """Computes the products again. If both chips are healthy, the result equals `claimed`.

    On a GPU, call it before any other product.

    Raises CorruptError if the evidence is damaged, and IncomparableError if it comes from another
    kind of chip or another build of torch.
    """
    header, data = decode(evidence)
    if header.machine != (here := matmul_settings.machine(device)):
        raise IncomparableError(f"products from [{header.machine}] cannot be checked on [{here}]")
    kept = _operands([part for p in header.products for part in p.operands], data, device)
    checksums: list[Tensor] = []
    for product in header.products:
        checksums += product.compute([next(kept) for _ in product.operands])
    return fetch(checksums)


def _operands(layouts: list[Layout], data: memoryview, device: torch.device) -> Iterator[Tensor]:
    for layout in layouts:
        mine, data = bytearray(data[: layout.kept_bytes]), data[layout.kept_bytes :]
        yield torch.frombuffer(mine, dtype=DTYPES[layout.dtype]).view(layout.kept_shape).to(device)
