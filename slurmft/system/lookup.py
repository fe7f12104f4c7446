"""What a path names. Unlike `os.path` and `glob`, these never take an outage for a missing file."""

import fnmatch
import glob
import os
import stat
from collections.abc import Iterator, Sequence

from slurmft.system import files


def is_file(path: str | os.PathLike[str]) -> bool:
    return stat.S_ISREG(_mode(path))


def is_folder(path: str | os.PathLike[str]) -> bool:
    return stat.S_ISDIR(_mode(path))


def is_present(path: str | os.PathLike[str], follow_links: bool = True) -> bool:
    return bool(_mode(path, follow_links))


def matches(folder: str, parts: Sequence[str]) -> Iterator[str]:
    """The paths below `folder` that match the parts of a pattern, as in a recursive `glob`."""
    if not parts:
        yield folder
        return
    part, rest = parts[0], parts[1:]
    if glob.escape(part) == part:
        if is_present(path := os.path.join(folder, part), follow_links=False):
            yield from matches(path, rest)
        return
    names = [name for name in _names(folder) if part[0] == "." or name[0] != "."]
    if part == "**" and is_folder(folder):
        yield from matches(folder, rest)
    for name in fnmatch.filter(names, part):
        path = os.path.join(folder, name)
        if part == "**" and is_folder(path):
            yield from matches(path, parts)
        else:
            yield from matches(path, rest)


@files.retrying
def _mode(path: str | os.PathLike[str], follow_links: bool = True) -> int:
    try:
        return os.stat(path, follow_symlinks=follow_links).st_mode
    except (OSError, ValueError) as error:
        files.raise_if_transient(error)
        return 0


@files.retrying
def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError as error:
        files.raise_if_transient(error)
        return []
