"""Aborts and destroys all the process groups of this process."""

import os
import re
import socket
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

from slurmft.torch_private import optional

_TIMEVAL_BYTES = 16
_held: list[socket.socket] = []  # copies of the sockets that gloo has been made to close


def abort() -> None:
    """Makes each collective end, now and from now on. Any thread may call it.

    An aborted NCCL collective gives wrong numbers and no error. Under gloo, other ranks notice
    nothing until `hang_up`.
    """
    _shut_gloo_down()
    if torch.cuda.is_initialized() and dist.is_initialized():
        optional.abort_groups()


def hang_up() -> None:
    """Closes the connections that an abort has left open."""
    while _held:
        _held.pop().close()


def destroy() -> None:
    """The next groups then get the names that a new process would give them."""
    if dist.is_initialized():
        dist.destroy_process_group()
    optional.forget_group_names()


def _shut_gloo_down() -> None:
    """gloo has no abort, but its operations fail once it reads the end of their sockets.

    They are the sockets that an epoll loop watches and that also have the kernel's timeouts, which
    no other event loop sets, since they mean nothing to one. A send that meets a closed connection
    is never failed, and waits for its timeout. So only reading is shut down, and a copy of each
    socket keeps the connection open for the ranks that have not aborted yet.
    """
    for fd in _polled():
        with suppress(OSError), open(os.dup(fd), "rb", buffering=0) as copy:
            # Naming the type spares Python a change of the blocking mode, which copies share.
            kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
            end = socket.socket(type=kind, fileno=copy.fileno())
            try:
                options = (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO)
                if all(any(end.getsockopt(socket.SOL_SOCKET, o, _TIMEVAL_BYTES)) for o in options):
                    _held.append(socket.socket(type=kind, fileno=os.dup(copy.fileno())))
                    end.shutdown(socket.SHUT_RD)
            finally:
                end.detach()


def _polled() -> list[int]:
    found: list[int] = []
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}") == "anon_inode:[eventpoll]":
                text = Path("/proc/self/fdinfo", name).read_text()
                found += map(int, re.findall(r"^tfd:\s*(\d+)", text, re.MULTILINE))
    return found
