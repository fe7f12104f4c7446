"""Damaged and oversized frames, transfers and packets end one connection, and nothing else."""

import asyncio
import contextlib
import os
import socket
import struct

import aiohttp
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmft.agent import peers
from slurmft.agent.snapshot_cache import SnapshotCache
from slurmft.checkpoint import shard
from slurmft.checkpoint.ids import SnapshotId
from slurmft.control import events as ev
from slurmft.control.process import server
from slurmft.protocol import auth, local
from slurmft.protocol import messages as msg
from slurmft.system import packets
from tests.checkpoint.test_index import COLUMNS, ID, sealed
from tests.test_damaged_input import garbled, memory_below, quick

NESTED_MSGPACK = b"\x82\xa4type\xa8StepDone\xa1x" + b"\x91" * 100_000
HUGE_COUNTS = [
    b"\xdf\xff\xff\xff\xff",
    b"\x82\xa4type\xa8StepDone\xa7compute\xdd\xff\xff\xff\xff",
    b"\x82\xa4type\xdb\xff\xff\xff\xff",
]
STEP = msg.StepDone(1, 2, 0, {"loss": 1.5}, 0.1, 0.0, [(0, 0, 0.1)])


def assert_no_traceback(caplog):
    assert [record.getMessage() for record in caplog.records if record.exc_info] == []


@contextlib.asynccontextmanager
async def controller():
    events = asyncio.Queue()
    listener = server.Server("secret", 1, events.put_nowait)
    url = await listener.start("127.0.0.1")
    async with aiohttp.ClientSession(headers=auth.bearer("secret", 1)) as http:

        async def join(host):
            link = await http.ws_connect(f"{url}/agent")
            await link.receive_bytes()
            await link.send_bytes(msgspec.msgpack.encode(msg.Join(host, 1, msg.Address("", 1))))
            assert (await events.get()).host == host
            return link

        yield url, join, events
    await listener.close()


BAD_MESSAGES = [
    NESTED_MSGPACK,
    *HUGE_COUNTS,
    msgspec.msgpack.encode(STEP)[:-1],
    msgspec.msgpack.encode(STEP).replace(b"loss", b"\xff" * 4),
    msgspec.msgpack.encode(msg.Dismiss("an order, not a report")),
]


def test_the_controller_hangs_up_on_a_bad_frame_and_serves_the_others(caplog, monkeypatch):
    monkeypatch.setattr(server, "MAX_MESSAGE_BYTES", 1 << 20)
    frames = [*BAD_MESSAGES, b"", bytes(2 << 20), "text"]

    async def scenario():
        async with controller() as (url, join, events):
            sound = await join("sound")
            for frame in frames:
                link = await join("bad")
                with contextlib.suppress(ConnectionError):
                    await (link.send_str if isinstance(frame, str) else link.send_bytes)(frame)
                    await link.receive()
                assert await events.get() == ev.Disconnected("bad")
            for stray in (b"\x16\x03\x01\x02\x00\r\n\r\n", b"GET /" + b"a" * 20_000 + b"\r\n\r\n"):
                reader, writer = await asyncio.open_connection(*url[len("http://") :].split(":"))
                writer.write(stray)
                assert b" 400 " in await reader.readline()
                writer.close()
            await sound.send_bytes(msgspec.msgpack.encode(STEP))
            assert await events.get() == ev.Received("sound", STEP)
            await sound.close()

    with memory_below(32 << 20):
        asyncio.run(scenario())
    assert caplog.text.count("hanging up on bad, which sent a bad frame") == len(frames)
    assert_no_traceback(caplog)


@quick
@given(st.data())
def test_a_garbled_frame_is_a_message_or_a_hang_up(caplog, data):
    frame = garbled(data, msgspec.msgpack.encode(STEP))

    async def scenario():
        async with controller() as (_, join, events):
            link = await join("host")
            await link.send_bytes(frame)
            event = await events.get()
            assert event == ev.Disconnected("host") or isinstance(event.message, msg.StepDone)
            await link.close()

    asyncio.run(scenario())
    assert_no_traceback(caplog)


SHARD = bytes(sealed(0, COLUMNS, b""))


def fetched(payload, nbytes=None, id=ID, rank=0):
    """From a holder that knows the secret, and sends what it is told to."""

    async def hold(reader, writer):
        writer.write(bytes(peers.NONCE_BYTES))
        request = (await reader.readexactly(36 + peers.PROOF_BYTES))[:36]
        length = struct.pack("<Q", nbytes or len(payload))
        writer.write(length + auth.proof("secret", "holder", request + length) + payload)
        writer.close()

    async def scenario():
        async with await asyncio.start_server(hold, "127.0.0.1") as holder:
            address = msg.Address(*holder.sockets[0].getsockname())
            with contextlib.closing(SnapshotCache(3)) as cache:
                entry = await peers.Peers(cache, "secret", "127.0.0.1", 30).fetch(address, id, rank)
                assert bool(cache.holdings()) == bool(entry)
                return entry and bytes(entry.shard())

    return asyncio.run(scenario())


def test_a_peer_that_sends_another_shard_or_a_wrong_length_is_passed_over(monkeypatch):
    assert fetched(SHARD) == SHARD
    for nbytes in (1, len(SHARD) - 1, len(SHARD) + 1, 1 << 30, 1 << 45, 2**63, 2**64 - 1):
        assert fetched(SHARD, nbytes) is None
    assert fetched(SHARD, rank=1) is None
    assert fetched(SHARD, id=SnapshotId(1, 8)) is None
    with monkeypatch.context() as patch:
        patch.setattr(shard, "VERSION", 2)
        newer = bytes(sealed(0, COLUMNS, b""))
    assert fetched(newer) is None


@quick
@given(st.data())
def test_a_garbled_shard_from_a_peer_is_not_kept(data):
    payload = garbled(data, SHARD)
    assert fetched(payload) == (SHARD if payload == SHARD else None)


def test_a_holder_outlives_cut_long_and_silent_requests():
    async def scenario():
        holder, answers = peers.Peers(SnapshotCache(3), "secret", "127.0.0.1", 0.2), []
        serving = asyncio.create_task(holder.serve(lambda c: answers.append(asyncio.Task(c))))
        for request in (b"", b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 68, bytes(100_000)):
            reader, writer = await asyncio.open_connection(holder.address.ip, holder.address.port)
            writer.write(request)
            with contextlib.suppress(ConnectionError):
                assert len(await reader.read()) == peers.NONCE_BYTES
            writer.close()
        await asyncio.gather(*answers)
        holder._timeout_seconds = 30
        assert await holder.can_reach(holder.address)
        serving.cancel()

    asyncio.run(scenario())


@contextlib.contextmanager
def channel():
    ours, theirs = packets.pair()
    with ours, theirs:
        yield packets.Packets(ours, local.FROM_WORKER), packets.Packets(theirs, local.TO_WORKER)


@pytest.mark.parametrize("packet", [*BAD_MESSAGES, b"a stray print\n", bytes(150_000)], ids=len)
def test_a_bad_packet_ends_its_channel_and_leaks_no_descriptor(packet, caplog):
    with channel() as (agent, worker):
        worker.send(STEP)
        socket.send_fds(worker.socket, [packet], [worker.socket.fileno()])
        assert agent.receive() == (STEP, None)
        open_before = len(os.listdir("/proc/self/fd"))
        for end in (agent, worker):
            with memory_below(4 << 20), pytest.raises(EOFError):
                end.receive()
        assert len(os.listdir("/proc/self/fd")) <= open_before
    assert "damaged packet" in caplog.text


@quick
@given(st.data())
def test_a_garbled_packet_is_a_message_or_the_end(data):
    with channel() as (agent, worker), contextlib.suppress(EOFError):
        worker.socket.send(garbled(data, msgspec.msgpack.encode(STEP)))
        assert isinstance(agent.receive()[0], msg.StepDone)


def test_a_message_that_would_be_cut_is_refused_by_its_sender():
    with channel() as (agent, worker):
        with pytest.raises(OSError, match="a Loaded message has 150,"):
            worker.send(local.Loaded(bytes(150_000)))
        worker.send(STEP)
        assert agent.receive() == (STEP, None)
