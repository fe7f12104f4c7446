"""Tells whether a data file still holds the tokens that it held when it was listed.

The time of a file's last change settles that with no read. If the time differs, as after a copy or
a `touch`, a digest decides. It covers all of a small corpus, and evenly spaced windows of a large
one. An edit could fall between those, so such a file must also keep its time of modification.
"""

import os
import time
from collections.abc import Iterable, Sequence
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
_WHOLE_WINDOWS = 1 << 16  # A corpus of up to 1 GiB is read whole.
# A file that changes twice within one tick of its file system's clock keeps its time.
_TICK_NS = 2 * 10**9


def windows_for(sources: Sequence[Source]) -> int:
    """The most windows to read of each of these files, which share the reading."""
    if sum(map(_size, sources)) <= _WHOLE_WINDOWS * _WINDOW_BYTES:
        return _WHOLE_WINDOWS
    return max(_MIN_WINDOWS, min(_MAX_WINDOWS, _WINDOWS_IN_ALL // len(sources)))


@retrying
def stamped(source: Source, windows: int) -> Source:
    """The source with a stamp of today.

    This raises InputError if the source has a stamp already, and the file no longer matches it.
    """
    with reading(source.path):
        if source.kind == "text in memory":
            check_content(source, content := text.content(source.path))
            return replace(source, stamp=Stamp(0, 0, _hash([content])))
        with open(source.path, "rb", buffering=0) as file:
            if stamp := source.stamp:
                changed_ns = check_file(source, file.fileno(), stamp.changed_ns)
            else:
                changed_ns = _changed_ns(file.fileno())
                is_sampled = _size(source) > windows * _WINDOW_BYTES
                modified_ns = os.fstat(file.fileno()).st_mtime_ns if is_sampled else 0
                stamp = Stamp(0, windows, _digest(source, file.fileno(), windows), modified_ns)
    return replace(source, stamp=replace(stamp, changed_ns=changed_ns))


def check_file(source: Source, descriptor: int, sound_ns: int) -> int:
    """`sound_ns` is a time of change with which the file was found sound. Returns the next one."""
    if not (stamp := source.stamp) or os.fstat(descriptor).st_ctime_ns == sound_ns:
        return sound_ns
    changed_ns = _changed_ns(descriptor)
    resized = source.kind == "tokens" and os.fstat(descriptor).st_size != _end(source)
    if resized or _digest(source, descriptor, stamp.windows) != stamp.digest:
        raise _replaced(source)
    # Whole seconds are compared, since some file systems and copying tools keep no more.
    listed, found = stamp.modified_ns // 10**9, os.fstat(descriptor).st_mtime_ns // 10**9
    if stamp.modified_ns and found != listed:
        raise InputError(
            f"{source.path} has been modified since the run listed it, and is too large to compare "
            f"whole. If its tokens are the same, run `touch -m -d @{listed}` on it, or delete the "
            "run's data-files.json or data-catalogs/*.json to have all files listed again"
        )
    return changed_ns


def check_content(source: Source, content: bytes) -> None:
    if source.stamp and _hash([content]) != source.stamp.digest:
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


def _size(source: Source) -> int:
    return source.tokens * np.dtype(source.dtype).itemsize


def _end(source: Source) -> int:
    return source.offset_bytes + _size(source)


def _digest(source: Source, descriptor: int, windows: int) -> str:
    """Only the listed tokens count, since a text may grow."""
    size = _size(source)
    length, count = min(_WINDOW_BYTES, size), min(windows, -(-size // _WINDOW_BYTES))
    starts = (source.offset_bytes + (size - length) * n // max(count - 1, 1) for n in range(count))
    return _hash(os.pread(descriptor, length, start) for start in starts)


def _hash(parts: Iterable[bytes]) -> str:
    digest = blake2b(digest_size=8)
    for part in parts:
        digest.update(part)
    return digest.hexdigest()
