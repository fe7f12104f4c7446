"""Many sources as one stream of tokens.

Each read maps only its own window of a file. A mapping kept for the whole run would gain page
tables at every random read: gigabytes of them, over terabytes of data.
"""

import bisect
import itertools
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from slurmft.data import stamps, text
from slurmft.data.paths import reading
from slurmft.data.source import Source, check_size
from slurmft.errors import InputError
from slurmft.system import files

MAX_OPEN_FILES = 64

_LISTED = "the catalog, made before it changed,"


class TokenStream:
    """Owns the open descriptors and any text in memory. It opens no file until that is read."""

    def __init__(self, sources: Sequence[Source], vocab_size: int | None = None) -> None:
        if vocab_size is not None and vocab_size < 256:
            for source in sources:
                if source.kind != "tokens":
                    raise InputError(
                        f"{source.path} is text, whose tokens are bytes: "
                        f"model.vocab_size must be at least 256, not {vocab_size}"
                    )
        self.sources = sources
        self.starts = [0, *itertools.accumulate(source.tokens for source in self.sources)]
        self.tokens = self.starts[-1]
        self.vocab_size = vocab_size
        self._contents: dict[str, bytes] = {}
        self._descriptors: dict[str, int] = {}  # the most recently used is last
        self._sound_ns: dict[str, int] = {}  # for files that have been touched since their stamps
        weakref.finalize(self, _close, self._descriptors)

    def read(self, start: int, count: int) -> np.ndarray:
        """Tokens as int64, each checked against the vocabulary."""
        pieces = []
        for source, first, length in self.spans(start, count):
            tokens = self._load(source, first, length)
            bad = tokens < 0
            if self.vocab_size is not None:
                bad |= tokens >= self.vocab_size
            if bad.any():
                at = int(bad.argmax())
                raise InputError(
                    f"{source.path} has token {tokens[at]} at position {first + at:,}, outside the "
                    f"vocabulary (model.vocab_size = {self.vocab_size}): "
                    "use the size of the tokenizer that made this file"
                )
            pieces.append(tokens)
        return np.concatenate(pieces)

    def prefetch(self, start: int, count: int) -> None:
        """Has the kernel fetch these tokens in the background, so that a later read is warm."""
        for source, first, length in self.spans(start, count):
            if source.kind != "text in memory":
                width = np.dtype(source.dtype).itemsize
                offset = source.offset_bytes + first * width
                with suppress(OSError):  # The read will meet the error, and wait it out.
                    descriptor = self._open(source)
                    os.posix_fadvise(descriptor, offset, length * width, os.POSIX_FADV_WILLNEED)

    def spans(self, start: int, count: int) -> Iterator[tuple[Source, int, int]]:
        end = start + count
        while start < end:
            index = bisect.bisect_right(self.starts, start) - 1
            length = min(end, self.starts[index + 1]) - start
            yield self.sources[index], start - self.starts[index], length
            start += length

    @files.retrying
    def _load(self, source: Source, first: int, length: int) -> np.ndarray:
        dtype = np.dtype(source.dtype)
        offset = source.offset_bytes + first * dtype.itemsize
        if source.kind == "text in memory":
            return np.frombuffer(self._content(source), dtype, length, offset).astype(np.int64)
        lead = offset % mmap.ALLOCATIONGRANULARITY
        size = lead + length * dtype.itemsize
        descriptor = self._open(source)
        try:
            # A page fault turns an I/O error into SIGBUS, so a plain read fetches the pages first.
            os.pread(descriptor, size, offset - lead)
            window = mmap.mmap(descriptor, size, access=mmap.ACCESS_READ, offset=offset - lead)
        except OSError:  # An eviction breaks a descriptor for good.
            with suppress(OSError):
                os.close(self._descriptors.pop(source.path))
            raise
        except ValueError:
            raise InputError(f"{source.path} was truncated while in use: restore it") from None
        with window:
            tokens = np.frombuffer(window, dtype, length, lead).astype(np.int64)
        if source.stamp:  # This comes after the read, since a file may be rewritten while open.
            sound_ns = self._sound_ns.get(source.path, source.stamp.changed_ns)
            if (now_ns := stamps.check_file(source, descriptor, sound_ns)) != sound_ns:
                self._sound_ns[source.path] = now_ns
        return tokens

    def _content(self, source: Source) -> bytes:
        if source.path not in self._contents:
            with reading(source.path):
                content = text.content(source.path)
            check_size(source.path, len(content), source.tokens, _LISTED)
            stamps.check_content(source, content)
            self._contents[source.path] = content
        return self._contents[source.path]

    def _open(self, source: Source) -> int:
        descriptor = self._descriptors.pop(source.path, None)
        if descriptor is None:
            if len(self._descriptors) == MAX_OPEN_FILES:
                os.close(self._descriptors.pop(next(iter(self._descriptors))))
            with reading(source.path):
                if source.kind == "tokens":  # text may grow, but these must have been rewritten
                    size = source.offset_bytes + source.tokens * np.dtype(source.dtype).itemsize
                    check_size(source.path, os.path.getsize(source.path), size, _LISTED)
                descriptor = os.open(source.path, os.O_RDONLY)
        self._descriptors[source.path] = descriptor
        return descriptor


def _close(descriptors: dict[str, int]) -> None:
    for descriptor in descriptors.values():
        with suppress(OSError):
            os.close(descriptor)
