"""Replacing a file in one move. Internal."""

import os
import tempfile
from pathlib import Path


def replace_file(path: Path, data: bytes, *, private: bool = False, sync: bool = True) -> None:
    """Readers see the old contents or the new, never a mixture."""
    fd, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(fd, "wb") as file:
            if not private:
                os.fchmod(fd, path.parent.stat().st_mode & 0o644)
            file.write(data)
            file.flush()
            if sync:
                os.fsync(fd)
        os.replace(temporary, path)
    except OSError:
        os.unlink(temporary)
        raise
