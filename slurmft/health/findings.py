"""What a probe or a preflight check has to say about its host."""

from typing import Literal, get_args

from msgspec import Struct

Action = Literal["note", "restart", "drain"]

QUIET_SECONDS = 600.0


class Finding(Struct, frozen=True):
    """The summary names a condition, in the same words every time. Figures go in the evidence."""

    source: str
    action: Action
    summary: str
    evidence: str = ""


class Deduplicator:
    """Owns the findings seen so far. One passes again only if it worsens or has been absent."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, str], tuple[int, float]] = {}

    def is_news(self, finding: Finding, now: float, every_seconds: float = 0) -> bool:
        """`every_seconds` is the probe's interval, which does not count as absence."""
        key, severity = (finding.source, finding.summary), get_args(Action).index(finding.action)
        worst, expires = self._seen.get(key, (-1, now))
        if now > expires:
            worst = -1
        self._seen[key] = max(worst, severity), now + every_seconds + QUIET_SECONDS
        return severity > worst
