"""What every exporter's thread shares: the run, and the end of the launch."""

import math
import socket
import threading
import time
from collections.abc import Iterator

from slurmft.config import Config
from slurmft.history.lease import holder
from slurmft.history.rundir import RunDir

POLL_SECONDS = 1.0
CLOSING_SECONDS = 8.0


class Watch:
    """Owns the event that marks the end of the launch, and the exporters' deadline after it."""

    def __init__(self, run: RunDir, config: Config, supervisor_pid: int) -> None:
        self.run = run
        self.config = config
        self.ended = threading.Event()
        self._supervisor = (socket.gethostname(), supervisor_pid)
        self._deadline = math.inf
        self.displacement = ""  # how the launch lost its run directory, if it did

    def end(self, displacement: str = "") -> None:
        self.displacement = displacement
        self._deadline = time.monotonic() + CLOSING_SECONDS
        self.ended.set()

    def seconds_left(self) -> float:
        """The time that exporters have left to finish. It is infinite until the launch ends."""
        return self._deadline - time.monotonic()

    def is_replaced(self) -> bool:
        """Whether another supervisor has the run, so that its exporter owns the files."""
        if self.displacement:
            return True
        lease = holder(self.run)
        if lease is None or lease.is_alive() is False:
            return False
        return (lease.host, lease.pid) != self._supervisor

    def rounds(self, seconds: float = POLL_SECONDS) -> Iterator[bool]:
        """Yields False now and then, and True once more when the run has written its last."""
        while True:
            last = self.ended.is_set()
            if not self.is_replaced():
                yield last
            if last:
                return
            self.ended.wait(seconds)
