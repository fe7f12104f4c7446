"""Asks a hung host's ranks where they are, and saves their stacks."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from slurmft.agent import stacks
from slurmft.health.hangs import RankState
from slurmft.protocol.local import Describe
from slurmft.system.threads import in_thread

ANSWER_SECONDS = 1.0


class Patient:
    """One worker. Its stacks come through memory, since it may be the file system that hangs."""

    def __init__(self, rank: int, send: Callable[[Describe], None]) -> None:
        self._rank = rank
        self._send = send
        self._fd = os.memfd_create("slurmft-stacks")
        self.stack_file = Path(f"/proc/{os.getpid()}/fd/{self._fd}")
        self.pid: int | None = None
        self.answer: RankState | None = None
        self.done = asyncio.Event()

    async def examine(self, folder: Path) -> RankState:
        self.answer = None
        self.done.clear()
        self._send(Describe(str(folder / f"rank-{self._rank:05}.flight.json")))
        # In turn, since the stacks are read without the GIL, and are safest while nothing moves.
        with suppress(TimeoutError):
            await asyncio.wait_for(self.done.wait(), ANSWER_SECONDS)
        sighting = await self._look(folder / f"rank-{self._rank:05}.stacks.txt")
        return stacks.rank_state(self._rank, sighting, self.answer)

    def close(self) -> None:
        os.close(self._fd)

    async def _look(self, path: Path) -> stacks.Sighting:
        if self.pid is None:
            return stacks.Sighting("X", "")
        sighting = await stacks.examine(self.pid, self.stack_file)
        await asyncio.wait([in_thread(_save, path, sighting.stacks)], timeout=ANSWER_SECONDS)
        return sighting


def _save(path: Path, text: str) -> None:
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
