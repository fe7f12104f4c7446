"""Matches tensors and objects' states with what was saved, and makes the tensors that are missing.

Nothing here changes the user's state. A `Match` collects the tensors to fill, the changes to make
afterwards, and every problem, so that a misfit is refused before anything is overwritten.
"""

import bisect
import functools
import random
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slurmft.checkpoint import rng, tensors, values, walk
from slurmft.checkpoint.boxes import Box
from slurmft.checkpoint.capture import outline
from slurmft.checkpoint.changes import NOTES, Note
from slurmft.checkpoint.manifest import Kind
from slurmft.errors import CorruptError

ABSENT: Any = object()
_NUMBERED_STATE = re.compile(r"/state/\[(\d+)\]/")  # In the `state_dict` of an optimizer.
_CUDA_GENERATOR_BYTES = 16


@dataclass
class Saved:
    """The tensors and values in a shard or in a whole checkpoint."""

    tensors: Mapping[str, Kind]
    value_keys: Collection[str]
    value: Callable[[str], bytes]
    differing: Collection[str] = ()
    own_values: Mapping[str, bytes] | None = None  # This rank's, if the world size is the same.
    boxes: Mapping[str, Box] | None = None  # Given exactly when this is a rank's own shard.

    @functools.cached_property
    def _keys(self) -> list[str]:
        return sorted(key for key in {*self.tensors, *self.value_keys} if key[:1] != NOTES)

    def under(self, prefix: str) -> list[str]:
        """The keys that start with a prefix, which is empty or ends with "/"."""
        if not prefix:
            return self._keys
        first = bisect.bisect_left(self._keys, prefix)
        return self._keys[first : bisect.bisect_left(self._keys, prefix[:-1] + "0")]  # "/" + 1

    def children(self, prefix: str) -> list[str]:
        """The next segments of those keys, with numbers in their order."""
        found = {key[len(prefix) :].partition("/")[0] for key in self.under(prefix)} - {""}
        return sorted(found, key=lambda part: (len(part) if part[0] == "[" else 0, part))

    def gist(self, key: str) -> object:
        """To compare with `Form.gist`. None if nothing is saved there."""
        if kind := self.tensors.get(key):
            return kind.dtype, tuple(kind.shape)
        return "value" if key in self.value_keys else "other" if self.under(key + "/") else None

    def note(self, key: str) -> Note | None:
        if self.own_values is not None:
            encoded = self.own_values.get(NOTES + key)
        else:
            encoded = self.value(NOTES + key) if NOTES + key in self.value_keys else None
        return Note.decode(encoded, key) if encoded else None


class Match:
    """Owns the result of a match: the tensors to fill, the later changes and the problems."""

    def __init__(
        self, saved: Saved, warm_start: bool, members: list[Tensor], hidden: list[Tensor]
    ) -> None:
        """`members` are the tensors of the state's modules, and `hidden` of its objects'."""
        self.saved = saved
        self.warm_start = warm_start
        self.targets: dict[str, Tensor] = {}
        self.changes: list[Callable[[], object]] = []
        self.problems: list[str] = []
        self._filled = set(map(tensors.address, members)) - {0}
        self._weights = self._filled | set(map(tensors.address, hidden)) - {0}
        self._twins: dict[int, Tensor] = {}
        self._sharded: list[Any] = list(filter(tensors.is_distributed, members + hidden))

    def later(self, change: Callable[..., object], *arguments: Any) -> None:
        self.changes.append(functools.partial(change, *arguments))

    def usable(self, key: str, saved: Collection[str]) -> bool:
        if key not in saved:
            self.problems.append(f"{key.rstrip('/')} is missing from it")
        elif key in self.saved.differing:
            self.problems.append(_only_in_the_same_layout(key))
        else:
            return True
        return False

    def value(self, key: str) -> Any:
        usable = self.usable(key, self.saved.value_keys)
        return values.decode(self.saved.value(key), key) if usable else ABSENT

    def generator(self, key: str, generator: Any = None) -> Any:
        """Has a generator set to its saved state. If none is given, one is made."""
        if self.warm_start:
            return generator
        if key not in self.saved.differing or generator is None:
            state = self.value(key)
        elif encoded := (self.saved.own_values or {}).get(key):
            state = values.decode(encoded, key)
        else:
            return generator
        if state is not ABSENT:
            generator = generator or _new_generator(key, state)
            self.later(rng.set_state, generator, state)
        return generator

    def has_tensor(self, key: str) -> bool:
        return key in self.saved.tensors or key + "//" in self.saved.value_keys

    def fits(self, key: str, tensor: Any) -> bool:
        if not isinstance(tensor, Tensor):
            return False
        if inner := tensors.inner(tensor):
            return all(self.fits(f"{key}/{walk.segment(n)}", part) for n, part in inner.items())
        kind = self.saved.tensors.get(key)
        found = values.dtype_name(tensor.dtype), tensor.shape
        return kind is not None and (kind.dtype, kind.shape) == found

    def fill(self, key: str, tensor: Tensor) -> None:
        """Has a tensor filled in place."""
        if inner := tensors.inner(tensor):
            for name, part in inner.items():
                self.fill(f"{key}/{walk.segment(name)}", part)
            return
        tensors.local(tensor, key)
        if tensors.box(tensor, key) is None or not self.usable(key, self.saved.tensors):
            return
        self.targets[key] = tensor
        if not self.fits(key, tensor):
            kind = self.saved.tensors[key]
            self.problems.append(
                f"{key} is {kind.dtype}{list(kind.shape)} in it, "
                f"but {values.dtype_name(tensor.dtype)}{list(tensor.shape)} in the state"
            )

    def unshared(self, tensor: Tensor) -> Tensor:
        """The tensor, or a twin to fill in its place if another key fills the same memory.

        Two keys that are one tensor now may have been two when they were saved.
        """
        if (address := tensors.address(tensor)) in self._filled:
            device = tensor.device if tensors.is_distributed(tensor) else "cpu"
            twin = torch.empty_like(tensor, device=device, requires_grad=False)
            self._twins[id(twin)] = tensor
            return twin
        if address:
            self._filled.add(address)
        return tensor

    def settled(self, tree: Any) -> Any:
        """Once all is filled, puts each tensor back for a twin that has turned out the same."""
        if not self._twins or walk.is_plain(tree):
            return tree
        if walk.is_container(tree):
            return walk.like(tree, [(n, self.settled(child)) for n, child in walk.children(tree)])
        return self.untwinned(tree)

    def untwinned(self, item: Any) -> Any:
        if (first := self._twins.get(id(item))) is None:
            return item
        held = (tensors.undistributed(t).detach().resolve_conj() for t in (item, first))
        same = torch.equal(*(tensors.as_bytes(t.cpu().contiguous()) for t in held))
        return first if same else item.to(first.device)

    def new(self, key: str, like: Any = None, device: torch.device | None = None) -> Any:
        """An unfilled tensor for a saved key. `like` is the tensor that it is probably cut like."""
        if key not in self.saved.tensors:
            return self._unflatten(key, like, device)
        kind = self.saved.tensors[key]
        dtype = values.dtype_named(kind.dtype)
        cut_like = tensors.is_distributed(like) and like.ndim == len(kind.shape)
        if cut_like or (kind.distributed and (like is None or tensors.is_distributed(like))):
            for tensor in self._sharded_candidates(kind.shape, like):
                if (self.saved.boxes or {}).get(key) in (None, tensors.box(tensor, key)):
                    return torch.empty_like(
                        tensor, dtype=dtype, device=tensor.device_mesh.device_type
                    )
            if self.saved.own_values is not None and kind.distributed:
                self.problems.append(f"{key} is a DTensor in it, and the state has none like it")
        return torch.empty(kind.shape, dtype=dtype, device=device or self._device(key, like))

    def moment(self, key: str, parameter: Any, device: torch.device | None) -> Any:
        """An unfilled tensor of an optimizer's state, cut like its parameter if it can be."""
        if (kind := self.saved.tensors.get(key)) is None:
            return self._unflatten(key, parameter, parameter.device)
        dtype = values.dtype_named(kind.dtype)
        if kind.shape == parameter.shape and not tensors.inner(parameter):
            return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
        if tensors.is_distributed(parameter):
            return parameter.detach().new_zeros(kind.shape, dtype=dtype)
        return torch.empty(kind.shape, dtype=dtype, device=device)

    def tree(
        self,
        key: str,
        current: Any,
        owner: Tensor | None = None,
        numbered: Sequence[Sequence[Tensor]] = (),
    ) -> Any:
        """An object's saved state, with the object's own tensors in it wherever they fit.

        `owner` is the parameter, if this is part of its optimizer state. `numbered` has the
        parameters of each optimizer in the object.
        """
        held = dict(walk.leaves(key, current))
        self._sharded += filter(tensors.is_distributed, held.values())
        # Pipeline stages have different outlines, and each knows its own.
        is_recut = self.saved.boxes is None and tensors.Piece in map(type, held.values())
        is_own = is_recut or (key + "/" in self.saved.differing and not walk.is_plain(current))
        if is_own or (self.warm_start and owner is None):
            shape = outline(current)
        elif (shape := self.value(key + "/")) is ABSENT:
            return current
        for leaf_key, leaf in held.items():
            # The object may drop entries of its own when it loads, but not a module's weights.
            is_weight = tensors.address(leaf) in self._weights or type(leaf) is tensors.Piece
            if is_weight and not self.has_tensor(leaf_key):
                self.usable(leaf_key, ())

        def build(key: str, shape: Any, current: Any) -> Any:
            if shape is values.LEAF:
                return self._leaf(key, held.get(key), owner, numbered)
            if not _has_leaf(shape):
                return shape
            own = dict(walk.children(current)) if walk.is_container(current) else {}
            items = [
                (name, build(f"{key}/{walk.segment(name)}", child, own.get(name)))
                for name, child in walk.children(shape)
            ]
            same_record = getattr(current, "_fields", ABSENT) == getattr(shape, "_fields", None)
            return walk.like(current if same_record else shape, items)

        return build(key, shape, current)

    def _leaf(
        self, key: str, held: Any, owner: Tensor | None, numbered: Sequence[Sequence[Tensor]]
    ) -> Any:
        if self.has_tensor(key):
            if self.fits(key, held) or type(held) is tensors.Piece:
                tensor = held if self.warm_start else self.unshared(held)
            else:
                like = held if isinstance(held, Tensor) else self._parameter(key, numbered, owner)
                tensor = self.new(key, like, getattr(owner, "device", None))
            if tensor is not ABSENT:
                self.fill(key, tensor)
            return tensor
        if self.warm_start and owner is None and not isinstance(held, Tensor):
            return held
        if key not in self.saved.value_keys and key + "/" in self.saved.value_keys:
            return self.generator(key + "/", held if isinstance(held, rng.GENERATORS) else None)
        return self.value(key)

    def _parameter(
        self, key: str, numbered: Sequence[Sequence[Tensor]], owner: Tensor | None
    ) -> Tensor | None:
        """The parameter to which a tensor of optimizer state belongs, if it has the same shape."""
        found = [] if owner is None else [owner]
        for number in map(int, _NUMBERED_STATE.findall(key)[-1:]):
            found += [parameters[number] for parameters in numbered if number < len(parameters)]
        if (kind := self.saved.tensors.get(key)) is None:
            return next(iter(found), None)
        return next((p for p in found if kind.shape and p.shape == kind.shape), None)

    def _sharded_candidates(self, shape: Sequence[int], like: Any) -> Iterator[Any]:
        """Meta DTensors of a shape, cut in each way that the state has, the likeliest first."""
        from torch.distributed.tensor import DTensor, Replicate

        known = sorted(self._sharded, key=lambda tensor: tensor.shape != shape)
        known = [like, *known] if tensors.is_distributed(like) else known
        ways = dict.fromkeys((tensor.device_mesh, tensor.placements) for tensor in known)
        ways |= dict.fromkeys((mesh, (Replicate(),) * mesh.ndim) for mesh, _ in ways)
        whole = torch.empty(shape, device="meta")
        for mesh, placements in ways:
            if all(getattr(placement, "dim", -1) < len(shape) for placement in placements):
                box = tensors.cut(shape, mesh, placements, "")
                local = torch.empty(box.shape if box else (0,), device="meta")
                yield DTensor.from_local(
                    local, mesh, placements, shape=whole.shape, stride=whole.stride()
                )

    def _device(self, key: str, like: Any) -> torch.device:
        note = self.saved.note(key)
        if note and note.now and note.now.on_gpu and torch.cuda.is_available():
            return torch.device("cuda")
        return like.device if isinstance(like, Tensor) else torch.device("cpu")

    def _unflatten(self, key: str, like: Any, device: torch.device | None) -> Any:
        if (recipe := self.value(key + "//")) is ABSENT:
            return ABSENT
        if not isinstance(recipe, values.Flattened):
            raise CorruptError(f"the saved value of {key} is malformed")
        if (kind := tensors.subclass_named(recipe.kind)) is None:
            self.problems.append(f"{key} is a {recipe.kind or 'tensor subclass'}, unknown here")
            return ABSENT
        device = device or getattr(like, "device", None)
        inner = {n: self.new(f"{key}/{walk.segment(n)}", None, device) for n in recipe.names}
        if any(part is ABSENT for part in inner.values()):
            return ABSENT
        held = kind.__tensor_unflatten__(inner, recipe.context, recipe.shape, recipe.strides)
        if recipe.global_shape is None and not tensors.is_distributed(like):
            return held
        for cut in self._sharded_candidates(recipe.global_shape or recipe.shape, like):
            if tensors.undistributed(cut).shape == recipe.shape:
                mesh, placements = cut.device_mesh, cut.placements
                return cut.from_local(held, mesh, placements, shape=cut.shape, stride=cut.stride())
            if like is not None:
                break
        self.problems.append(_only_in_the_same_layout(key))
        return ABSENT


def _only_in_the_same_layout(key: str) -> str:
    return (
        f"{key.rstrip('/')} differs between the ranks that saved it, "
        "so it restores only in the same layout"
    )


def _has_leaf(shape: Any) -> bool:
    if not walk.is_container(shape):
        return shape is values.LEAF
    return any(_has_leaf(child) for _, child in walk.children(shape))


def _new_generator(key: str, state: Any) -> Any:
    """A generator of the kind that has such a state."""
    if isinstance(state, bytes):
        return torch.Generator("cuda" if len(state) <= _CUDA_GENERATOR_BYTES else "cpu")
    if isinstance(state, tuple):
        return random.Random()
    bits = getattr(np.random, state["bit_generator"], None) if isinstance(state, dict) else None
    if not (isinstance(bits, type) and issubclass(bits, np.random.BitGenerator)):
        raise CorruptError(f"the saved value of {key} is not the state of a known generator")
    return (np.random.RandomState if "has_gauss" in state else np.random.Generator)(bits())
