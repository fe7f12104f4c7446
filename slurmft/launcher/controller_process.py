"""The controller's process, which the supervisor starts."""

import asyncio
import logging
import socket
import sys
from typing import Any, cast

from slurmft.control.events import FromSupervisor
from slurmft.control.process.controller import Controller, Mode, UnrecordedError
from slurmft.errors import Error
from slurmft.history.journal import read_record
from slurmft.history.record import RunRecord
from slurmft.history.rundir import RunDir
from slurmft.launcher.supervisor import REFUSED_STATUS, UNRECORDED_STATUS
from slurmft.report.console import Console
from slurmft.report.outline import OutlineWriter
from slurmft.report.text import printable
from slurmft.system import files
from slurmft.system.orphans import die_with
from slurmft.system.packets import Packets


class _Observer(Console):
    """Owns the console and the outline writer, and passes the controller's steps to both."""

    def __init__(self, run: RunDir) -> None:
        super().__init__(len(read_record(run).incidents))
        self._outline = OutlineWriter(run)

    def on_step(self, values: dict[str, Any], record: RunRecord) -> None:
        super().on_step(values, record)
        with files.no_retry():
            self._outline.add(values)


async def control(
    run: RunDir, epoch: int, token: str, mode: Mode, ip: str, end: socket.socket
) -> None:
    supervisor = Packets[FromSupervisor](end, FromSupervisor)
    controller = Controller(run, epoch, token, _Observer(run), supervisor.send)

    def listen() -> None:
        asyncio.get_running_loop().add_reader(end, lambda: controller.post(supervisor.receive()[0]))

    await controller.run(mode, ip, listen)
    asyncio.get_running_loop().remove_reader(end)


if __name__ == "__main__":
    run_dir, epoch, token, mode, ip, parent, fd = sys.argv[1:]
    die_with(int(parent))
    files.forgive_output()
    logging.basicConfig(format="slurmft: %(message)s")
    end = socket.socket(fileno=int(fd))
    try:
        asyncio.run(control(RunDir(run_dir), int(epoch), token, cast(Mode, mode), ip, end))
    except Error as error:
        print(printable(f"slurmft: {error}"), file=sys.stderr)
        sys.exit(UNRECORDED_STATUS if isinstance(error, UnrecordedError) else REFUSED_STATUS)
