"""Memory for one shard, which other processes can map and which cannot leak.

A slot is a memfd. It has no name in any file system, so it lasts exactly as long as some process
holds its descriptor or its mapping.
"""

import contextlib
import mmap
import os
from typing import Self

from slurmft.checkpoint import _copy
from slurmft.system.memfd import memfd_create


class Slot:
    """Owns a memfd and its mapping. It is never resized: a bigger shard gets a new slot."""

    def __init__(self, fd: int) -> None:
        """Takes over `fd`, and maps all of it."""
        self.fd = fd
        self.capacity = os.fstat(fd).st_size
        self._mapping = mmap.mmap(fd, self.capacity)
        self.view = memoryview(self._mapping)

    @classmethod
    def create(cls, capacity: int, name: str) -> Self:
        """Uses no memory until it is warmed or written."""
        fd = memfd_create(name)
        try:
            os.ftruncate(fd, capacity)
            return cls(fd)
        except BaseException:
            os.close(fd)
            raise

    def warm(self) -> None:
        """Faults the pages in: a copy into fresh ones is ten times slower."""
        _copy.populate(self.view)

    def close(self) -> None:
        if self.fd < 0:
            return
        os.close(self.fd)
        self.fd = -1
        # If views of it are still in use, the mapping goes with the last of them.
        with contextlib.suppress(BufferError):
            self.view.release()
            self._mapping.close()
        self.view = memoryview(b"")
        del self._mapping
