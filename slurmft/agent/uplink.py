"""An agent's connection to the controller, which outlasts any one controller.

The lease says where the current one listens. The agent's state machine replays what may be lost.
"""

import asyncio
import hmac
import logging
import random
import secrets
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress

import aiohttp
import msgspec

from slurmft.config.schema import Health
from slurmft.errors import Error
from slurmft.history.lease import Holder, holder, is_replaced
from slurmft.history.rundir import MALFORMED, RunDir
from slurmft.protocol import auth
from slurmft.protocol import messages as msg
from slurmft.system.threads import in_thread

HEARTBEATS_PER_SILENCE = 12
QUIET_SECONDS = 3.0  # three of the controller's pulses
CONNECT_SECONDS = 30.0
_ORDER = msgspec.msgpack.Decoder(msg.any_of(msg.Order))
log = logging.getLogger(__name__)


class Uplink:
    """Owns the connection to whichever controller holds the lease, and its queue of messages."""

    def __init__(
        self, run: RunDir, secret: str, health: Health, on_connection: Callable[[bool], None]
    ) -> None:
        self._run = run
        self._secret = secret
        self._timeout_seconds = health.start_seconds
        # Heartbeats are most of what a controller of thousands of hosts has to handle.
        seconds = health.host_silence_seconds / HEARTBEATS_PER_SILENCE
        self._heartbeat_seconds = min(max(seconds, 0.5), 1.0)
        self._on_connection = on_connection
        self._outbox: asyncio.Queue[msg.AgentMessage] | None = None

    def send(self, message: msg.AgentMessage) -> None:
        if self._outbox is not None:
            self._outbox.put_nowait(message)

    async def beat(self) -> None:
        while True:
            await asyncio.sleep(self._heartbeat_seconds)
            self.send(msg.Heartbeat())

    async def orders(self) -> AsyncGenerator[msg.Order, None]:
        """Ends when the run has let go of its lease, or no controller is heard for too long."""
        self._heard_at = time.monotonic()
        while (silence := time.monotonic() - self._heard_at) < self._timeout_seconds:
            try:
                controller = await in_thread(self._find_controller)
                if controller and controller.released:
                    return
                if controller and controller.url:
                    async with aclosing(self._converse(controller)) as orders:
                        async for order in orders:
                            yield order
            except (OSError, aiohttp.ClientError, aiohttp.WSMessageTypeError, Error) as error:
                log.warning("no controller: %s", error)
            await asyncio.sleep(min(0.05 + silence / 10, 2) * random.uniform(0.5, 1.5))
        log.error("no controller for %g s", self._timeout_seconds)

    def _find_controller(self) -> Holder | None:
        """Reads the lease, and ignores a late write by a supervisor that has been replaced."""
        found = holder(self._run)
        return None if not found or is_replaced(self._run, found.epoch) else found

    async def _converse(self, controller: Holder) -> AsyncGenerator[msg.Order, None]:
        async with aiohttp.ClientSession() as http:
            link = await self._connect(http, controller)
            self._outbox = asyncio.Queue()
            self._on_connection(True)
            writer = asyncio.create_task(_write(link, self._outbox))
            try:
                while order := await self._receive(link, controller.epoch):
                    yield order
            finally:
                self._outbox = None
                self._on_connection(False)
                writer.cancel()

    async def _connect(
        self, http: aiohttp.ClientSession, controller: Holder
    ) -> aiohttp.ClientWebSocketResponse:
        """Waits for a busy controller: thousands connect at once, and retries add to its queue."""
        nonce = secrets.token_hex(16)

        async def shake_hands() -> tuple[aiohttp.ClientWebSocketResponse, bytes]:
            async with asyncio.timeout(CONNECT_SECONDS):
                headers = auth.bearer(self._secret, controller.epoch)
                url = f"{controller.url}/agent?nonce={nonce}"
                link = await http.ws_connect(url, headers=headers)
                return link, await link.receive_bytes()

        handshake = asyncio.create_task(shake_hands())
        try:
            while not (await asyncio.wait([handshake], timeout=QUIET_SECONDS))[0]:
                replaced = await in_thread(is_replaced, self._run, controller.epoch)
                if replaced and not handshake.done():
                    raise Error(f"the controller at {controller.url} has been replaced")
        finally:
            if not handshake.cancel():
                # Read the exception: asyncio reports an unread one, which would end the agent.
                handshake.exception()
        link, proof = handshake.result()
        if not hmac.compare_digest(proof, auth.proof(self._secret, "controller", nonce.encode())):
            raise Error(f"whatever listens at {controller.url} is not the controller")
        return link

    async def _receive(self, link: aiohttp.ClientWebSocketResponse, epoch: int) -> msg.Order | None:
        """Returns the next order, or None once the connection or its controller is gone.

        A short silence is no reason to hang up, since the controller would then count this host as
        lost.
        """
        while time.monotonic() - self._heard_at < self._timeout_seconds:
            try:
                frame = await link.receive(QUIET_SECONDS)
            except TimeoutError:
                if await in_thread(is_replaced, self._run, epoch):
                    return None
                continue
            if frame.type is not aiohttp.WSMsgType.BINARY:
                return None
            self._heard_at = time.monotonic()
            try:
                order: msg.Order = _ORDER.decode(frame.data)
            except MALFORMED as error:
                raise Error(f"the controller sent a damaged order: {error!s:.200}") from None
            return order
        return None


async def _write(
    link: aiohttp.ClientWebSocketResponse, outbox: asyncio.Queue[msg.AgentMessage]
) -> None:
    with suppress(ConnectionError):
        while True:
            await link.send_bytes(msgspec.msgpack.encode(await outbox.get()))
