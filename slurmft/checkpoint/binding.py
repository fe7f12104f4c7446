"""The walk that restoring makes: it matches the state with what was saved, and changes nothing.

Where training has changed the structure of the state (see `changes`), the walk goes over drafts
of the containers, with new entries in them. The drafts are written back once all is filled.
"""

import operator
from collections import deque
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from slurmft.checkpoint import loaders, objects, optimizers, rng, values, walk
from slurmft.checkpoint.capture import Capture
from slurmft.checkpoint.changes import EVALUATING, FROZEN, Form, History, groups_key
from slurmft.checkpoint.matching import ABSENT, Match, Saved
from slurmft.checkpoint.optimizers import Grouping
from slurmft.errors import MismatchError
from slurmft.torch_private import required


class Binding(walk.Walk):
    """Owns the `Match` of a whole state. With no `history`, its structure must be the saved one."""

    def __init__(
        self, state: Mapping[Any, Any], saved: Saved, warm_start: bool, history: History | None
    ) -> None:
        super().__init__()
        survey = Capture(state, survey=True)
        self.history = history = None if warm_start else history
        known = history or History(survey)
        members = [t for k, t in survey.owned().items() if survey.is_member(k)]
        inside = [part for _, part in known.parts(survey) if isinstance(part, nn.Module)]
        self.match = Match(saved, warm_start, members, [p for m in inside for p in m.parameters()])
        self.unsaved: list[str] = []  # Plain values that were not saved, and so stay as they are.
        self.unused: list[str] = []  # Saved objects with no tensors, which the state lacks.
        self._saved = saved
        # Numbers turn into tensors and lists grow in any loop, so these need no note.
        self._lenient = history is not None and saved.boxes is not None
        self._made: set[str] = set()  # The prefixes of containers that are made from what is saved.
        self._resized: dict[int, Tensor] = {}
        self._named: dict[str, Tensor] = {}
        self._to_freeze: list[Tensor] = []
        self.walk(state)
        self._freeze_unnamed()
        self._set_modes()
        groupings = self._regroup(known, survey)
        for key, owner in self.objects.items():
            self._object_state(key, owner, groupings)
        names = {id(tensor): key for key, tensor in reversed(self._named.items())}
        for key, optimizer in self.optimizers:
            grouping = groupings.get(id(optimizer)) or Grouping.of(optimizer)
            wrapped = key in self.wrapped
            optimizers.bind(self.match, key, optimizer, grouping, names, self._resized, wrapped)
        for key, optimizer in self.outer_optimizers():
            grouping = groupings.get(id(optimizer)) or Grouping.of(optimizer)
            optimizers.bind_loose_parameters(self.match, key, grouping)
            optimizers.bind_gradients(self.match, key, grouping)
        for parameter in self._to_freeze:  # This is last, as DCP drops a frozen one's moments.
            self.match.later(parameter.requires_grad_, False)

    def value(self, key: str, container: Any, name: Any) -> None:
        if self.match.warm_start:
            return
        if key not in self._saved.value_keys:
            self.unsaved.append(key)
        elif (value := self.match.value(key)) is not ABSENT:
            self.match.later(_assign, container, name, value)

    def generator(self, key: str, generator: Any) -> None:
        self.match.generator(key, generator)

    def tree(self, key: str, container: dict[Any, Any], name: Any) -> None:
        tree = self.match.tree(key, container[name])
        self.match.later(lambda: operator.setitem(container, name, self.match.settled(tree)))

    def container(self, prefix: str, container: Any) -> None:
        self._draft(prefix, container, None, None)

    def module(
        self,
        key: str,
        module: nn.Module,
        parameters: dict[str, Tensor],
        buffers: dict[str, Tensor],
        contents: dict[str, Any] | None,
    ) -> None:
        match, edits = self.match, {}
        live = {f"{key}/{walk.segment(n)}": (n, t) for n, t in (parameters | buffers).items()}
        for member, (name, tensor) in live.items():
            self._named[member] = tensor
            self._freeze(member, tensor)
            if match.fits(member, tensor) or not self._may_differ(member):
                match.fill(member, tensor)
            else:
                edits[name] = self._resize(member, tensor) if match.has_tensor(member) else None
        for part in self._saved.children(key + "/"):
            member = f"{key}/{part}"
            if member not in live and match.has_tensor(member) and self._may_differ(member):
                edits[walk.name_of(part)] = self._resize(member, None)
        if edits:
            names = {n for n in edits if not self._is_parameter(f"{key}/{walk.segment(n)}")}
            match.later(_edit_module, module, edits, names)
        if edits or contents is not None or any(map(_reacts_to_loading, module.modules())):
            match.later(_reload, key, module, contents, edits)

    def _object(self, key: str, owner: Any) -> None:
        """Training may change how an optimizer is saved, as when it counts steps in its `state`."""
        count = len(self.optimizers)
        super()._object(key, owner)
        if not isinstance(owner, Optimizer) or key in self.wrapped or self.match.warm_start:
            return
        if type(owner).load_state_dict is not Optimizer.load_state_dict:
            return
        whole = key + "/" in self._saved.value_keys
        if whole and key not in self.objects:
            self.objects[key] = self.optimizers.pop(count)[1]
        elif not whole and key in self.objects and self._saved.under(groups_key(key) + "/"):
            self.optimizers.insert(count, (key, self.objects.pop(key)))

    def _may_differ(self, key: str) -> bool:
        """Whether both runs began with the same thing at a key."""
        if self.history is None:
            return False
        start, note = self.history.start.get(key), self._saved.note(key)
        theirs = (note.start and note.start.gist) if note else self._saved.gist(key)
        return (start and start.gist) == theirs

    def _form(self, key: str) -> Form | None:
        """What was saved at a key, if a note tells or it is as this run began."""
        if self.history is None or not self._may_differ(key):
            return None
        note = self._saved.note(key)
        return note.now if note else self.history.start.get(key)

    def _is_parameter(self, key: str) -> bool:
        note = self._saved.note(key)
        form = self._form(key) or (note and note.start)
        return form.parameter if form else isinstance(self._named.get(key), nn.Parameter)

    def _freeze(self, key: str, tensor: Tensor) -> None:
        """Has a parameter frozen or thawed as it was, if training has done either."""
        start = self.history and self.history.start.get(key)
        changed = start and start.requires_grad != tensor.requires_grad
        form = self._form(key) if changed or self._saved.note(key) else None
        if form and isinstance(tensor, nn.Parameter):
            self._set_trainable(tensor, form.requires_grad)

    def _freeze_unnamed(self) -> None:
        """Does the same for the parameters inside objects."""
        if self.history is None:
            return
        frozen = self._listed(FROZEN)
        for path, parameter in self.history.unnamed.items():
            if parameter.requires_grad == (path in frozen):
                self._set_trainable(parameter, path not in frozen)

    def _set_modes(self) -> None:
        """Has the parts of a training module put in the modes that they had."""
        if self.history is None or not self.history.keeps_modes:
            return
        evaluating = self._listed(EVALUATING)
        for key, module in self.modules.items():
            for path, part in walk.submodules(module).items() if module.training else ():
                if part.training == (f"{key}/{path}" in evaluating):
                    self.match.later(setattr, part, "training", not part.training)

    def _listed(self, key: str) -> set[str]:
        """What a form lists as this run began, with the changes that the saved run made to it."""
        assert self.history
        listed = set(self.history.start[key].children)
        if (note := self._saved.note(key)) and note.start and note.now:
            return listed - set(note.start.children) | set(note.now.children)
        return listed

    def _set_trainable(self, parameter: Tensor, trainable: bool) -> None:
        if trainable:
            self.match.later(parameter.requires_grad_)
        else:
            self._to_freeze.append(parameter)

    def _resize(self, key: str, live: Tensor | None) -> Any:
        """Has a new tensor filled, for a key whose tensor does not fit or is not there."""
        if (tensor := self.match.new(key, live)) is not ABSENT:
            self.match.fill(key, tensor)
            if live is not None:
                self._resized[id(live)] = tensor
        return tensor

    def _draft(self, prefix: str, container: Any, parent: Any, place: Any) -> None:
        """Binds a container's entries. `parent[place]` is the container, unless it is the state."""
        live = {walk.segment(name): (name, item) for name, item in walk.children(container)}
        free = prefix in self._made or (
            self._lenient and _is_buffer(container) and bool(self._saved.under(prefix))
        )
        parts = list(live)
        if not self.match.warm_start:
            note = self._saved.note(prefix[:-1])
            form = self._form(prefix[:-1]) if prefix else note and note.now
            order = {part: number for number, part in enumerate(form.children)} if form else {}
            parts += [part for part in self._saved.children(prefix) if part not in live]
            parts.sort(key=lambda part: order.get(part, len(order)))
        draft: dict[Any, Any] = {}
        for part in parts:
            try:
                name, item = live.get(part) or (walk.name_of(part), ABSENT)
            except (ValueError, SyntaxError):
                continue
            if item is not ABSENT or isinstance(container, MutableMapping | list | tuple | deque):
                draft[name] = item
                self._entry(prefix + part, draft, name, free)
            if draft.get(name) is ABSENT:
                del draft[name]
        self.match.later(_refill, self.match, container, draft, parent, place)

    def _entry(self, key: str, draft: dict[Any, Any], name: Any, free: bool) -> None:
        """Binds `draft[name]`, which is ABSENT if the state lacks it, or is to lose it."""
        match, item, saved = self.match, draft[name], self._saved.gist(key)
        permitted, form = self._may_differ(key), self._form(key)
        ordinary = self._lenient and item is not ABSENT and _is_data(item)
        if match.warm_start:
            pass
        elif saved is None:
            if (permitted and form is None) or (free and not permitted):
                draft[name] = ABSENT
                return
        elif saved == "value":
            if item is ABSENT and key in self._saved.differing and not permitted:
                return
            if item is ABSENT or permitted or ordinary:
                draft[name] = None if item is ABSENT else item
                self.value(key, draft, name)
                return
        elif form and form.same_as in self._named and match.has_tensor(key):
            match.fill(key, match.targets.get(form.same_as, self._named[form.same_as]))
            draft[name] = self._named[key] = self._named[form.same_as]
            return
        elif match.has_tensor(key):
            start = self.history and self.history.start.get(key)
            if start and start.shared and form and not form.shared:
                draft[name] = item = ABSENT  # Its memory is still another key's.
            if isinstance(item, Tensor) and (match.fits(key, item) or not permitted):
                pass
            elif permitted or ordinary or (free and item is ABSENT):
                self._new_tensor(key, draft, name, form)
                return
        elif form and form.kind == "object" and not walk.is_stateful(item):
            match.problems.append(f"{key} is a {form.type} in it, and has left the state since")
            return
        elif key + "/" in self._saved.value_keys and not self._saved.children(key + "/"):
            if form and form.kind == "generator" and not isinstance(item, rng.GENERATORS):
                draft[name] = match.generator(key + "/")
                return
        elif not walk.is_stateful(item) and (
            permitted or (ordinary and not isinstance(item, Tensor)) or (free and item is ABSENT)
        ):
            item = draft[name] = self._container_for(key, item, form)
            self._draft(key + "/", item, draft, name)
            return
        if isinstance(item, Tensor):
            self._named[key] = item
            self._freeze(key, item)
            draft[name] = match.unshared(item) if match.fits(key, item) else item
            match.fill(key, draft[name])
        elif walk.is_container(item) and not (walk.is_stateful(item) or walk.is_plain(item)):
            self._draft(key + "/", item, draft, name)
        elif item is not ABSENT:
            self.item(key, draft, name, item)
        elif self._lenient:
            self.unused.append(key)

    def _new_tensor(self, key: str, draft: dict[Any, Any], name: Any, form: Form | None) -> None:
        live = draft[name] if isinstance(draft[name], Tensor) else None
        if (tensor := self._resize(key, live)) is ABSENT:
            return
        if isinstance(live, nn.Parameter) and type(tensor) is Tensor:
            self.match.later(setattr, live, "data", tensor)  # An optimizer may know it.
            tensor = live
        elif live is not None and _can_take(live, tensor) and self.match.unshared(live) is live:
            self.match.later(setattr, live, "data", tensor)  # The script may know it.
            tensor = live
        elif form and form.parameter:
            tensor = nn.Parameter(tensor, form.requires_grad)
        elif form and form.requires_grad:
            self.match.later(tensor.requires_grad_)
        self._named[key] = draft[name] = tensor

    def _container_for(self, key: str, item: Any, form: Form | None) -> Any:
        """The container to take what is saved under a key: the state's own, or a new one."""
        if form and form.empty:
            empty = values.decode(form.empty, key)
        elif walk.is_container(item):
            empty = item
        else:
            empty = [] if self._saved.children(key + "/")[:1] == ["[0]"] else {}
        same = all(
            getattr(item, name, None) == getattr(empty, name, None)
            for name in ("maxlen", "_fields")
        )
        if not (same and (type(item) is type(empty) or hasattr(empty, "_fields"))):
            item = empty
        if walk.is_plain(item):
            self._made.add(key + "/")
        return item

    def _regroup(self, known: History, survey: Capture) -> dict[int, Grouping]:
        """Each optimizer's parameters after the restore, by its id."""
        if self.history is None:
            return {}
        forms, parameters = known.forms(survey), self._named | known.unnamed
        found: dict[int, Grouping] = {}
        plain = {key for key, _ in self.optimizers} - self.wrapped
        for path, optimizer in known.optimizers(self).items():
            if (live := forms.get(key := groups_key(path))) is None:
                continue
            start = known.start.get(key)
            outer = dict(self.optimizers).get(path.rpartition("/")[0])
            resized = self._saved.own_values is None
            if resized and outer and hasattr(outer, "consolidate_state_dict"):
                # ZeRO deals its groups out by world size, and hands its local optimizer new ones.
                groups = (found.get(id(outer)) or Grouping.of(outer)).groups
                grouping = Grouping.of(optimizer)
                added = required.zero_share(outer, groups)[len(grouping.groups) :]
                grouping.groups.extend(added)
            elif path in plain and self._lenient and start == live and not self._saved.note(key):
                grouping = optimizers.adopt(self.match, path, optimizer, self._named)
            else:
                grouping = optimizers.regroup(self.match, path, optimizer, start, live, parameters)
            found[id(optimizer)] = grouping
        return found

    def _object_state(self, key: str, owner: Any, groupings: dict[int, Grouping]) -> None:
        inside = [part for _, part in objects.parts(key, owner) if isinstance(part, Optimizer)]
        fresh = [part for part in inside if vars(part).get("state") == {}]
        # DCP's helpers may step a fresh optimizer here, which makes the tensors to fill.
        current = loaders.state_dict(owner)
        for optimizer in fresh:
            if optimizer.state:
                self.match.later(_start_again_if_grown, optimizer)
        if self.match.warm_start and walk.is_plain(current):
            return
        numbered = [
            [parameter for group in grouping.groups for parameter in group]
            for part in inside
            if "param_groups" in vars(part)
            for grouping in [groupings.get(id(part)) or Grouping.of(part)]
        ]
        tree = self.match.tree(key, current, numbered=numbered)
        resized = self._saved.own_values is None and not self.match.warm_start
        if resized and loaders.is_loader(owner) and tree and "format" not in tree:
            # The first format was the loader's own state, which does not tell its world size.
            self.match.problems.append(f"{key} is a loader, which needs the same number of ranks")
        unsaved = {
            leaf_key
            for leaf_key, leaf in walk.leaves(key, current)
            if isinstance(leaf, Tensor) and self._saved.gist(leaf_key) is None
        }
        note = self._saved.note(key + "/")
        self.match.later(_load, self.match, key, owner, tree, unsaved, not (note and note.converts))


def _is_data(item: Any) -> bool:
    if isinstance(item, Tensor):
        return not (item.requires_grad and item.is_leaf)
    return walk.is_plain(item) or (not isinstance(item, Mapping) and _is_buffer([item]))


def _is_buffer(container: Any) -> bool:
    """Whether it is a list of mere data, with no parameter or object in it."""
    return isinstance(container, list | deque) and not any(
        (leaf.requires_grad and leaf.is_leaf)
        if isinstance(leaf, Tensor)
        else walk.is_stateful(leaf)
        for _, leaf in walk.leaves("", container)
    )


def _can_take(live: Tensor, tensor: Tensor) -> bool:
    """Whether `live.data = tensor` is allowed."""
    ordinary = type(live) is type(tensor) is Tensor and live.device == tensor.device
    return ordinary and not (live.requires_grad or live.is_inference())


def _start_again_if_grown(optimizer: Optimizer) -> None:
    """DCP's flat form loads only the moments that exist, and makes them only if there are none."""
    if any(p.requires_grad and p not in optimizer.state for p in objects.parameters_of(optimizer)):
        optimizer.state.clear()


def _load(
    match: Match, key: str, owner: Any, tree: Any, unsaved: set[str], keep_dtypes: bool
) -> None:
    """`unsaved` are the keys of tensors that the object has, and must lose by loading."""
    objects.load_state_dict(key, owner, match.settled(tree), keep_dtypes)
    after = walk.leaves(key, objects.state_dict(owner)) if unsaved else ()
    if kept := sorted(k for k, leaf in after if k in unsaved and isinstance(leaf, Tensor)):
        raise MismatchError(f"{key} did not accept its saved state: {kept[0]} is missing from it")


def _reacts_to_loading(module: nn.Module) -> bool:
    """Whether filling its tensors might not be all that `load_state_dict` does."""
    return any(required.module_load_hooks(module)) or walk.loads_its_own_way(module)


class _SkipSelfCopies(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_ and len(args) > 1 and args[0] is args[1]:
            return args[0]
        return func(*args, **kwargs or {})


def _reload(
    key: str, module: nn.Module, contents: dict[str, Any] | None, edits: dict[str, Tensor | None]
) -> None:
    """Gives a filled module its state, for its hooks. Self-copies are skipped: DTensor is slow."""
    if contents is None:
        contents = module.state_dict(keep_vars=True)
    names = {walk.bare_name(name): name for name in contents} if edits else {}
    for name, tensor in edits.items():
        if tensor is None:
            contents.pop(names.get(name, name), None)
        else:
            contents[names.get(name, name)] = tensor
    with _SkipSelfCopies():
        objects.load_state_dict(key, module, contents)


def _edit_module(module: nn.Module, edits: dict[str, Tensor | None], buffers: set[str]) -> None:
    """Resizes tensors, and adds and removes buffers. The rest is left to the module's own code."""
    owners = walk.submodules(module)
    for name, tensor in edits.items():
        path, _, leaf = name.rpartition(".")
        if (owner := owners.get(path)) is None:
            continue
        held = getattr(owner, leaf, None)
        if isinstance(held, nn.Parameter) and tensor is not None:
            held.data, held.grad = tensor, None
        elif name in buffers and leaf in required.module_tensors(owner)[1]:
            setattr(owner, leaf, tensor)
        elif name in buffers and held is None:
            vars(owner).pop(leaf, None)
            owner.register_buffer(leaf, tensor)


def _refill(match: Match, container: Any, draft: dict[Any, Any], parent: Any, place: Any) -> None:
    """Writes a draft back in place, since the script may have other references to the container."""
    items = [(name, match.untwinned(item)) for name, item in draft.items()]
    old = list(walk.children(container))
    same_names = [name for name, _ in old] == list(draft)
    if same_names and all(one[1] is other[1] for one, other in zip(old, items, strict=True)):
        return
    if isinstance(container, tuple):
        parent[place] = walk.like(container, items)
    elif not isinstance(container, Mapping):
        container.clear()
        container.extend(item for _, item in items)
    else:
        mutable: Any = container
        for name, _ in () if same_names else old:
            del mutable[name]
        for name, item in items:
            mutable[name] = item


def _assign(container: Any, name: Any, value: Any) -> None:
    """Assigns in place where it can, since the script may have other references to the value."""
    old = container[name]
    if hasattr(old, "_fields") and old._fields == getattr(value, "_fields", None):
        container[name] = old._make(value)
    elif type(old) is not type(value):
        container[name] = value
    elif isinstance(old, dict):
        for key in value.keys() & old.keys():
            _assign(old, key, value[key])
            value[key] = old[key]
        old.clear()
        for key, item in value.items():
            old[key] = item
    elif isinstance(old, list) or (isinstance(old, deque) and old.maxlen == value.maxlen):
        old.clear()
        old.extend(value)
    elif isinstance(old, set):
        old.clear()
        old.update(value)
    elif (
        isinstance(old, np.ndarray)
        and old.flags.writeable
        and (old.shape, old.dtype) == (value.shape, value.dtype)
    ):
        old[...] = value
    else:
        container[name] = value
