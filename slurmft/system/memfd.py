"""Files that are only in memory. Conda's builds of Python have no `os.memfd_create`."""

import ctypes
import os

_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def memfd_create(name: str) -> int:
    if (fd := int(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return fd
