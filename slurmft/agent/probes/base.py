"""What every probe offers, and how a call that may hang is given a time limit."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

from slurmft.health.findings import Finding
from slurmft.system.threads import in_thread

T = TypeVar("T")


class Probe(ABC):
    name: str
    every_seconds: float
    limit_seconds = 60.0
    seen = ""  # what the last poll looked at, in words for `slurmft doctor`

    @abstractmethod
    def poll(self) -> list[Finding]:
        """Returns all that is wrong now, whether reported before or not. It may block or raise."""

    def close(self) -> None:  # noqa: B027
        """Must not block. A poll may still be under way."""

    def unavailable(self, error: BaseException) -> Finding:
        evidence = f"{type(error).__name__}: {error}"
        return Finding(self.name, "note", f"the {self.name} probe is unavailable", evidence)

    def hung(self) -> Finding:
        evidence = f"no answer in {self.limit_seconds:g} s"
        return Finding(self.name, "note", f"the {self.name} probe hangs", evidence)


def within(seconds: float, call: Callable[[], T]) -> T:
    """Runs a call with a time limit, outside any event loop. A late call stays in its thread."""

    async def wait() -> T:
        return await asyncio.wait_for(in_thread(call), seconds)

    return asyncio.run(wait())
