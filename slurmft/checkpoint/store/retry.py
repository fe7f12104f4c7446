"""The one retry policy for object stores, whichever library sends the request.

A store that throttles is working, and will take the request once it has scaled up or the crowd has
thinned, so such a request is repeated until a deadline. Any other failure gets a few attempts.
"""

import contextlib
import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from slurmft.errors import CorruptError, StoreError

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_ATTEMPTS = 10
MAX_WINDOW = 8
REDIRECTS = (301, 302, 307, 308)
_MAX_REDIRECTS = 5
_FIRST_DELAY_SECONDS = 0.1
_LONGEST_DELAY_SECONDS = 5.0
_THROTTLED_DELAY_FACTOR = 4
_THROTTLED_SECONDS = 300.0  # This bounds requests that are not part of an upload.

BAD_CHECKSUM = {"BadDigest", "XAmzContentChecksumMismatch", "XAmzContentSHA256Mismatch"}
_TRANSIENT = BAD_CHECKSUM | {
    "ConditionalRequestConflict",
    "IncompleteBody",
    "OperationAborted",
    "RequestTimeout",
}
# An answer to HEAD has no body, so its code is just its status.
_BAD_CREDENTIALS = {"400", "ExpiredToken", "InvalidToken", "TokenRefreshRequired"}

# Training seeds and restores the global generator. Jitter must neither draw from it nor be the
# same on every rank.
_random = random.SystemRandom()
_upload: ContextVar[tuple[float, threading.Event] | None] = ContextVar("upload", default=None)


def check_cancelled(cancel: threading.Event, action: str) -> None:
    if cancel.is_set():
        raise StoreError(f"did not {action}: it was cancelled")


@contextlib.contextmanager
def uploading(deadline: float, cancel: threading.Event) -> Iterator[None]:
    """This thread's requests belong to an upload, whose deadline is by `time.monotonic`."""
    token = _upload.set((deadline, cancel))
    try:
        yield
    finally:
        _upload.reset(token)


def backoff_seconds(failures: int, throttled: bool = False) -> float:
    """Full jitter, so that thousands of hosts refused at once do not come back at once."""
    longest = _LONGEST_DELAY_SECONDS * (_THROTTLED_DELAY_FACTOR if throttled else 1)
    return _random.uniform(0, min(_FIRST_DELAY_SECONDS * 2 ** min(failures - 1, 16), longest))


class Failure(StoreError):
    """A request that failed. Its status is 0 if the exchange broke off or made no sense."""

    def __init__(self, action: str, status: int, code: str, detail: str = "") -> None:
        reason = ", ".join(filter(None, [f"HTTP {status}" if status else "", code, detail]))
        super().__init__(f"cannot {action}: {reason}")
        self.action = action
        self.status = status
        self.code = code
        self.throttled = status in (429, 503) or code == "SlowDown"
        self.unsupported = status in (400, 405, 501) and code not in _BAD_CREDENTIALS | {
            "IncompleteBody",
            "RequestTimeout",
        }


class Window:
    """Owns how many parts of a shard may be in flight. All the ranks of a host share it.

    As in TCP, throttling halves it, and it grows back by one for each windowful that gets through.
    An update that is lost to another thread's does no harm, so there is no lock.
    """

    def __init__(self) -> None:
        self._size = float(MAX_WINDOW)

    def limit(self, wanted: int) -> int:
        return min(wanted, int(self._size))

    def narrow(self) -> None:
        self._size = max(1.0, self._size / 2)

    def widen(self) -> None:
        self._size = min(MAX_WINDOW, self._size + 1 / self._size)


class Retry:
    """Owns the failures of one request so far, and decides whether it is sent again."""

    def __init__(
        self, max_attempts: int, renew_credentials: Callable[[], None], window: Window
    ) -> None:
        self.failures = 0
        self._attempts_left = max_attempts
        self._renew_credentials = renew_credentials
        self._window = window
        self._renewed = False
        self._redirects = 0
        alone = time.monotonic() + _THROTTLED_SECONDS, threading.Event()
        self._deadline, self._cancel = _upload.get() or alone

    def run(self, attempt: Callable[[], T], cancel: threading.Event | None = None) -> T:
        """Calls `attempt` until it works or retrying is pointless."""
        cancel = cancel or self._cancel
        while True:
            try:
                return attempt()
            except Failure as failure:
                cancel.wait(self.delay_seconds(failure))
                check_cancelled(cancel, failure.action)

    def delay_seconds(self, failure: Failure) -> float:
        """How long to wait before the next attempt. Raises if there is to be none."""
        self.failures += 1
        self._redirects = self._redirects + 1 if failure.status in REDIRECTS else 0
        if 0 < self._redirects <= _MAX_REDIRECTS:
            return 0
        if failure.code == "NoSuchKey":
            raise CorruptError(str(failure)) from None
        if failure.status in (401, 403) or failure.code in _BAD_CREDENTIALS:
            if self._renewed:
                raise failure from None
            self._renewed = True
            self._renew_credentials()
            return 0
        if failure.throttled:
            self._window.narrow()
            self._renewed = False  # Credentials can expire again during so long a wait.
            if (seconds_left := self._deadline - time.monotonic()) <= 0:
                raise failure from None
            if self.failures == MAX_ATTEMPTS:
                log.warning("the store is throttling, so this is being retried: %s", failure)
            return min(backoff_seconds(self.failures, throttled=True), seconds_left)
        self._attempts_left -= 1
        transient = failure.status in (0, 408, 500, 502, 504) or failure.code in _TRANSIENT
        if self._attempts_left <= 0 or not transient:
            raise failure from None
        return backoff_seconds(self.failures)
