"""The files behind each path, with their sizes and types, found once and kept in one file.

Without it every rank would open every file at every restart, and a file that appeared in a folder
meanwhile would change the order of samples in the middle of a run. A stored catalog also stamps
each file, so that one that has been replaced is refused.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self, TypeVar

import msgspec

from slurmft.data import mixups
from slurmft.data.formats import files_of, open_source
from slurmft.data.source import Source
from slurmft.data.stamps import stamped, windows_for
from slurmft.errors import InputError
from slurmft.system.files import exists, raise_if_transient, replace_file, retrying

FORMAT_VERSION = 2  # Format 1 had no vocabularies and no stamps.
MAX_BYTES = 512 << 20
USED_SUFFIX = ".used"  # An empty file beside a run's catalog: a script has trained on that list.

_THREADS = 16
_FILES_PER_TASK = 256
_T = TypeVar("_T")
_R = TypeVar("_R")


class _Versioned(msgspec.Struct):
    version: int


class Catalog(_Versioned, kw_only=True):
    """Owns the list of sources for each path that it has been asked about."""

    version: int = FORMAT_VERSION
    dtype: str
    entries: dict[str, list[Source]] = {}
    # False for a run that has trained already: it goes on as it began, whatever its data is.
    refuses_mixups: bool = True

    @classmethod
    @retrying
    def load(cls, file: Path | None, dtype: str) -> Self:
        """The catalog is empty if there is no such file, or if it was made for another dtype."""
        if file is None or not exists(file):
            return cls(dtype=dtype)
        try:
            if not file.is_file() or file.stat().st_size > MAX_BYTES:
                raise ValueError(f"it is not a file of at most {MAX_BYTES >> 20} MiB")
            stored = file.read_bytes()
            version = msgspec.json.decode(stored, type=_Versioned).version
            if not 1 <= version <= FORMAT_VERSION:
                raise ValueError(f"it has format {version}, and the last known is {FORMAT_VERSION}")
            catalog = msgspec.json.decode(stored, type=cls)
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
            raise_if_transient(error)
            raise InputError(f"cannot read {file} as a catalog of data files: {error}") from None
        return catalog if catalog.dtype == dtype else cls(dtype=dtype)

    def stamp(self) -> None:
        """Records what each file holds. Raises InputError if one has changed since its stamp."""
        listed = [source for sources in self.entries.values() for source in sources]
        windows = windows_for(listed)
        fresh = iter(in_threads(lambda some: [stamped(s, windows) for s in some], listed))
        self.entries = {path: [next(fresh) for _ in old] for path, old in self.entries.items()}

    def save(self, file: Path) -> None:
        """Any number of ranks may do this at once: a reader sees one whole file."""
        self.version = FORMAT_VERSION
        try:
            replace_file(file, msgspec.json.encode(self))
        except OSError as error:
            raise_if_transient(error)
            raise InputError(f"cannot write {file}: {error.strerror}") from None
        except UnicodeEncodeError as error:
            raise InputError(f"the name {error.object!r} is not UTF-8: rename it") from None

    def sources(self, paths: Sequence[str]) -> list[list[Source]]:
        """The sources of each path. Only paths that are not listed yet touch the file system."""
        if not paths:
            raise InputError(
                "data.paths is empty: list token or text files, Megatron prefixes, folders or "
                'globs, as data.paths=["/data/corpus"]'
            )
        paths = [_anchored(path) for path in paths]
        new = [path for path in dict.fromkeys(paths) if path not in self.entries]
        listed = in_threads(lambda some: [files_of(path) for path in some], new)
        files = [file for each in listed for file in each]
        opened = iter(in_threads(lambda some: [open_source(f, self.dtype) for f in some], files))
        for path, each in zip(new, listed, strict=True):
            self.entries[path] = [next(opened) for _ in each]
            if self.refuses_mixups:
                mixups.check_path(path, self.entries[path])
        if new and self.refuses_mixups:
            mixups.check_tokenizers(source for each in self.entries.values() for source in each)

        spellings: dict[str, str] = {}
        for path in paths:
            for source in self.entries[path]:
                if spellings.setdefault(source.path, path) != path:
                    raise InputError(
                        f"{spellings[source.path]} and {path} name the same dataset, "
                        f"{source.path}: list it once"
                    )
        return [self.entries[path] for path in paths]


def in_threads(work: Callable[[Sequence[_T]], list[_R]], files: Sequence[_T]) -> list[_R]:
    """On a shared file system each look at a file is a round trip, so many go at once."""
    if len(files) <= _FILES_PER_TASK:
        return work(files)
    tasks = [files[at : at + _FILES_PER_TASK] for at in range(0, len(files), _FILES_PER_TASK)]
    with ThreadPoolExecutor(_THREADS) as pool:
        return [result for results in pool.map(work, tasks) for result in results]


def _anchored(path: str) -> str:
    """Makes a path absolute, since files are opened late, perhaps after a change of directory."""
    if not path:
        raise InputError("a data path is an empty string: is a variable unset?")
    if "://" in path or os.path.isabs(path):
        return path
    return os.path.join(os.getcwd(), os.path.expanduser(path))
