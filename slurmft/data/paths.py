"""From a folder or a glob to its files, in an order that no locale or file system changes."""

import contextlib
import glob
import os
from collections.abc import Iterator
from pathlib import Path

from slurmft.errors import InputError
from slurmft.system import lookup
from slurmft.system.files import raise_if_transient

MAX_FILES = 1_000_000


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise_if_transient(error)
        raise InputError(
            f"cannot read {error.filename or path}: {error.strerror or error}"
        ) from None


def expand(path: str) -> dict[str, bool]:
    """Each file, and whether it was matched itself rather than found in a folder.

    Hidden files and folders are left out, as a shell does.
    """
    found: dict[str, bool] = {}
    seen: set[str] = set()
    for match in [path] if lookup.is_folder(path) else sorted(_glob(path)):
        is_folder = lookup.is_folder(match)
        for file in _walk(match, seen) if is_folder else [match]:
            found[file] = found.get(file, False) or not is_folder
            if len(found) > MAX_FILES:
                raise InputError(f"{path} has over {MAX_FILES:,} files, which is the limit")
    return dict(sorted(found.items()))


def is_glob(path: str) -> bool:
    return glob.escape(path) != path and not lookup.is_present(path, follow_links=False)


def _glob(pattern: str) -> list[str]:
    # The folders that exist are meant literally, even if their names have brackets.
    root = next(parent for parent in Path(pattern).parents if lookup.is_folder(parent))
    parts = Path(pattern).relative_to(root).parts
    return [str(Path(match)) for match in lookup.matches(str(root), parts)]


def _walk(folder: str, seen: set[str]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in seen:  # links can form a loop
        return
    seen.add(real)
    with os.scandir(folder) as entries:
        listed = sorted((e.path, e.is_dir()) for e in entries if not e.name.startswith("."))
    for path, is_folder in listed:
        yield from _walk(path, seen) if is_folder else [path]
