"""Restores an optimizer's groups, hyperparameters and state, by the names of its parameters."""

import operator
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from slurmft.checkpoint import gradients, tensors, values, walk
from slurmft.checkpoint.changes import Form, groups_key
from slurmft.checkpoint.matching import ABSENT, Match


class Grouping(NamedTuple):
    """The parameters that an optimizer has once it is restored."""

    groups: list[list[Tensor]]
    idle: list[Tensor]  # These have state, but are in no group.
    passing: frozenset[str] = frozenset()  # The settings that training has added or removed.

    @staticmethod
    def of(optimizer: Optimizer) -> "Grouping":
        return Grouping([group["params"] for group in optimizer.param_groups], [])


def regroup(
    match: Match,
    path: str,
    optimizer: Optimizer,
    start: Form | None,
    live: Form,
    parameters: Mapping[str, Tensor],
) -> Grouping:
    """Has an optimizer's groups made as they were saved, if both runs began with the same."""
    note = match.saved.note(groups_key(path))
    wanted = note.now if note else start
    passing = frozenset(live.settings).difference((start or live).settings)
    if note and note.start and note.now:
        passing |= set(note.start.settings) ^ set(note.now.settings)
    if wanted is None or (wanted.groups, wanted.children) == (live.groups, live.children):
        idle = [parameters[name] for name in live.children if name in parameters]
        return Grouping.of(optimizer)._replace(idle=idle, passing=passing)
    names = {*wanted.children, *(name for group in wanted.groups for name in group)}
    began_alike = not note or (start and note.start and note.start.groups == start.groups)
    if not (began_alike and names <= parameters.keys()):
        match.problems.append(
            f"{path} changed its parameter groups in training, and began with others than here"
        )
        return Grouping.of(optimizer)
    groups = [[parameters[name] for name in group] for group in wanted.groups]
    grouping = Grouping(groups, [parameters[name] for name in wanted.children], passing)
    match.later(_set_groups, optimizer, grouping, wanted.param_names)
    return grouping


def adopt(
    match: Match, key: str, optimizer: Optimizer, parameters: Mapping[str, Tensor]
) -> Grouping:
    """Has groups added that a rank's own shard has with no note, as none was watching for them."""
    prefix, grouping = groups_key(key) + "/", Grouping.of(optimizer)
    held = {id(parameter) for group in grouping.groups for parameter in group}
    saved: dict[int, list[str]] = {}
    for name in match.saved.value_keys:
        if name.startswith(prefix) and name[len(prefix) :] in parameters:
            # In a shard, the members of a group share one encoded value.
            saved.setdefault(id(match.saved.value(name)), []).append(name[len(prefix) :])
    groups = [[parameters[name] for name in names] for names in saved.values()]
    added = [group for group in groups if held.isdisjoint(map(id, group))]
    if added:
        grouping = Grouping([*grouping.groups, *added], [])
        match.later(_set_groups, optimizer, grouping, ())
    return grouping


def bind(
    match: Match,
    key: str,
    optimizer: Optimizer,
    grouping: Grouping,
    names: dict[int, str],
    resized: Mapping[int, Tensor],
    wrapped: bool,
) -> None:
    """`resized` has a stand-in, by id, for each parameter that is to change its shape or dtype."""
    named = walk.parameter_names(grouping.groups, names)
    members = [(p, names[id(p)], optimizer.defaults) for p in grouping.idle if id(p) in names]
    for number, (parameters, group_names) in enumerate(zip(grouping.groups, named, strict=True)):
        live = optimizer.param_groups[number:]
        group = live[0] if live else optimizer.defaults
        settings = walk.hyperparameters(group)
        if not match.warm_start:
            keys = walk.group_keys(key, number, group_names)
            if wrapped:  # Its wrapper has the same groups, and ZeRO deals them out by world size.
                keys = [key for key in keys if key in match.saved.value_keys]
            saved = _hyperparameters(match, keys)
            saved |= _tensor_settings(match, f"{groups_key(key)}/[{number}]/", group, saved)
            # A newer torch, or a scheduler, adds names on one side only.
            gone = grouping.passing - saved.keys() - {"params", "param_names"} if saved else set()
            if (new := group.keys() - saved.keys() - gone - {"params", "param_names"}) and (
                old := saved.keys() - group.keys() - grouping.passing - {"initial_lr"}
            ):
                match.problems.append(
                    f"{key} is another kind of optimizer: it has {min(new)}, "
                    f"and the saved one has {min(old)}"
                )
            settings |= saved
            match.later(_update_group, match, optimizer, number, saved, gone)
        members += [(p, name, settings) for p, name in zip(parameters, group_names, strict=True)]
    for parameter, name, settings in members:
        like = resized.get(id(parameter), parameter)
        current = optimizer.state.get(parameter, {})
        if state := _moments(match, key, optimizer, name, like, current, settings):
            match.later(_set_state, match, optimizer, parameter, state)
        else:
            match.later(optimizer.state.pop, parameter, None)
    for entry in optimizer.state if not (wrapped or match.warm_start) else ():
        if not isinstance(entry, Tensor):  # With such an entry it would have been saved whole.
            match.later(optimizer.state.pop, entry)
    if not type(optimizer).__setstate__.__module__.startswith("torch."):
        # This is how `load_state_dict` tells a subclass of its new state.
        fields = {"state": optimizer.state, "param_groups": optimizer.param_groups}
        match.later(optimizer.__setstate__, fields)


def bind_loose_parameters(match: Match, key: str, grouping: Grouping) -> None:
    """Has the parameters filled that were saved with the optimizer, as nothing else had them."""
    for number, parameter in enumerate(chain.from_iterable(grouping.groups)):
        if match.has_tensor(loose := walk.loose_key(key, number)):
            match.fill(loose, parameter)


def bind_gradients(match: Match, key: str, grouping: Grouping) -> None:
    """Has pending gradients put back. Those that were each rank's own need the same ranks."""
    if match.warm_start or not match.saved.under(key + gradients.MARK):
        return
    for number, parameter in enumerate(chain.from_iterable(grouping.groups)):
        if match.has_tensor(saved := gradients.key_of(key, number)):
            gradient: Any = parameter.grad
            if not match.fits(saved, gradient):
                gradient = match.moment(saved, parameter, parameter.device)
            match.fill(saved, gradient)
            match.later(setattr, parameter, "grad", gradient)


def _set_groups(optimizer: Optimizer, grouping: Grouping, param_names: Any) -> None:
    groups = optimizer.param_groups
    kept = {id(parameter) for group in (*grouping.groups, grouping.idle) for parameter in group}
    for parameter in [p for p in optimizer.state if isinstance(p, Tensor) and id(p) not in kept]:
        del optimizer.state[parameter]
    del groups[len(grouping.groups) :]
    for number, parameters in enumerate(grouping.groups):
        labels = list(param_names[number]) if param_names else []
        if not labels and groups and "param_names" in groups[0]:
            labels = [f"{number}.{place}" for place in range(len(parameters))]
        group = {"params": parameters} | ({"param_names": labels} if labels else {})
        if number == len(groups):
            optimizer.add_param_group(group)
        elif len(parameters) != len(held := groups[number]["params"]) or any(
            map(operator.is_not, parameters, held)
        ):
            groups[number].update(group)


def _update_group(
    match: Match, optimizer: Optimizer, number: int, settings: dict[str, Any], gone: Iterable[str]
) -> None:
    for name in gone:
        optimizer.param_groups[number].pop(name, None)
    optimizer.param_groups[number].update({k: match.untwinned(v) for k, v in settings.items()})


def _set_state(match: Match, optimizer: Optimizer, parameter: Tensor, state: Any) -> None:
    optimizer.state[parameter] = match.settled(state)


def _hyperparameters(match: Match, keys: list[str]) -> dict[str, Any]:
    saved = match.saved
    found = {saved.value(key): key for key in keys if match.usable(key, saved.value_keys)}
    if len(found) > 1:
        one, other, *_ = found.values()
        match.problems.append(f"{one} and {other} differ in it, but are one group in the state")
    return next((values.decode(encoded, key) for encoded, key in found.items()), {})


def _tensor_settings(
    match: Match, prefix: str, group: dict[str, Any], plain: dict[str, Any]
) -> dict[str, Tensor]:
    """The hyperparameters that were saved as tensors, such as a compiled optimizer's rate."""
    found = {}
    for part in match.saved.children(prefix):
        key, name = prefix + part, walk.name_of(part)
        held: Any = group.get(name)
        if key in match.saved.tensors:
            found[name] = match.unshared(held) if match.fits(key, held) else match.new(key, held)
            match.fill(key, found[name])
    for name, item in group.items():
        if isinstance(item, Tensor) and plain and name not in found | plain:
            match.usable(prefix + walk.segment(name), ())
    return found


def _moments(
    match: Match,
    key: str,
    optimizer: Optimizer,
    name: str,
    parameter: Tensor,
    current: dict[Any, Any],
    settings: dict[str, Any],
) -> dict[Any, Any]:
    """A parameter's saved optimizer state. What the optimizer has not made yet is made here."""
    saved, prefix, state = match.saved, f"{key}/state/{name}/", {}
    for part in saved.children(prefix):
        key, field = prefix + part, walk.name_of(part)
        if key + "/" in saved.value_keys:
            state[field] = match.tree(key, current.get(field), parameter)
            continue
        moment: Any = current.get(field)
        if not match.fits(key, moment):
            kind = saved.tensors.get(key)
            saved_whole = name in saved.tensors and not saved.tensors[name].distributed
            on_device = field != "step" or settings.get("fused") or settings.get("capturable")
            device = parameter.device if on_device else torch.device("cpu")
            # A tensor that was whole beside a sharded parameter stays whole.
            whole = kind and tensors.is_distributed(parameter) and not kind.distributed
            if kind and (field == "step" or (whole and not (saved_whole and kind.shape))):
                moment = torch.empty(
                    kind.shape, dtype=values.dtype_named(kind.dtype), device=device
                )
            elif kind and _is_stock_moment(optimizer, field):
                # It always has its parameter's shape, so any other is left for `fill` to name.
                dtype = values.dtype_named(kind.dtype)
                moment = torch.empty_like(parameter, dtype=dtype, requires_grad=False)
            else:
                moment = match.moment(key, parameter, device)
        if moment is not ABSENT:
            state[field] = moment
            match.fill(key, moment)
    return state


def _is_stock_moment(optimizer: Optimizer, field: Any) -> bool:
    stock = type(optimizer).__module__.startswith("torch.optim.")
    return stock and field in ("exp_avg", "momentum_buffer")
