"""Keeps the process that exports metrics and sends alerts running beside a launch."""

import asyncio
import logging
import os
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from slurmft.config import Config
from slurmft.history.lease import DisplacedError
from slurmft.history.rundir import RunDir
from slurmft.launcher.signals import signals_blocked
from slurmft.report import export
from slurmft.system.threads import in_thread

FLUSH_SECONDS = 12.0
MAX_PAUSE_SECONDS = 300.0
log = logging.getLogger(__name__)


@asynccontextmanager
async def exporting(run: RunDir) -> AsyncIterator[None]:
    if not export.is_wanted(Config.load(str(run.config_file))):
        yield
        return
    command = [sys.executable, "-P", "-m", export.__name__, str(run.path), str(os.getpid())]

    def start() -> subprocess.Popen[bytes]:
        with signals_blocked():
            return subprocess.Popen(command, stdin=subprocess.PIPE)

    process = start()

    async def revive() -> None:
        nonlocal process
        pause_seconds = 1.0
        while True:
            log.warning("the exporter ended with status %d", await in_thread(process.wait))
            await asyncio.sleep(pause_seconds)
            pause_seconds = min(2 * pause_seconds, MAX_PAUSE_SECONDS)
            process = start()

    reviver = asyncio.create_task(revive())
    try:
        yield
    except DisplacedError as error:
        assert process.stdin
        with suppress(BrokenPipeError):
            os.write(process.stdin.fileno(), str(error).encode(errors="replace"))
        raise
    finally:
        reviver.cancel()
        # Restart a dead exporter once more, to send the alert about how the launch ended.
        if process.poll() is not None:
            process = start()
        assert process.stdin
        process.stdin.close()
        await asyncio.wait([in_thread(process.wait)], timeout=FLUSH_SECONDS)
        process.kill()
