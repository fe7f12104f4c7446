"""Keeping processes from outliving the run."""

import ctypes
import os
import signal

_PR_SET_PDEATHSIG = 1


def die_with(parent: int | None) -> None:
    """Has the kernel kill this process when `parent` dies, however it dies. None undoes that."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, 0 if parent is None else signal.SIGKILL)
    if parent is not None and os.getppid() != parent:
        os._exit(1)
