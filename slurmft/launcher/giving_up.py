"""A run that has saved in order to requeue, and then cannot, has failed. Its owner must hear."""

import asyncio
import time

from slurmft.history.entries import StateChanged
from slurmft.history.journal import JournalWriter
from slurmft.history.lease import Lease
from slurmft.history.rundir import RunDir
from slurmft.launcher.exporter import exporting


def give_up(run: RunDir, reason: str) -> None:
    async def page() -> None:
        async with exporting(run):
            pass

    lease = Lease(run)
    try:
        journal = JournalWriter(run, lease.epoch)
        journal.append([StateChanged(time.time(), "failed", reason)])
        journal.close()
        asyncio.run(page())
    finally:
        lease.release()
