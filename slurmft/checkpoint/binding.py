"""The walk that restoring makes: it matches the state with what was saved, and changes nothing.

It ends with the tensors to fill, a list of changes to make afterwards, and every problem, so that
a checkpoint that does not fit is refused before anything is overwritten.
"""

import bisect
import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from slurmft.checkpoint import loaders, rng, tensors, values, walk
from slurmft.checkpoint.capture import outline
from slurmft.checkpoint.manifest import Kind
from slurmft.errors import MismatchError
from slurmft.torch_private import required

_ABSENT = object()


@dataclass
class Saved:
    """The tensors and values in a shard or in a whole checkpoint."""

    tensors: Mapping[str, Kind]
    value_keys: Collection[str]
    value: Callable[[str], bytes]
    differing: Collection[str] = ()
    own_values: Mapping[str, bytes] | None = None  # This rank's, if the world size is the same.


class Binding(walk.Walk):
    """Owns the result of the match: the tensors to fill, the later changes and the problems."""

    def __init__(self, state: Mapping[Any, Any], saved: Saved, warm_start: bool) -> None:
        super().__init__()
        self.targets: dict[str, Tensor] = {}
        self.changes: list[Callable[[], object]] = []
        self.problems: list[str] = []
        self.unsaved: list[str] = []  # Plain values that were not saved, and so stay as they are.
        self.module_keys: list[str] = []
        self._saved = saved
        self._warm_start = warm_start
        self._dicts: dict[str, dict[Any, Any]] = {}
        self._all_keys = sorted({*saved.tensors, *saved.value_keys})
        self.walk(state)
        for key, tensor in zip(self.keys, self.tensors, strict=True):
            if not (warm_start and "/param_groups/" in key):
                self._match(key, tensor)
        if not warm_start:
            self._add_new_values()

    def value(self, key: str, container: Any, name: Any) -> None:
        if self._warm_start:
            return
        if key not in self._saved.value_keys:
            self.unsaved.append(key)
        elif (value := self._value(key)) is not _ABSENT:
            self._later(_assign, container, name, value)

    def generator(self, key: str, generator: Any) -> None:
        if self._warm_start:
            return
        if key not in self._saved.differing:
            if (state := self._value(key)) is not _ABSENT:
                self._later(rng.set_state, generator, state)
        elif encoded := (self._saved.own_values or {}).get(key):
            self._later(rng.set_state, generator, values.decode(encoded, key))

    def stateful(self, key: str, owner: Any) -> None:
        current = loaders.state_dict(owner)
        if not (self._warm_start and walk.is_plain(current)):
            self._later(_load, key, owner, self._tree(key, current))

    def tree(self, key: str, container: dict[Any, Any], name: Any) -> None:
        self._later(operator.setitem, container, name, self._tree(key, container[name]))

    def visited(self, key: str, owner: Any, contents: Any) -> None:
        if isinstance(owner, nn.Module):
            self.module_keys.append(key)
            if contents is not None:
                self._later(_load, key, owner, contents)
            elif any(map(_reacts_to_loading, owner.modules())):
                self._later(_reload, key, owner)
        elif isinstance(owner, tuple):
            self._later(_assign_tuple, *owner, contents)
        elif isinstance(owner, dict):
            self._dicts[key] = owner

    def optimizer(
        self, key: str, optimizer: Optimizer, groups: list[tuple[dict[str, Any], list[str]]]
    ) -> None:
        for number, (group, names) in enumerate(groups):
            settings = walk.hyperparameters(group)
            if not self._warm_start:
                saved = self._hyperparameters(walk.group_keys(key, number, names))
                # A newer torch, or a scheduler, adds names on one side only.
                if (new := settings.keys() - saved.keys()) and (
                    old := saved.keys() - settings.keys() - {"initial_lr"}
                ):
                    self.problems.append(
                        f"{key.rstrip('/')} is another kind of optimizer: it has {min(new)}, "
                        f"and the saved one has {min(old)}"
                    )
                settings |= saved
                self._later(group.update, settings)
            for parameter, name in zip(group["params"], names, strict=True):
                current = optimizer.state.get(parameter, {})
                state = self._moments(f"{key}/state/{name}/", name, parameter, current, settings)
                if state:
                    self._later(operator.setitem, optimizer.state, parameter, state)
                else:
                    self._later(optimizer.state.pop, parameter, None)

    def _later(self, change: Callable[..., object], *arguments: Any) -> None:
        self.changes.append(functools.partial(change, *arguments))

    def _usable(self, key: str, saved: Collection[str]) -> bool:
        if key not in saved:
            self.problems.append(f"{key.rstrip('/')} is missing from it")
        elif key in self._saved.differing:
            self.problems.append(
                f"{key.rstrip('/')} differs between the ranks that saved it, "
                "so it restores only in the same layout"
            )
        else:
            return True
        return False

    def _value(self, key: str) -> Any:
        usable = self._usable(key, self._saved.value_keys)
        return values.decode(self._saved.value(key), key) if usable else _ABSENT

    def _fits(self, key: str, tensor: Any) -> bool:
        kind = self._saved.tensors[key]
        return isinstance(tensor, Tensor) and (
            (kind.dtype, kind.shape) == (values.dtype_name(tensor.dtype), tensor.shape)
        )

    def _match(self, key: str, tensor: Tensor) -> None:
        tensors.local(tensor, key)
        if tensors.box(tensor, key) is None or not self._usable(key, self._saved.tensors):
            return
        self.targets[key] = tensor
        if not self._fits(key, tensor):
            kind = self._saved.tensors[key]
            self.problems.append(
                f"{key} is {kind.dtype}{list(kind.shape)} in it, "
                f"but {values.dtype_name(tensor.dtype)}{list(tensor.shape)} in the state"
            )

    def _tree(self, key: str, current: Any, device: torch.device | None = None) -> Any:
        """An object's saved state, with the object's own tensors in it wherever they fit."""
        held = dict(walk.leaves(key, current))
        plain = walk.is_plain(current)
        # Pipeline stages have different outlines, and each knows its own.
        if (self._warm_start and device is None) or (
            key + "/" in self._saved.differing and not plain
        ):
            shape = outline(current)
        elif (shape := self._value(key + "/")) is _ABSENT:
            return current
        for leaf_key, leaf in held.items():
            # Lists and numbered entries may shrink, as when an optimizer's state is rolled back.
            if isinstance(leaf, Tensor) and "/[" not in leaf_key[len(key) :]:
                self._usable(leaf_key, self._saved.tensors)

        def build(key: str, shape: Any) -> Any:
            if shape is not values.LEAF:
                if not _has_leaf(shape):
                    return shape
                items = [(n, build(f"{key}/{walk.segment(n)}", s)) for n, s in walk.children(shape)]
                return type(shape)(items if isinstance(shape, dict) else (v for _, v in items))
            if isinstance(held.get(key), rng.GENERATORS):
                self.generator(key + "/", held[key])
                return held[key]
            if key in self._saved.tensors:
                return self._leaf(key, held.get(key), device)
            return held[key] if self._warm_start and key in held else self._value(key)

        return build(key, shape)

    def _leaf(self, key: str, current: Any, device: torch.device | None) -> Tensor:
        kind = self._saved.tensors[key]
        if not self._fits(key, current) and not tensors.is_distributed(current):
            if kind.distributed and current is None:
                self.problems.append(f"{key} is a DTensor in it, and the state has none to fill")
            dtype = values.dtype_named(kind.dtype)
            current = torch.empty(
                kind.shape, dtype=dtype, device=getattr(current, "device", device)
            )
        self._match(key, current)
        return current

    def _hyperparameters(self, keys: list[str]) -> dict[str, Any]:
        found = {self._saved.value(k): k for k in keys if self._usable(k, self._saved.value_keys)}
        if len(found) > 1:
            one, other, *_ = found.values()
            self.problems.append(f"{one} and {other} differ in it, but are one group in the state")
        return next((values.decode(encoded, key) for encoded, key in found.items()), {})

    def _moments(
        self,
        prefix: str,
        name: str,
        parameter: Tensor,
        current: dict[Any, Any],
        settings: dict[str, Any],
    ) -> dict[Any, Any]:
        """A parameter's saved optimizer state. What the optimizer has not made yet is made here."""
        first = bisect.bisect_left(self._all_keys, prefix)
        last = bisect.bisect_left(self._all_keys, prefix[:-1] + "0")  # "0" follows "/".
        fields = {key[len(prefix) :].partition("/")[0] for key in self._all_keys[first:last]}
        state = {}
        for segment in sorted(fields):
            key, field = prefix + segment, walk.name_of(segment)
            if key + "/" in self._saved.value_keys:
                state[field] = self._tree(key, current.get(field), parameter.device)
                continue
            state[field] = current.get(field)
            if not self._fits(key, state[field]):
                on_device = field != "step" or settings.get("fused") or settings.get("capturable")
                saved_whole = (
                    name in self._saved.tensors and not self._saved.tensors[name].distributed
                )
                state[field] = _new_moment(
                    self._saved.tensors[key], field, parameter, bool(on_device), saved_whole
                )
            self._match(key, state[field])
        return state

    def _add_new_values(self) -> None:
        """Restores plain values that the script added to the state's dicts during training."""
        for key in self._saved.value_keys:
            parent, slash, segment = key.rpartition("/")
            container = self._dicts.get(parent + slash)
            if container is not None and segment and key not in self._saved.differing:
                with contextlib.suppress(ValueError, SyntaxError):
                    if (name := walk.name_of(segment)) not in container:
                        self._later(operator.setitem, container, name, self._value(key))


def _new_moment(
    kind: Kind, field: Any, parameter: Any, on_device: bool, saved_whole: bool
) -> Tensor:
    dtype = values.dtype_named(kind.dtype)
    sharded = tensors.is_distributed(parameter)
    ordinary = not sharded or kind.distributed or (saved_whole and kind.shape != ())
    # These always have the parameter's shape, so any other is left for `_match` to name.
    like_parameter = kind.shape == parameter.shape or field in ("exp_avg", "momentum_buffer")
    if field != "step" and ordinary and like_parameter:
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    if field != "step" and ordinary and sharded:
        return parameter.detach().new_zeros(kind.shape, dtype=dtype)
    return torch.empty(kind.shape, dtype=dtype, device=parameter.device if on_device else "cpu")


def _has_leaf(shape: Any) -> bool:
    if not walk.is_container(shape):
        return shape is values.LEAF
    return any(_has_leaf(child) for _, child in walk.children(shape))


def _reacts_to_loading(module: nn.Module) -> bool:
    """Whether filling its tensors might not be all that `load_state_dict` does."""
    methods = (module.load_state_dict, getattr(module, required.MODULE_LOAD_METHOD))
    return any(required.module_load_hooks(module)) or any(
        not method.__module__.startswith("torch.") for method in methods
    )


def _load(key: str, owner: Any, contents: Any) -> None:
    try:
        loaders.load_state_dict(owner, contents)
    except (RuntimeError, ValueError, LookupError) as error:
        raise MismatchError(f"{key} did not accept its saved state: {error}") from error


class _SkipSelfCopies(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_ and len(args) > 1 and args[0] is args[1]:
            return args[0]
        return func(*args, **kwargs or {})


def _reload(key: str, module: nn.Module) -> None:
    """Runs a filled module's load hooks. Self-copies are skipped, as DTensor plans each."""
    with _SkipSelfCopies():
        _load(key, module, module.state_dict(keep_vars=True))


def _assign(container: Any, name: Any, value: Any) -> None:
    """Assigns in place where it can, since the script may have other references to the value."""
    old = container[name]
    if type(old) is not type(value):
        container[name] = value
    elif isinstance(old, dict):
        for key in value.keys() & old.keys():
            _assign(old, key, value[key])
            value[key] = old[key]
        old.clear()
        for key, item in value.items():
            old[key] = item
    elif isinstance(old, list):
        old[:] = value
    elif isinstance(old, set):
        old.clear()
        old.update(value)
    elif (
        isinstance(old, np.ndarray)
        and old.flags.writeable
        and (old.shape, old.dtype) == (value.shape, value.dtype)
    ):
        old[...] = value
    else:
        container[name] = value


def _assign_tuple(container: Any, name: Any, items: list[Any]) -> None:
    old = container[name]
    if any(map(operator.is_not, old, items)):
        container[name] = getattr(old, "_make", tuple)(items)
