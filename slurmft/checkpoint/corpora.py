"""Which files each live `slurmft.DataLoader` reads, where no catalog keeps that list.

Such a loader is not in the state, yet a file that joins its folder changes the order of all its
samples. So every snapshot notes the list's digest, and a restore compares it.
"""

import weakref
from collections.abc import Mapping

from slurmft.errors import MismatchError

KEY = "corpora"  # in a shard's data state

_live: "weakref.WeakKeyDictionary[object, tuple[str, str]]" = weakref.WeakKeyDictionary()
_restored: dict[str, str] = {}


def follow(loader: object, paths: str, files: str) -> None:
    """`paths` says what the loader was asked for, and `files` what it found."""
    _compare(paths, files)
    _live[loader] = paths, files


def in_use() -> dict[str, str]:
    return dict(_live.values())


def on_restored(saved: Mapping[str, str]) -> None:
    _restored.clear()
    _restored.update(saved)
    for paths, files in in_use().items():
        _compare(paths, files)


def _compare(paths: str, files: str) -> None:
    """Only once for each restore: a script may list a growing folder again later."""
    if (saved := _restored.pop(paths, files)) != files:
        raise MismatchError(
            f"{paths} gave {saved} at the save, and now gives {files}, so samples would be lost "
            "and repeated. Put the files back as they were or, to go on with the new ones, pass "
            "slurmft.DataLoader a `catalog`"
        )
