"""A checksum of a tensor's bits, in one pass on its own device.

Sums of integers wrap and come out the same in any order, so no kernel needs to be deterministic.
A change within one 8-byte word always shows. Changes in several words can cancel only by chance,
or if they are equal and opposite and a multiple of LANES words apart.
"""

import hashlib

import torch
from torch import Tensor

LANES = 8191  # a prime, so that no usual row or tile lines up with it
GOLDEN = 0x1E3779B97F4A7C15


def checksum(tensor: Tensor) -> Tensor:
    """Sums the elements in their logical order, whatever the strides. It never synchronises."""
    flat = tensor.detach().reshape(-1)
    if flat.stride(0) != 1 or flat.storage_offset() * flat.itemsize % 8:
        flat = flat.clone(memory_format=torch.contiguous_format)
    data = flat.view(torch.uint8)
    body = len(data) - len(data) % (8 * LANES)
    lanes = data.new_zeros(8 * LANES)
    lanes[: len(data) - body] = data[body:]
    lanes = lanes.view(torch.int64)
    if body:
        lanes += data[:body].view(torch.int64).view(-1, LANES).sum(0)
    # Each of these steps can be undone, so a lane that differs still does after them.
    lanes *= torch.arange(1, 2 * LANES, 2, device=lanes.device) * GOLDEN
    lanes ^= (lanes >> 32) & 0xFFFFFFFF
    return lanes.sum()


def fetch(checksums: list[Tensor]) -> list[int]:
    """Brings checksums to the host, and so waits for their device."""
    if not checksums:
        return []
    return torch.stack([one.to(checksums[0].device) for one in checksums]).tolist()


def digest(*values: object) -> int:
    """A 63-bit hash of these numbers and strings that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=8).digest()) >> 1
