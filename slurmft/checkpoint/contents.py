"""Finds what a snapshot has to hold, without a walk if the state is built as it was last time.

A walk takes milliseconds in a deep model. So all that it has read is recorded, down to each
tensor's address and shape, and one native pass checks that. Plain values, generators and objects
are never taken from the record: they are asked and encoded for every snapshot.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from torch import Tensor, nn
from torch.optim import Optimizer

from slurmft.checkpoint import facts, gradients, objects, values, walk
from slurmft.checkpoint._copy import Plan, Witness, entries, has_cuda
from slurmft.checkpoint.capture import Capture
from slurmft.checkpoint.changes import History
from slurmft.checkpoint.layout import Layout, Sources, kinds_of
from slurmft.errors import InputError
from slurmft.torch_private import required

_MODULE_TABLES = (
    required.MODULE_PARAMETERS,
    required.MODULE_HOOKS_BEFORE_SAVE,
    required.MODULE_HOOKS_AFTER_SAVE,
)
_MODULE_FIELDS = (required.MODULE_BUFFERS, required.MODULE_UNSAVED, "training", "state_dict")
_encode = msgspec.msgpack.Encoder().encode


class Contents(NamedTuple):
    layout: Layout
    plans: list[Plan]
    values: bytes
    sources: list[Any]  # This keeps all that the plans read alive: some was made for this save.
    read_later: Sequence[Tensor]  # what a lazy copy reads after the call, or on a GPU any copy
    watched: Sequence[Tensor]  # what must not change during a lazy copy
    watched_keys: list[str]


class Finder:
    """Owns the layout of one state, and the record of its last walk."""

    def __init__(self) -> None:
        self.layout: Layout | None = None
        self._recording = facts.Recording[_Record]()

    def forget_walk(self) -> None:
        self._recording = facts.Recording()

    def find(self, state: Mapping[Any, Any], history: History, with_gradients: bool) -> Contents:
        trees: dict[str, Any] = {}  # Each object is asked only once, since that may have effects.
        last = self._recording.last
        if last and (contents := last.repeat(state, history, trees, with_gradients)):
            self._recording.on_hit()
            return contents
        capture = Capture(state, trees=trees)
        if with_gradients:
            capture.add_pending_gradients()
        sources, layout, encoded = self.lay_out(capture, history)
        plans, dense = layout.plans(sources)
        members = layout.lazy_members
        keys, watched = [capture.keys[i] for i in members], [capture.tensors[i] for i in members]
        if sources.locals is not capture.tensors:  # A DTensor and its local one have two versions.
            keys, watched = keys * 2, watched + [sources.locals[i] for i in members]
        read_later = dense if layout.on_gpu else [dense[i] for i in members]
        found = Contents(layout, plans, encoded, dense, read_later, watched, keys)
        self._recording.on_miss(lambda: _Record(state, history, capture, found))
        return found

    def lay_out(self, capture: Capture, history: History) -> tuple[Sources, Layout, bytes]:
        """With the layout come the plain values and the notes, encoded."""
        self._recording.last = None
        sources = Sources(capture)
        if self.layout is None or not self.layout.holds(sources):
            layout = Layout(sources)
            if layout.on_gpu and not has_cuda:
                raise InputError(
                    "the state has GPU tensors, but slurmft was built without CUDA: "
                    "reinstall it with nvcc on the PATH"
                )
            self.layout = layout
        return sources, self.layout, _encode(capture.values + history.notes(capture, self.layout))


class _Record:
    """Owns the facts that one walk's result follows from. It holds no tensor and no container.

    They are checked in the walk's order: containers and modules first, and optimizers and tensors
    only after the objects' `state_dict`, which may change those.
    """

    def __init__(
        self, state: Mapping[Any, Any], history: History, first: Capture, contents: Contents
    ) -> None:
        self._layout = layout = contents.layout
        self._plans = contents.plans
        if first.asked_a_module or first.wrapped or layout.strided:
            raise KeyError("this state takes code to save")
        # An object may have changed the state after the first walk had passed. This one asks none.
        capture = Capture(state, trees=first.trees)
        if _outcome(capture) != _outcome(first):
            raise KeyError("the state has changed during the walk")
        self._notes = [msgspec.Raw(_encode(note)) for note in history.notes(capture, layout)]

        self._witness = witness = Witness()
        witness.start([state])
        self._entries: list[tuple[str, int, Any]] = []
        for key, container in capture.containers.items():
            self._record_container(capture, key and key + "/", container)
        for _, optimizer in capture.optimizers:
            self._record_methods(optimizer)
        containers = list(capture.containers.values())
        rest = self._walk_entries(dict(zip(witness.numbers(containers), containers, strict=True)))
        self._kinds = rest.kinds
        rest.ask_objects(capture.trees)
        self._keys, self._unwalked = rest.keys, history.unwalked(rest)

        witness.start(reached := _roots(rest))
        for _, optimizer in capture.optimizers:
            reached += facts.of_optimizer(witness, optimizer)
        held = facts.of_tensors(witness, capture.tensors + reached)
        if not all(walk.is_plain(own[name]) for _, own, name in capture.fields):
            raise KeyError("an optimizer's state has tensors in containers")
        self._fields = [(key, witness.numbers([own])[0], name) for key, own, name in capture.fields]
        self._groups = [
            (msgspec.Raw(_encode(keys)), witness.numbers([group])[0])
            for keys, group in capture.groups
        ]
        self._optimizers = facts.pick(witness, [optimizer for _, optimizer in capture.optimizers])
        self._odd = facts.pick(witness, odd := [held[i] for i in layout.odd])
        self._odd_kinds = kinds_of(odd)
        self._read_later = facts.pick(witness, list(contents.read_later))
        self._watched = facts.pick(witness, list(contents.watched))
        self._watched_keys = contents.watched_keys
        witness.close()

    def repeat(
        self,
        state: Mapping[Any, Any],
        history: History,
        trees: dict[str, Any],
        with_gradients: bool,
    ) -> Contents | None:
        """What a walk would give, or None if it must be made. Objects' states go in `trees`."""
        found: list[Any] = []
        if not self._witness.holds(0, [state], found):
            return None
        rest = self._walk_entries(found)
        if rest.kinds != self._kinds or rest.optimizers or rest.wrapped:
            return None
        rest.ask_objects(trees)
        if not self._witness.holds(1, _roots(rest), found):
            return None
        groups = []
        for keys, number in self._groups:
            try:
                groups.append((keys, values.encode(walk.hyperparameters(found[number]), "")))
            except InputError:  # The walk says why, or saves the optimizer in another way.
                return None
        for key, number, name in self._fields:
            rest.tree(key, found[number], name)
        if rest.keys != self._keys or kinds_of(self._odd(found)) != self._odd_kinds:
            return None
        if history.unwalked(rest) != self._unwalked:
            return None
        if with_gradients and any(map(gradients.pending, self._all_optimizers(rest, found))):
            return None
        return Contents(
            self._layout,
            self._plans,
            _encode([*rest.values, *groups, *self._notes]),
            found,
            self._read_later(found),
            self._watched(found),
            self._watched_keys,
        )

    def _walk_entries(self, found: Any) -> Capture:
        """A walk through just those entries that are read for every snapshot."""
        rest = Capture(None)
        for key, number, name in self._entries:
            rest.item(key, found[number], name, found[number][name])
        return rest

    def _all_optimizers(self, rest: Capture, found: list[Any]) -> list[Optimizer]:
        return [*self._optimizers(found), *(owner for _, owner in rest.outer_optimizers())]

    def _record_container(self, capture: Capture, prefix: str, container: Any) -> None:
        witness, recorded = self._witness, dict(capture.optimizers)
        loose, modules = set(), []
        for name, item in walk.children(container):
            key = prefix + walk.segment(name)
            if key in capture.modules:
                modules.append(item)
            elif key in capture.kinds and key not in capture.containers and key not in recorded:
                loose.add(name)
                self._entries.append((key, witness.numbers([container])[0], name))
        facts.of_containers(witness, [container], loose)
        for module in modules:
            self._record_module(module)

    def _record_module(self, root: nn.Module) -> None:
        """FSDP2's hooks need not be called: parameters that are gathered are other tensors."""
        witness = self._witness
        modules = facts.of_modules(witness, root, _MODULE_TABLES, _MODULE_FIELDS)
        facts.of_freezing(witness, entries(modules, required.MODULE_PARAMETERS)[0])
        for module in modules:
            buffers = required.module_tensors(module)[1]
            unsaved = required.module_unsaved_buffers(module)
            facts.of_containers(witness, [buffers], unsaved)
            if buffers:
                facts.of_containers(witness, [unsaved])

    def _record_methods(self, optimizer: Optimizer) -> None:
        """Records what lets a walk read an optimizer's dicts, and not call its `state_dict`."""
        own, hooks = vars(optimizer), list(required.optimizer_hooks(optimizer))
        if any(isinstance(item, Optimizer) for item in own.values()):
            raise KeyError("the optimizer holds another")
        loose = {name for name, item in own.items() if all(item is not table for table in hooks)}
        self._witness.attributes([optimizer], "__dict__")
        facts.of_containers(self._witness, [own], loose)
        facts.of_containers(self._witness, hooks)


def _roots(rest: Capture) -> list[Any]:
    """The tensors that only objects' own methods lead to."""
    held = (objects.parameters_of(optimizer) for _, optimizer in rest.outer_optimizers())
    return [*rest.tensors, *(parameter for parameters in held for parameter in parameters)]


def _outcome(capture: Capture) -> object:
    found = map(id, (*capture.tensors, *capture.descendants, *capture.containers.values()))
    return capture.keys, capture.kinds, capture.trainable, list(found)
