"""Keeping processes from outliving the run.

`python orphans.py PARENT COMMAND...` becomes a user's command that dies with its parent.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def die_with(parent: int | None) -> None:
    """Has the kernel kill this process when `parent` dies, however it dies. None undoes that."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, 0 if parent is None else signal.SIGKILL)
    if parent is not None and os.getppid() != parent:
        os._exit(1)


if __name__ == "__main__":
    die_with(int(sys.argv[1]))
    # The command must not inherit what the parent blocks, or what Python ignores.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        os.execvp(sys.argv[2], sys.argv[2:])
    except (OSError, ValueError) as error:
        sys.exit(f"cannot run {sys.argv[2]}: {error}")
