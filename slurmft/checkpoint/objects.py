"""Calls the `state_dict` and `load_state_dict` of a user's object, and looks inside it.

An object may hide an optimizer anywhere, even in a closure. Two habits of torch would then change
the run, and both are suspended for the length of the call: DCP's helpers step a fresh optimizer
when they are asked for its state, and `Optimizer.load_state_dict` converts what it is given.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from itertools import chain
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, MultiplicativeLR
from torch.optim.optimizer import register_optimizer_step_pre_hook

from slurmft.checkpoint import loaders, walk
from slurmft.errors import MismatchError

_DEPTH = 3
_MAX_ITEMS = 64  # A longer list is data, and is not searched.


def state_dict(owner: Any) -> Any:
    with register_optimizer_step_pre_hook(_void_first_step):
        return loaders.state_dict(owner)


def load_state_dict(key: str, owner: Any, contents: Any, keep_dtypes: bool = True) -> None:
    _name_stateless_parameters(contents)
    if isinstance(owner, LambdaLR | MultiplicativeLR):  # Each added group has the last function.
        count = len(contents.get("lr_lambdas", owner.lr_lambdas))
        owner.lr_lambdas = (owner.lr_lambdas + owner.lr_lambdas[-1:] * count)[:count]
    try:
        with _exact_optimizers(keep_dtypes):
            loaders.load_state_dict(owner, contents)
    except (RuntimeError, ValueError, LookupError) as error:
        raise MismatchError(f"{key} did not accept its saved state: {error}") from error


def parts(path: str, owner: Any, depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    """The optimizers and modules that an object is or holds, each with its path of attributes."""
    if isinstance(owner, Optimizer | nn.Module):
        yield path, owner
    if not depth or isinstance(owner, Tensor | nn.Module | type | ModuleType | FunctionType):
        return
    if isinstance(owner, list | tuple | dict):
        held = owner.values() if isinstance(owner, dict) else owner
        items: Any = enumerate(held) if len(held) <= _MAX_ITEMS else ()
    elif isinstance(owner, MethodType):
        items = [("__self__", owner.__self__)]
    else:
        items = [*getattr(owner, "__dict__", {}).items(), *_named_in_state_dict(owner)]
    for name, item in items:
        yield from parts(f"{path}.{name}", item, depth - 1)


def schedule(owner: Any, depth: int = _DEPTH) -> object:
    """The functions that a scheduler follows. Its `state_dict` leaves them out."""
    if not (depth and isinstance(owner, LRScheduler)):
        return None
    fields = (v if isinstance(v, list) else [v] for v in vars(owner).values())
    held = [item for items in fields for item in items[:_MAX_ITEMS] if _has_formula(item)]
    if depth == _DEPTH and isinstance(owner, LambdaLR | MultiplicativeLR):
        held = list(owner.lr_lambdas)
        while len(held) > 1 and held[-1] is held[-2]:
            held.pop()
    return [schedule(item, depth - 1) or _formula(item) for item in held]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return list(chain.from_iterable(group["params"] for group in optimizer.param_groups))


def _has_formula(item: Any) -> bool:
    return isinstance(item, LRScheduler | FunctionType | functools.partial)


def _formula(item: Any) -> object:
    if isinstance(item, functools.partial):
        given = [*item.args, *item.keywords.values()]
        return _formula(item.func), [number for number in given if isinstance(number, int | float)]
    return getattr(item, "__code__", None)


def _named_in_state_dict(owner: Any) -> Iterator[tuple[str, Any]]:
    """The optimizers and modules that an object's `state_dict` finds in a closure or a global."""
    method = getattr(owner, "__dict__", {}).get("state_dict")
    method = method or getattr(type(owner), "state_dict", None)
    if isinstance(method, FunctionType):
        with contextlib.suppress(ValueError):  # One of its variables has no value yet.
            scopes = inspect.getclosurevars(method)
            for name, item in sorted({**scopes.globals, **scopes.nonlocals}.items()):
                if isinstance(item, Optimizer | nn.Module):
                    yield f"<{name}>", item


def _name_stateless_parameters(tree: Any) -> None:
    """DCP refuses to load its own state if a parameter has had no gradient yet."""
    if not walk.is_container(tree):
        return
    match tree:
        case {"state": dict() as state, "param_groups": [{"params": [str(), *_]}, *_] as groups}:
            for name in chain.from_iterable(group["params"] for group in groups) if state else ():
                state.setdefault(name, {})
        case _:
            for _, child in walk.children(tree):
                _name_stateless_parameters(child)


def _is_placeholder(state: Any) -> bool:
    """Whether it stands for no state. DCP's flat form gives an empty dict for each moment."""
    return isinstance(state, dict) and all(type(v) is dict and not v for v in state.values())


def _void_first_step(optimizer: Optimizer, *_: object) -> None:
    """An optimizer passes over parameters that have no gradient, and makes no state for them."""
    if not optimizer.state:
        for parameter in parameters_of(optimizer):
            parameter.grad = None


@contextlib.contextmanager
def _exact_optimizers(keep_dtypes: bool) -> Iterator[None]:
    """Makes torch's own `load_state_dict` keep the values given, and the dicts that it has.

    It would cast each moment to its parameter's dtype, garble text, and replace `state` and
    `param_groups`, to which a wrapper may have references. Hooks and subclasses run as usual.
    """
    stock = Optimizer.load_state_dict

    def load(optimizer: Optimizer, state_dict: Any) -> None:
        given: dict[str, Any] = {}
        state, groups = optimizer.state, optimizer.param_groups

        if isinstance(moments := state_dict.get("state"), dict):
            moments = {name: item for name, item in moments.items() if not _is_placeholder(item)}
            state_dict = {**state_dict, "state": moments}

        def undo(_: Optimizer) -> None:
            numbers = chain.from_iterable(group["params"] for group in given["param_groups"])
            loaded = dict(optimizer.state)
            for number, parameter in zip(numbers, parameters_of(optimizer), strict=True):
                if keep_dtypes and number in given["state"] and parameter in loaded:
                    loaded[parameter] = _as_given(given["state"][number], loaded[parameter])
            state.clear()
            state.update(loaded)
            found = zip(groups, optimizer.param_groups, given["param_groups"], strict=True)
            for old, new, saved in found:
                old.clear()
                old.update(new | {k: v for k, v in saved.items() if isinstance(v, Tensor)})
            optimizer.state, optimizer.param_groups = state, groups

        with (
            optimizer.register_load_state_dict_pre_hook(lambda _, final: given.update(final)),
            optimizer.register_load_state_dict_post_hook(undo, prepend=True),
        ):
            stock(optimizer, state_dict)

    Optimizer.load_state_dict = load  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        Optimizer.load_state_dict = stock  # type: ignore[method-assign]


def _as_given(given: Any, loaded: Any) -> Any:
    """What was given, on the devices that torch chose for it."""
    if isinstance(given, Tensor) and isinstance(loaded, Tensor):
        return given if given.device == loaded.device else given.to(loaded.device)
    if isinstance(given, dict) and isinstance(loaded, dict):
        return loaded | {k: _as_given(v, loaded[k]) for k, v in given.items() if k in loaded}
    if type(given) in (list, tuple) and type(given) is type(loaded):
        return type(given)(map(_as_given, given, loaded))
    return given if type(given) is type(loaded) else loaded
