"""A host's logs. Workers write to pipes, so the run directory can neither fail nor stall them."""

import asyncio
import os
import time
from pathlib import Path

from slurmft.system import output
from slurmft.system.threads import in_thread

TRIM_SECONDS = 10.0


class Logs:
    """Owns a relay to each log that this host's workers have written, and bounds the agent's."""

    def __init__(self, agent_log: Path, max_bytes: int) -> None:
        self._agent_log = agent_log
        self._max_bytes = max_bytes
        self._relays: dict[Path, tuple[output.Relay, output.LogFile]] = {}

    def pipe_to(self, log: Path) -> str:
        """Returns a path that another process of this host can open, to write to the log."""
        if log not in self._relays:
            file = output.LogFile(log, self._max_bytes)
            self._relays[log] = (output.Relay(file, output.Stamper()), file)
        relay, file = self._relays[log]
        file.is_stale = True  # The rank may have been on another host meanwhile.
        return f"/proc/{os.getpid()}/fd/{relay.fd}"

    def tail(self, log: Path, lines: int) -> str:
        """Comes from memory, so it is there even if the log could not be written."""
        return "\n".join(self._relays[log][0].recent().splitlines()[-lines:])

    def drain(self) -> None:
        deadline = time.monotonic() + output.CLOSING_SECONDS
        for relay, _ in self._relays.values():
            relay.drain(deadline)

    async def keep_trimming(self) -> None:
        """Slurm or the launcher has opened the agent's log, and its children have inherited it."""
        while True:
            await asyncio.sleep(TRIM_SECONDS)
            await in_thread(output.trim, self._agent_log, self._max_bytes)
