import asyncio
import contextlib
import socket

import torch

from slurmft.agent.peers import Peers, is_listening
from slurmft.agent.snapshot_cache import SnapshotCache
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.snapshotter import Snapshotter
from slurmft.protocol.messages import Address

ID = SnapshotId(1, 7)


def cache_with_a_shard():
    cache = SnapshotCache(3)
    snapshotter = Snapshotter({"weights": torch.randn(5_000_000)}, 0, 1)
    entry = cache.claim(0, snapshotter.nbytes())
    entry.nbytes = snapshotter.take(ID, lambda _: entry.slot, lazy=False).wait()
    entry.id = ID
    cache.release(entry)
    return cache, entry


def test_only_a_sound_shard_between_holders_of_the_secret_arrives():
    async def scenario():
        cache, original = cache_with_a_shard()
        holder = Peers(cache, "secret", "127.0.0.1", 30)
        serving = asyncio.create_task(holder.serve(asyncio.create_task))

        async def fetch(secret="secret", id=ID):
            mine = SnapshotCache(3)
            entry = await Peers(mine, secret, "127.0.0.1", 30).fetch(holder.address, id, 0)
            assert mine.holdings() == ([(id, [0])] if entry else [])
            return entry

        for copy in await asyncio.gather(fetch(), fetch()):
            assert (copy.shard() == original.shard(), copy.tier) == (True, "peer")
        assert await fetch(secret="another run's") is None
        assert await fetch(id=SnapshotId(2, 7)) is None
        original.slot.view[12_345_678] ^= 1
        assert await fetch() is None
        serving.cancel()

    asyncio.run(scenario())


def test_a_probe_passes_an_agent_that_is_stopped_and_fails_a_host_that_does_not_answer():
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1))
        address = Address(*listener.getsockname())
        assert is_listening(address, 60), "the kernel answers, though nothing accepts"
        with contextlib.suppress(TimeoutError):  # Linux drops what a full backlog has no room for.
            while True:
                stack.enter_context(socket.create_connection(listener.getsockname(), 0.2))
        assert not is_listening(address, 0.1)
    assert not is_listening(address, 3600), "a closed port is an answer at once"
