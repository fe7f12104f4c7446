"""A Reader for one rank among many, which looks up its boxes and does not read the manifest."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable
from typing import TypeVar

from slurmft.checkpoint import keys
from slurmft.checkpoint.boxes import Box
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.index import Index
from slurmft.checkpoint.manifest import Manifest
from slurmft.checkpoint.reader import Reader, Sink, StoredShard
from slurmft.checkpoint.repository import Repository
from slurmft.errors import CorruptError

log = logging.getLogger(__name__)
T = TypeVar("T")


class _Outlined(Repository):
    """The same store, with an index's outline in place of the manifest."""

    def __init__(self, repository: Repository, index: Index) -> None:
        self.store, self._index = repository.store, index

    def manifest(self, id: SnapshotId) -> Manifest:
        return self._index.manifest


class IndexedReader(Reader):
    """Also owns the open index. It supports only `shard`, `value` and `read`.

    The index names one copy of each piece. If the index or that copy is damaged, the reader
    switches to the manifest, which names all copies.
    """

    def __init__(self, repository: Repository, id: SnapshotId, rank: int) -> None:
        self._use_manifest = functools.partial(super().__init__, repository, id, rank)
        self._index: Index | None = None
        with contextlib.ExitStack() as resources:
            with contextlib.suppress(CorruptError):  # A checkpoint need not have one.
                blob = resources.enter_context(repository.store.open_blob(keys.index(id)))
                self._index = Index(blob, id, rank)
            super().__init__(
                _Outlined(repository, self._index) if self._index else repository, id, rank
            )
            self._resources = resources.pop_all()
        self._tensor_groups = {
            key: number
            for number, group in reversed(list(enumerate(self.manifest.tensors)))
            for key in group.keys
        }
        self._value_groups = {
            key: number for number, group in enumerate(self.manifest.values) for key in group.keys
        }

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._resources.close()

    def shard(self, rank: int) -> StoredShard:
        return self._with_fallback(lambda _: None, functools.partial(super().shard, rank))

    def value(self, key: str) -> bytes:
        def look_up(index: Index) -> None:
            self.value_ranks[key] = [index.value_rank(self._value_groups[key])]

        return self._with_fallback(look_up, functools.partial(super().value, key))

    def read(self, requests: Iterable[tuple[str, Box, Sink]]) -> None:
        wanted = list(requests)

        def look_up(index: Index) -> None:
            for number, box in dict.fromkeys((self._tensor_groups[k], b) for k, b, _ in wanted):
                known = index.manifest.tensors[number].pieces
                boxes = {(piece.offset, piece.shape) for piece in known}
                known += [p for p in index.pieces(number, box) if (p.offset, p.shape) not in boxes]

        self._with_fallback(look_up, functools.partial(super().read, wanted))

    def _with_fallback(self, look_up: Callable[[Index], None], action: Callable[[], T]) -> T:
        if self._index:
            try:
                look_up(self._index)
                return action()
            except CorruptError as error:
                if self._index:  # `action` may have switched to the manifest already.
                    log.warning("%s; reading the manifest", error)
                    super().__exit__()
                    self._use_manifest()
                    self._index = None
        return action()
