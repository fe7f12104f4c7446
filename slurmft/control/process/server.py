"""The controller's network side: authenticated agents in, events out."""

import asyncio
import hmac
import logging
import resource
from collections.abc import Callable
from contextlib import suppress

import msgspec
from aiohttp import WSMessage, WSMsgType, web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from slurmft.control.events import Disconnected, Event, Received
from slurmft.errors import Error
from slurmft.protocol import auth
from slurmft.protocol.messages import AgentMessage, Join, Order, any_of

MAX_MESSAGE_BYTES = 256 << 20
OTHER_FILES = 256
_MESSAGE = msgspec.msgpack.Decoder(any_of(AgentMessage))
log = logging.getLogger(__name__)
# Clusters are scanned, and aiohttp would put a traceback on the console for each stray request.
log.addFilter(
    lambda line: not (line.exc_info and isinstance(line.exc_info[1], HttpProcessingError))
)


def make_room(hosts: int) -> None:
    """Each agent is an open file, and the soft limit on those is often 1,024."""
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit < hosts + OTHER_FILES:
        raise Error(
            f"a controller of {hosts:,} hosts needs {hosts + OTHER_FILES:,} open files, and may "
            f"have {limit:,}: raise the hard limit (`ulimit -Hn`) of the batch script"
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))


class Server:
    """Owns the listening socket, and one connection for each agent that has joined."""

    def __init__(self, secret: str, epoch: int, post: Callable[[Event], None]) -> None:
        self._secret = secret
        self._authorization = auth.bearer(secret, epoch)["Authorization"].encode()
        self._post = post
        self._outboxes: dict[str, asyncio.Queue[bytes]] = {}

    async def start(self, ip: str) -> str:
        """Listens on a free port, and returns the URL."""

        @web.middleware
        async def authenticate(request: web.Request, handler: Handler) -> web.StreamResponse:
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(given, self._authorization):
                raise web.HTTPForbidden
            return await handler(request)

        app = web.Application(middlewares=[authenticate])
        app.add_routes([web.get("/agent", self._agent)])
        self._runner = web.AppRunner(app, access_log=None, logger=log, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, ip, 0, backlog=4096).start()
        return f"http://{ip}:{self._runner.addresses[0][1]}"

    async def close(self) -> None:
        await self._runner.cleanup()

    def send(self, host: str, order: Order) -> None:
        if host in self._outboxes:
            self._outboxes[host].put_nowait(msgspec.msgpack.encode(order))

    def broadcast(self, order: Order) -> None:
        data = msgspec.msgpack.encode(order)
        for outbox in self._outboxes.values():
            outbox.put_nowait(data)

    async def _agent(self, request: web.Request) -> web.StreamResponse:
        socket = web.WebSocketResponse(compress=False, max_msg_size=MAX_MESSAGE_BYTES)
        try:
            await socket.prepare(request)
        # The agent gave up waiting for this controller, and will connect again.
        except ConnectionError:
            return web.Response()
        # Each agent has its own queue, so that one that has stopped reading delays no other.
        outbox: asyncio.Queue[bytes] = asyncio.Queue()
        nonce = request.query.get("nonce", "").encode()
        outbox.put_nowait(auth.proof(self._secret, "controller", nonce))
        writer = asyncio.create_task(_write(socket, outbox))
        host = None
        try:
            async for frame in socket:
                try:
                    message = _decode(frame)
                except (ValueError, RecursionError) as error:
                    sender = host or request.remote
                    log.warning("hanging up on %s, which sent a bad frame: %.200s", sender, error)
                    break
                if host is None:
                    if not isinstance(message, Join) or message.host in self._outboxes:
                        break
                    host = message.host
                    self._outboxes[host] = outbox
                self._post(Received(host, message))
        finally:
            writer.cancel()
            if host is not None:
                del self._outboxes[host]
                self._post(Disconnected(host))
        return socket


def _decode(frame: WSMessage) -> AgentMessage:
    if frame.type is not WSMsgType.BINARY:
        raise ValueError(frame.data if frame.type is WSMsgType.ERROR else "it is not binary")
    message: AgentMessage = _MESSAGE.decode(frame.data)
    return message


async def _write(socket: web.WebSocketResponse, outbox: asyncio.Queue[bytes]) -> None:
    with suppress(ConnectionError):
        while True:
            await socket.send_bytes(await outbox.get())
