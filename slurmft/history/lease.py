"""The lease that keeps a second controller off a run directory.

File locks are unreliable on NFS and Lustre, and clocks differ between machines, so it uses
neither. The supervisor rewrites lease.json every second. A newcomer that cannot see that its
process is dead watches the file, and takes over only if it stays the same for a whole term. To
take over is to create the next journal file, which only one can do; a holder that finds that file
has been replaced, and must do nothing more. A holder that cannot look for it must not write.

The directory itself may be moved, deleted or replaced. So a holder leaves an empty file with a
random name in the journal's folder, and the directory is its own only while that token is there.
"""

import errno
import functools
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from slurmft.errors import Error, InputError
from slurmft.history.rundir import MALFORMED, RunDir
from slurmft.system import files

TERM_SECONDS = 15.0
FRESH_SECONDS = 5.0
WATCH_SECONDS = 3.0
MAX_BYTES = 1 << 20
TOKEN_SUFFIX = ".token"
_clock_offsets: dict[str, float] = {}  # how far this host's clock is ahead of each holder's


class DisplacedError(Error):
    """The run directory is no longer the one that this launch began in."""


class Missing(files.Unavailable):
    """There is no run at the directory's path. It may come back, as after any other outage."""


class Holder(msgspec.Struct, frozen=True):
    epoch: int
    host: str
    pid: int
    process: str  # tells this process from any other that has, or had, the same pid
    renewed_at: float  # by the holder's clock
    url: str = ""  # the controller's, once it listens
    controller_pid: int | None = None
    released: bool = False

    def is_alive(self) -> bool | None:
        """Returns None if the holder's process cannot be seen from this host."""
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
    """A file that is missing or damaged names nobody. A live holder soon writes it again."""
    files.list_folder(run.path)  # This makes NFS forget the file that a renewal has replaced.
    try:
        return msgspec.json.decode(files.read_file(run.lease_file, MAX_BYTES), type=Holder)
    except (FileNotFoundError, NotADirectoryError, *MALFORMED):
        return None
    except OSError as error:
        files.raise_if_transient(error)
        if error.errno == errno.EFBIG:
            return None
        raise InputError(f"cannot read {run.lease_file}: {error}") from None


@files.retrying
def is_held(run: RunDir, epoch: int, token: str) -> bool:
    """Returns False after a takeover, and raises if this is not the holder's directory.

    It lists the journal, since a host would remember that the next file was missing.
    """
    if not (listed := files.list_folder(run.journal)):
        raise Missing(errno.ESTALE, "it has been moved, deleted or unmounted", str(run.path))
    if run.journal / token not in listed or run.journal_file(epoch) not in listed:
        raise DisplacedError(
            f"{run.path} was deleted or replaced while the run was live, so this launch has ended "
            "and has left what is there now alone"
        )
    return run.journal_file(epoch + 1) not in listed


def is_replaced(run: RunDir, epoch: int) -> bool:
    """Never waits. A file system that fails is no proof that the epoch is over."""
    with suppress(OSError), files.no_retry():
        return max(run.epochs(), default=0) > epoch
    return False


def seconds_since_renewal(run: RunDir, lease: Holder) -> float:
    """If another host's lease looks old, watches it to tell a dead holder from a wrong clock."""
    age = abs(time.time() - _clock_offsets.get(lease.process, 0.0) - lease.renewed_at)
    if age < FRESH_SECONDS or lease.is_alive() is not None:
        return age
    if renewed := _next_renewal(run.path, lease):
        _clock_offsets[renewed.process] = time.time() - renewed.renewed_at
        return 0.0
    return age


@functools.lru_cache(16)  # The cache lets a caller that polls a dead run wait only once.
def _next_renewal(path: Path, lease: Holder) -> Holder | None:
    deadline = time.monotonic() + WATCH_SECONDS
    while (current := holder(RunDir(path))) == lease and time.monotonic() < deadline:
        time.sleep(0.1)
    return None if current == lease else current


class Lease:
    """A supervisor's hold on a run directory. It owns the epoch, and writes lease.json."""

    def __init__(self, run: RunDir, expired_epoch: int | None = None) -> None:
        """Takes the lease, or raises InputError if a controller is running.

        A caller that has itself watched an epoch expire names it, and need not wait again.
        """
        self._run = run
        self._writing = threading.Lock()
        files.make_folder(run.journal)
        self.epoch = expired_epoch or max(run.epochs(), default=0)
        if self.epoch and not expired_epoch:
            self._wait_for_vacancy(self.epoch)
        self.epoch = self._claim(self.epoch + 1)
        self.token = f".{secrets.token_hex(8)}{TOKEN_SUFFIX}"
        files.retrying((run.journal / self.token).touch)()
        self.url, self._released = "", False
        self.controller_pid: int | None = None
        self.renew()

    def advance(self) -> None:
        """Begins the next controller's epoch, once the directory can be written."""
        self.is_held()  # This raises in another run's directory. After a takeover, `_claim` raises.
        epoch = self._claim(self.epoch + 1)
        with self._writing:
            self.epoch, self.url, self.controller_pid = epoch, "", None
        with suppress(OSError):  # The next renewal tries again.
            self.renew()

    def _claim(self, epoch: int) -> int:
        attempts = 0

        def create() -> None:
            nonlocal attempts
            attempts += 1
            self._run.journal_file(epoch).touch(exist_ok=False)

        with suppress(FileExistsError):
            files.when_writable(create)
            return epoch
        if attempts > 1:
            # An attempt that seemed to fail may have made the file. If nobody else shows up as its
            # owner, the epoch is left empty, and the next claim fences whoever might still come.
            time.sleep(TERM_SECONDS)
            if (rival := holder(self._run)) is None or rival.epoch < epoch:
                return self._claim(epoch + 1)
        raise InputError(f"{self._run.path} is in use: another controller has taken it")

    def _wait_for_vacancy(self, epoch: int) -> None:
        first = holder(self._run)
        alive = first.is_alive() if first and first.epoch >= epoch else None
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
        return is_held(self._run, self.epoch, self.token)

    def release(self) -> None:
        self._released = True
        with suppress(OSError, DisplacedError):  # The lease then simply expires.
            if files.exists(self._run.journal):  # Nobody waits for a directory that has gone.
                self.renew()

    @files.retrying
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
            data = msgspec.json.encode(state)
            files.replace_file(self._run.lease_file, data, only_if=self.is_held)
