"""A rank's part in checking that a resumed run repeats the one that was broken.

Each step's batches get a fingerprint, which the controller compares if the step is done again.
A source that is read by index, through `Worker.fetch`, also has its last batch's in the snapshot.
"""

import sys
from collections.abc import Callable
from hashlib import blake2b
from typing import Any, TypeVar

import torch

from slurmft.checkpoint.replay.fingerprint import fingerprint, ledger
from slurmft.config import Config
from slurmft.errors import MismatchError
from slurmft.protocol.messages import CONTENT_BITS, PLACE_BITS

Batch = TypeVar("Batch")


class Repeats:
    """Owns the index and fingerprint of the last fetched batch, and whether it has been checked."""

    def __init__(self, config: Config, rank: int) -> None:
        # If a person has changed any of these, other data may be just what they meant.
        arguments = sys.argv[1:]
        data = (config.data, config.train.global_batch, config.run.seed, config.parallel)
        ledger.setup = f"{_digest(64, arguments, data):x}"
        self._launch = _digest(64, arguments, config, rank)
        self._rewinds = 0
        self._last: list[Any] | None = None
        self._checked = True

    def data_state(self) -> dict[str, Any]:
        return {"last_batch": self._last} if self._last else {}

    def on_restored(self, data_state: dict[str, Any]) -> None:
        self._last, self._checked = data_state.get("last_batch"), False
        ledger.take()

    def on_rewind(self) -> None:
        """A script that goes back by itself may mean to do the steps differently."""
        self._rewinds += 1

    def fetch(self, read: Callable[[int], Batch], index: int) -> Batch:
        if not self._checked and self._last:
            setup, last, expected = self._last
            if setup == ledger.setup and fingerprint(read(last)) != expected:
                raise MismatchError(
                    f"batch {last} is not what it was before the save, though the settings are the "
                    "same: the data has changed, or it depends on more than the batch's index. "
                    "Put the data back as it was, or start a new run with checkpoint.warm_start"
                )
        self._checked = True
        content = fingerprint(batch := read(index))
        self._last = [ledger.setup, index, content]
        ledger.add(index, content)
        return batch

    def end_step(self, batch_index: int, lr_factor: float) -> int:
        """The step's fingerprint. Its high bits are alike for steps that ought to be the same."""
        places, contents = ledger.take() or (None, None)
        place = _digest(PLACE_BITS, self._launch, self._rewinds, batch_index, lr_factor, places)
        content = 0 if contents is None else _digest(CONTENT_BITS, self._launch, contents)
        return place << CONTENT_BITS | content


def kernels_are_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled() or not torch.cuda.is_initialized()


def _digest(bits: int, *parts: Any) -> int:
    """Ranks' digests are joined by XOR, under which equal changes of a CRC would cancel out."""
    digest = blake2b(repr(parts).encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) >> (64 - bits)
