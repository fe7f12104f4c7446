"""Which files a path names, and which format each has. Only headers and sizes are read."""

import os

from slurmft.data import arrays, megatron, paths, text
from slurmft.data.source import Source
from slurmft.data.text import STDLIB
from slurmft.errors import InputError
from slurmft.system import lookup

_TOKEN_SUFFIXES = (".bin", ".idx", ".npy", ".ds")
_TOKENIZE = "run `slurmft tokenize` on it first"
_EXPORT = "export its text as JSON Lines, for `slurmft tokenize`"
_OTHER_FORMATS = {
    ".npz": "a NumPy archive: save its tokens with numpy.save",
    ".arrow": f"an Arrow file: {_EXPORT}",
    ".parquet": f"a Parquet file: {_EXPORT}",
    ".gz": f"compressed with gzip: {_TOKENIZE}, or decompress it",
    ".zst": f"compressed with zstd: {_TOKENIZE}, or decompress it",
}
_UNTOKENIZED = (".jsonl", ".ndjson", ".gz", ".zst", ".parquet", ".arrow")


def files_of(path: str) -> list[str]:
    """If there are token files, all others are left out, so that a README is not trained on."""
    if "://" in path or all(_pair(path)) or not (lookup.is_folder(path) or paths.is_glob(path)):
        return [path]
    with paths.reading(path):
        found = paths.expand(path)
    if files := [file for file in found if file.lower().endswith(_TOKEN_SUFFIXES)]:
        # Megatron, for one, caches its sample order beside the data, as arrays of small integers.
        kinds = {os.path.splitext(file)[1].lower().replace(".idx", ".bin"): file for file in files}
        if len(kinds) > 1:
            raise InputError(
                f"{path} has files of several kinds, as {' and '.join(kinds.values())}: "
                "name those that are tokens with a glob, such as *.bin"
            )
        indexed = {file[:-4] for file in files if file.lower().endswith(".bin")}
        return [f for f in files if not (f.lower().endswith(".idx") and f[:-4] in indexed)]
    if files := [f for f, matched in found.items() if matched or f.lower().endswith(".txt")]:
        for other in found.keys() - set(files):
            if other.lower().endswith(_UNTOKENIZED):
                raise InputError(
                    f"{path} has text files, but also {other}, which would be left out: run "
                    "`slurmft tokenize` first, or name the text with a glob, such as *.txt"
                )
        return files
    if not found and not lookup.is_folder(path):
        raise InputError(f"no data at {path}: no file matches it")
    raise InputError(
        f"no data in the folder {path}: it has no .bin, .npy, .ds or .txt file. "
        "JSON Lines and compressed text need `slurmft tokenize` first"
    )


def open_source(path: str, dtype: str = "") -> Source:
    if path.lower() == STDLIB:
        return text.read(STDLIB)
    if "://" in path:
        raise InputError(f"cannot read data from {path}: give a local path, or {STDLIB}")
    with paths.reading(path):
        return _recognize(path, dtype)


def _recognize(path: str, dtype: str) -> Source:
    prefix, suffix = os.path.splitext(path)
    suffix = suffix.lower()
    if suffix not in (".bin", ".idx") or lookup.is_present(path + ".idx"):
        prefix = path
    data, index = _pair(prefix)
    if prefix == path and lookup.is_file(path):
        if data and index:
            raise InputError(
                f"{path} is both a file and the prefix of {data}: "
                "name the .bin to train on its tokens, or rename the file to train on that"
            )
        if suffix in _OTHER_FORMATS:
            raise InputError(f"{path} is {_OTHER_FORMATS[suffix]}")
        return arrays.read(path, dtype) if suffix in (".npy", ".ds") else text.read(path)
    if data and index:
        return megatron.read(data, index)
    if index:
        raise InputError(f"{index} has no {prefix}.bin beside it")
    if data and suffix == ".bin":
        return arrays.read(data, dtype)
    if data:
        raise InputError(f"{data} has no {prefix}.idx beside it: if it needs none, name it in full")
    if lookup.is_present(path):
        raise InputError(f"{path} is not a regular file, and tokens are read in random order")
    raise InputError(f"no data at {path}: it is neither a file nor the prefix of a .bin/.idx pair")


def _pair(prefix: str) -> list[str | None]:
    return [
        next(filter(lookup.is_file, (prefix + suffix, prefix + suffix.upper())), None)
        for suffix in (".bin", ".idx")
    ]
