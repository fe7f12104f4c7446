"""Copies shards from one agent's memory to another's. Mirroring and recovery are both a `fetch`.

The sender's kernel reads the slot (sendfile) and the receiver's writes straight into one. Each
side proves that it knows the run's secret, over a nonce of the other's choosing.

    holder: nonce    fetcher: request, proof    holder: length, proof, shard    fetcher: closes
"""

import asyncio
import errno
import hmac
import logging
import os
import secrets
import socket
import struct
import time
from collections.abc import Callable, Coroutine

from slurmft.agent.snapshot_cache import CacheEntry, SnapshotCache
from slurmft.checkpoint import shard
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.slot import Slot
from slurmft.errors import CorruptError, Error
from slurmft.protocol.auth import proof
from slurmft.protocol.messages import Address
from slurmft.system.threads import in_thread

NONCE_BYTES, PROOF_BYTES = 16, 32
MAX_CONNECTIONS = 512
PROBE_ATTEMPT_SECONDS = 0.5
# all of this host's memory
MAX_SHARD_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
_REQUEST = struct.Struct(f"<QQI{NONCE_BYTES}s")  # generation, step, rank, the fetcher's nonce
_EVIDENCE = 1 << 31  # Added to a rank, this asks for its audit evidence instead of its shard.
_LENGTH = struct.Struct("<Q")  # A length of 0 means that the shard is not held.
log = logging.getLogger(__name__)


class Peers:
    """Owns the socket that serves this host's shards, and the evidence of its latest audit."""

    def __init__(self, cache: SnapshotCache, secret: str, ip: str, timeout_seconds: float) -> None:
        self._cache = cache
        self._evidence: dict[int, CacheEntry] = {}
        self._secret = secret
        self._timeout_seconds = timeout_seconds
        self._listener = socket.create_server((ip, 0), backlog=MAX_CONNECTIONS)
        self._listener.setblocking(False)
        self.address = Address(*self._listener.getsockname())

    async def serve(self, spawn: Callable[[Coroutine[None, None, None]], object]) -> None:
        room = asyncio.Semaphore(MAX_CONNECTIONS)

        async def answer(connection: socket.socket) -> None:
            try:
                with connection:
                    await self._answer(connection)
            except OSError as error:
                log.warning("a request from a peer failed: %r", error)
            finally:
                room.release()

        while await room.acquire():
            connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            spawn(answer(connection))

    async def fetch(self, source: Address, id: SnapshotId, rank: int) -> CacheEntry | None:
        """Puts a verified copy in the cache. None if `source` cannot supply one."""
        try:
            connection, nbytes = await in_thread(self._ask, source, id, rank)
            with connection:
                if not nbytes:
                    raise CorruptError("the peer does not hold that shard")
                if self._cache.is_listed:
                    return None
                entry = self._cache.claim_always(rank, nbytes)
                try:
                    entry.nbytes = nbytes
                    await in_thread(_receive_shard, connection, entry, id, rank)
                    entry.id, entry.tier = id, "peer"
                finally:
                    self._cache.release(entry)
        except (OSError, Error) as error:
            log.warning("cannot fetch step %d of rank %d from %s: %r", id.step, rank, source, error)
            return None
        return entry

    def offer_evidence(self, id: SnapshotId, files: dict[int, int]) -> None:
        """Serves each rank's file to auditors in place of the last audit's, and owns the files."""
        for entry in self._evidence.values():
            if not entry.users:
                entry.slot.close()
        slots = {rank: Slot(fd) for rank, fd in files.items()}
        self._evidence = {
            rank: CacheEntry(0, slot, id, slot.capacity) for rank, slot in slots.items()
        }

    async def fetch_evidence(self, source: Address, id: SnapshotId, rank: int) -> Slot:
        connection, nbytes = await in_thread(self._ask, source, id, rank | _EVIDENCE)
        with connection:
            if not nbytes:
                raise FileNotFoundError(f"{source.ip} no longer holds rank {rank}'s evidence")
            slot = Slot.create(nbytes, "slurmft-evidence")
            try:
                await in_thread(_read_into, connection, slot.view)
            except BaseException:
                slot.close()
                raise
        return slot

    async def can_reach(self, other: Address) -> bool:
        try:
            connection, _ = await in_thread(self._ask, other, SnapshotId(0, 0), 0)
        except OSError:
            return False
        connection.close()
        return True

    def _ask(self, source: Address, id: SnapshotId, rank: int) -> tuple[socket.socket, int]:
        connection = socket.create_connection((source.ip, source.port), self._timeout_seconds)
        try:
            theirs = _read(connection, NONCE_BYTES)
            request = _REQUEST.pack(id.generation, id.step, rank, secrets.token_bytes(NONCE_BYTES))
            connection.sendall(request + proof(self._secret, "fetcher", theirs + request))
            length = _read(connection, _LENGTH.size)
            self._check(connection, "holder", request + length)
            if (nbytes := _LENGTH.unpack(length)[0]) > MAX_SHARD_BYTES:
                raise ConnectionError(f"{nbytes:,} bytes is more than this host's memory")
        except OSError:
            connection.close()
            raise
        return connection, nbytes

    async def _answer(self, connection: socket.socket) -> None:
        connection.settimeout(self._timeout_seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        request = await in_thread(self._hear, connection)
        generation, step, rank, _ = _REQUEST.unpack(request)
        id = SnapshotId(generation, step)
        entry = self._evidence.get(rank ^ _EVIDENCE) or self._cache.find(rank, id)
        entry = entry if entry and entry.id == id else None
        length = _LENGTH.pack(entry.nbytes if entry else 0)
        connection.sendall(length + proof(self._secret, "holder", request + length))
        if entry:
            with self._cache.using(entry):
                await in_thread(_send_shard, connection, entry)
            if rank & _EVIDENCE and not entry.users and entry not in self._evidence.values():
                entry.slot.close()

    def _hear(self, connection: socket.socket) -> bytes:
        nonce = secrets.token_bytes(NONCE_BYTES)
        connection.sendall(nonce)
        request = _read(connection, _REQUEST.size)
        self._check(connection, "fetcher", nonce + request)
        return request

    def _check(self, connection: socket.socket, role: str, context: bytes) -> None:
        given = _read(connection, PROOF_BYTES)
        if not hmac.compare_digest(given, proof(self._secret, role, context)):
            raise PermissionError(f"the {role} does not know the run's secret")


def is_listening(address: Address, seconds: float) -> bool:
    """False if the port is closed, or if no attempt in this time was answered. Blocks.

    The other host's kernel answers, so an agent that is merely starved or stopped passes.
    """
    deadline = time.monotonic() + seconds
    while True:
        began = time.monotonic()
        try:
            socket.create_connection((address.ip, address.port), PROBE_ATTEMPT_SECONDS).close()
            return True
        except ConnectionRefusedError:
            return False
        except OSError as error:
            if not isinstance(error, TimeoutError) and error.errno != errno.EHOSTUNREACH:
                return True  # The fault is on this host, and proves nothing about the other.
        time.sleep(max(0.0, began + PROBE_ATTEMPT_SECONDS - time.monotonic()))
        if time.monotonic() >= deadline:
            return False


def _send_shard(connection: socket.socket, entry: CacheEntry) -> None:
    with open(entry.slot.fd, "rb", buffering=0, closefd=False) as file:
        file.seek(0)
        connection.sendfile(file, 0, entry.nbytes)
    # Wait until the fetcher has read it all: sendfile only lends the slot's pages.
    connection.recv(1)


def _receive_shard(connection: socket.socket, entry: CacheEntry, id: SnapshotId, rank: int) -> None:
    with entry.shard() as view:
        _read_into(connection, view)
        connection.shutdown(socket.SHUT_WR)
        shard.verify(view)
        shard.Tail.of(view).expect(id, rank)


def _read(connection: socket.socket, nbytes: int) -> bytes:
    buffer = bytearray(nbytes)
    _read_into(connection, memoryview(buffer))
    return bytes(buffer)


def _read_into(connection: socket.socket, view: memoryview) -> None:
    offset = 0
    while offset < len(view):
        if not (count := connection.recv_into(view[offset:])):
            raise ConnectionError("the other end closed the connection")
        offset += count
