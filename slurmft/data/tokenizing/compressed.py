"""A file's bytes, whether or not it is compressed. Its first bytes decide, and not its name."""

import gzip
import io
import re
from typing import Any

import zstandard

from slurmft.errors import InputError

# pzstd begins with a skippable frame.
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
_ZSTD_STEP_BYTES = 512  # which can expand to 16 MiB
_REPACK = "unpack it, or compress it with gzip or zstd"
_EXPORT = "export its text as JSON Lines"
_UNREAD = {
    rb"\xfd7zXZ\0": f"compressed with xz: {_REPACK}",
    rb"BZh\d1AY&SY": f"compressed with bzip2: {_REPACK}",
    rb"PK\x03\x04": "a zip archive: unpack it",
    rb"(?s).{257}ustar[\0 ][0 ][0\0]": "a tar archive: unpack it",
    rb"PAR1\x15": f"a Parquet file: {_EXPORT}",
    rb"ARROW1\0|\xff\xff\xff\xff": f"an Arrow file: {_EXPORT}",
    rb"version https://git-lfs": "a Git LFS pointer: fetch the file itself, with `git lfs pull`",
}


def decompressed(path: str, file: io.BufferedReader) -> io.BufferedReader:
    if file.peek().startswith(b"\x1f\x8b"):
        file = io.BufferedReader(gzip.GzipFile(fileobj=file))
    elif _ZSTD.match(file.peek()):
        file = io.BufferedReader(_ZstdReader(file))
    for start, what in _UNREAD.items():
        if re.match(start, file.peek()):
            raise InputError(f"{path} is {what}")
    return file


class _ZstdReader(io.RawIOBase):
    """Owns a zstd stream's state. zstandard's own reader would not notice a truncated file."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)
        self._frame = self._decompressor.decompressobj()
        self._ready = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._ready.readinto(buffer)):
            packed = self._frame.unused_data or self._file.read(_ZSTD_STEP_BYTES)
            if not packed:
                if self._frame.eof:
                    return 0
                raise EOFError("it ends inside a zstd frame")
            if self._frame.eof:
                self._frame = self._decompressor.decompressobj()
            self._ready = io.BytesIO(self._frame.decompress(packed))
        return count
