"""Storage for checkpoints: directories and object stores, behind one interface. Internal."""

import re
from pathlib import Path
from typing import get_args
from urllib.parse import unquote

from slurmft.checkpoint.store.base import Compression, Entry, Store
from slurmft.checkpoint.store.blob import Blob, read_twice
from slurmft.checkpoint.store.directory import DirectoryStore
from slurmft.errors import InputError

__all__ = ["Blob", "Compression", "Entry", "Store", "open_store", "read_twice"]


def open_store(uri: str, compression: Compression = "auto") -> Store:
    """The store at a directory or URI. Nothing is created or contacted."""
    if compression not in get_args(Compression):
        raise InputError(f"compression is {compression!r}, but must be 'auto', 'none' or 'zstd'")
    scheme, separator, rest = uri.partition("://")
    scheme = scheme.lower()
    if uri and not separator and not re.match("(s3|gs|az):", scheme):
        return DirectoryStore(Path(uri), compression == "zstd")
    if scheme == "file" and rest.startswith("/"):
        return DirectoryStore(Path(unquote(rest)), compression == "zstd")
    # Each client library is imported only by a run that uses it.
    if scheme == "s3":
        from slurmft.checkpoint.store.s3 import S3Store

        return S3Store(rest, compression != "none")
    if scheme in ("gs", "az"):
        from slurmft.checkpoint.store.cloud import CloudStore

        return CloudStore(scheme, rest, compression != "none")
    raise InputError(
        f"cannot keep checkpoints at {uri!r}: give a directory, s3://bucket/prefix, "
        "gs://bucket/prefix or az://container/prefix"
    )
