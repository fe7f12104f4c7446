"""JSON that carries its own version and checksum.

    {"format": "slurmft-KIND", "body": {"version": 1, ...}, "crc32c": CRC of the body's text}

The version is inside the checksum, so a flipped bit cannot pass for a newer format.
"""

from typing import TypeVar

import msgspec

from slurmft.checkpoint._copy import crc32c
from slurmft.checkpoint.shard import newer_format
from slurmft.errors import CorruptError

VERSION = 1


class Document(msgspec.Struct, frozen=True):
    version: int


class _Envelope(msgspec.Struct):
    format: str
    body: msgspec.Raw
    crc32c: int


D = TypeVar("D", bound=Document)


def _format(kind: type[Document]) -> str:
    return f"slurmft-{kind.__name__.lower()}"


def encode(document: Document) -> bytes:
    body = msgspec.json.encode(document)
    envelope = _Envelope(_format(type(document)), msgspec.Raw(body), crc32c(body))
    return msgspec.json.encode(envelope) + b"\n"


def decode(data: bytes, kind: type[D], where: str) -> D:
    return decode_part(data, kind, kind, where)


def decode_part(data: bytes, kind: type[Document], fields: type[D], where: str) -> D:
    """Verifies the whole document, and decodes only the fields of `fields`."""
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
        if envelope.format != _format(kind) or crc32c(bytes(envelope.body)) != envelope.crc32c:
            raise CorruptError(f"{where} fails its checksum")
        version = msgspec.json.decode(envelope.body, type=Document).version
        if version > VERSION:
            raise newer_format(where, version, VERSION)
        return msgspec.json.decode(envelope.body, type=fields)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CorruptError(f"{where} is damaged: {error}") from error
