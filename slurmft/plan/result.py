"""What a check has found. `doctor` can import this even if the extensions are broken."""

from typing import Literal, NamedTuple


class Result(NamedTuple):
    verdict: Literal["ok", "warn", "FAIL"]
    text: str
