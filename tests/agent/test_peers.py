import asyncio

import torch

from slurmft.agent.peers import Peers
from slurmft.agent.snapshot_cache import SnapshotCache
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.snapshotter import Snapshotter

ID = SnapshotId(1, 7)


def shelf_with_a_shard():
    shelf = SnapshotCache(3)
    snapshotter = Snapshotter({"weights": torch.randn(5_000_000)}, 0, 1)
    bay = shelf.claim(0, snapshotter.nbytes())
    bay.nbytes = snapshotter.take(ID, lambda _: bay.slot, lazy=False).wait()
    bay.id = ID
    shelf.release(bay)
    return shelf, bay


def test_only_a_sound_shard_between_holders_of_the_secret_arrives():
    async def scenario():
        shelf, original = shelf_with_a_shard()
        holder = Peers(shelf, "secret", "127.0.0.1", 30)
        serving = asyncio.create_task(holder.serve(asyncio.create_task))

        async def fetch(secret="secret", id=ID):
            mine = SnapshotCache(3)
            bay = await Peers(mine, secret, "127.0.0.1", 30).fetch(holder.address, id, 0)
            assert mine.holdings() == ([(id, [0])] if bay else [])
            return bay

        for copy in await asyncio.gather(fetch(), fetch()):
            assert (copy.shard() == original.shard(), copy.tier) == (True, "peer")
        assert await fetch(secret="another run's") is None
        assert await fetch(id=SnapshotId(2, 7)) is None
        original.slot.view[12_345_678] ^= 1
        assert await fetch() is None
        serving.cancel()

    asyncio.run(scenario())
