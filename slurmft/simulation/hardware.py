"""The truth about each host, which the controller never sees."""

import math
import zlib

from slurmft.health.findings import Finding


class Hardware:
    def __init__(self) -> None:
        self.slow: dict[str, float] = {}  # how much longer each takes
        self.wrong: set[str] = set()
        self.making_nans: set[str] = set()
        self.broken: dict[str, Finding] = {}  # what its probes and its preflight find
        self.dead: set[str] = set()
        self._repaired_at: dict[str, float] = {}

    def checksum(self, host: str) -> int:
        """Of a product that every sound host computes alike."""
        return zlib.crc32(host.encode()) if host in self.wrong else 0

    def take_for_repair(self, host: str, until: float) -> None:
        self._repaired_at.setdefault(host, until)

    def finish_repairs(self, now: float = math.inf) -> None:
        for host in [host for host, until in self._repaired_at.items() if until <= now]:
            self.repair(host)

    def repair(self, host: str) -> None:
        for table in (self.slow, self.broken, self._repaired_at):
            table.pop(host, None)
        for group in (self.wrong, self.making_nans, self.dead):
            group.discard(host)
