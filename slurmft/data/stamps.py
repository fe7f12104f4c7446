"""Tells whether a data file still holds the tokens that it held when it was listed.

The time of a file's last change settles that with no read. If the time differs, as after a copy or
a `touch`, a digest decides. It covers a small file, and evenly spaced windows of a large one.
"""

import os
import time
from hashlib import blake2b

import numpy as np
from msgspec.structs import replace

from slurmft.data import text
from slurmft.data.paths import reading
from slurmft.data.source import Source, Stamp
from slurmft.errors import InputError
from slurmft.system.files import retrying

_WINDOW_BYTES = 16 << 10  # Catalogs keep digests, so this must never change.
_MIN_WINDOWS, _MAX_WINDOWS, _WINDOWS_IN_ALL = 3, 1024, 16_384
# A file that changes twice within one tick of its file system's clock keeps its time.
_TICK_NS = 2 * 10**9


@retrying
def stamped(source: Source, among: int) -> Source:
    """The source with a stamp of today. It is one of `among` files, which share the reading.

    This raises InputError if the source has a stamp already, and the file no longer matches it.
    """
    windows = max(_MIN_WINDOWS, min(_MAX_WINDOWS, _WINDOWS_IN_ALL // among))
    with reading(source.path):
        if source.kind == "text in memory":
            check_content(source, content := text.content(source.path))
            return replace(source, stamp=Stamp(0, 0, _hash(content)))
        with open(source.path, "rb", buffering=0) as file:
            if stamp := source.stamp:
                changed_ns = check_file(source, file.fileno(), stamp.changed_ns)
            else:
                changed_ns = _changed_ns(file.fileno())
                stamp = Stamp(0, windows, _digest(source, file.fileno(), windows))
    return replace(source, stamp=replace(stamp, changed_ns=changed_ns))


def check_file(source: Source, descriptor: int, sound_ns: int) -> int:
    """`sound_ns` is a time of change with which the file was found sound. Returns the next one."""
    if not (stamp := source.stamp) or os.fstat(descriptor).st_ctime_ns == sound_ns:
        return sound_ns
    changed_ns = _changed_ns(descriptor)
    resized = source.kind == "tokens" and os.fstat(descriptor).st_size != _end(source)
    if resized or _digest(source, descriptor, stamp.windows) != stamp.digest:
        raise _replaced(source)
    return changed_ns


def check_content(source: Source, content: bytes) -> None:
    if source.stamp and _hash(content) != source.stamp.digest:
        raise _replaced(source)


def _replaced(source: Source) -> InputError:
    return InputError(
        f"{source.path} has changed since the run listed it: put the original back, or start a "
        "new run for the new data"
    )


def _changed_ns(descriptor: int) -> int:
    """This is 0, which matches no file, for a change so recent that another might not show."""
    changed_ns = os.fstat(descriptor).st_ctime_ns
    return 0 if abs(time.time_ns() - changed_ns) < _TICK_NS else changed_ns


def _end(source: Source) -> int:
    return source.offset_bytes + source.tokens * np.dtype(source.dtype).itemsize


def _digest(source: Source, descriptor: int, windows: int) -> str:
    """Only the listed tokens count, since a text may grow."""
    size = _end(source) - source.offset_bytes
    length, count = min(_WINDOW_BYTES, size), min(windows, -(-size // _WINDOW_BYTES))
    starts = (source.offset_bytes + (size - length) * n // max(count - 1, 1) for n in range(count))
    return _hash(b"".join(os.pread(descriptor, length, start) for start in starts))


def _hash(data: bytes) -> str:
    return blake2b(data, digest_size=8).hexdigest()
