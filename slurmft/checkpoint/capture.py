"""The walk that saving makes: it lists the tensors, and encodes everything else at once."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from slurmft.checkpoint import rng, values
from slurmft.checkpoint.shard import Values
from slurmft.checkpoint.walk import (
    BY_SIZE,
    LAZY,
    Walk,
    group_keys,
    hyperparameters,
    is_container,
    is_plain,
    leaves,
    segment,
)


def outline(tree: Any) -> Any:
    """An object's state with LEAF in place of each of its `leaves`."""
    if not is_container(tree) or is_plain(tree):
        return values.LEAF
    if isinstance(tree, Mapping):
        kind = OrderedDict if isinstance(tree, OrderedDict) else dict
        return kind((name, outline(child)) for name, child in tree.items())
    return (tuple if isinstance(tree, tuple) else list)(map(outline, tree))


class Capture(Walk):
    """Owns one save's list of tensors and its encoded plain values."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        super().__init__()
        self.values: Values = []
        self.walk(state)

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

    def optimizer(
        self, key: str, optimizer: Optimizer, groups: list[tuple[dict[str, Any], list[str]]]
    ) -> None:
        # Parameters are looked up by id, because hashing a tensor runs Python code.
        states = {id(parameter): state for parameter, state in optimizer.state.items()}
        keys, tensors = [], []
        for number, (group, names) in enumerate(groups):
            encoded = values.encode(hyperparameters(group), f"{key}/param_groups")
            self.values.append((group_keys(key, number, names), encoded))
            for parameter, name in zip(group["params"], names, strict=True):
                state = states.pop(id(parameter), None)
                for field, item in state.items() if state else ():
                    field_key = f"{key}/state/{name}/{segment(field)}"
                    if isinstance(item, Tensor):
                        keys.append(field_key)
                        tensors.append(item)
                    else:
                        self.tree(field_key, state, field)
        self.add(keys, tensors, LAZY)

    def _save(self, key: str, value: Any) -> None:
        self.values.append(([key], values.encode(value, key)))
