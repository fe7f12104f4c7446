"""The state of torchdata's StatefulDataLoader, taken and given back without side effects.

If it is asked for its state too early, it makes an iterator. That starts processes, draws from
torch's generator, and fixes the order before the script has called `set_epoch`. And the iterator
that resumes draws a seed that the unbroken run had drawn long before, which would shift dropout.
"""

import sys
from typing import Any

from slurmft.checkpoint import rng
from slurmft.torch_private.required import LOADER_ITERATOR, LOADER_NEW_ITERATOR


def _is_stateful_loader(value: Any) -> bool:
    module = sys.modules.get("torchdata.stateful_dataloader")
    return module is not None and isinstance(value, module.StatefulDataLoader)


def is_stock_loader(value: Any) -> bool:
    """A subclass may keep its state in a form of its own, as torchtitan's does."""
    return _is_stateful_loader(value) and type(value).state_dict.__module__.startswith("torchdata.")


def state_dict(owner: Any) -> Any:
    """`owner.state_dict()`, for any object."""
    if is_stock_loader(owner) and getattr(owner, LOADER_ITERATOR) is None:
        return owner.next_iter_state or {}
    return owner.state_dict()


def load_state_dict(owner: Any, state: Any) -> None:
    """`owner.load_state_dict(state)`, for any object."""
    if not _is_stateful_loader(owner):
        owner.load_state_dict(state)
        return
    owner.next_iter_state = None  # Loading an empty state would leave the old one here.
    vars(owner).pop(LOADER_NEW_ITERATOR, None)
    owner.load_state_dict(state)

    def resume() -> Any:
        delattr(owner, LOADER_NEW_ITERATOR)
        with rng.preserved():
            return getattr(owner, LOADER_NEW_ITERATOR)()

    if owner.next_iter_state is not None:
        setattr(owner, LOADER_NEW_ITERATOR, resume)
