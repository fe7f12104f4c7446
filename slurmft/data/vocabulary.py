"""PREFIX.vocabulary.json, which says whose tokens a pair from `slurmft tokenize` holds."""

import json
from hashlib import blake2b
from pathlib import Path
from typing import Any

import msgspec

from slurmft.errors import InputError
from slurmft.system import lookup

SUFFIX = "vocabulary.json"
FORMAT_VERSION = 1


class Vocabulary(msgspec.Struct, frozen=True, gc=False):
    name: str  # as the user gave it
    digest: str  # of each token and its id


BYTES = Vocabulary("UTF-8 bytes", "bytes")


class _Stored(msgspec.Struct):
    version: int
    tokens: int
    vocabulary: Vocabulary


def of_tokenizer(name: str, tokenizer: Any) -> Vocabulary:
    """Added tokens do not count: a chat model's tokenizer is its base model's, but for those."""
    tokens = json.dumps(sorted(tokenizer.get_vocab(with_added_tokens=False).items()))
    return Vocabulary(name, blake2b(tokens.encode(), digest_size=8).hexdigest())


def encode(vocabulary: Vocabulary, tokens: int) -> bytes:
    return msgspec.json.encode(_Stored(FORMAT_VERSION, tokens, vocabulary))


def read(prefix: str, tokens: int) -> Vocabulary | None:
    """A file that gives another count of tokens is left over from an earlier pair."""
    if not lookup.is_file(file := f"{prefix}.{SUFFIX}"):
        return None
    try:
        stored = msgspec.json.decode(Path(file).read_bytes(), type=_Stored)
        if stored.version != FORMAT_VERSION:
            raise ValueError(f"it has format {stored.version}, and only {FORMAT_VERSION} is known")
    except (ValueError, RecursionError) as error:
        raise InputError(f"cannot read {file}: {error}. Copy it again, or remove it") from None
    return stored.vocabulary if stored.tokens == tokens else None
