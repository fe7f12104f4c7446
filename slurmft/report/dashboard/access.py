"""Who may see the dashboard.

The token in its address is derived from a key that only the user can read, so the same command
gives the same address again. While the server is down, anyone on the machine may listen on its
port. So an open page never sends the token: it signs a challenge that is new at each start.
"""

import hashlib
import hmac
import logging
import os
import secrets
import socket
from collections.abc import Sequence
from contextlib import suppress

from slurmft.history.jobs import state_folder
from slurmft.system import files

KEY_BYTES = 32
PORTS = range(20000, 32000)  # below those that Linux hands out by itself
log = logging.getLogger(__name__)


class Access:
    """Owns the user's key, narrowed to these runs on this machine, and this start's challenge."""

    def __init__(self, runs: Sequence[str]) -> None:
        scope = "\0".join([socket.gethostname(), *map(os.path.abspath, runs)])
        self._key = _sign(_user_key(), os.fsencode(scope)).encode()
        self.usual_port = PORTS[int(_sign(self._key, b"port"), 16) % len(PORTS)]
        self.challenge = secrets.token_hex(16)

    def token(self, port: int) -> str:
        return _sign(self._key, b"%d" % port)[:32]

    def admits(self, port: int, given: str) -> bool:
        """`given` is the token, or the challenge signed with it."""
        token = self.token(port)
        proof = _sign(token.encode(), self.challenge.encode())
        offered = given.encode(errors="replace")
        return any(hmac.compare_digest(offered, right.encode()) for right in (token, proof))


def _sign(key: bytes, message: bytes) -> str:
    return hmac.new(key, message, hashlib.sha256).hexdigest()


def _user_key() -> bytes:
    """A key that others could have read or written is replaced."""
    file = state_folder() / "dashboard.key"
    with suppress(OSError):
        found = files.status_of(file)
        is_private = found.st_uid == os.getuid() and not found.st_mode & 0o077
        if is_private and found.st_size == KEY_BYTES:
            return files.read_file(file)
    key = secrets.token_bytes(KEY_BYTES)
    try:
        files.make_folder(file.parent, parents=True)
        files.replace_file(file, key, private=True)
    except OSError as error:
        log.warning("the address will change at the next start: %s", error)
    return key
