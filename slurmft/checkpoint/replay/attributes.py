"""Finds what changes inside a loader, so that samplers and datasets need no `state_dict`.

A scan follows attributes from the loader to its samplers, datasets and transforms, and names each
value by its path, such as `loader.sampler.ids`. Generators are always saved. Any other value is
saved once it has changed, so settings and data stay as the script built them.

A large list or array, and any in a map-style dataset, is watched through a sample of its items.
That sees a shuffle, and may miss a single change, so a sampler's are also compared whole at each
save. `probe` finds what matters in a dataset, and the batch's fingerprint is there for the rest.
"""

import copy
import functools
import itertools
import os
import random
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from slurmft.checkpoint import rng
from slurmft.checkpoint._copy import crc32c
from slurmft.checkpoint.replay.frozen import Frozen, freeze, thaw
from slurmft.errors import InputError
from slurmft.torch_private import required

MAX_CELLS = 2000
MAX_ITEMS = 256  # A longer list of objects is data, and its items are not looked into.
SMALL_BYTES = 1 << 12  # What may be copied at every batch.
DERIVED_BYTES = 1 << 20  # A larger value that the loader was not built with is a cache.
MAX_BYTES = 1 << 28
WATCHED_BYTES, WATCHED_ITEMS = 1 << 20, 1 << 14  # Up to these sizes, a scan reads every item.

WAY_OUT = "To train on it without an exact resume, use slurmft.Batches(loader, exact=False)"

GLOBALS = {
    "torch": torch.default_generator,
    "random": random.random.__self__,  # type: ignore[attr-defined]
    "numpy.random": np.random.rand.__self__,  # type: ignore[attr-defined]
}

_ABSENT, _UNKNOWN = object(), object()
_SCALARS = (type(None), int, float, str, bytes, np.generic, PurePath, range)
_SEQUENCES = (list, tuple, deque)
_CONTAINERS = (*_SEQUENCES, dict, set, np.ndarray, torch.Tensor)
_THIS_PROCESS = "slurmft.this_process"
_PERMUTATION, _IN_PLACE, _ESSENTIAL = "slurmft.permutation", "slurmft.in_place", "slurmft.essential"
# These belong to the process or to the training, though a loader may refer to them.
_FOREIGN = (
    *("slurmft.", "logging.", "threading.", "multiprocessing.", "concurrent.", "queue.", "enum."),
    *("torch.distributed.", "torch.optim.", "torch.nn.parallel.", "accelerate.state."),
    *("accelerate.accelerator.", "transformers.trainer.", "transformers.trainer_callback."),
    *("lightning.", "pytorch_lightning."),
)
_MACHINERY = {
    *(required.LOADER_ITERATOR, required.LOADER_NEW_ITERATOR, required.LOADER_ITERATOR_UNUSED),
    *(required.LOADER_LENGTH_ASKED, "next_iter_state", "dl_state_dict"),
    *("worker_init_fn", "set_epoch"),
}


class Cell(NamedTuple):
    """An attribute or a dict's entry, with the value that the last scan found in it."""

    holder: Any
    name: Any
    value: Any
    sample: Any
    passive: bool  # It is in a map-style dataset or a collator, where it is most likely a cache.


class Attributes:
    """Owns the cells that the last scan saw, their first values, and which of them have changed."""

    def __init__(self, root: Any, *, rewinds: bool = True, thorough: bool = False) -> None:
        """`thorough` watches and copies a dataset's containers of up to a megabyte, too."""
        self._root, self._thorough = root, thorough
        self._places: dict[int, int] = {}  # Each listed object's first place, which is its name.
        self._first_generators: set[str] | None = None
        self._walk()
        self._first_generators = set(self.generators)
        copied = self._cells.items() if rewinds else ()
        self._copies = {key: _copy(cell, thorough) for key, cell in copied}
        self._wholes = {key: _whole(key, cell) for key, cell in self._cells.items()}
        self.essential: set[str] = set()  # A dataset's containers that are more than a cache.
        self._objects = {key: cell.value for key, cell in self._cells.items()}
        first = (*self._objects.values(), *(holder for holder, _ in self._holders.values()))
        self._first_parts = {id(part): part for part in first}
        self.changed: set[str] = set()
        self.driven: set[str] = set()  # The cells that the script or `set_epoch` has changed.
        self.settings = {
            key: setting
            for key, cell in self._cells.items()
            if (setting := _setting(cell)) is not None
        }

    def scan(self, *, whole: bool = False) -> list[str]:
        """The cells that have changed since the last scan. `whole` reads samplers' long lists."""
        old = self._cells
        self._walk()
        keys = [
            key
            for key, cell in self._cells.items()
            if key not in old
            or not _same(old[key].sample, cell.sample)
            or (whole and not _is_still(cell.value, self._wholes.get(key)))
        ]
        self.changed.update(keys)
        self._wholes |= {key: _whole(key, self._cells[key]) for key in keys}
        return keys

    def scan_driven(self, *, whole: bool = False) -> Frozen:
        """The new values that something other than reading a batch has given to cells."""
        found = self._freeze(self.scan(whole=whole))
        self.driven.update(found)
        return found

    def make_essential(self, other: "Attributes", keys: Iterable[str]) -> Frozen:
        """Has the cells that `other` knows by these keys saved with every batch from now on."""
        places = {(id(cell.holder), cell.name) for cell in map(other._cells.__getitem__, keys)}
        self.scan()
        self.essential |= {k for k, c in self._cells.items() if (id(c.holder), c.name) in places}
        self.changed |= self.essential
        for key in self.essential:
            if self._copies.get(key) is _UNKNOWN:
                self._copies[key] = _copy(self._cells[key], thorough=True)
        return self._capture_essential()

    def generator_states(self) -> Frozen:
        return {key: freeze(generator) for key, generator in self.generators.items()}

    def capture(self) -> Frozen:
        """Every generator, and every cell that has changed."""
        found = self._freeze(self.changed - self.driven)
        for key in self.driven:
            found |= self._freeze([key])
        return found | self._capture_essential() | self.generator_states()

    def capture_small(self) -> Frozen:
        """Every generator, and what reading samples may have changed in a map-style dataset."""
        keys = [key for key in self.changed - self.driven if self._is_passive(key)]
        return self._freeze(keys, SMALL_BYTES) | self._capture_essential() | self.generator_states()

    def _capture_essential(self) -> Frozen:
        found = self._freeze(keys := self.essential & self._cells.keys(), DERIVED_BYTES)
        if lost := keys - found.keys():
            raise InputError(
                f"{min(lost)} cannot be resumed exactly: reading samples changes it, later batches "
                f"depend on it, and it is not plain data of at most {DERIVED_BYTES >> 20} MiB. "
                f"{WAY_OUT}"
            )
        return found

    def kind_of(self, key: str) -> str:
        if key not in self._cells:
            return "generators"
        return "containers" if isinstance(self._cells[key].value, _CONTAINERS) else "scalars"

    def apply(self, frozen: Frozen, *, passive: bool = True) -> None:
        """Without `passive`, this leaves alone what reading samples has changed in a dataset."""
        for key in sorted(frozen):
            if key in self.generators:
                thaw(frozen[key], self.generators[key])
                continue
            value = thaw(frozen[key])
            if isinstance(value, dict) and _ESSENTIAL in value:
                value = value[_ESSENTIAL]
                self.essential.add(key)
                self.changed.add(key)
            if isinstance(value, rng.GENERATORS):
                self._set(key, value)
            elif passive or not self._may_be_cache(key):
                if isinstance(value, str) and value == _THIS_PROCESS:
                    value = os.getpid()
                if in_place := isinstance(value, dict) and _IN_PLACE in value:
                    value = value[_IN_PLACE]
                if isinstance(value, dict) and _PERMUTATION in value:
                    items, order = self._copies.get(key), value[_PERMUTATION]
                    if not isinstance(items, list) or max(order) >= len(items):
                        continue
                    value = [items[index] for index in order]
                self._set(key, value, in_place)
        if not frozen.keys() <= self.generators.keys():
            self.scan()

    def rewind(self, frozen: Frozen, *, passive: bool = True) -> None:
        """Applies a capture, and gives their first values to the cells that changed after it."""
        self.scan(whole=True)
        keys = self.changed - frozen.keys()
        driven = (self._freeze([key]) for key in keys & self.driven)
        for key in set(self._freeze(keys - self.driven)).union(*driven):
            first = self._copies.get(key, _ABSENT)
            is_wanted = (passive and self._is_old(key)) or not self._may_be_cache(key)
            if is_wanted and first is not _UNKNOWN:
                self._set(key, _copy_of(first), in_place=True)
                keys.discard(key)
        # A generator that the loader has made since goes too, unless a flag may still promise it.
        flagged = {key.rpartition(".")[0] for key in keys if key in self._cells}
        for key in self.generators.keys() - frozen.keys() - (self._first_generators or set()):
            if key.rpartition(".")[0] not in flagged:
                self._set(key, self._copies.get(key, _ABSENT))
        self.scan()
        self.apply(frozen, passive=passive)

    def can_rewind(self, captured: Frozen) -> bool:
        """Whether `rewind` can undo every change, given a capture of now."""
        return all(
            key in captured and self._copies.get(key) is not _UNKNOWN and self._is_old(key)
            for key in self.changed
        )

    def _is_old(self, key: str) -> bool:
        """A reader that a dataset has made since has no first values, and needs those it has."""
        return id(self._cells[key].holder) in self._first_parts

    def undo(self, keys: Iterable[str]) -> None:
        """Gives their first values to cells that the script has changed."""
        for key in keys:
            first = self._copies.get(key, _ABSENT)
            if first is not _UNKNOWN and self._freeze([key]):
                self._set(key, _copy_of(first), in_place=True)

    def _may_be_cache(self, key: str) -> bool:
        return self._is_passive(key) and key not in self.driven and key not in self.essential

    def _is_passive(self, key: str) -> bool:
        if cell := self._cells.get(key):
            return cell.passive
        return self._holders.get(key.rpartition(".")[0], (None, False))[1]

    def _freeze(self, keys: Iterable[str], limit: int = MAX_BYTES) -> Frozen:
        found: Frozen = {}
        caches = set()
        for key in keys:
            if cell := self._cells.get(key):
                try:
                    found[key] = self._freeze_cell(key, cell, limit)
                except (InputError, ValueError, RuntimeError):
                    caches.add(id(cell.holder))
        # A flag or a shard's number may say what an open file or a cache holds. Restored without
        # it, they would lie. Only a sampler's or a stream's counters are kept all the same.
        for key in list(found) if caches else ():
            cell = self._cells[key]
            counts = type(cell.value) is int or isinstance(cell.value, _CONTAINERS)
            if id(cell.holder) in caches and (cell.passive or not counts or _is_own_pid(cell)):
                del found[key]
        return found

    def _freeze_cell(self, key: str, cell: Cell, limit: int) -> bytes:
        value, first = cell.value, self._copies.get(key)
        if not isinstance(value, _CONTAINERS):
            if _size(value) > min(limit, DERIVED_BYTES):
                raise ValueError(key)
            return freeze(_THIS_PROCESS if _is_own_pid(cell) else value)
        if not _is_data(value):
            raise ValueError(key)
        if not (isinstance(first, _CONTAINERS) and _length(first) == _length(value)):
            limit = min(limit, DERIVED_BYTES)
        elif type(value) is type(first) is list and _holds_samples(first, limit):
            places = {id(item): index for index, item in enumerate(first)}
            with suppress(KeyError):  # If it has only been shuffled, its items need not be saved.
                value = {_PERMUTATION: [places[id(item)] for item in value]}
        if _size(value) > limit:
            raise ValueError(key)
        value = {_IN_PLACE: value} if cell.value is self._objects.get(key) else value
        return freeze({_ESSENTIAL: value} if key in self.essential else value)

    def _set(self, key: str, value: Any, in_place: bool = False) -> None:
        """`in_place` fills the container that the cell began with, which others may refer to."""
        parent, _, name = key.rpartition(".")
        holder = self._holders.get(parent, (None,))[0]
        if cell := self._cells.get(key):
            holder, name = cell.holder, cell.name
            if self._wholes.get(key) is not None:  # The next scan might not see the change.
                self._cells[key] = cell._replace(sample=_UNKNOWN)
        first = self._objects.get(key)
        if in_place and type(first) is type(value) and _fill(first, value):
            value = first
        if holder is None or isinstance(holder, _SEQUENCES):
            return
        kind: Any = type(holder)
        fields = holder if isinstance(holder, dict) else getattr(holder, "__dict__", None)
        if fields is None or name in _slots(kind):
            if value is not _ABSENT:
                object.__setattr__(holder, name, value)
        elif value is _ABSENT:
            fields.pop(name, None)
        else:
            fields[name] = value

    def _walk(self) -> None:
        cells: dict[str, Cell] = {}
        self._cells = cells
        self._holders: dict[str, tuple[Any, bool]] = {}
        self.generators: dict[str, Any] = dict(GLOBALS)
        self.loaders: dict[str, Any] = {}
        self.unrepeatable: list[str] = []
        seen = {id(self._root), *map(id, GLOBALS.values())}
        queue = deque([("loader", self._root, False)])
        while queue and len(cells) < MAX_CELLS:
            path, holder, passive = queue.popleft()
            self._holders[path] = (holder, passive)
            is_loader = issubclass(type(holder), DataLoader)
            if is_loader:
                self.loaders[path] = holder
            for name, value, settable in self._fields_of(holder):
                if name in _MACHINERY:
                    continue
                key = f"{path}.{name}"
                if isinstance(value, _SCALARS):
                    cells[key] = Cell(holder, name, value, value, passive)
                elif id(value) in seen:
                    continue
                elif isinstance(value, random.SystemRandom):
                    self.unrepeatable.append(key)
                elif isinstance(value, rng.GENERATORS):
                    seen.add(id(value))
                    self.generators[key] = value
                elif not _is_foreign(value):
                    inner = passive or (is_loader and _reads_samples(name, value))
                    has_parts = _has_parts(value)
                    if has_parts:
                        seen.add(id(value))
                        queue.append((key, value, inner))
                    if settable and not (has_parts and isinstance(value, dict)):
                        watched = self._thorough or not inner
                        sample = _sample(value), _witness(value) if watched else None
                        cells[key] = Cell(holder, name, value, sample, inner)

    def _fields_of(self, holder: Any) -> Iterator[tuple[Any, Any, bool]]:
        """Each name and value, and whether the name can be given another value."""
        if isinstance(holder, dict):
            yield from ((name, item, True) for name, item in list(holder.items()))
            return
        if isinstance(holder, _SEQUENCES):
            for index, item in enumerate(holder if len(holder) <= MAX_ITEMS else ()):
                if not isinstance(item, _SCALARS):
                    if self._first_generators is None:
                        self._places.setdefault(id(item), index)
                    yield self._places.get(id(item), index), item, False
            return
        if isinstance(holder, functools.partial):
            parts = {"func": holder.func, "args": holder.args, "keywords": holder.keywords}
            yield from ((name, item, False) for name, item in parts.items())
        elif isinstance(holder, types.MethodType):
            yield "__self__", holder.__self__, False
        else:
            yield from ((n, v, True) for n, v in list(getattr(holder, "__dict__", {}).items()))
            kind: Any = type(holder)
            for name in _slots(kind):
                if (item := getattr(holder, name, _ABSENT)) is not _ABSENT:
                    yield name, item, True
        code = holder if isinstance(holder, types.FunctionType) else type(holder)
        yield from ((f"<{name}>", item, False) for name, item in _generators_named_in(code))


def _is_own_pid(cell: Cell) -> bool:
    """Code that makes a generator once in each process must see the restored one as its own."""
    return "pid" in str(cell.name) and type(cell.value) is int and cell.value == os.getpid()


def _reads_samples(name: str, value: Any) -> bool:
    return name == "collate_fn" or (name == "dataset" and not isinstance(value, IterableDataset))


def _is_foreign(value: Any) -> bool:
    """A collator may refer to the model, which has its own place in the state."""
    if isinstance(value, torch.nn.Module) and next(value.parameters(), None) is not None:
        return True
    if isinstance(value, type | types.ModuleType):
        return True
    module = f"{type(value).__module__}."
    if not module.startswith(_FOREIGN):
        return False
    # Under DDP, Lightning puts a script's own sampler inside a sampler and a dataset of its own.
    return not ("lightning." in module and isinstance(value, Sampler | Dataset))


@functools.cache
def _slots(kind: Any) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    found = [name for name, item in members if isinstance(item, types.MemberDescriptorType)]
    return found if hasattr(kind, "__slots__") else []


def _generators_named_in(code: Any) -> Iterator[tuple[str, Any]]:
    for name, scope in _scopes_with_generators(code):
        value = scope.cell_contents if isinstance(scope, types.CellType) else scope.get(name)
        if isinstance(value, rng.GENERATORS):
            yield name, value


@functools.lru_cache(maxsize=1024)
def _scopes_with_generators(code: Any) -> list[tuple[str, Any]]:
    """Where a function or a class finds a generator in a global, a closure or the class itself."""
    scopes = [vars(base) for base in code.__mro__] if isinstance(code, type) else [{"": code}]
    found: list[tuple[str, Any]] = []
    for scope in scopes:
        for name, item in scope.items():
            if isinstance(item, rng.GENERATORS):
                found.append((name, scope))
            elif isinstance(item, types.FunctionType):
                inner = (c for c in item.__code__.co_consts if isinstance(c, types.CodeType))
                for used in sorted({*item.__code__.co_names}.union(*(c.co_names for c in inner))):
                    if isinstance(item.__globals__.get(used), rng.GENERATORS):
                        found.append((used, item.__globals__))
                for used, cell in zip(
                    item.__code__.co_freevars, item.__closure__ or (), strict=True
                ):
                    with suppress(ValueError):  # The variable has no value yet.
                        if isinstance(cell.cell_contents, rng.GENERATORS):
                            found.append((used, cell))
    return found


def _has_parts(value: Any) -> bool:
    if isinstance(value, (*_SEQUENCES, dict)):
        items = value.values() if isinstance(value, dict) else value
        return len(value) <= MAX_ITEMS and any(map(_is_object, items))
    return not isinstance(value, _CONTAINERS) and (
        hasattr(type(value), "__slots__") or type(value).__dictoffset__ != 0
    )


def _is_object(value: Any) -> bool:
    if isinstance(value, (*_SEQUENCES, dict)):
        items = value.values() if isinstance(value, dict) else value
        return any(not isinstance(item, (*_SCALARS, *_CONTAINERS)) for item in _few(items, 2))
    return not isinstance(value, (*_SCALARS, *_CONTAINERS))


def _is_data(value: Any) -> bool:
    """A mapped file, a parameter or a GPU's tensor is too dear to look at, and is not state."""
    if isinstance(value, torch.Tensor):
        plain = type(value) is torch.Tensor and value.layout is torch.strided
        plain = plain and not value.is_nested
        return plain and value.is_cpu and not value.requires_grad
    if isinstance(value, np.ndarray):
        return type(value) is np.ndarray and not isinstance(value.base, np.memmap | memoryview)
    return True


def _few(items: Any, count: int) -> Iterable[Any]:
    if isinstance(items, list | tuple):
        return items[:: len(items) // count + 1]
    return itertools.islice(items, count)


def _sample(value: Any, count: int = 64, identity: Any = id) -> Any:
    """Something cheap that changes when the value does."""
    if isinstance(value, _SCALARS):
        return value
    if type(value) is itertools.count:
        return repr(value)
    if not (count and isinstance(value, _CONTAINERS) and _is_data(value)):
        return identity(value)
    if isinstance(value, torch.Tensor):
        if not value.is_contiguous():
            return identity(value)
        flat = value.view(-1)
        return value.shape, repr(flat[:: len(flat) // count + 1].tolist())
    if isinstance(value, np.ndarray):
        return value.shape, value.flat[:: value.size // count + 1].tobytes()
    items = _few(value.values() if isinstance(value, dict) else value, count)
    return len(value), *(_sample(item, count // 16, identity) for item in items)


def _witness(value: Any) -> Any:
    """Something that changes with any one item, as a sampler's weights do, if that is cheap."""
    if not isinstance(value, _CONTAINERS) or not _is_data(value):
        return None
    if isinstance(value, torch.Tensor):
        return None if value.is_inference() else required.version(value)
    if isinstance(value, np.ndarray):
        readable = value.flags.c_contiguous and not value.dtype.hasobject
        whole = readable and 0 < value.nbytes <= WATCHED_BYTES
        return _checksum(value) if whole else None
    items = value.values() if isinstance(value, dict) else value
    if len(items) <= WATCHED_ITEMS and type(next(iter(items), None)) in (int, float):
        with suppress(TypeError):
            return hash(tuple(items))
    return None


def _whole(key: str, cell: Cell) -> Any:
    """What tells of any change in a sampler's array or list that is too large for `_witness`."""
    value = cell.value
    if cell.passive or "sampler" not in key:
        return None
    if type(value) is list and WATCHED_ITEMS < len(value) <= MAX_BYTES // 4:
        return value.copy() if type(value[0]) in (int, float) else None
    if isinstance(value, np.ndarray) and _is_data(value) and not value.dtype.hasobject:
        return _checksum(value) if WATCHED_BYTES < value.nbytes <= MAX_BYTES else None
    return None


def _is_still(value: Any, whole: Any) -> bool:
    return whole is None or bool(whole == (value if type(whole) is list else _checksum(value)))


def _checksum(array: np.ndarray) -> int:
    return crc32c(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and bool(one == other))


def _setting(cell: Cell) -> str | None:
    """How a cell was built, for a message. Text may be secret, so it is given as a checksum."""
    value = cell.value
    if isinstance(value, int | float | range):
        return repr(value)
    if isinstance(value, str | PurePath):
        return (
            f"a text with checksum {crc32c(str(value)[:SMALL_BYTES].encode(errors='replace')):08x}"
        )
    if isinstance(value, _CONTAINERS) and not isinstance(value, set) and _length(value):
        sample = repr(_sample(value, identity=type)).encode(errors="replace")
        return f"{_length(value)} items with checksum {crc32c(sample):08x}"
    return None


def _length(value: Any) -> int:
    return int(np.prod(value.shape)) if hasattr(value, "shape") else len(value)


def _size(value: Any, depth: int = 4) -> int:
    """About as many bytes as its copy would take."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.nbytes
    if isinstance(value, str | bytes):
        return len(value) + 1
    if not (depth and isinstance(value, _CONTAINERS) and len(value)):
        return 4
    items = _few(value.values() if isinstance(value, dict) else value, 4)
    sizes = [_size(item, depth - 1) for item in items]
    return len(value) * sum(sizes) // len(sizes)


def _is_nested(items: list[Any], depth: int = 4) -> bool:
    """Whether it holds lists of indices, as buckets are, which may be shuffled themselves."""
    first = items[0] if items else None
    if not (depth and type(first) is list and first):
        return False
    return type(first[0]) is int or _is_nested(first, depth - 1)


def _holds_samples(items: list[Any], limit: int) -> bool:
    return 0 < 4 * len(items) <= limit and type(items[0]) is not int and not _is_nested(items)


def _copy(cell: Cell, thorough: bool) -> Any:
    """A cell's first value, unless it is so large that it must be the data itself."""
    value = cell.value
    if isinstance(value, _SCALARS) or type(value) is itertools.count:
        return _copy_of(value)
    if not (isinstance(value, _CONTAINERS) and _is_data(value)):
        return _UNKNOWN
    orders = not cell.passive or hasattr(cell.holder, "set_epoch")
    flat = isinstance(value, list) and not _is_nested(value)
    size = 4 * len(value) if flat else _size(value)
    limit = DERIVED_BYTES if thorough else MAX_BYTES if orders else SMALL_BYTES
    return _copy_of(value) if size <= limit else _UNKNOWN


def _copy_of(value: Any) -> Any:
    if type(value) is itertools.count:
        return thaw(freeze(value))
    if isinstance(value, torch.Tensor):
        return value.clone() if _is_data(value) else value
    if type(value) is list and _is_nested(value):
        return list(map(_copy_of, value))
    if isinstance(value, dict):
        copied = copy.copy(value)
        for name, item in value.items():
            copied[name] = _copy_of(item)
        return copied
    return copy.copy(value) if isinstance(value, _CONTAINERS) and _is_data(value) else value


def _fill(old: Any, new: Any) -> bool:
    if isinstance(old, np.ndarray | torch.Tensor):
        fixed = old.is_inference() if isinstance(old, torch.Tensor) else not old.flags.writeable
        if fixed or (old.shape, old.dtype) != (new.shape, new.dtype):
            return False
        old[...] = new
    elif isinstance(old, list | deque):
        old.clear()
        old.extend(new)
    elif isinstance(old, dict | set):
        old.clear()
        old.update(new)
    else:
        return False
    return True
