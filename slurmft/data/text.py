"""Text that is trained on as it is: its bytes are its tokens."""

import codecs
import functools
import os
import sysconfig
from pathlib import Path

from slurmft.data.source import Source
from slurmft.errors import InputError

STDLIB = "builtin://python-stdlib"
MAX_CRLF_BYTES = 256 << 20

_HEAD_BYTES = 64 << 10


def read(path: str) -> Source:
    """A BOM and CRLF line ends come from the editor, so they are not tokens.

    Only the head decides about line ends, so that a large file is read in place. Stored runs depend
    on this rule: Python's universal newlines would also change a lone CR, or a CRLF further on.
    """
    if path != STDLIB:
        with open(path, "rb") as file:
            head, size = file.read(_HEAD_BYTES), os.fstat(file.fileno()).st_size
        refuse_utf16(path, head)
        if b"\0" in head:
            raise InputError(
                f"{path} holds NUL bytes, so it is binary and not text: "
                "the name of a token file ends in .bin, .npy or .ds"
            )
        if b"\r\n" not in head:
            start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
            return Source(path, size - start, offset_bytes=start, kind="text")
    return Source(path, len(content(path)), kind="text in memory")


def refuse_utf16(path: str, head: bytes) -> None:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError(f"{path} is UTF-16 text: save it as UTF-8")


def content(path: str) -> bytes:
    """The tokens of a text that cannot be read in place."""
    if path == STDLIB:
        return _stdlib()
    if os.path.getsize(path) > MAX_CRLF_BYTES:
        raise InputError(
            f"{path} has CRLF line ends and is over {MAX_CRLF_BYTES >> 20} MiB, too large to "
            "convert in memory: convert it to LF, or run `slurmft tokenize` on it"
        )
    return Path(path).read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")


@functools.cache
def _stdlib() -> bytes:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"), key=str)
    per_install = ("_sysconfigdata", "sitecustomize")
    return b"".join(p.read_bytes() for p in modules if not p.name.startswith(per_install))
