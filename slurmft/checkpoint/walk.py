"""Walks a user's state and gives everything in it a key.

Saving and restoring are subclasses of one `Walk`, so they cannot disagree about a name. A key is
a path joined by "/": `model/norm.weight`, `buffers/[0]`, `optimizer/state/model/norm.weight/step`.

The walk must be quick, so it reads the dicts of modules and optimizers directly wherever
`state_dict()` would do only that. A save skips it while all that it has read is unchanged: whatever
it is made to read in future must also be recorded in `contents.py`.
"""

import ast
import functools
import sys
from abc import ABC, abstractmethod
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import repeat
from operator import attrgetter, contains
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from slurmft.checkpoint import foreign, loaders, values
from slurmft.checkpoint._copy import descendants, entries
from slurmft.checkpoint.rng import GENERATORS
from slurmft.checkpoint.tensors import ORDINARY, is_distributed
from slurmft.errors import InputError
from slurmft.torch_private import required
from slurmft.torch_private.required import CHECKPOINTED, COMPILED

EAGER, LAZY, BY_SIZE = range(3)
"""When a lazy save copies a tensor: at once, in the background, or at once only if small."""

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_SEQUENCES = (list, tuple, deque)
_SAVE_METHODS = ("state_dict", required.MODULE_SAVE_METHOD, "get_extra_state")
_requires_grad = attrgetter("requires_grad")


def segment(name: Any) -> str:
    """Escapes a name as one component of a key. Different names never give the same component."""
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


def like(container: Any, items: list[tuple[Any, Any]]) -> Any:
    """A container of named `items`, of the nearest type to this one's that is a plain value."""
    if isinstance(container, Mapping):
        if isinstance(container, defaultdict) and container.default_factory in values.FACTORIES:
            return defaultdict(container.default_factory, items)
        return (OrderedDict if isinstance(container, OrderedDict) else dict)(items)
    held = [item for _, item in items]
    if isinstance(container, deque):
        return deque(held, container.maxlen)
    if hasattr(container, "_fields"):
        return container._make(held or [None] * len(container))
    return tuple(held) if isinstance(container, tuple) else held


def is_stateful(value: Any) -> bool:
    has_state = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_state or loaders.is_loader(value) or foreign.is_sharded(value)


def is_plain(value: Any) -> bool:
    """Whether it is saved whole, as one value: nothing in it has to be filled in place."""
    if type(value) in _SCALARS:
        return True
    if isinstance(value, (Tensor, *GENERATORS)) or is_stateful(value):
        return False
    if not is_container(value):
        return True
    items = value.values() if isinstance(value, Mapping) else value
    return _SCALARS.issuperset(map(type, items)) or all(map(is_plain, items))


def all_tensors(items: Iterable[Any]) -> bool:
    return all(issubclass(kind, Tensor) for kind in set(map(type, items)))


def _keys(prefix: str, names: Iterable[Any]) -> list[str]:
    names = tuple(names)
    if {str}.issuperset(map(type, names)):  # A cache would take 1, 1.0 and True for one name.
        return _text_keys(prefix, names)
    return [prefix + segment(name) for name in names]


@functools.lru_cache(maxsize=64)
def _text_keys(prefix: str, names: tuple[str, ...]) -> list[str]:
    joined = "".join(names)
    if "/" in joined or "%" in joined or "[" in joined or "" in names:
        return [prefix + segment(name) for name in names]
    return [prefix + name for name in names]


@functools.lru_cache(maxsize=4096)
def _inherits(kind: type, base: type, methods: tuple[str, ...]) -> bool:
    return all(getattr(kind, method) is getattr(base, method) for method in methods)


def _is_zero(optimizer: Optimizer) -> bool:
    """ZeRO's `state_dict` gathers all ranks' state on one, so its local optimizer is read."""
    module = sys.modules.get("torch.distributed.optim")
    return (
        module is not None
        and isinstance(optimizer, module.ZeroRedundancyOptimizer)
        and isinstance(vars(optimizer).get("optim"), Optimizer)
    )


def _is_standard(optimizer: Optimizer) -> bool:
    kind: type = type(optimizer)
    return (
        _inherits(kind, Optimizer, ("state_dict", "load_state_dict"))
        and vars(optimizer).keys().isdisjoint(("state_dict", "load_state_dict"))
        and not any(required.optimizer_hooks(optimizer))
        and all_tensors(optimizer.state)
        and all(is_plain(group.get("betas")) for group in optimizer.param_groups)
    )


def _left_out(optimizer: Optimizer) -> list[tuple[str, Optimizer]]:
    """The optimizers that a wrapper holds, and that its `state_dict` knows nothing of."""
    kind: type = type(optimizer)
    held = [item for item in vars(optimizer).items() if isinstance(item[1], Optimizer)]
    if held and (_inherits(kind, Optimizer, ("state_dict",)) or _is_zero(optimizer)):
        return [(name, inner) for name, inner in held if inner.state is not optimizer.state]
    return []


def _gather(
    modules: list[nn.Module], tree: tuple[tuple[str, ...], bytes]
) -> tuple[dict[str, Tensor], dict[str, Tensor]] | None:
    """The parameters and buffers of `state_dict(keep_vars=True)`. None if it has its own way."""
    if not all(_inherits(kind, nn.Module, _SAVE_METHODS) for kind in set(map(type, modules))):
        return None
    if any(map(contains, map(vars, modules), repeat("state_dict"))):
        return None
    # Activation checkpointing's hook only drops its wrapper from the names, as we do.
    after = _hooks(modules, required.MODULE_HOOKS_AFTER_SAVE, required.CHECKPOINTED_HOOK)
    before = _hooks(modules, required.MODULE_HOOKS_BEFORE_SAVE, required.RESHARDING_HOOK)
    if before is None or after is None:
        return None
    for reshard in before:
        reshard()
    parameters, outline = entries(modules, required.MODULE_PARAMETERS)
    buffers, (names, owners) = entries(modules, required.MODULE_BUFFERS)
    found = zip(_paths(tree, names, owners), buffers, names, _numbers(owners), strict=True)
    return dict(zip(_paths(tree, *outline), parameters, strict=True)), {
        path: buffer
        for path, buffer, name, owner in found
        if name not in required.module_unsaved_buffers(modules[owner])
    }


def _hooks(modules: list[nn.Module], attribute: str, known: str) -> Iterable[Any] | None:
    """The different hooks of one kind. None unless all are the `known` function."""
    found = entries(modules, attribute)[0]
    hooks = dict(zip(map(id, found), found, strict=True)).values()
    return hooks if all(getattr(hook, "__qualname__", "") == known for hook in hooks) else None


def _numbers(packed: bytes) -> Iterable[int]:
    return memoryview(packed).cast("I")


@functools.lru_cache(maxsize=64)
def _paths(tree: tuple[tuple[str, ...], bytes], names: tuple[str, ...], owners: bytes) -> list[str]:
    """The names that tensors have in a state dict, from the outlines that the walk has read."""
    prefixes = [""]
    for name, parent in list(zip(tree[0], _numbers(tree[1]), strict=True))[1:]:
        prefixes.append(prefixes[parent] + ("" if name in (COMPILED, CHECKPOINTED) else f"{name}."))
    return [prefixes[owner] + name for name, owner in zip(names, _numbers(owners), strict=True)]


def _unwrapped(module: Any) -> nn.Module:
    """Wrappers add to names. Without them, a DDP job's checkpoint fits a single process."""
    if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return _unwrapped(module.module)
    inner = required.module_children(module).get(COMPILED)
    return module if inner is None else _unwrapped(inner)


def bare_name(name: str) -> str:
    return name.replace(f"{COMPILED}.", "").replace(f"{CHECKPOINTED}.", "")


def submodules(module: nn.Module) -> dict[str, nn.Module]:
    """By their paths in keys. A wrapper gives way to the module that it wraps."""
    found = module.named_modules(remove_duplicate=False)
    return {bare_name(path + ".").removesuffix("."): submodule for path, submodule in found}


def loads_its_own_way(module: nn.Module) -> bool:
    """Whether code other than torch's sees a state dict before this module takes it."""
    methods = (module.load_state_dict, getattr(module, required.MODULE_LOAD_METHOD))
    return bool(required.module_load_hooks(module)[0]) or any(
        not method.__module__.startswith("torch.") for method in methods
    )


class Walk(ABC):
    """Owns the keys, tensors, objects and optimizers that one walk has found, in order."""

    def __init__(self) -> None:
        self.keys: list[str] = []
        self.tensors: list[Tensor] = []
        self.timings: list[int] = []
        self.optimizers: list[tuple[str, Optimizer]] = []
        self.wrapped: set[str] = set()  # The keys of optimizers that another optimizer holds.
        self.modules: dict[str, nn.Module] = {}
        self.descendants: list[nn.Module] = []  # Those modules, each with all that it holds.
        self.objects: dict[str, Any] = {}  # Those whose own methods save and load them.
        self.containers: dict[str, Any] = {}
        self.kinds: dict[str, Any] = {}  # Of all but tensors: a word, or an object's class.
        self.trainable: list[bool] = []  # For each parameter of a module.
        self.asked_a_module = False  # Whether any module's `state_dict` had to be called.
        self._owned: list[tuple[list[str], Iterable[Tensor]]] = []

    def walk(self, state: Mapping[Any, Any]) -> None:
        try:
            self.containers[""] = state
            self.container("", state)
        except RecursionError:
            raise InputError("cannot save a state that contains itself") from None

    def owned(self) -> dict[str, Tensor]:
        """The tensors of containers and modules, as against those of objects and optimizers."""
        return {k: t for keys, held in self._owned for k, t in zip(keys, held, strict=True)}

    def entries(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors of containers alone."""
        for keys, held in self._owned:
            if keys and not self.is_member(keys[0]):
                yield from zip(keys, held, strict=True)

    def outer_optimizers(self) -> list[tuple[str, Optimizer]]:
        """The optimizers that are entries of the state, however they are saved."""
        return [
            (key, owner)
            for key, owner in (*self.optimizers, *self.objects.items())
            if isinstance(owner, Optimizer) and key not in self.wrapped
        ]

    def is_member(self, key: str) -> bool:
        """Whether a key is directly under one of the modules."""
        return key.rpartition("/")[0] in self.modules

    def add(self, keys: list[str], tensors: Iterable[Tensor], timing: int) -> None:
        self.keys += keys
        self.tensors += tensors
        self.timings += [timing] * len(keys)

    def names(self) -> dict[int, str]:
        """The first key of each tensor so far, by its id."""
        return dict(zip(map(id, reversed(self.tensors)), reversed(self.keys), strict=True))

    @abstractmethod
    def value(self, key: str, container: Any, name: Any) -> None:
        """`container[name]` is a plain value."""

    @abstractmethod
    def generator(self, key: str, generator: Any) -> None: ...

    @abstractmethod
    def tree(self, key: str, container: dict[Any, Any], name: Any) -> None:
        """`container[name]` is an object's state, whose structure only the object knows."""

    def container(self, prefix: str, container: Any) -> None:
        if isinstance(container, Mapping) and all_tensors(container.values()):
            self.own(_keys(prefix, container), list(container.values()), BY_SIZE)
        else:
            for name, item in children(container):
                self.item(prefix + segment(name), container, name, item)

    def item(self, key: str, container: Any, name: Any, item: Any) -> None:
        if isinstance(item, Tensor):
            self.own([key], [item], BY_SIZE)
        elif isinstance(item, nn.Module) and not foreign.adapter_of(item):
            self.modules[key] = module = _unwrapped(item)
            self.kinds[key] = nn.Module  # Sharding changes a module's class.
            self.module(key, module, *self._members(key, module))
        elif is_stateful(item):
            self.kinds[key] = type(item)
            self._object(key, item)
        elif is_plain(item):
            self.kinds[key] = "value"
            self.value(key, container, name)
        elif isinstance(item, GENERATORS):
            self.kinds[key] = "generator"
            self.generator(key + "/", item)
        else:
            self.kinds[key], self.containers[key] = "container", item
            self.container(key + "/", item)

    def module(
        self,
        key: str,
        module: nn.Module,
        parameters: dict[str, Tensor],
        buffers: dict[str, Tensor],
        contents: dict[str, Any] | None,
    ) -> None:
        """`contents` is the module's state dict, if its tensors could not be found without it."""
        self.own(_keys(key + "/", parameters), parameters.values(), LAZY)
        self.own(_keys(key + "/", buffers), buffers.values(), EAGER)  # Forward changes them.
        self.trainable += map(_requires_grad, parameters.values())

    def own(self, keys: list[str], tensors: Iterable[Tensor], timing: int) -> None:
        self._owned.append((keys, tensors))
        self.add(keys, tensors, timing)

    def _object(self, key: str, owner: Any) -> None:
        is_optimizer = isinstance(owner, Optimizer)
        if is_optimizer and (_is_standard(owner) or _is_zero(owner)):
            self.optimizers.append((key, owner))
        else:
            self.objects[key] = owner
        for name, inner in _left_out(owner) if is_optimizer else ():
            self.wrapped.add(inner_key := f"{key}/{segment(name)}")
            self._object(inner_key, inner)

    def _members(
        self, key: str, module: nn.Module
    ) -> tuple[dict[str, Tensor], dict[str, Tensor], dict[str, Any] | None]:
        modules, tree = descendants(module, required.MODULE_CHILDREN)
        self.descendants += modules
        if found := _gather(modules, tree):
            return *found, None
        self.asked_a_module = True
        takes_keywords = type(module).state_dict is nn.Module.state_dict
        contents = module.state_dict(keep_vars=True) if takes_keywords else module.state_dict()
        parameters: dict[str, Tensor] = {}
        buffers: dict[str, Tensor] = {}
        own = {bare_name(n): p for n, p in module.named_parameters(remove_duplicate=False)}
        for name, item in contents.items():
            bare = bare_name(name)
            if not isinstance(item, Tensor) or name.endswith("_extra_state"):
                self.tree(f"{key}/{segment(bare)}", contents, name)
            elif bare in own:
                # An optimizer knows the parameter, not a detached alias of it.
                parameters[bare] = own[bare] if _aliases(item, own[bare]) else item
            else:
                buffers[bare] = item
        return parameters, buffers, contents


def parameter_names(groups: Iterable[list[Tensor]], names: dict[int, str]) -> list[list[str]]:
    """The names under which an optimizer's state goes: a parameter's key, or else its number."""
    found, count = [], 0
    for group in groups:
        keys: list[Any] = list(map(names.get, map(id, group)))
        if not all(keys):
            keys = [key or f"[{number}]" for number, key in enumerate(keys, count)]
        found.append(keys)
        count += len(group)
    return found


def _aliases(tensor: Tensor, parameter: Tensor) -> bool:
    if tensor is parameter:
        return True
    one, other = (required.local_tensor(t) if is_distributed(t) else t for t in (tensor, parameter))
    ordinary = {type(one), type(other)} <= ORDINARY and one.layout is torch.strided
    return ordinary and one.device == other.device and one.is_set_to(other)


def hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    return {
        name: item
        for name, item in group.items()
        if name not in ("params", "param_names") and not isinstance(item, Tensor)
    }


def loose_key(key: str, number: int) -> str:
    """The key of an optimizer's parameter that has no other. No name is escaped to "%p"."""
    return f"{key}/%parameters/[{number}]"


def group_keys(key: str, number: int, names: list[str]) -> list[str]:
    """Hyperparameters are saved for each parameter, as groups differ between pipeline stages."""
    prefix = f"{key}/param_groups/"
    return _prefixed(prefix, tuple(names)) or [f"{prefix}[{number}]/"]


@functools.lru_cache(maxsize=64)
def _prefixed(prefix: str, names: tuple[str, ...]) -> list[str]:
    return [prefix + name for name in names]


def leaves(key: str, tree: Any) -> Iterator[tuple[str, Any]]:
    """The tensors, generators and plain values in an object's state."""
    if is_container(tree) and not is_plain(tree):
        for name, child in children(tree):
            yield from leaves(f"{key}/{segment(name)}", child)
    else:
        yield key, tree
