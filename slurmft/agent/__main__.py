"""python -m slurmft.agent RUN_DIR [HOST PARENT_PID]; under Slurm the host is the node."""

import asyncio
import logging
import os
import resource
import signal
import sys
from typing import Any

from slurmft.system.orphans import die_with
from slurmft.system.output import TIME_FORMAT


async def main(run_dir: str, host: str) -> None:
    from slurmft.agent.agent import Agent
    from slurmft.history.rundir import RunDir

    asyncio.get_running_loop().set_exception_handler(_crash)
    async with asyncio.TaskGroup() as tasks:
        await Agent(RunDir(run_dir), host, tasks).run()
        os._exit(0)  # Exit at once: transfers may be stuck in threads, and nothing needs flushing.


def _crash(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Ends the agent on any unhandled error, so that a spare replaces it."""
    loop.default_exception_handler(context)
    os._exit(1)


if __name__ == "__main__":
    run_dir, *local = sys.argv[1:]
    host = local[0] if local else os.environ["SLURMD_NODENAME"]
    if not local:
        # Ignore SIGTERM until the agent can report it to the controller.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    else:
        die_with(int(local[1]))
        # Discard any Ctrl-C that arrived before this process had a session of its own.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # The rendezvous has a connection from every rank, and the soft limit is often 1,024.
    _, open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))
    form = "%(asctime)s %(levelname)s %(message)s"
    logging.basicConfig(level=logging.INFO, format=form, datefmt=TIME_FORMAT)
    asyncio.run(main(run_dir, host))
