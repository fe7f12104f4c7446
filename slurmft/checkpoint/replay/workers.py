"""Carries the state of a DataLoader's worker processes out with each batch, and back at a resume.

A worker has its own global generators and its own copy of the dataset, so only it knows where its
random augmentation has got to. Nothing is reseeded, and so the batches are those of a plain loop.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import torch
from torch.utils.data import IterableDataset, get_worker_info

from slurmft.checkpoint.replay.attributes import GLOBALS, Attributes
from slurmft.checkpoint.replay.frozen import Frozen
from slurmft.checkpoint.replay.probe import PROBED, Probe, readers
from slurmft.torch_private import required


class Stamped(NamedTuple):
    """What a worker sends in place of a batch. Pinning keeps a named tuple as it is."""

    batches: list[Any]  # There is none at the end of a persistent worker's stream.
    worker: int
    opening: bytes  # The state at the start of the epoch, which comes with its first batch.
    after: bytes


class WorkerSetup:
    """A `worker_init_fn` that runs the script's own. It owns the states that workers resume from.

    With `late`, a state is applied once the dataset has loaded its own, and not before.
    """

    def __init__(self, loader: Any, states: dict[int, bytes], passive: bool, late: bool) -> None:
        self._own_setup: Callable[[int], None] | None = loader.worker_init_fn
        self._persistent: bool = loader.persistent_workers
        self._states, self._passive, self._late = states, passive, late
        self._attributes: Attributes | None = None
        self.idle_epochs = 0  # How many are only begun, so as to start the workers.
        self.probes = False
        self._fetched = 0

    def __call__(self, worker: int) -> None:
        if self._own_setup:
            self._own_setup(worker)
        info, kind = get_worker_info(), getattr(torch.utils.data, required.DATASET_KIND)
        assert info is not None
        self._worker = worker
        create = kind.create_fetcher

        def create_stamping(
            kind: Any, dataset: Any, batched: bool, collate: Any, *rest: Any
        ) -> Any:
            def make() -> Any:
                return create(kind, dataset, batched, collate, *rest)

            return self._open(dataset, collate, make) if dataset is info.dataset else make()

        kind.create_fetcher = create_stamping  # This process serves no other loader.

    def _open(self, dataset: Any, collate: Any, make: Callable[[], Any]) -> Any:
        if self._attributes is None:
            self._attributes = Attributes(readers(dataset, collate), rewinds=self._persistent)
            self._seeded = self._attributes.generator_states()
        attributes: Attributes = self._attributes
        state: Frozen | None = None
        if self.idle_epochs:
            self.idle_epochs -= 1
        elif encoded := self._states.pop(self._worker, None):
            state = msgspec.msgpack.decode(encoded, type=Frozen)
        if state and not self._late:
            attributes.apply(state, passive=self._passive)
        attributes.scan()
        opening, ended = self._stamp(attributes.capture()), False
        fetcher = make()
        fetch = fetcher.fetch
        is_stream = isinstance(dataset, IterableDataset)

        def fetch_stamped(index: Any) -> Stamped:
            nonlocal state, opening, ended
            if ended:
                raise StopIteration
            if state and self._late:
                attributes.apply(state, passive=self._passive)
            state, batches = None, []
            is_probed = self.probes and self._fetched in PROBED
            probe = Probe(dataset, collate, lambda: fetch(index)) if is_probed else None
            self._fetched += 1
            try:
                batches.append(fetch(index))
            except StopIteration:
                if not (is_stream and self._persistent):
                    raise
                ended = True
            if probe:
                probe.finish(batches[0], attributes)
            attributes.scan()
            after = self._stamp(attributes.capture() if ended else attributes.capture_small())
            first, opening = opening, b""
            return Stamped(batches, self._worker, first, after)

        fetcher.fetch = fetch_stamped
        return fetcher

    def _stamp(self, state: Frozen) -> bytes:
        """The loader's seed gives back the global generators that nothing has drawn from."""
        unused = {key for key in GLOBALS if state[key] == self._seeded[key]}
        return msgspec.msgpack.encode({key: state[key] for key in state.keys() - unused})
