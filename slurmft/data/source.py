"""A source: consecutive tokens in a file. Every data format is read as one."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from slurmft.data.vocabulary import Vocabulary
from slurmft.errors import InputError

_Size = Annotated[int, Meta(ge=0, le=2**60)]


class Stamp(Struct, frozen=True, array_like=True, gc=False):
    """What a file held when it was listed. Catalogs store these fields, in this order."""

    changed_ns: int
    windows: Annotated[int, Meta(ge=0, le=2**16)]
    digest: str
    modified_ns: int = 0  # only if the digest does not cover the whole file


class Source(Struct, frozen=True, array_like=True, gc=False):
    """Catalogs store these fields, in this order."""

    path: str
    tokens: _Size
    dtype: Annotated[str, Meta(pattern=r"\A(\|[iu]1|[<>][iu][248])\Z")] = "|u1"
    offset_bytes: _Size = 0
    kind: Literal["tokens", "text", "text in memory"] = "tokens"
    vocabulary: Vocabulary | None = None
    stamp: Stamp | None = None  # once it is in a stored catalog


def check_size(path: str, size: int, expected: int, witness: str) -> None:
    if size != expected:
        problem = "truncated" if size < expected else "too long"
        raise InputError(
            f"{path} is {problem}: it has {size:,} bytes and {witness} calls for {expected:,}. "
            "Copy or tokenize it again"
        )
