"""Who may see the dashboard.

Each start of the server prints a new token, which lets anyone in. Links must outlast a restart,
but while the server is down anyone on the machine may listen on its port, and be sent one. So an
earlier start's token lets in only the user, and those whom a token let in while it was new.

An open page never sends its token: it signs the challenge, which is new at each start.
"""

import hashlib
import hmac
import logging
import os
import secrets
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from slurmft.history.jobs import state_folder
from slurmft.system import files

KEY_BYTES = 32
CHALLENGE_DIGITS = 16  # A token, and a proof, begins with the challenge of the token's start.
PORTS = range(20000, 32000)  # below those that Linux hands out by itself
_ESTABLISHED = "01"
log = logging.getLogger(__name__)
Address = tuple[str, int]


class Access:
    """Owns the user's key, narrowed to these runs on this machine, and the list of guests."""

    def __init__(self, runs: Sequence[str]) -> None:
        scope = "\0".join([socket.gethostname(), *map(os.path.abspath, runs)])
        self._key = _sign(_user_key(), os.fsencode(scope)).encode()
        self._guests_file = state_folder() / "dashboard.guests"
        self._guests = self._stored_guests()
        self.usual_port = PORTS[int(_sign(self._key, b"port"), 16) % len(PORTS)]
        self.challenge = secrets.token_hex(CHALLENGE_DIGITS // 2)

    def token(self, port: int) -> str:
        return self._token(port, self.challenge)

    def admits(self, port: int, given: str, caller: Callable[[], int | None]) -> bool:
        """`given` is a token, or the challenge signed with one. `caller` finds the user's id."""
        if not given.isascii():
            return False
        start = given[:CHALLENGE_DIGITS]
        token = self._token(port, start)
        proof = start + _sign(token.encode(), self.challenge.encode())
        if not any(hmac.compare_digest(given, right) for right in (token, proof)):
            return False
        if start != self.challenge:
            return self._knows(caller())
        if given == token and (user := caller()) is not None and not self._knows(user):
            self._add_guest(user)
        return True

    def _token(self, port: int, start: str) -> str:
        return start + _sign(self._key, f"token {port} {start}".encode())[:32]

    def _knows(self, user: int | None) -> bool:
        return user is not None and (user == os.getuid() or self._guest(user) in self._guests)

    def _guest(self, user: int) -> str:
        """Signed, so that a line cannot be forged, and holds only for these runs and this key."""
        return _sign(self._key, b"guest %d" % user)

    def _stored_guests(self) -> set[str]:
        with suppress(OSError):
            return set(files.read_file(self._guests_file).decode(errors="replace").split())
        return set()

    def _add_guest(self, user: int) -> None:
        self._guests |= {self._guest(user), *self._stored_guests()}
        try:
            files.replace_file(self._guests_file, "\n".join(self._guests).encode(), private=True)
        except OSError as error:
            log.warning("user %d will need the new address at the next start: %s", user, error)


def user_of(client: Address, server: Address) -> int | None:
    """Who owns the other end of a connection on loopback. An SSH tunnel's end is its user's."""
    wanted = [
        f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"
        for host, port in (client, server)
    ]
    with suppress(OSError), open("/proc/net/tcp", encoding="ascii") as sockets:
        for fields in map(str.split, sockets):
            if fields[1:4] == [*wanted, _ESTABLISHED]:
                return int(fields[7])
    return None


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
        log.warning("links will not work after a restart: %s", error)
    return key
