"""Xid errors from the kernel log, which has their text, and works when NVML is stuck."""

import io
import os
from collections.abc import Callable

from msgspec.structs import replace

from slurmft.agent.probes.base import Probe
from slurmft.config.schema import Hardware
from slurmft.health import xid
from slurmft.health.findings import Finding

KMSG = "/dev/kmsg"
MAX_READS_PER_POLL = 10_000
_RECORD_BYTES = 8192  # /dev/kmsg gives one record a read, and refuses a buffer too small for it


class KernelLog(Probe):
    """Owns the descriptor of the kernel log, and the line that has been read only in part."""

    name = "kernel log"
    seen = "readable"

    def __init__(self, site: Hardware, ours: Callable[[], set[str] | None]) -> None:
        """`ours` gives the job's GPUs, if they are known: the log also tells of other jobs'."""
        self._site = site
        self._ours = ours
        self._log: io.FileIO | None = None
        self._unfinished = b""
        self.every_seconds = site.poll_seconds

    def poll(self) -> list[Finding]:
        ours = self._ours()
        try:
            xids = xid.parse(self._new_lines())
        except OSError as error:
            return [self.unavailable(error)] if ours else []
        if ours is None:
            return [replace(xid.judge(each, self._site), action="note") for each in xids]
        return [xid.judge(each, self._site) for each in xids if each.gpu in ours]

    def _new_lines(self) -> str:
        if self._log is None:
            log = io.FileIO(os.open(KMSG, os.O_RDONLY | os.O_NONBLOCK))
            log.seek(0, os.SEEK_END)  # Skip older records, whose faults may have been repaired.
            self._log = log
        pieces = [self._unfinished]
        for _ in range(MAX_READS_PER_POLL):
            try:
                piece = self._log.read(_RECORD_BYTES)
            except BrokenPipeError:  # Unread records were overwritten. The next read goes on.
                continue
            if not piece:
                break
            pieces.append(piece)
        lines, _, self._unfinished = b"".join(pieces).rpartition(b"\n")
        return lines.decode(errors="replace")
