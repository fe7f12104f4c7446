"""Notices when a restore overrides a hyperparameter that the script now sets differently.

The restored value says nothing by itself, since schedules move it. So each snapshot carries the
values that the script set before it trained, and a restore compares like with like.
"""

import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

KEY = "declared"  # in a shard's data state
_MAX_DEPTH, _MAX_LIST_ITEMS, _MAX_DICT_ITEMS, _MAX_VALUES, _MAX_SHOWN = 6, 16, 128, 1024, 4
log = logging.getLogger(__name__)


class Declared:
    """Owns the values that the script set in its state, and those that the run began with."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        self._own = _scalars(state)
        self.at_start = dict(self._own)
        self.notice = ""  # about the last restore

    def on_restored(self, state: Mapping[Any, Any], saved: Mapping[str, str] | None) -> None:
        now = _scalars(state)
        if saved is None:  # In an older checkpoint, only a scheduler's first rate is of the start.
            saved = {key: value for key, value in now.items() if key.endswith(".initial_lr")}
        overridden = {
            key: saved[key]
            for key, own in self._own.items()
            if saved.get(key, own) != own and now.get(key, own) != own
        }
        self.at_start, self.notice = self._own | overridden, ""
        if overridden:
            parts = [
                f"{key} = {self._own[key]} (the run's: {old})" for key, old in overridden.items()
            ]
            self.notice = (
                f"the restore overrides what the script now sets: {', '.join(parts[:_MAX_SHOWN])}"
                f"{', and more' * (len(parts) > _MAX_SHOWN)}. To change a value, set it after the "
                "restore, or start a new run"
            )
            log.warning("slurmft: %s", self.notice)


def _scalars(state: Mapping[Any, Any]) -> dict[str, str]:
    return dict(itertools.islice(_walk("", state, _MAX_DEPTH, True, set()), _MAX_VALUES))


def _walk(
    key: str, value: Any, depth: int, is_plain: bool, seen: set[int]
) -> Iterator[tuple[str, str]]:
    """Reads attributes and calls nothing, since a `state_dict` may have side effects.

    An object's strings are left out: it may not save them, and they may be secrets.
    """
    if isinstance(value, int | float) or (is_plain and isinstance(value, str)):
        yield key, repr(value)[:100]
        return
    if isinstance(value, Tensor) and key.endswith("lr") and value.ndim == 0:
        yield key, repr(value.item())
    if not depth or isinstance(value, Tensor | nn.Module):
        return
    children: Any = ()
    if isinstance(value, Mapping):
        children = itertools.islice(value.items(), _MAX_DICT_ITEMS)
    elif isinstance(value, list | tuple):
        children = enumerate(value[:_MAX_LIST_ITEMS])
    elif hasattr(type(value), "state_dict") and id(value) not in seen:
        seen.add(id(value))
        is_plain, children = False, getattr(value, "__dict__", {}).items()
        if isinstance(value, Optimizer):
            children = [("param_groups", value.param_groups)]
    for name, child in children:
        if isinstance(name, int) or (isinstance(name, str) and not name.startswith("_")):
            yield from _walk(
                f"{key}.{name}" if key else str(name), child, depth - 1, is_plain, seen
            )
