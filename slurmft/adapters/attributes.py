"""Saves what training changes in objects that have no `state_dict`: trainers, callbacks, modules.

A new process builds them as they were at the start, so only the attributes that have changed since
are saved. Settings therefore stay as the script gives them.
"""

import logging
import operator
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import PosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.data import Dataset

from slurmft.torch_private import required

SMALL_BYTES = 64 << 10  # A smaller tensor is saved as a plain value, and so is no part of digests.
DATA_ITEMS = 10_000  # A list that is longer than this from the start is data.
_SCALARS = frozenset({type(None), bool, int, float, str, bytes, PosixPath, torch.dtype})
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_TENSOR, _ARRAY = "slurmft.tensor", "slurmft.array"
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_ABSENT: Any = object()
log = logging.getLogger(__name__)


class Unsaveable(TypeError):
    """The value holds an object that is neither a tensor nor plain."""


def pack(value: Any, large: list[Tensor] | None = None) -> Any:
    """A copy that is plain. If `large` is given, large tensors are added to it, and not copied."""
    kind = type(value)
    if kind in _SCALARS or isinstance(value, np.number | np.bool_):
        return value
    if kind in (Tensor, DTensor) and value.layout is torch.strided:
        if large is not None and (kind is DTensor or value.nbytes > SMALL_BYTES):
            large.append(value)
            return value.detach()
        if kind is Tensor:
            flat = value.detach().cpu().contiguous().as_strided((value.numel(),), (1,))
            data = flat.view(torch.uint8).numpy().tobytes()
            return _TENSOR, value.dtype, tuple(value.shape), value.is_cuda, data
    if kind is np.ndarray and value.dtype.kind in "biufc":
        return _ARRAY, value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, dict):
        return {pack(name): pack(item, large) for name, item in value.items()}
    if kind in (list, tuple, set, deque):
        items = value if _SCALARS.issuperset(map(type, value)) else [pack(v, large) for v in value]
        return deque(items, value.maxlen) if kind is deque else kind(items)
    raise Unsaveable(kind.__name__)


def unpack(packed: Any) -> Any:
    kind = type(packed)
    tag = packed[0] if kind is tuple and packed and type(packed[0]) is str else None
    if tag == _TENSOR:
        _, dtype, shape, on_gpu, data = packed
        tensor = torch.empty(shape, dtype=dtype)
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
        return tensor.cuda() if on_gpu and torch.cuda.is_available() else tensor
    if tag == _ARRAY:
        return np.frombuffer(packed[3], packed[1]).reshape(packed[2]).copy()
    if kind is dict:
        return {name: unpack(item) for name, item in packed.items()}
    if kind is deque:
        return deque(map(unpack, packed), packed.maxlen)
    return kind(map(unpack, packed)) if kind in (list, tuple, set) else packed


class Attributes:
    """Owns the first value of each attribute of one object, and of its own helper objects."""

    def __init__(
        self, owner: Any, *, ignored: Collection[str] = (), always: Collection[str] = ()
    ) -> None:
        self._owner, self._ignored, self._always = owner, set(ignored), always
        self._objects = dict(vars(owner))
        self._first: dict[str, Any] = {}
        self._warned: set[str] = set()
        for name, value in self._objects.items():
            is_long = isinstance(value, list | tuple | dict | set) and len(value) > DATA_ITEMS
            is_data = is_long or (isinstance(value, np.ndarray) and value.size > DATA_ITEMS)
            if name not in self._ignored and not is_data:
                large: list[Tensor] = []
                with suppress(Unsaveable, RecursionError):
                    packed = pack(value, large)
                    self._first[name] = _ABSENT if large else packed  # A large one is always saved.
        self._helpers = {
            name: Attributes(value, ignored=[n for n, v in vars(value).items() if _is_helper(v)])
            for name, value in self._objects.items()
            if name not in self._ignored and _is_helper(value)
        }

    def save(self) -> dict[str, Any]:
        changed, lost = {}, []
        for name, value in vars(self._owner).items():
            is_same = value is self._objects.get(name, _ABSENT)
            if name in self._ignored or (is_same and name not in self._first):
                continue
            large: list[Tensor] = []
            try:
                packed = pack(value, large)
            except (Unsaveable, RecursionError):
                lost.append(name)
                continue
            if large or name in self._always or packed != self._first.get(name, _ABSENT):
                changed[name] = packed
        if lost:  # A flag may say that such an object has been made, which it will not have been.
            changed = {name: item for name, item in changed.items() if type(item) is not bool}
            self._warn(lost)
        return changed | {f"{name}.": helper.save() for name, helper in self._helpers.items()}

    def load(self, saved: Mapping[str, Any]) -> None:
        fields = vars(self._owner)
        for name in self.save().keys() - saved.keys():  # The run has gone back in this process.
            if self._first.get(name, _ABSENT) is not _ABSENT:
                fields[name] = _merged(self._objects[name], unpack(self._first[name]))
            elif name in self._objects:
                fields[name] = self._objects[name]
            else:
                fields.pop(name, None)
        for name, packed in saved.items():
            if not name.endswith("."):
                fields[name] = _merged(fields.get(name), unpack(packed))
            elif helper := self._helpers.get(name[:-1]):
                helper.load(packed)

    def _warn(self, names: list[str]) -> None:
        for name in set(names) - self._warned:
            log.warning(
                "slurmft: %s.%s was set in training to a %s, which is not saved. If training "
                "depends on it, make it before training starts, and give it a state_dict",
                type(self._owner).__name__,
                name,
                type(vars(self._owner)[name]).__name__,
            )
        self._warned.update(names)


class ModuleSettings:
    """Owns the first public scalars of a model's modules, such as `training` or a dropout's `p`."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = dict(model.named_modules())
        self._first = {path: _contents(module) for path, module in self._modules.items()}
        self._seen: dict[str, tuple[list[Any], dict[str, Any]]] = {}

    def save(self) -> dict[str, dict[str, Any]]:
        saved = {}
        for path, module in self._modules.items():
            now = vars(module).values()
            seen, changes = self._seen.get(path, ((), {}))
            if len(seen) != len(now) or not all(map(operator.is_, seen, now)):
                self._seen[path] = list(now), (changes := self._changes(path))
            if changes:
                saved[path] = changes
        return saved

    def load(self, saved: Mapping[str, Mapping[str, Any]]) -> None:
        for path, changes in self.save().items():
            first = self._first[path]
            vars(self._modules[path]).update({n: first[n] for n in changes if n in first})
        for path in saved.keys() & self._modules.keys():
            vars(self._modules[path]).update(saved[path])

    def _changes(self, path: str) -> dict[str, Any]:
        first, now = self._first[path], _contents(self._modules[path])
        changed = {name: item for name, item in now.items() if item is not first.get(name, _ABSENT)}
        # Beside a tensor that is not saved, a number most likely says what that cache holds.
        is_cache = any(isinstance(item, Tensor) for item in changed.values())
        return {
            name: item
            for name, item in changed.items()
            if name == "training" or not (is_cache or name[0] == "_" or type(item) not in _SCALARS)
        }


def stateful_parts(owners: Mapping[str, Any], known: Collection[Any]) -> dict[str, Any]:
    """What these objects hold that has a `state_dict`, such as an average of the weights."""
    seen = {id(item) for item in known} | set(map(id, owners.values()))
    weights = {id(p) for item in known if isinstance(item, nn.Module) for p in item.parameters()}
    found = {}
    for path, owner in owners.items():
        for name, value in vars(owner).items():
            if id(value) in seen or not _has_state(value):
                continue
            if isinstance(value, nn.Module) and weights.issuperset(map(id, value.parameters())):
                continue
            seen.add(id(value))
            found[f"{path}.{name}"] = value
    return found


def generators(owners: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """The generators of these objects and of the model's modules, and those of their helpers."""
    found: dict[int, tuple[str, Any]] = {}

    def search(path: str, items: Iterable[tuple[Any, Any]], depth: int) -> None:
        for name, value in items:
            if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
                found.setdefault(id(value), (f"{path}.{name}", value))
            elif depth and type(value) in (list, tuple, dict) and len(value) <= DATA_ITEMS:
                inner = value.items() if type(value) is dict else enumerate(value)
                search(f"{path}.{name}", inner, 0)
            elif depth and _is_own(value):
                search(f"{path}.{name}", vars(value).items(), depth - 1)

    for path, owner in [*owners.items(), *model.named_modules(prefix="model")]:
        search(f"generator of {path}", vars(owner).items(), 2)
    return dict(found.values())


def by_name(objects: Iterable[Any]) -> dict[str, Any]:
    """Names objects by their classes, so that one more callback does not rename the others."""
    named: dict[str, Any] = {}
    for item in objects:
        name = type(item).__name__
        while name in named:
            name += "+"
        named[name] = item
    return named


def numbered(name: str, objects: Iterable[Any]) -> dict[str, Any]:
    return {f"{name}{number or ''}": item for number, item in enumerate(objects)}


def _has_state(value: Any) -> bool:
    """Data is left out, since its state is the loader's."""
    kind = type(value)
    is_data = isinstance(value, Iterable | Dataset) and not isinstance(value, nn.Module)
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict") and not is_data


def _is_helper(value: Any) -> bool:
    """Whether it is an object of the script's that only holds values, such as a running mean."""
    return _is_own(value) and not (callable(value) or _has_state(value))


def _is_own(value: Any) -> bool:
    """Whether it is an instance of one of the script's own classes, and is not data."""
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    is_own = isinstance(file, str) and not file.startswith(_INSTALLED)
    is_data = isinstance(value, Iterable | Dataset) or hasattr(type(value), "__getitem__")
    has_fields = isinstance(getattr(value, "__dict__", None), dict)
    return is_own and has_fields and not is_data


def _contents(module: nn.Module) -> dict[str, Any]:
    buffers = required.module_tensors(module)[1]
    return vars(module) | {n: buffers.get(n) for n in required.module_unsaved_buffers(module)}


def _merged(old: Any, new: Any) -> Any:
    """`new`, in the old container if there is one, since the script may also refer to that."""
    if isinstance(old, dict) and isinstance(new, dict):
        items = {name: _merged(old.get(name), item) for name, item in new.items()}
        old.clear()
        for name, item in items.items():
            old[name] = item
    elif type(old) is type(new) is list:
        old[:] = new
    elif isinstance(old, Tensor) and old.requires_grad and old.is_leaf and torch.is_tensor(new):
        old.data = new.to(old.device)  # An optimizer may know it.
    else:
        return new
    return old
