"""Refuses data that can be read, but is not what its owner meant to train on."""

import os
import re
from collections.abc import Iterable, Sequence

from slurmft.data.source import Source
from slurmft.data.vocabulary import BYTES, of_tokenizer
from slurmft.errors import InputError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_VALIDATION_WORDS = {"val", "valid", "validation"}
_HELD_OUT_WORDS = {*_VALIDATION_WORDS, "test", "eval", "dev"}


def check_path(path: str, sources: Sequence[Source]) -> None:
    """`sources` are all that one path names."""
    for source in sources:
        if source.path.lower().endswith(_JSON_SUFFIXES):
            raise InputError(
                f"{source.path} is JSON, whose braces and keys would be trained on: run `slurmft "
                f"tokenize {source.path} --out PREFIX`, and pass data.paths=PREFIX"
            )
    if len(sources) < 2:
        return
    folder = os.path.commonpath([source.path for source in sources])
    words = {s.path: set(re.findall("[a-z]+", s.path[len(folder) :].lower())) for s in sources}
    # A document may be called anything, and so may a dataset about tests.
    if any("train" in each for each in words.values()):
        marks = _HELD_OUT_WORDS
    else:
        marks = _VALIDATION_WORDS if sources[0].kind == "tokens" else set()
    held_out = [file for file, each in words.items() if each & marks and "train" not in each]
    if 0 < len(held_out) < len(words):
        trained = min(words.keys() - set(held_out))
        raise InputError(
            f"{path} has both {trained} and {held_out[0]}, which is held out by its name: pass "
            "the first kind as data.paths and the second as data.validation_paths, each by name "
            "or with a glob such as *train*"
        )


def check_tokenizers(sources: Iterable[Source]) -> None:
    """Only text, and the files that `slurmft tokenize` wrote, say what their tokens mean."""
    examples = {}
    for source in sources:
        if vocabulary := source.vocabulary if source.kind == "tokens" else BYTES:
            examples[vocabulary.digest] = f"{source.path} ({vocabulary.name})"
    if len(examples) > 1:
        one, other, *_ = examples.values()
        raise InputError(
            f"{one} and {other} have the tokens of different tokenizers: pass the same "
            "--tokenizer to `slurmft tokenize` for both"
        )


def check_pretrained(sources: Iterable[Source], model: str, tokenizer_json: bytes) -> None:
    """Refuses the files that `slurmft tokenize` wrote with another tokenizer than the model's."""
    known = {s.vocabulary: s.path for s in sources if s.vocabulary and s.vocabulary != BYTES}
    if not (known and tokenizer_json):
        return
    from tokenizers import Tokenizer

    try:
        own = of_tokenizer(model, Tokenizer.from_buffer(tokenizer_json))
    except Exception as error:  # The library has no narrower class.
        raise InputError(f"the tokenizer.json of {model} cannot be read: {error}") from None
    for vocabulary, path in known.items():
        if vocabulary.digest != own.digest:
            raise InputError(
                f"{path} has the tokens of {vocabulary.name}, which are not those that "
                f"model.pretrained knows: run `slurmft tokenize --tokenizer {model}` for it"
            )
