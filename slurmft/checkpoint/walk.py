"""Walks a user's state and gives everything in it a key.

Saving and restoring are subclasses of one `Walk`, so they cannot disagree about a name. A key is
a path joined by "/": `model/norm.weight`, `buffers/[0]`, `optimizer/state/model/norm.weight/step`.

Every save walks the state afresh, so no change can go unnoticed, and the walk must be quick. It
reads the dicts of modules and optimizers directly wherever `state_dict()` would do only that.
"""

import ast
import functools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from slurmft.checkpoint import loaders
from slurmft.checkpoint.rng import GENERATORS
from slurmft.checkpoint.tensors import is_distributed
from slurmft.errors import InputError
from slurmft.torch_private import required
from slurmft.torch_private.required import CHECKPOINTED, COMPILED

EAGER, LAZY, BY_SIZE = range(3)
"""When a lazy save copies a tensor: at once, in the background, or at once only if small."""

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_SEQUENCES = (list, tuple, deque)
_SAVE_METHODS = ("state_dict", required.MODULE_SAVE_METHOD, "get_extra_state")


def segment(name: Any) -> str:
    """One step of a key. Different names never give the same one."""
    if not isinstance(name, str):
        return "[" + repr(name).replace("%", "%25").replace("/", "%2F") + "]"
    if "/" in name or "%" in name or "[" in name:
        return name.replace("%", "%25").replace("/", "%2F").replace("[", "%5B")
    return name or "%"


def name_of(segment: str) -> Any:
    """Undoes `segment`. ValueError or SyntaxError if the name was not a literal."""
    text = segment.replace("%2F", "/").replace("%5B", "[").replace("%25", "%")
    if segment.startswith("["):
        return ast.literal_eval(text[1:-1])
    return "" if segment == "%" else text


def children(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def is_container(value: Any) -> bool:
    return isinstance(value, (Mapping, *_SEQUENCES))


def _is_stateful(value: Any) -> bool:
    has_state = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_state or loaders.is_loader(value)


def is_plain(value: Any) -> bool:
    """Whether it is saved whole, as one value: nothing in it has to be filled in place."""
    if type(value) in _SCALARS:
        return True
    if isinstance(value, (Tensor, *GENERATORS)) or _is_stateful(value):
        return False
    if not is_container(value):
        return True
    items = value.values() if isinstance(value, Mapping) else value
    return _SCALARS.issuperset(map(type, items)) or all(map(is_plain, items))


def _all_tensors(items: Iterable[Any]) -> bool:
    return all(issubclass(kind, Tensor) for kind in set(map(type, items)))


def _keys(prefix: str, names: Iterable[Any]) -> list[str]:
    try:
        joined = "".join(names)
        if not ("/" in joined or "%" in joined or "[" in joined or "" in names):
            return [prefix + name for name in names]
    except TypeError:
        pass
    return [prefix + segment(name) for name in names]


@functools.lru_cache(maxsize=4096)
def _inherits(kind: type, base: type, methods: tuple[str, ...]) -> bool:
    return all(getattr(kind, method) is getattr(base, method) for method in methods)


def _is_standard(optimizer: Optimizer) -> bool:
    kind: type = type(optimizer)
    return _inherits(kind, Optimizer, ("state_dict", "load_state_dict")) and not (
        any(required.optimizer_hooks(optimizer)) or not _all_tensors(optimizer.state)
    )


def _gather(
    module: Any, prefix: str, parameters: dict[str, Tensor], buffers: dict[str, Tensor]
) -> bool:
    """Does what `state_dict(keep_vars=True)` does. False if the module has its own way."""
    kind: type = type(module)
    if not _inherits(kind, nn.Module, _SAVE_METHODS) or "state_dict" in module.__dict__:
        return False
    pre_hooks, post_hooks = required.module_save_hooks(module)
    for hook in post_hooks.values():
        # Activation checkpointing's hook only drops its wrapper from the names, as we do.
        if getattr(hook, "__qualname__", "") != required.CHECKPOINTED_HOOK:
            return False
    for hook in pre_hooks.values():  # FSDP2 reshards here.
        hook(module, prefix, True)
    own_parameters, own_buffers, unsaved = required.module_tensors(module)
    for name, tensor in own_parameters.items():
        if tensor is not None:
            parameters[prefix + name] = tensor
    for name, tensor in own_buffers.items():
        if tensor is not None and name not in unsaved:
            buffers[prefix + name] = tensor
    for name, child in required.module_children(module).items():
        inner = prefix if name in (COMPILED, CHECKPOINTED) else f"{prefix}{name}."
        if child is not None and not _gather(child, inner, parameters, buffers):
            return False
    return True


def _unwrapped(module: Any) -> nn.Module:
    """Wrappers add to names. Without them, a DDP job's checkpoint fits a single process."""
    if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return _unwrapped(module.module)
    inner = required.module_children(module).get(COMPILED)
    return module if inner is None else _unwrapped(inner)


def _bare(name: str) -> str:
    return name.replace(f"{COMPILED}.", "").replace(f"{CHECKPOINTED}.", "")


class Walk(ABC):
    """Owns the keys, tensors and optimizers that one walk has found, in order."""

    def __init__(self) -> None:
        self.keys: list[str] = []
        self.tensors: list[Tensor] = []
        self.timings: list[int] = []
        self.optimizers: list[tuple[str, Optimizer]] = []

    def walk(self, state: Mapping[Any, Any]) -> None:
        try:
            self._container("", state)
        except RecursionError:
            raise InputError("cannot save a state that contains itself") from None
        if self.optimizers:  # Optimizers come last, when all parameters have their names.
            names = dict(zip(map(id, reversed(self.tensors)), reversed(self.keys), strict=True))
            for key, optimizer in self.optimizers:
                self.optimizer(key, optimizer, self._groups(key, optimizer, names))

    def add(self, keys: list[str], tensors: Iterable[Tensor], timing: int) -> None:
        self.keys += keys
        self.tensors += tensors
        self.timings += [timing] * len(keys)

    @abstractmethod
    def value(self, key: str, container: Any, name: Any) -> None:
        """`container[name]` is a plain value."""

    @abstractmethod
    def generator(self, key: str, generator: Any) -> None: ...

    @abstractmethod
    def tree(self, key: str, container: dict[Any, Any], name: Any) -> None:
        """`container[name]` is an object's state, whose structure only the object knows."""

    @abstractmethod
    def optimizer(
        self, key: str, optimizer: Optimizer, groups: list[tuple[dict[str, Any], list[str]]]
    ) -> None:
        """`groups` pairs each of its `param_groups` with the names of the group's parameters."""

    def stateful(self, key: str, owner: Any) -> None:
        self.tree(key, {key: loaders.state_dict(owner)}, key)

    def visited(self, key: str, owner: Any, contents: Any) -> None:  # noqa: B027
        """A container or module has been walked. For a module, `contents` is its state dict if
        one was needed; for a tuple, the list that stood in for it."""

    def _container(self, prefix: str, container: Any) -> None:
        if isinstance(container, Mapping) and _all_tensors(container.values()):
            self.add(_keys(prefix, container), container.values(), BY_SIZE)
        else:
            for name, item in children(container):
                self._item(prefix + segment(name), container, name, item)
        self.visited(prefix, container, container)

    def _item(self, key: str, container: Any, name: Any, item: Any) -> None:
        if isinstance(item, Tensor):
            self.add([key], [item], BY_SIZE)
        elif isinstance(item, nn.Module):
            self._module(key, _unwrapped(item))
        elif isinstance(item, Optimizer) and _is_standard(item):
            self.optimizers.append((key, item))
        elif is_plain(item):
            self.value(key, container, name)
        elif isinstance(item, GENERATORS):
            self.generator(key + "/", item)
        elif _is_stateful(item):
            self.stateful(key, item)
        elif isinstance(item, tuple):
            self._container(key + "/", items := list(item))
            self.visited(key, (container, name), items)
        else:
            self._container(key + "/", item)

    def _module(self, key: str, module: nn.Module) -> None:
        parameters: dict[str, Tensor] = {}
        buffers: dict[str, Tensor] = {}
        contents = None
        if not _gather(module, "", parameters, buffers):
            takes_keywords = type(module).state_dict is nn.Module.state_dict
            contents = module.state_dict(keep_vars=True) if takes_keywords else module.state_dict()
            parameters, buffers = {}, {}
            own = {_bare(n): p for n, p in module.named_parameters(remove_duplicate=False)}
            for name, item in contents.items():
                bare = _bare(name)
                if not isinstance(item, Tensor) or name.endswith("_extra_state"):
                    self.tree(f"{key}/{segment(bare)}", contents, name)
                elif bare in own:
                    # An optimizer knows the parameter, not a detached alias of it.
                    parameters[bare] = own[bare] if _aliases(item, own[bare]) else item
                else:
                    buffers[bare] = item
        self.add(_keys(key + "/", parameters), parameters.values(), LAZY)
        self.add(_keys(key + "/", buffers), buffers.values(), EAGER)  # Forward changes them.
        self.visited(key, module, contents)

    def _groups(
        self, key: str, optimizer: Optimizer, names: dict[int, str]
    ) -> list[tuple[dict[str, Any], list[str]]]:
        groups, count = [], 0
        for number, group in enumerate(optimizer.param_groups):
            numbered = enumerate(group["params"], count)
            groups.append((group, [names.get(id(p)) or f"[{i}]" for i, p in numbered]))
            count += len(group["params"])
            for name, item in group.items():
                if isinstance(item, Tensor):  # A scheduler changes it without a fence.
                    self.add([f"{key}/param_groups/[{number}]/{segment(name)}"], [item], EAGER)
        return groups


def _aliases(tensor: Tensor, parameter: Tensor) -> bool:
    if tensor is parameter:
        return True
    one, other = (required.local_tensor(t) if is_distributed(t) else t for t in (tensor, parameter))
    ordinary = {type(one), type(other)} <= {Tensor, nn.Parameter} and one.layout is torch.strided
    return ordinary and one.device == other.device and one.is_set_to(other)


def hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    return {
        name: item
        for name, item in group.items()
        if name not in ("params", "param_names") and not isinstance(item, Tensor)
    }


def group_keys(key: str, number: int, names: list[str]) -> list[str]:
    """Hyperparameters are saved for each parameter, as groups differ between pipeline stages."""
    prefix = f"{key}/param_groups/"
    return [prefix + name for name in names] or [f"{prefix}[{number}]/"]


def leaves(key: str, tree: Any) -> Iterator[tuple[str, Any]]:
    """The tensors, generators and plain values in an object's state."""
    if is_container(tree) and not is_plain(tree):
        for name, child in children(tree):
            yield from leaves(f"{key}/{segment(name)}", child)
    else:
        yield key, tree
