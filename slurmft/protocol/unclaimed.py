"""Saved tensors that no rank has taken. After resharding, no rank can tell that by itself."""

import zlib
from collections.abc import Collection, Iterable

MAX_PACKED_BYTES = 100_000  # About 30,000 names. With more, each rank relies on its own checks.


def pack(keys: Collection[str]) -> bytes:
    packed = zlib.compress("\0".join(sorted(keys)).encode(errors="replace")) if keys else b""
    return packed if len(packed) <= MAX_PACKED_BYTES else b""


def common(packs: Iterable[bytes]) -> set[str]:
    """The keys that every rank has left unclaimed."""
    distinct = set(packs)
    if b"" in distinct:
        return set()
    return set.intersection(*(set(zlib.decompress(p).decode().split("\0")) for p in distinct))
