"""Carries the layout of DDP's gradient buckets over a restart.

The layout decides the order in which more than two ranks' gradients are summed. DDP makes its first
pass with a default layout, and then one that follows the order in which gradients became ready. So
that order is saved beside the global generators, and a restored DDP takes it up before its next
pass. A run that is never restored is left alone. Also saved is whether the next pass shares the
first rank's buffers, which it does not after an evaluation.

A script need not put the DDP wrapper itself in its state, and may make it after the restore, so
this module knows every wrapper in the process.
"""

import functools
import gc
import hashlib
from array import array
from collections.abc import Callable
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from slurmft.torch_private import required

# Each wrapper's order, once it is known. Empty bytes stand for a first pass that showed none.
_orders: "WeakKeyDictionary[Any, bytes | None]" = WeakKeyDictionary()
_restored: "Buckets | None" = None
_UNKEYED = "/"
_UNSYNCED = "//"  # After a wrapper's name, this says that its next pass shares no buffers.


def watch(world_size: int) -> None:
    if world_size > 1:
        _find_wrappers()


def forget() -> None:
    """The wrappers so far have lost their process groups, and new ones will take their names."""
    global _restored
    _restored = None
    _orders.clear()


class Buckets:
    """Owns the wrappers' names in one state, and the restored orders that none has taken up."""

    def __init__(self, keys: dict[int, str]) -> None:
        """`keys` names the state's parameters, by their ids."""
        self._keys = keys
        self._names: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        self._pending: dict[str, bytes] = {}
        # One that has trained already, and has no parameter in this state, is another run's.
        self._others = WeakSet(
            ddp
            for ddp in filter(required.ddp_reorders, list(_orders))
            if keys.keys().isdisjoint(map(id, ddp.parameters()))
            and required.ddp_gradient_order(ddp) is not None
        )
        self._observed: list[Callable[[], None]] = []  # Each ends the watch over one pass.

    def capture(self) -> dict[str, bytes]:
        self._end_observing()
        found: dict[str, bytes | None] = {}
        for ddp in list(_orders):
            if not getattr(ddp, "require_forward_param_sync", True):
                found[self._name(ddp) + _UNSYNCED] = b""
        for ddp in filter(required.ddp_reorders, list(_orders)):
            if ddp in self._others:
                continue
            if required.DDP_BEFORE_FORWARD in vars(ddp):
                found[self._name(ddp)] = None
                continue
            if not _orders[ddp] and (order := required.ddp_gradient_order(ddp)) is not None:
                _orders[ddp] = _pack(order)
            found[self._name(ddp)] = _orders[ddp]
        if any(not name.startswith(_UNKEYED) for name in found):  # The others are not this run's.
            found = {name: order for name, order in found.items() if not name.startswith(_UNKEYED)}
        return self._pending | {name: order for name, order in found.items() if order is not None}

    def restore(self, orders: dict[str, bytes]) -> None:
        global _restored
        self._end_observing()
        self._pending = {name: o for name, o in orders.items() if not name.endswith(_UNSYNCED)}
        _restored = self
        for ddp in list(_orders):
            if hasattr(ddp, "require_forward_param_sync"):
                ddp.require_forward_param_sync = self._name(ddp) + _UNSYNCED not in orders
        for ddp in filter(required.ddp_reorders, list(_orders)):
            if (name := self._name(ddp)) in orders or not name.startswith(_UNKEYED):
                self.arm(ddp)

    def arm(self, ddp: Any) -> None:
        """The change waits for a training pass, where all of the wrapper's ranks meet anyway."""

        def before_forward(ddp: Any, *inputs: Any, **keywords: Any) -> Any:
            if torch.is_grad_enabled():
                delattr(ddp, required.DDP_BEFORE_FORWARD)
                self._end_observing()
                if required.ddp_reorders(ddp):
                    self._take_up(ddp, self._pending.pop(self._name(ddp), None))
            return getattr(type(ddp), required.DDP_BEFORE_FORWARD)(ddp, *inputs, **keywords)

        # As a method it follows the wrapper into a deep copy.
        method = MethodType(torch.compiler.disable(before_forward), ddp)
        setattr(ddp, required.DDP_BEFORE_FORWARD, method)

    def _name(self, ddp: Any) -> str:
        """The key of its first parameter. If the state hides them all, a hash of their shapes."""
        if ddp not in self._names:
            parameters = dict(ddp.module.named_parameters())
            shapes = repr([(name, tuple(p.shape)) for name, p in parameters.items()])
            keys = (self._keys.get(id(parameter)) for parameter in parameters.values())
            unkeyed = _UNKEYED + hashlib.sha256(shapes.encode()).hexdigest()[:16]
            self._names[ddp] = next(filter(None, keys), unkeyed)
        return self._names[ddp]

    def _take_up(self, ddp: Any, packed: bytes | None) -> None:
        # Ranks may have saved different orders, or some none. DDP takes its first rank's.
        order = array("I", packed or b"").tolist()
        (count,) = _first_ranks(ddp, [-1 if packed is None else len(order)])
        if count > 0:
            order = _first_ranks(ddp, (order + [0] * count)[:count])
            required.ddp_reset(ddp, order)
            _orders[ddp] = _pack(order)
            return
        if required.ddp_gradient_order(ddp) is not None:  # The run has gone back to its start.
            required.ddp_reset(ddp, None)
        _orders[ddp] = None
        if count == 0:
            self._observe(ddp)

    def _end_observing(self) -> None:
        while self._observed:
            self._observed.pop()()

    def _observe(self, ddp: Any) -> None:
        """A static graph shows its order in its second pass, which is a new wrapper's first."""
        parameters = required.ddp_parameters(ddp)
        ready: dict[int, None] = {}

        def note(number: int, _: object) -> None:
            if not ready:
                self._observed.append(end)
                self.arm(ddp)
            ready[number] = None

        def end() -> None:
            unused = [number for number in range(len(parameters)) if number not in ready]
            self._pending[self._name(ddp)] = _pack([*ready, *unused])
            for hook in hooks:
                hook.remove()

        hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(note, number))
            for number, parameter in enumerate(parameters)
        ]


@functools.cache
def _find_wrappers() -> None:
    kinds = [DistributedDataParallel]
    for kind in kinds:
        kinds += kind.__subclasses__()
    _orders.update({ddp: None for ddp in gc.get_referrers(*kinds) if type(ddp) in kinds})
    register_module_module_registration_hook(_on_new_submodule)


def _on_new_submodule(module: Any, *_: object) -> None:
    if isinstance(module, DistributedDataParallel) and module not in _orders:
        _orders[module] = None
        if _restored:
            _restored.arm(module)


def _first_ranks(ddp: Any, numbers: list[int]) -> list[int]:
    shared = torch.tensor(numbers, device=ddp.device)
    dist.broadcast(shared, group=ddp.process_group, group_src=0)
    return shared.tolist()


def _pack(order: list[int]) -> bytes:
    return array("I", order).tobytes()
