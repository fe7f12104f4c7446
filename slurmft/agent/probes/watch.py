"""Runs the probes for as long as the agent lives.

Each has a task of its own and polls in a thread, since a sick driver or file system can block a
call for ever. A probe that is stuck is not called again until it returns.
"""

import asyncio
import os
import time
from collections.abc import Callable

from slurmft.agent.probes import gpus
from slurmft.agent.probes.base import Probe
from slurmft.agent.probes.command import SiteCheck
from slurmft.agent.probes.host import Disks, InfiniBand, Memory
from slurmft.agent.probes.kernel_log import KernelLog
from slurmft.config import Config
from slurmft.health.findings import Deduplicator, Finding
from slurmft.system.threads import in_thread

# These intervals count polls. They are long because reading counters queries firmware, and reading
# free space queries every server of a shared file system.
COUNTER_POLLS = 15
DISK_POLLS = 150


def probes(config: Config, run_dir_path: str | os.PathLike[str]) -> list[Probe]:
    site = config.hardware
    counter_seconds = site.poll_seconds * COUNTER_POLLS
    chosen: list[Probe] = []
    if config.train.device != "cpu" and gpus.has_driver():
        events = gpus.XidEvents(site)
        chosen += [gpus.GpuState(site, counter_seconds), events]
        chosen.append(KernelLog(site, lambda: events.addresses))
    chosen += [
        InfiniBand(counter_seconds),
        Memory(counter_seconds),
        Disks(run_dir_path, site.poll_seconds * DISK_POLLS),
    ]
    if site.check_command.strip():
        chosen.append(SiteCheck(site))
    return chosen


class Watch:
    """Owns the probes, and the memory of which findings have been reported already."""

    def __init__(
        self,
        config: Config,
        run_dir_path: str | os.PathLike[str],
        report: Callable[[Finding], None],
    ) -> None:
        """`report` is called in the event loop's thread."""
        self._probes = probes(config, run_dir_path)
        self._report = report
        self._deduplicator = Deduplicator()

    async def run(self) -> None:
        """Polls until it is cancelled. A stuck probe does not delay the cancellation."""
        async with asyncio.TaskGroup() as tasks:
            for probe in self._probes:
                tasks.create_task(self._follow(probe))

    async def _follow(self, probe: Probe) -> None:
        try:
            while True:
                for finding in await self._poll(probe):
                    self._tell(probe, finding)
                await asyncio.sleep(probe.every_seconds)
        finally:
            probe.close()

    async def _poll(self, probe: Probe) -> list[Finding]:
        try:
            poll = in_thread(probe.poll)
            try:
                await asyncio.wait([poll], timeout=probe.limit_seconds)
                if not poll.done():
                    self._tell(probe, probe.hung())
                return await poll
            finally:
                # Cancel the poll, so that a late answer is not posted to a closed event loop.
                poll.cancel()
        except Exception as error:
            return [probe.unavailable(error)]

    def _tell(self, probe: Probe, finding: Finding) -> None:
        gap_seconds = probe.every_seconds + probe.limit_seconds
        if self._deduplicator.is_news(finding, time.monotonic(), gap_seconds):
            self._report(finding)
