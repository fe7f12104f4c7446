"""Where each tensor goes in a shard, and the copy plans that put it there.

Working this out costs far more than a lazy save may, so it is kept while it is valid. Most
saves only compare names and a native fingerprint. When that differs, torch is asked what
has changed: if addresses alone, the plans are made again, and otherwise the layout too.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from slurmft.checkpoint import tensors
from slurmft.checkpoint._copy import Plan, fingerprint, unwrap
from slurmft.checkpoint.capture import Capture
from slurmft.checkpoint.shard import ALIGN_BYTES, CHUNK_BYTES, Entry
from slurmft.checkpoint.values import dtype_name
from slurmft.checkpoint.walk import BY_SIZE, EAGER, LAZY
from slurmft.errors import InputError
from slurmft.torch_private.required import DTENSOR_SPEC, LOCAL_TENSOR

SMALL_BYTES = 64 << 10
"""Up to this size, a tensor that no module or optimizer owns is copied at once in a lazy save."""
TINY_BYTES, MANY_TINY = 4 << 10, 64
"""So are tiny ones, if there are many: it takes less time to copy one than to watch it."""

_shape, _dtype = attrgetter("shape"), attrgetter("dtype")


def _round_up(nbytes: int, multiple: int) -> int:
    return -(-nbytes // multiple) * multiple


def kinds_of(odd: Iterable[Tensor]) -> list[tuple[torch.dtype, bool]]:
    return [(tensor.dtype, tensor.is_conj()) for tensor in odd]


class Sources:
    """Owns the local tensors of one save, and the facts about them that a layout depends on."""

    def __init__(self, walk: Capture) -> None:
        self.walk = walk
        self.locals: list[Tensor] = walk.tensors
        specs: list[Any] = []
        if not tensors.ORDINARY.issuperset(map(type, self.locals)):
            dtensor = tensors.dtensor_type()
            self.locals = unwrap(walk.tensors, dtensor, LOCAL_TENSOR)
            if not tensors.ORDINARY.issuperset(map(type, self.locals)):
                walk.flatten()
                self.locals = self.checked()
            specs = unwrap(walk.tensors, dtensor, DTENSOR_SPEC, False)
        self.fingerprint = fingerprint(self.locals, Tensor)
        self.structure = (walk.keys, walk.timings, specs)

    @cached_property
    def addresses(self) -> list[int]:
        return self._each(Tensor.data_ptr)

    @cached_property
    def geometry(self) -> tuple[list[Any], ...]:
        return self._each(_shape), self._each(_dtype), self._each(Tensor.is_contiguous)

    def checked(self) -> list[Tensor]:
        return list(map(tensors.local, self.walk.tensors, self.walk.keys))

    def _each(self, ask: Callable[[Tensor], Any]) -> list[Any]:
        try:
            return list(map(ask, self.locals))
        except RuntimeError:
            self.checked()  # This raises an error that names the tensor.
            raise


class Region(NamedTuple):
    """Tensors on one device that are copied at the same time. `members` index the walk's lists."""

    lazy: bool
    device: int
    start: int
    size: int
    members: list[int]
    offsets: list[int]
    sizes: list[int]


class Layout:
    """Owns a shard's regions and index entries, and the copy plans for the latest addresses."""

    def __init__(self, sources: Sources) -> None:
        walk, held = sources.walk, sources.checked()
        if len(set(walk.keys)) < len(walk.keys):
            key = Counter(walk.keys).most_common(1)[0][0]
            raise InputError(f"cannot save two tensors under the key {key}: rename one")
        self._structure, self._geometry = sources.structure, sources.geometry
        self._devices = list(map(Tensor.get_device, held))
        self.strided = [i for i, tensor in enumerate(held) if not tensors.is_dense(tensor)]
        # A fingerprint does not show conjugation, nor tell all the dtypes of one byte apart.
        self.odd = [i for i, t in enumerate(held) if t.is_complex() or t.itemsize == 1]
        self._odd_kinds = self._kinds(held)
        self._addresses: list[int] | None = None
        self._fingerprint: bytes | None = None  # Of the sources that the plans were made for.
        self._plans: list[Plan] = []

        boxes = list(map(tensors.box, walk.tensors, walk.keys))
        members: dict[tuple[bool, int], list[int]] = defaultdict(list)
        many = sum(tensor.nbytes <= TINY_BYTES for tensor in held) >= MANY_TINY
        copied_at_once = {EAGER: math.inf, BY_SIZE: SMALL_BYTES, LAZY: TINY_BYTES if many else -1}
        for i, (tensor, timing) in enumerate(zip(held, walk.timings, strict=True)):
            lazy = tensor.nbytes > copied_at_once[timing]
            if boxes[i] is not None:
                # Inference tensors have no version counter to show a change during the copy.
                members[lazy and not tensor.is_inference(), self._devices[i]].append(i)

        self.regions: list[Region] = []
        entries, end = [], 0
        for (lazy, device), indices in sorted(members.items()):
            start = end = _round_up(end, CHUNK_BYTES)
            if self.regions:
                self.regions[-1] = self.regions[-1]._replace(size=start - self.regions[-1].start)
            offsets = []
            for i in indices:
                tensor, box = walk.tensors[i], boxes[i]
                assert box is not None
                kind = dtype_name(held[i].dtype), held[i].itemsize, tuple(tensor.shape)
                is_part = tensors.is_distributed(tensor) or type(tensor) is tensors.Piece
                entries.append(Entry(walk.keys[i], *kind, is_part, *box, end))
                offsets.append(end - start)
                end = _round_up(end + held[i].nbytes, ALIGN_BYTES)
            sizes = [held[i].nbytes for i in indices]
            self.regions.append(Region(lazy, device, start, end - start, indices, offsets, sizes))
        self.regions = [region for region in self.regions if region.size]
        self.data_bytes = end
        self.entries = msgspec.msgpack.encode(entries)
        self.lazy_members = [i for region in self.regions if region.lazy for i in region.members]
        self.on_gpu = any(region.device >= 0 for region in self.regions)

    def holds(self, sources: Sources) -> bool:
        if sources.structure != self._structure:
            return False
        if self._kinds(sources.locals) != self._odd_kinds:
            return False
        if self._unmoved(sources):
            return True
        if sources.geometry != self._geometry:
            return False
        # No two devices share an address, so a tensor that has not moved is on the same one.
        return (
            sources.addresses == self._addresses
            or list(map(Tensor.get_device, sources.locals)) == self._devices
        )

    def plans(self, sources: Sources) -> tuple[list[Plan], list[Tensor]]:
        """A plan for each region, and the tensors that they read, which must outlive the copy."""
        if self._unmoved(sources) and not self.strided:
            return self._plans, sources.locals
        dense, addresses = sources.locals, sources.addresses
        if 0 in addresses and not self._unmoved(sources):
            sources.checked()  # Torch itself would crash in copying from a freed storage.
        if self.strided:
            dense, addresses = list(dense), list(addresses)
            for i in self.strided:
                dense[i] = torch.empty_like(dense[i], memory_format=torch.contiguous_format)
                dense[i].copy_(sources.locals[i].detach())
                addresses[i] = dense[i].data_ptr()
        if addresses != self._addresses:
            self._plans = [self._plan(region, addresses) for region in self.regions]
            self._addresses = addresses
        self._fingerprint = sources.fingerprint
        return self._plans, dense

    def _kinds(self, held: list[Tensor]) -> list[tuple[torch.dtype, bool]]:
        return kinds_of(held[i] for i in self.odd)

    def _unmoved(self, sources: Sources) -> bool:
        return sources.fingerprint is not None and sources.fingerprint == self._fingerprint

    @staticmethod
    def _plan(region: Region, addresses: list[int]) -> Plan:
        places = zip(region.members, region.offsets, region.sizes, strict=True)
        segments = [(addresses[i], offset, size) for i, offset, size in places if size]
        return Plan(segments, region.size, CHUNK_BYTES, region.device)
