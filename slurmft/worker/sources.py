"""Gives every process of a launch the same version of the user's code, whatever is edited later.

The first process to read a file leaves a copy in the run directory, and the others follow the copy.
Otherwise a replacement would train with newer code than the survivors beside it. A launch that
nobody started by hand, such as a requeue, goes on with the last one's copies.
"""

import hashlib
import os
import secrets
import sys
import time
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

from slurmft.system import files
from slurmft.worker.import_effects import is_installed

_get_code, _get_data = SourceFileLoader.get_code, SourceFileLoader.get_data


def pin(folder: Path) -> None:
    """From now on this process loads the script and the user's modules as they were first read.

    A process that is forked later calls this again.
    """
    began_at = time.time()

    def first_version(loader: SourceFileLoader, path: str) -> bytes | None:
        """Returns None if the file itself will do."""
        if is_installed(path) or loader.name.startswith("slurmft."):
            return None
        current = None
        with suppress(FileNotFoundError):
            current = _get_data(loader, path)
            # Code that this process has generated may rightly differ from rank to rank.
            is_new = os.stat(path).st_mtime > began_at - 1
            may_add = not is_new or Path(path).resolve().is_relative_to(sys.path[0])
        first = _first(folder, path, current if current is not None and may_add else None)
        if first is None or first == current:
            return None
        print(f"slurmft: {path} has changed, which holds once you launch the run again", flush=True)
        return first

    def pinned_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if (source := first_version(loader, loader.path)) is None:
            return _get_code(loader, name)
        return loader.source_to_code(source, loader.path)

    def pinned_data(loader: SourceFileLoader, path: str) -> bytes:
        is_script = loader.name == "__main__" and path == loader.path
        source = first_version(loader, path) if is_script else None
        return _get_data(loader, path) if source is None else source

    SourceFileLoader.get_code = pinned_code  # type: ignore[method-assign, assignment]
    SourceFileLoader.get_data = pinned_data  # type: ignore[method-assign, assignment]


def read(loader: SourceFileLoader) -> bytes:
    """The source that this process would run for a module."""
    return SourceFileLoader("__main__", loader.path).get_data(loader.path)


def _first(folder: Path, path: str, offer: bytes | None) -> bytes | None:
    """Returns the file's copy, which `offer` becomes if there is none yet."""
    name = hashlib.sha256(os.fsencode(os.path.abspath(path))).hexdigest()[:16]
    copy = folder / f"{name}-{Path(path).name}"
    with suppress(OSError):  # A full run directory must not keep the ranks from starting.
        if offer is not None and not files.exists(copy):
            make_folder(folder)
            draft = folder / f".{secrets.token_hex(8)}"
            files.replace_file(draft, offer, private=True, sync=False)
            with suppress(FileExistsError):  # Unlike a rename, a link lets the first one win.
                os.link(draft, copy)
            files.remove_file(draft)
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return read_own(copy)
    return None


def read_own(path: Path) -> bytes:
    if files.status_of(path).st_uid != os.getuid():
        raise PermissionError(f"{path} belongs to another user, so it is not used")
    return files.read_file(path)


def make_folder(folder: Path) -> None:
    for each in (folder.parent, folder):
        files.make_folder(each, 0o700)  # It holds code that workers will run.
