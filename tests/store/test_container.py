import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from slurmft.checkpoint._copy import crc32c
from slurmft.checkpoint.store import Blob, container, open_store
from slurmft.checkpoint.store.blob import Source
from slurmft.errors import CorruptError, InputError
from tests.store.shards import CHUNK_BYTES, MIB, checksums, floats, read, same, write


class Stored(Blob):
    def __init__(self, data):
        super().__init__("memory", len(data))
        self.data = data
        self.read_bytes = 0

    def _read_into(self, offset, out):
        self.read_bytes += len(out)
        out[:] = self.data[offset : offset + len(out)]


def pack(data):
    source = Source("write", memoryview(data), memoryview(checksums(data)), CHUNK_BYTES)
    pieces = list(container.compress(source, MIB))
    assert all(crc32c(piece.data) == piece.crc for piece in pieces)
    assert all(len(piece.data) == MIB for piece in pieces[:-1])
    return b"".join(piece.data for piece in pieces)


def unpack(packed):
    blob = container.unwrap(Stored(packed))
    return blob.read(0, blob.size)


def forge(block, size, mask=0, end=None, version=1):
    """One block, packed as docs/storage.md says, with checksums that are right."""
    table = struct.pack("<QIB", len(block) if end is None else end, crc32c(block), mask)
    fields = struct.pack("<QII", size, crc32c(table), version)
    return block + table + fields + struct.pack("<I", crc32c(fields)) + b"SLFTPLNZ"


def stretch(kind, size):
    values = np.frombuffer(floats(2 * size + 4)[: (size // 2 + 1) * 4], np.float32)
    return {
        "fp32": values.tobytes,
        "bf16": values.view(np.uint16)[1::2].tobytes,
        "zeros": lambda: bytes(size),
        "noise": lambda: np.random.default_rng(size).bytes(size),
    }[kind]()[:size]


sizes = st.integers(1, 200) | st.integers(MIB - 5, MIB + 5)
stretches = st.builds(stretch, st.sampled_from(["fp32", "bf16", "zeros", "noise"]), sizes)


@settings(max_examples=40)
@given(st.lists(stretches, min_size=1, max_size=3), st.lists(st.floats(0, 1), max_size=6))
def test_any_mixture_comes_back_by_any_ranges(parts, cuts):
    data = b"".join(parts)
    blob = container.unwrap(Stored(pack(data)))
    edges = sorted([0, len(data), *(int(cut * len(data)) for cut in cuts)])
    got = b"".join(blob.read(edges[i], edges[i + 1] - edges[i]) for i in range(len(edges) - 1))
    assert same(got, data)


@pytest.mark.parametrize(
    ("kind", "mask", "most"),
    [("fp32", 0b1000, 0.84), ("bf16", 0b1010, 0.69), ("zeros", 0b1111, 0.001), ("noise", 0, 1.001)],
)
def test_only_the_planes_that_are_not_noise_are_coded(kind, mask, most):
    packed = pack(stretch(kind, MIB))
    assert packed[-29] == mask
    assert len(packed) <= most * MIB


def test_small_neighbouring_reads_fetch_their_block_once():
    data = floats(4 * MIB)
    stored = Stored(pack(data))
    blob = container.unwrap(stored)
    for offset in range(MIB, 2 * MIB, 4096):
        assert same(blob.read(offset, 4096), data[offset : offset + 4096])
    assert stored.read_bytes < MIB


def test_no_flipped_bit_or_truncation_goes_unnoticed():
    data = bytes(floats(8003))
    packed = pack(data)
    assert len(packed) < len(data)
    for position in range(len(packed)):
        damaged = bytearray(packed)
        damaged[position] ^= 1 << position % 8
        if position < len(packed) - len(container.MAGIC):
            with pytest.raises(CorruptError):
                unpack(damaged)
        else:  # No longer a container, so the shard's own footer is found missing.
            assert unpack(damaged) == damaged
        assert unpack(packed[:position]) != data
        if 0 < position <= len(packed) - len(container.MAGIC):
            with pytest.raises(CorruptError):
                unpack(packed[position:])


@pytest.mark.parametrize(
    "packed",
    [
        forge(b"x", size=(1 << 64) - 1),
        forge(b"x", size=1 << 39),
        forge(b"x", size=0),
        forge(b"x", size=2),
        forge(b"x", size=1, end=1 << 60),
        forge(b"not a frame", size=400, mask=15),
        forge(zstandard.compress(bytes(64 * MIB)), size=4000, mask=15),
        forge(zstandard.ZstdCompressor(write_content_size=False).compress(bytes(40)), 40, 15),
        forge(bytes(2 * MIB), size=MIB),
    ],
    ids=lambda _: "",
)
def test_lies_with_good_checksums_are_refused_in_little_memory(packed):
    tracemalloc.start()
    try:
        with pytest.raises(CorruptError, match="damaged"):
            unpack(packed)
        assert tracemalloc.get_traced_memory()[1] < 2 * MIB
    finally:
        tracemalloc.stop()


def test_a_newer_format_is_not_taken_for_damage():
    assert unpack(forge(b"x", size=1)) == b"x"
    with pytest.raises(InputError, match="format 2: upgrade"):
        unpack(forge(b"x", size=1, version=2))


def fixture_bytes():
    """Two blocks: one of zeros, and one with a noisy plane and a ragged end."""
    words = (bytes([crc32c(b"%d" % i) % 256, 0, i % 3, 60]) for i in range(2000))
    return bytes(MIB) + b"".join(words) + b"end"


def test_format_1_still_opens():
    assert same(read(open_store(str(Path(__file__).parent)), "container-v1.bin"), fixture_bytes())


def test_compressing_to_s3_holds_under_a_tenth_of_a_shard(s3_uri):
    store = open_store(s3_uri)
    write(store, "warm-up", b"connects")
    data = bytes(floats(10 * MIB)) * 30
    out = memoryview(bytearray(len(data)))
    tracemalloc.start()
    try:
        write(store, "shard", data)
        with store.open_blob("shard") as blob:
            blob.read_into(0, out)
        assert tracemalloc.get_traced_memory()[1] < len(data) / 10
    finally:
        tracemalloc.stop()
    assert same(out, data)
