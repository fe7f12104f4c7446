import asyncio

import torch

from slurmft.agent.peers import Peers
from slurmft.agent.snapshot_cache import SnapshotCache
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.snapshotter import Snapshotter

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
