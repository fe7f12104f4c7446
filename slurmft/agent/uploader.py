"""Writes a host's shards of one snapshot to the store."""

import asyncio
import threading

from slurmft.agent.snapshot_cache import SnapshotCache
from slurmft.checkpoint.manifest import Part, merge
from slurmft.checkpoint.repository import Repository
from slurmft.errors import CorruptError, Error, StoreError
from slurmft.protocol.messages import Persist, Persisted
from slurmft.system.threads import in_thread

GIVE_WAY_SECONDS = 10.0


class Uploader:
    """Owns the host's one upload in progress, and the event that cancels it."""

    def __init__(self, cache: SnapshotCache, repository: Repository) -> None:
        self._cache = cache
        self._repository = repository
        self._cancel = threading.Event()
        # Uploads take turns, so that a stuck store ties up only one slot of each rank.
        self._turn = asyncio.Lock()

    async def persist(self, order: Persist) -> Persisted:
        """A new order supersedes the one in hand."""
        self._cancel.set()
        self._cancel = cancel = threading.Event()
        try:
            await asyncio.wait_for(self._turn.acquire(), GIVE_WAY_SECONDS)
        except TimeoutError:
            return Persisted(order.attempt, None, "an earlier write is still stuck in the store")
        try:
            writes = [self._write(order, rank, cancel) for rank in order.ranks]
            parts = []
            for result in await asyncio.gather(*writes, return_exceptions=True):
                if isinstance(result, BaseException):
                    raise result
                parts.append(result)
            return Persisted(order.attempt, merge(parts))
        except Error as error:
            return Persisted(order.attempt, None, str(error), isinstance(error, CorruptError))
        finally:
            self._turn.release()

    async def _write(self, order: Persist, rank: int, cancel: threading.Event) -> Part:
        if cancel.is_set():
            raise StoreError("the upload was cancelled for that of a newer snapshot")
        if (entry := self._cache.find(rank, order.id)) is None:
            raise CorruptError(f"rank {rank}'s shard is no longer in memory")
        with self._cache.using(entry):
            try:
                write = self._repository.write_shard
                return await in_thread(write, order.id, rank, entry.shard(), cancel)
            except CorruptError:
                entry.id = None
                raise
