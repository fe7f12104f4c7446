"""Knows the frameworks' objects whose own `state_dict` is not what a restore needs.

Each has an adapter with `state_dict(owner)`, `load_state_dict(owner, state)`, `optimizer(owner)`
and `scales_loss(owner)`. Classes go by name, so no framework is imported here, and an adapter only
when its object is first seen.
"""

import functools
import importlib
import sys
from collections.abc import Mapping
from typing import Any

_ADAPTERS = {
    "accelerate.optimizer.AcceleratedOptimizer": "accelerate",
    "deepspeed.runtime.engine.DeepSpeedEngine": "deepspeed",
    "deepspeed.runtime.base_optimizer.DeepSpeedOptimizer": "deepspeed",
}
_MEGATRON = "megatron.core.dist_checkpointing.mapping"
SHARDED_FORMAT = "slurmft.sharded"  # In a saved sharded state dict, the version of its keys.


def adapter_of(value: object) -> Any:
    kind: type = type(value)
    return _adapter_for(kind)


@functools.lru_cache(maxsize=4096)
def _adapter_for(kind: type) -> Any:
    names = (_ADAPTERS.get(f"{base.__module__}.{base.__name__}") for base in kind.__mro__)
    return next(map(_adapter, filter(None, names)), None)


def is_sharded(tree: Any) -> bool:
    """Whether it is a sharded state dict of Megatron's, or a part of one."""
    if not (sharded := getattr(sys.modules.get(_MEGATRON), "ShardedBase", None)):
        return False
    if isinstance(tree, Mapping | list):
        return any(map(is_sharded, tree.values() if isinstance(tree, Mapping) else tree))
    return isinstance(tree, sharded)


def state_dict(owner: Any) -> Any:
    if adapter := adapter_of(owner):
        return adapter.state_dict(owner)
    tree = owner.state_dict() if hasattr(owner, "state_dict") else owner
    return _adapter("megatron").pieces(tree) if is_sharded(tree) else tree


def load_state_dict(owner: Any, state: Any) -> None:
    if adapter := adapter_of(owner):
        adapter.load_state_dict(owner, state)
    elif not hasattr(owner, "state_dict"):
        _adapter("megatron").fill(owner, state)
    elif isinstance(state, dict) and SHARDED_FORMAT in state:
        owner.load_state_dict(_adapter("megatron").loaded(owner.state_dict(), state))
    else:
        owner.load_state_dict(state)


def _adapter(name: str) -> Any:
    return importlib.import_module(f"slurmft.adapters.{name}")
