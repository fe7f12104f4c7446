"""The lease that keeps a second controller off a run directory.

File locks are unreliable on NFS and Lustre, and clocks differ between machines, so it uses
neither. The supervisor rewrites lease.json every second. A newcomer that cannot see that its
process is dead watches the file, and takes over only if it stays the same for a whole term. To
take over is to create the next journal file, which only one can do; a holder that finds that file
has been replaced, and must do nothing more.
"""

import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from slurmft.errors import InputError
from slurmft.history.rundir import RunDir, read_json
from slurmft.system.files import replace_file

TERM_SECONDS = 15.0


class Holder(msgspec.Struct, frozen=True):
    epoch: int
    host: str
    pid: int
    process: str  # tells this process from any other that has, or had, the same pid
    renewed_at: float
    url: str = ""  # the controller's, once it listens
    controller_pid: int | None = None
    released: bool = False

    def is_alive(self) -> bool | None:
        """None if that cannot be seen from here."""
        if self.released:
            return False
        if not self.process.startswith(_pid_space()):
            return None
        return _process(self.pid) == self.process


def _pid_space() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}/{os.getuid()}/"


def _process(pid: int) -> str | None:
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    except OSError:
        return None
    return None if state == "Z" else _pid_space() + fields[18]  # its start time


def holder(run: RunDir) -> Holder | None:
    return read_json(run.lease_file, Holder) if run.lease_file.exists() else None


def is_current(run: RunDir, epoch: int) -> bool:
    return not run.journal_file(epoch + 1).exists()


class Lease:
    def __init__(self, run: RunDir, expired_epoch: int | None = None) -> None:
        """Takes the lease, or raises InputError if a controller is running.

        A caller that has itself watched an epoch expire names it, and need not wait again.
        """
        self._run = run
        self._writing = threading.Lock()
        run.journal.mkdir(parents=True, exist_ok=True)
        self.epoch = expired_epoch or max(run.epochs(), default=0)
        if self.epoch and not expired_epoch:
            self._wait_for_vacancy(self.epoch)
        self.advance()

    def advance(self) -> None:
        """Begins the next controller's epoch."""
        with self._writing:
            try:
                self._run.journal_file(self.epoch + 1).touch(exist_ok=False)
            except FileExistsError:
                raise InputError(
                    f"{self._run.path} is in use: another controller has taken it"
                ) from None
            self.epoch += 1
            self.url, self._released = "", False
            self.controller_pid: int | None = None
        self.renew()

    def _wait_for_vacancy(self, epoch: int) -> None:
        first = holder(self._run)
        alive = first.is_alive() if first and first.epoch == epoch else None
        deadline = time.monotonic() + TERM_SECONDS
        while alive is None and time.monotonic() < deadline:
            time.sleep(0.2)
            if (current := holder(self._run)) != first and current:
                first, alive = current, not current.released
        if alive and first:
            raise InputError(
                f"{self._run.path} is in use by the controller on {first.host} (pid {first.pid}): "
                "stop that run with `slurmft stop`, or choose another run.dir"
            )

    def is_held(self) -> bool:
        return is_current(self._run, self.epoch)

    def release(self) -> None:
        self._released = True
        with suppress(OSError):  # then the lease just runs out
            self.renew()

    def renew(self) -> None:
        with self._writing:
            state = Holder(
                epoch=self.epoch,
                host=socket.gethostname(),
                pid=os.getpid(),
                process=_process(os.getpid()) or "",
                renewed_at=time.time(),
                url=self.url,
                controller_pid=self.controller_pid,
                released=self._released,
            )
            if self.is_held():
                replace_file(self._run.lease_file, msgspec.json.encode(state))
