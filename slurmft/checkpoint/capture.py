"""The walk that saving makes: it lists the tensors, and encodes everything else at once."""

import dataclasses
import functools
from collections.abc import Mapping
from itertools import chain, repeat
from operator import methodcaller
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from slurmft.checkpoint import gradients, objects, rng, tensors, values
from slurmft.checkpoint.shard import Values
from slurmft.checkpoint.walk import (
    BY_SIZE,
    EAGER,
    LAZY,
    Walk,
    all_tensors,
    children,
    group_keys,
    hyperparameters,
    is_container,
    is_plain,
    leaves,
    like,
    loose_key,
    parameter_names,
    segment,
)
from slurmft.errors import InputError

_NO_STATE: dict[Any, Any] = {}
_values = methodcaller("values")


def outline(tree: Any) -> Any:
    """An object's state with LEAF in place of each of its `leaves`."""
    if not is_container(tree) or is_plain(tree):
        return values.LEAF
    return like(tree, [(name, outline(child)) for name, child in children(tree)])


@functools.lru_cache(maxsize=32)
def _state_keys(key: str, owners: tuple[str, ...], fields: tuple[Any, ...]) -> list[str]:
    """The keys of an optimizer's state, which are the same at nearly every save."""
    named = zip(owners, fields, strict=True)
    return [f"{key}/state/{owner}/{segment(field)}" for owner, own in named for field in own]


class Capture(Walk):
    """Owns one save's list of tensors and its encoded plain values.

    A `survey` leaves out what only an object's own `state_dict` can tell, as that may have effects.
    `trees` has the states of objects that have been asked already. With no state it stays empty.
    """

    def __init__(
        self,
        state: Mapping[Any, Any] | None,
        survey: bool = False,
        trees: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.values: Values = []
        self.opaque: list[str] = []  # Tensor subclasses that can be filled, but not made.
        self.trees = {} if trees is None else trees
        self.groups: list[tuple[list[str], dict[str, Any]]] = []  # Each with its keys.
        self.fields: list[tuple[str, Any, Any]] = []  # Optimizers' state that is not a tensor.
        if state is None:
            return
        self.walk(state)
        names = self.names()
        if not survey:
            self.ask_objects(self.trees)
        for key, optimizer in self.optimizers:
            self._optimizer(key, optimizer, names)
        for key, owner in () if survey else self.outer_optimizers():
            self._loose_parameters(key, owner, names)

    def ask_objects(self, trees: dict[str, Any]) -> None:
        for key, owner in self.objects.items():
            if key not in trees:
                trees[key] = objects.state_dict(owner)
            self.tree(key, trees, key)

    def value(self, key: str, container: Any, name: Any) -> None:
        self._save(key, container[name])

    def generator(self, key: str, generator: Any) -> None:
        self._save(key, rng.state_of(generator))

    def tree(self, key: str, container: dict[Any, Any], name: Any) -> None:
        tree = container[name]
        if is_plain(tree):
            self._save(key + "/", tree)
            return
        self._save(key + "/", outline(tree))
        for leaf_key, leaf in leaves(key, tree):
            if isinstance(leaf, Tensor):
                self.add([leaf_key], [leaf], BY_SIZE)
            elif isinstance(leaf, rng.GENERATORS):
                self.generator(leaf_key + "/", leaf)
            else:
                self._save(leaf_key, leaf)

    def add_pending_gradients(self) -> None:
        for key, optimizer in self.outer_optimizers():
            for number, gradient in gradients.pending(optimizer):
                self.add([gradients.key_of(key, number)], [gradient], EAGER)

    def flatten(self) -> None:
        """Replaces each tensor subclass that encodes its elements with its inner tensors."""
        found = list(zip(self.keys, self.tensors, self.timings, strict=True))
        self.keys, self.tensors, self.timings = [], [], []
        for key, tensor, timing in found:
            if not self._flatten(key, tensor, timing):
                self.opaque.append(key)

    def _flatten(self, key: str, tensor: Tensor, timing: int) -> bool:
        """Returns whether a restore could make the tensor from what is saved."""
        if not (inner := tensors.inner(tensor)):
            self.add([key], [tensor], timing)
            return True
        held = tensors.undistributed(tensor)
        recipe = values.Flattened(
            f"{type(held).__module__}:{type(held).__qualname__}",
            list(inner),
            held.__tensor_flatten__()[1],
            tuple(held.shape),
            held.stride(),
            None if held is tensor else tuple(tensor.shape),
        )
        try:
            encoded = values.encode(recipe, key) if tensors.subclass_named(recipe.kind) else None
        except InputError:
            encoded = None
        unknown = dataclasses.replace(recipe, kind="", context=None)
        # An object's whole state may be this tensor, so a single "/" is left for its outline.
        self.values.append(([key + "//"], encoded or values.encode(unknown, key)))
        parts = [self._flatten(f"{key}/{segment(n)}", part, timing) for n, part in inner.items()]
        return encoded is not None and all(parts)

    def _optimizer(self, key: str, optimizer: Optimizer, names: dict[int, str]) -> None:
        # Parameters are looked up by id, because hashing a tensor runs Python code.
        by_id = dict(zip(map(id, optimizer.state), optimizer.state.values(), strict=True))
        owners: list[str] = []
        states: list[dict[Any, Any]] = []
        groups = optimizer.param_groups
        named = parameter_names((group["params"] for group in groups), names)
        for number, (group, members) in enumerate(zip(groups, named, strict=True)):
            encoded = values.encode(hyperparameters(group), f"{key}/param_groups")
            self.groups.append((group_keys(key, number, members), group))
            self.values.append((self.groups[-1][0], encoded))
            for name, item in group.items():
                if isinstance(item, Tensor):  # A scheduler changes it without a fence.
                    self.add([f"{key}/param_groups/[{number}]/{segment(name)}"], [item], EAGER)
            owners += members
            states += map(by_id.pop, map(id, group["params"]), repeat(_NO_STATE))
        # A parameter that has left its group finds its moments again if it comes back.
        for idle in filter(names.__contains__, by_id):
            owners.append(names[idle])
            states.append(by_id[idle])
        keys = _state_keys(key, tuple(owners), tuple(map(tuple, states)))
        items = list(chain.from_iterable(map(_values, states)))
        if all_tensors(items):
            self.add(keys, items, LAZY)
            return
        places = ((state, name) for state in states for name in state)
        for field_key, item, (state, name) in zip(keys, items, places, strict=True):
            if isinstance(item, Tensor):
                self.add([field_key], [item], LAZY)
            else:
                self.fields.append((field_key, state, name))
                self.tree(field_key, state, name)

    def _loose_parameters(self, key: str, optimizer: Optimizer, names: dict[int, str]) -> None:
        """Saves the parameters that nothing else in the state has, such as master weights."""
        parameters = objects.parameters_of(optimizer)
        if all(map(names.__contains__, map(id, parameters))):
            return
        saved = {0, *map(tensors.address, self.tensors)}
        for number, parameter in enumerate(parameters):
            if tensors.address(parameter) not in saved:
                self.add([loose_key(key, number)], [parameter], LAZY)

    def _save(self, key: str, value: Any) -> None:
        self.values.append(([key], values.encode(value, key)))
