"""Commands with a time limit, and the site's own health check."""

import os
import select
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress

from slurmft.agent.probes.base import Probe
from slurmft.config.schema import Hardware
from slurmft.health.findings import Action, Finding

_SHELL_COULD_NOT_RUN = (126, 127)
# A shell exits with these when Slurm or a person signals the whole job.
_SHELL_SAW_SIGNAL = tuple(
    128 + number for number in (signal.SIGINT, signal.SIGKILL, signal.SIGTERM, signal.SIGUSR2)
)


class Command:
    """Owns a child process and its process group.

    Unlike subprocess.run, it ends the command's children too, keeps only the end of the output, and
    never waits for a process that a sick driver has made unkillable.
    """

    def __init__(self, argv: Sequence[str], keep_bytes: int = 4000) -> None:
        self._keep_bytes = keep_bytes
        self.process = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def finish(self, timeout_seconds: float) -> tuple[int | None, str]:
        """The exit status, or None if time ran out, and the output."""
        deadline, output, status = time.monotonic() + timeout_seconds, b"", None
        assert self.process.stdout
        pipe, poller = self.process.stdout.fileno(), select.poll()
        poller.register(pipe, select.POLLIN)
        try:
            while status is None and time.monotonic() < deadline:
                # Poll before reading, so that the last read gets all of the output.
                status = self.process.poll()
                if poller.poll(50 if status is None else 0):
                    if not (piece := os.read(pipe, 1 << 20)):
                        poller.unregister(pipe)
                    output = (output + piece)[-self._keep_bytes :]
        finally:
            self.kill()
            self.process.stdout.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        return status, output.decode(errors="replace").strip()

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):  # It may have run sudo.
            os.killpg(self.process.pid, signal.SIGKILL)


class SiteCheck(Probe):
    """Owns the running instance of `hardware.check_command`. There is at most one."""

    name = "site check"
    seen = "hardware.check_command passes"

    def __init__(self, site: Hardware) -> None:
        self._site = site
        self._command: Command | None = None
        self._closed = False
        self.every_seconds = site.check_every_seconds
        self.limit_seconds = site.check_timeout_seconds + Probe.limit_seconds

    def poll(self) -> list[Finding]:
        if self._command and self._command.process.poll() is None:
            return [self._timed_out("it cannot be killed, so no other is started")]
        self._command = Command(["/bin/sh", "-c", self._site.check_command])
        status, output = self._command.finish(
            0 if self._closed else self._site.check_timeout_seconds
        )
        if status is None:
            return [self._timed_out(output)]
        if status == 0:
            return []
        # A typing mistake in the config must not drain every host.
        if status in _SHELL_COULD_NOT_RUN:
            return [self._finding("note", "could not be run", output)]
        if status < 0 or status in _SHELL_SAW_SIGNAL:
            return [self._finding("note", "was killed by a signal", output)]
        return [self._finding("drain", "failed", f"exit status {status}\n{output}".strip())]

    def close(self) -> None:
        self._closed = True
        if self._command and self._command.process.returncode is None:
            self._command.kill()

    def _timed_out(self, evidence: str) -> Finding:
        what = f"did not end in {self._site.check_timeout_seconds:g} s"
        return self._finding("note", what, evidence)

    def _finding(self, action: Action, what: str, evidence: str) -> Finding:
        return Finding(self.name, action, f"hardware.check_command {what}", evidence)
