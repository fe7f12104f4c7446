"""Stands in for a rank's environment variables in a zygote, and tells whether anything read them.

Compiled code calls getenv unseen. So each variable's name ends one page of memory, and its value
begins the next. That page does not exist until it is read, and the kernel tells whether it does.
"""

import ctypes
import mmap
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

_PAGE = mmap.PAGESIZE
# This copies the whole environment, and keeps only its own variables. transformers imports it.
_BLIND = ("fsspec.config", "set_conf_env")
_libc = ctypes.CDLL(None)
_libc.getenv.restype = ctypes.c_void_p


class RankVariables:
    """Owns the stand-ins' memory, which must last as long as the process."""

    def __init__(self, names: Iterable[str]) -> None:
        names = list(names)
        self._memory = mmap.mmap(-1, 2 * _PAGE * len(names), mmap.MAP_PRIVATE)
        self._memory.madvise(mmap.MADV_NOHUGEPAGE)
        self._start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._values = {name: (2 * number + 1) * _PAGE for number, name in enumerate(names)}
        self._read: set[bytes] = set()
        for name, offset in self._values.items():
            os.environ[name], entry = "", os.fsencode(name) + b"="
            self._memory[offset - len(entry) : offset] = entry
            _libc.putenv(ctypes.c_void_p(self._start + offset - len(entry)))

    def watch_python(self) -> None:
        """Python keeps its own copy of the environment. This cannot be undone."""
        read, plain = self._read, type(os.environ)

        class Watched(plain):  # type: ignore[valid-type, misc]
            def __getitem__(self, name: Any) -> Any:
                value, caller = super().__getitem__(name), sys._getframe(1)
                if (caller.f_globals.get("__name__"), caller.f_code.co_name) != _BLIND:
                    read.add(os.fsencode(name))
                return value

        os.environ.__class__ = os.environb.__class__ = Watched

    def used(self) -> list[str]:
        """Those that have been read, set or removed."""
        pages = ctypes.create_string_buffer(len(self._memory) // _PAGE)
        if _libc.mincore(ctypes.c_void_p(self._start), ctypes.c_size_t(len(self._memory)), pages):
            return list(self._values)
        return [
            name
            for name, offset in self._values.items()
            if pages.raw[offset // _PAGE] & 1
            or os.fsencode(name) in self._read
            or _libc.getenv(os.fsencode(name)) != self._start + offset
        ]

    def fill(self, variables: Mapping[str, str]) -> None:
        """Gives a rank's values to any code that has kept what getenv returned."""
        for name, offset in self._values.items():
            value = os.fsencode(variables.get(name, ""))[: _PAGE - 1]
            self._memory[offset : offset + len(value)] = value
            del os.environ[name]
