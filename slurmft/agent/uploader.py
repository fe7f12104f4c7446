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
    def __init__(self, shelf: SnapshotCache, repository: Repository) -> None:
        self._shelf = shelf
        self._repository = repository
        self._cancel = threading.Event()
        self._turn = asyncio.Lock()  # one at a time, so that a stuck store ties up one slot a rank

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
            raise StoreError("a newer snapshot has overtaken it")
        if (bay := self._shelf.find(rank, order.id)) is None:
            raise CorruptError(f"rank {rank}'s shard is no longer in memory")
        with self._shelf.using(bay):
            try:
                write = self._repository.write_shard
                return await in_thread(write, order.id, rank, bay.shard(), cancel)
            except CorruptError:
                bay.id = None
                raise
