"""Typed messages, each with an optional descriptor, between processes of one host."""

import errno
import logging
import os
import socket
from typing import Any, Generic, TypeVar

import msgspec

MAX_PACKET_BYTES = 128 << 10
T = TypeVar("T")
log = logging.getLogger(__name__)


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class Packets(Generic[T]):
    """One end of a `pair`. A packet is sent whole, so threads may share it."""

    def __init__(self, end: socket.socket, incoming: Any) -> None:
        self.socket = end
        self._decoder = msgspec.msgpack.Decoder(incoming)

    def send(self, message: object, fd: int | None = None) -> None:
        data = msgspec.msgpack.encode(message)
        if len(data) > MAX_PACKET_BYTES:
            size = f"{len(data):,} bytes, and a packet may have {MAX_PACKET_BYTES:,}"
            raise OSError(errno.EMSGSIZE, f"a {type(message).__name__} message has {size}")
        socket.send_fds(self.socket, [data], [] if fd is None else [fd])

    def receive(self) -> tuple[T, int | None]:
        """Raises EOFError once the other end is closed and all that it sent has been read.

        A damaged packet ends the connection for both: a worker that writes to the wrong descriptor
        then dies alone, and its agent keeps the host's snapshots.
        """
        try:
            data, fds, _, _ = socket.recv_fds(self.socket, MAX_PACKET_BYTES, 1)
        except ConnectionResetError:
            # The other end died with packets unread. The kernel reports that once, before the
            # packets that it had sent, so read again.
            return self.receive()
        if not data:
            raise EOFError
        try:
            return self._decoder.decode(data), fds[0] if fds else None
        except (ValueError, RecursionError) as error:
            log.warning("hanging up on a process that sent a damaged packet: %.200s", error)
            for fd in fds:
                os.close(fd)
            self.socket.shutdown(socket.SHUT_RDWR)
            raise EOFError from None
