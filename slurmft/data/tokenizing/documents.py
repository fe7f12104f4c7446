"""The documents in text and JSON Lines files. A text file is one document, however long."""

import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import zstandard

from slurmft.data import paths
from slurmft.data.text import refuse_utf16
from slurmft.data.tokenizing.compressed import decompressed
from slurmft.errors import InputError

MAX_LINE_CHARS = 64 << 20
CHUNK_CHARS = 32 << 10

_JSON_NAME = re.compile(r"\.(jsonl|ndjson|jsonlines|json)(\.gz|\.zstd?)?\Z", re.IGNORECASE)
_TEXT_NAME = re.compile(r"\.txt(\.gz|\.zstd?)?\Z", re.IGNORECASE)
_JSON_START = re.compile(r'\s*\{\s*"[^"\n]*"\s*:[^\n]*(\}\s*\n\s*\{|\}\s*\Z|.{4000}\Z)')
_CONTAINERS: dict[type, str] = {list: "an array", dict: "an object"}
_BLANK = " \t\n\ufeff\x1a"  # files that were joined keep their BOMs, and DOS's end mark


class Chunk(NamedTuple):
    text: str
    ends_document: bool


def find(arguments: Sequence[str]) -> list[str]:
    files = []
    for argument in arguments:
        found = [argument]
        if os.path.isdir(argument) or paths.is_glob(argument):
            with paths.reading(argument):
                found = [
                    file
                    for file, matched in paths.expand(argument).items()
                    if matched or _JSON_NAME.search(file) or _TEXT_NAME.search(file)
                ]
            if not found:
                raise InputError(f"{argument} names no .txt, .jsonl, .ndjson or .json file")
        files += found
    for file in files:
        if not os.path.isfile(file):
            problem = "is not a regular file" if os.path.exists(file) else "does not exist"
            raise InputError(f"{file} {problem}")
    return files


class Reader:
    """Owns the position in the current file, and the count of empty documents."""

    def __init__(self, format: str | None, field: str) -> None:
        self.empty_documents = 0
        self._format, self._field = format, field
        self._line = 1
        self._position: Callable[[], int] = lambda: 0

    def bytes_read(self) -> int:
        """The bytes read from all files so far, before decompression, for the progress bar."""
        return self._position()

    def chunks(self, path: str) -> Generator[Chunk, None, None]:
        is_json = self._format == "jsonl" if self._format else _JSON_NAME.search(path)
        before, self._line = self.bytes_read(), 1
        with paths.reading(path), open(path, "rb") as stored:
            size = os.fstat(stored.fileno()).st_size
            try:
                plain = decompressed(path, stored)
                refuse_utf16(path, plain.peek())
                # Bad bytes are kept as surrogates, so that the error can name their line.
                with io.TextIOWrapper(plain, "utf-8-sig", "surrogateescape") as file:
                    self._position = lambda: before + stored.tell()
                    yield from (self._json_lines if is_json else self._text)(path, file)
            except (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
                raise InputError(
                    f"{path} is truncated or damaged at or after line {self._line}: {error}"
                ) from None
            finally:
                self._position = lambda: before + size

    def _text(self, path: str, file: io.TextIOWrapper) -> Iterator[Chunk]:
        text = file.read(CHUNK_CHARS)
        if not self._format and _JSON_START.match(text):
            raise InputError(
                f"{path} looks like JSON Lines, but is not named .jsonl: "
                "give --format jsonl, or --format text to keep the JSON itself"
            )
        self.empty_documents += not text
        while text:
            self._check_characters(path, text)
            self._line += text.count("\n")
            following = file.read(CHUNK_CHARS)
            yield Chunk(text, not following)
            text = following

    def _json_lines(self, path: str, file: io.TextIOWrapper) -> Iterator[Chunk]:
        while line := file.readline(MAX_LINE_CHARS + 1):
            if len(line) > MAX_LINE_CHARS:
                raise InputError(
                    f"{path}, line {self._line}: over {MAX_LINE_CHARS:,} characters, the limit "
                    "for a line of JSON. Put one document on each line, or this one in a text file"
                )
            self._check_characters(path, line)
            if line := line.strip(_BLANK):
                text = self._parse(line, f"{path}, line {self._line}")
                self.empty_documents += not text
                for at in range(0, len(text), CHUNK_CHARS):
                    yield Chunk(text[at : at + CHUNK_CHARS], at + CHUNK_CHARS >= len(text))
            self._line += 1

    def _parse(self, line: str, where: str) -> str:
        shape = "JSON Lines has one whole object on each line, with no array or commas around them"
        if self._line == 1 and line in ("[", "{"):
            raise InputError(
                f"{where}: this is indented JSON, and not JSON Lines. "
                f"Convert it with `jq -c '{'.[]' if line == '[' else '.'}'`"
            )
        try:
            record = json.loads(line, strict=False)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{where}: not JSON at column {error.colno} ({error.msg}). {shape}"
            ) from None
        except (ValueError, RecursionError):
            raise InputError(f"{where}: nested too deeply, or a number is too long") from None
        if not isinstance(record, dict):
            raise InputError(f"{where}: not an object. {shape}")
        if self._field not in record:
            fields = ", ".join(repr(name[:40]) for name in list(record)[:12]) or "none"
            raise InputError(
                f"{where}: no field {self._field!r} (it has {fields}): choose one with --field"
            )
        text = record[self._field]
        if not isinstance(text, str):
            kind = _CONTAINERS.get(type(text)) or json.dumps(text)[:40]
            raise InputError(f"{where}: {self._field!r} is {kind}, not a string")
        if (at := _first_surrogate(text)) is not None:
            raise InputError(
                f"{where}: \\u{ord(text[at]):x} is half of a surrogate pair, and not a character"
            )
        return text

    def _check_characters(self, path: str, text: str) -> None:
        if (at := text.find("\0")) >= 0:
            problem = "a NUL byte, so this is binary or UTF-16, and not UTF-8 text"
        elif (bad := _first_surrogate(text)) is not None:
            at, problem = bad, f"byte {ord(text[bad]) & 0xFF:#x} is not UTF-8: save it as UTF-8"
        else:
            return
        line = self._line + text.count("\n", 0, at)
        raise InputError(f"{path}, line {line}: {problem}")


def _first_surrogate(text: str) -> int | None:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None
