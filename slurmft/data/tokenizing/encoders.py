"""Text to token ids: as bytes, or with a Hugging Face tokenizer."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from slurmft.data.vocabulary import BYTES, Vocabulary, of_tokenizer
from slurmft.errors import InputError

CONTEXT_CHARS = 256

_WORD_END = re.compile(r"(?<=\S)\s")
_CUTS_TRIED = 16


class Piece(NamedTuple):
    """Part of a document, and the text just before it, which may change how it begins."""

    context: str
    text: str


class Encoder(Protocol):
    vocab_size: int
    vocabulary: Vocabulary

    def token_id(self, token: str) -> int | None: ...

    def end_of_document(self) -> int | None:
        """The tokenizer's own choice, if it states one."""

    def cut(self, text: str) -> int:
        """A place near the end of a long text that no token spans."""

    def encode(self, pieces: Sequence[Piece]) -> list[np.ndarray]: ...


class Bytes:
    vocab_size = 256
    vocabulary = BYTES

    def token_id(self, token: str) -> int | None:
        return None

    def end_of_document(self) -> int | None:
        return 0

    def cut(self, text: str) -> int:
        return len(text)

    def encode(self, pieces: Sequence[Piece]) -> list[np.ndarray]:
        return [np.frombuffer(piece.text.encode(), np.uint8) for piece in pieces]


class HuggingFace:
    """Owns a tokenizer that has been set to encode all text, the same way each time."""

    def __init__(self, name: str, special_in_text: bool) -> None:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the pipeline has its own threads
        from tokenizers import Tokenizer

        self._name = name = os.path.expanduser(name)
        file = name if os.path.isfile(name) else self._fetch("tokenizer.json")
        if file is None:
            raise InputError(
                f"{name} has no tokenizer.json. transformers makes one from older files: "
                "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)"
            )
        try:
            self._tokenizer = tokenizer = Tokenizer.from_file(file)
        except Exception as error:  # the library has no narrower class
            raise InputError(f"{file} is not a Hugging Face tokenizer.json: {error}") from None
        # Settings saved for a model's inputs would drop text, or make the output random.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        tokenizer.encode_special_tokens = not special_in_text
        self.vocab_size: int = max(tokenizer.get_vocab().values(), default=0) + 1
        self.vocabulary = of_tokenizer(name, tokenizer)

    def token_id(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def end_of_document(self) -> int | None:
        for file in ("tokenizer_config.json", "special_tokens_map.json"):
            token = self._setting(file, "eos_token")
            token = token.get("content") if isinstance(token, dict) else token
            if isinstance(token, str):
                return self.token_id(token)
        number = self._setting("config.json", "eos_token_id")
        return number if isinstance(number, int) and 0 <= number < self.vocab_size else None

    def cut(self, text: str) -> int:
        """Tokenizers differ in where they split, so each candidate is tested with this one."""
        last = len(text) - CONTEXT_CHARS
        word_ends = [m.start() for m in _WORD_END.finditer(text, last - 8 * CONTEXT_CHARS, last)]
        for at in [*word_ends[: -_CUTS_TRIED - 1 : -1], *range(last, last - _CUTS_TRIED, -1)]:
            start = at - CONTEXT_CHARS
            before, across = self._ids([text[start:at], text[start : at + CONTEXT_CHARS]])
            if across[: len(before)] == before:
                return at
        return last

    def encode(self, pieces: Sequence[Piece]) -> list[np.ndarray]:
        """Many tokenizers mark the start of a text. The context takes that mark, and is dropped."""
        encoded = self._ids([piece.context + piece.text for piece in pieces])
        for index, (context, text) in enumerate(pieces):
            if context:
                (before,), ids = self._ids([context]), encoded[index]
                is_clean = ids[: len(before)] == before
                encoded[index] = ids[len(before) :] if is_clean else self._ids([text])[0]
        return [np.array(ids, np.int32) for ids in encoded]

    def _ids(self, texts: list[str]) -> list[list[int]]:
        try:
            encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:
            raise InputError(f"the tokenizer {self._name} cannot encode it: {error}") from None
        return [encoding.ids for encoding in encodings]

    def _setting(self, name: str, key: str) -> Any:
        file = self._fetch(name)
        try:
            return json.loads(Path(file).read_bytes()).get(key) if file else None
        except (OSError, ValueError, AttributeError) as error:
            raise InputError(f"cannot read {key} from {file}: {error}") from None

    def _fetch(self, file: str) -> str | None:
        name = self._name
        if os.path.exists(name):
            path = os.path.join(name if os.path.isdir(name) else os.path.dirname(name), file)
            return path if os.path.isfile(path) else None
        if name.startswith(("/", ".")) or name.lower().endswith(".json"):
            raise InputError(f"there is no tokenizer at {name}")
        from huggingface_hub import errors, hf_hub_download

        try:
            return hf_hub_download(name, file)
        except Exception as error:  # its errors, and those of whichever HTTP client it uses
            if isinstance(error, errors.EntryNotFoundError) and file != "tokenizer.json":
                return None
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise InputError(
                f"{name} is not a file or folder, and its {file} cannot be had from the Hugging "
                f"Face Hub ({cause}). Check the name, and HF_TOKEN if the model is gated"
            ) from None
