"""Streams a checkpoint's tensors as slabs: runs of elements that follow in row-major order."""

import logging
import math
from collections.abc import Collection, Iterator

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from slurmft.checkpoint import tensors
from slurmft.checkpoint.boxes import Box
from slurmft.checkpoint.manifest import TensorGroup
from slurmft.checkpoint.reader import Reader
from slurmft.checkpoint.values import dtype_named
from slurmft.convert.names import is_parameter
from slurmft.errors import InputError

SLAB_BYTES = 32 << 20

log = logging.getLogger(__name__)


def check_copies(reader: Reader, keys: Collection[str]) -> None:
    """Ranks may each have their own statistics, but one rank's weight is not the model's."""
    differing = [key for key in reader.manifest.differing if key in keys]
    plain = [key for key in differing if any(not g.distributed for g in reader.groups.get(key, ()))]
    if weights := list(filter(is_parameter, plain)):
        raise InputError(
            f"ranks saved different values of {_some(weights)}, and the checkpoint does not say "
            "how they fit together: keep sharded weights as DTensors"
        )
    if differing:
        log.warning("ranks differ in %s: one rank's copy is exported", _some(differing))


def stream(reader: Reader, keys: Collection[str]) -> Iterator[tuple[str, Box, Tensor]]:
    """Slabs come in the order of the ranks that hold them, so few shards are opened twice.

    All slabs share one buffer, so each overwrites the one before it.
    """
    cuts: dict[int, list[tuple[int, Box]]] = {}
    order = []
    for key in keys:
        group = reader.groups[key][0]
        if id(group) not in cuts:
            cuts[id(group)] = [(_first_rank(group, box), box) for box in cut(group)]
        order += [(rank, key, box) for rank, box in cuts[id(group)]]
    buffer, console = Buffer(), Console(stderr=True)
    quiet = not console.is_terminal
    for _, key, box in track(sorted(order), "exporting", console=console, disable=quiet):
        yield key, box, buffer.read(reader, key, box)


def cut(group: TensorGroup) -> Iterator[Box]:
    return Box.whole(group.shape).slabs(SLAB_BYTES // group.item_bytes)


class Buffer:
    """Owns memory that slab after slab reuses, since malloc would keep several freed ones."""

    def __init__(self) -> None:
        self._bytes = np.empty(2 * SLAB_BYTES, np.uint8)  # untouched, unless a slab is widened

    def tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if not (count := math.prod(shape)):
            return torch.empty(shape, dtype=dtype)
        # The storage is exactly as large as the tensor, since torch.save writes all of it.
        return torch.frombuffer(self._bytes.data, dtype=dtype, count=count).view(shape)

    def read(self, reader: Reader, key: str, box: Box) -> Tensor:
        slab = self.tensor(box.shape, dtype_named(reader.groups[key][0].dtype))
        if box.volume:
            reader.read([(key, box, tensors.as_bytes(slab).numpy().__setitem__)])
        return slab


def _first_rank(group: TensorGroup, box: Box) -> int:
    holders = (p.ranks[0] for p in group.pieces if box.intersect(Box(p.offset, p.shape)))
    return next(holders, 0)


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
