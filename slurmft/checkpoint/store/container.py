"""The compressed form of a blob: independent blocks, then a table of them, then a footer.

zstandard gains little on floats as they lie, because it sees exponents and noise interleaved. Each
block is therefore split into byte planes, and only the planes that are not noise are coded.
docs/storage.md gives the format.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import zstandard

from slurmft.checkpoint import _copy, _transfer
from slurmft.checkpoint.store.blob import MAX_BLOB_BYTES, Blob, Piece, Source, read_twice
from slurmft.errors import CorruptError, InputError

MAGIC = b"SLFTPLNZ"
BLOCK_BYTES = 1 << 20
_VERSION = 1
_ENTRY = struct.Struct("<QIB")  # the block's stored end, its CRC32C, the mask of its coded planes
_FIELDS = struct.Struct("<QII")  # uncompressed size, the table's CRC32C, version
_FOOTER = struct.Struct(f"<{_FIELDS.size}sI8s")  # those fields, their CRC32C, magic
_READ_THREADS = 8

# Exponents are skewed but do not repeat, so looking for matches costs both time and ratio. This
# is as close to entropy coding alone as the package's parameters get.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7
)


def compress(source: Source, piece_bytes: int) -> Iterator[Piece]:
    """The container, made as it is asked for. Each piece but the last has exactly `piece_bytes`.

    Some stores refuse parts of unequal size. `piece_bytes` must be BLOCK_BYTES or more.
    """
    compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
    table = bytearray()
    stored_bytes = used = piece_crc = 0
    capacity = min(len(source.data), piece_bytes + BLOCK_BYTES)
    buffer = memoryview(bytearray(capacity))
    for block in _verified_blocks(source):
        size, mask = _encode(block, buffer[used : used + len(block)], compressor)
        crc = _copy.crc32c(buffer[used : used + size])
        stored_bytes += size
        table += _ENTRY.pack(stored_bytes, crc, mask)
        if used + size > piece_bytes:  # The end of this block begins the next piece.
            yield Piece(buffer[:piece_bytes], _copy.crc32c(buffer[used:piece_bytes], piece_crc))
            rest, buffer = buffer[piece_bytes : used + size], memoryview(bytearray(capacity))
            buffer[: len(rest)] = rest
            used, piece_crc = len(rest), _copy.crc32c(rest)
            del rest  # It would keep the last buffer alive.
        else:
            used, piece_crc = used + size, _copy.crc32c_combine(piece_crc, crc, size)
    fields = _FIELDS.pack(len(source.data), _copy.crc32c(table), _VERSION)
    trailer = table + _FOOTER.pack(fields, _copy.crc32c(fields), MAGIC)
    last = memoryview(b"".join([buffer[:used], trailer]))
    for start in range(0, len(last), piece_bytes):
        piece = last[start : start + piece_bytes]
        yield Piece(piece, _copy.crc32c(piece[used:], piece_crc))
        used = piece_crc = 0


def _verified_blocks(source: Source) -> Iterator[memoryview]:
    """Checks each block just before its turn, so that it is read from main memory only once."""
    pieces = source.pieces(BLOCK_BYTES)
    verified_bytes = 0
    for start in range(0, len(source.data), BLOCK_BYTES):
        block = source.data[start : start + BLOCK_BYTES]
        while verified_bytes < start + len(block):
            piece = next(pieces)
            piece.verify(source.action)
            verified_bytes += len(piece.data)
        yield block


def _encode(
    block: memoryview, out: memoryview, compressor: zstandard.ZstdCompressor
) -> tuple[int, int]:
    """Returns the stored size, which is never more than the block's, and the mask."""
    if mask := _transfer.split_planes(block, out):
        plain_bytes = len(block) - _transfer.coded_bytes(len(block), mask)
        frame = compressor.compress(out[plain_bytes:])
        if (size := plain_bytes + len(frame)) < len(block):
            out[plain_bytes:size] = frame
            return size, mask
    out[:] = block
    return len(block), 0


def unwrap(stored: Blob) -> Blob:
    """The blob that `stored` holds: itself, unless it is a container."""
    return read_twice(lambda: _unwrap(stored))


def _unwrap(stored: Blob) -> Blob:
    footer = stored.read(max(0, stored.size - _FOOTER.size), min(stored.size, _FOOTER.size))
    if not footer.endswith(MAGIC):
        return stored
    fields, crc, _ = _FOOTER.unpack(footer.rjust(_FOOTER.size))
    if _copy.crc32c(fields) != crc:
        raise _damaged(stored, "its footer")
    size, table_crc, version = _FIELDS.unpack(fields)
    if version != _VERSION:
        raise InputError(f"{stored.uri} is compressed in format {version}: upgrade slurmft")
    table_bytes = -(-size // BLOCK_BYTES) * _ENTRY.size
    table_start = stored.size - _FOOTER.size - table_bytes
    if not 0 < size <= MAX_BLOB_BYTES or table_start < 0:
        raise _damaged(stored, "its footer")
    table = stored.read(table_start, table_bytes)
    blocks_end = _ENTRY.unpack_from(table, -_ENTRY.size)[0]
    if _copy.crc32c(table) != table_crc or blocks_end != table_start:
        raise _damaged(stored, "its block table")
    return _Container(stored, size, table)


def _damaged(blob: Blob, what: str) -> CorruptError:
    return CorruptError(f"{blob.uri} cannot be decompressed: {what} is damaged")


class _Container(Blob):
    """Reads a compressed blob. Owns the stored blob, its table, and the last block read in part."""

    def __init__(self, stored: Blob, size: int, table: bytearray) -> None:
        super().__init__(stored.uri, size)
        self._stored = stored
        self._table = table
        self._partly_read = (-1, memoryview(b""))  # Small neighbouring reads share a block.

    def close(self) -> None:
        self._stored.close()

    def _start(self, index: int) -> int:
        """Where a block is stored."""
        return _ENTRY.unpack_from(self._table, (index - 1) * _ENTRY.size)[0] if index else 0

    def _read_into(self, offset: int, out: memoryview) -> None:
        blocks = range(offset // BLOCK_BYTES, -(-(offset + len(out)) // BLOCK_BYTES))
        index, block = self._partly_read
        if index == blocks[0]:
            _copy_overlap(block, index * BLOCK_BYTES, out, offset)
            blocks = blocks[1:]
        # Long requests are efficient, but all threads' buffers must stay a small share of a shard.
        run_blocks = min(max(1, self.size // BLOCK_BYTES // (16 * _READ_THREADS)), 16)
        runs = [blocks[i : i + run_blocks] for i in range(0, len(blocks), run_blocks)]

        def read(run: range) -> None:
            read_twice(lambda: self._read_run(run, offset, out))

        if len(runs) == 1:
            read(runs[0])
        elif runs:
            with ThreadPoolExecutor(_READ_THREADS, "slurmft-read") as pool:
                list(pool.map(read, runs))

    def _read_run(self, run: range, offset: int, out: memoryview) -> None:
        """Fetches consecutive blocks in one read, and decodes the part of them that is in `out`."""
        if not all(0 < self._start(i + 1) - self._start(i) <= BLOCK_BYTES for i in run):
            raise _damaged(self, "its block table")
        base = self._start(run.start)
        fetched = memoryview(self._stored.read(base, self._start(run.stop) - base))
        decompressor = zstandard.ZstdDecompressor()
        for index in run:
            stored = fetched[self._start(index) - base : self._start(index + 1) - base]
            start = index * BLOCK_BYTES
            size = min(BLOCK_BYTES, self.size - start)
            if offset <= start <= offset + len(out) - size:
                self._decode(index, stored, out[start - offset :][:size], decompressor)
            else:
                block = memoryview(bytearray(size))
                self._decode(index, stored, block, decompressor)
                _copy_overlap(block, start, out, offset)
                self._partly_read = (index, block)

    def _decode(
        self,
        index: int,
        stored: memoryview,
        out: memoryview,
        decompressor: zstandard.ZstdDecompressor,
    ) -> None:
        _, crc, mask = _ENTRY.unpack_from(self._table, index * _ENTRY.size)
        coded_bytes = _transfer.coded_bytes(len(out), mask)
        plain, frame = stored[: len(out) - coded_bytes], stored[len(out) - coded_bytes :]
        try:
            if _copy.crc32c(stored) != crc:
                raise ValueError("wrong checksum")
            if not mask:
                out[:] = stored
                return
            # The decompressor allocates whatever a frame claims to hold.
            if zstandard.frame_content_size(frame) != coded_bytes:
                raise ValueError("wrong size")
            _transfer.join_planes(plain, decompressor.decompress(frame), mask, out)
        except (ValueError, zstandard.ZstdError) as error:
            raise _damaged(self, f"block {index}") from error


def _copy_overlap(block: memoryview, block_offset: int, out: memoryview, offset: int) -> None:
    start, stop = max(block_offset, offset), min(block_offset + len(block), offset + len(out))
    out[start - offset : stop - offset] = block[start - block_offset : stop - block_offset]
