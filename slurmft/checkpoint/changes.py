"""What training has changed in the structure of the state, since the script built it.

A new process builds the state as it was at step 0, so a snapshot may differ from it in shapes,
entries and parameter groups. So may another model's. One rule tells them apart: a key may differ
if both runs began with the same thing there. A snapshot therefore has a note for each key that is
not as it began, under "/" + key. A change that no restore could repeat is refused when it is seen.
"""

from collections import Counter
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, Literal

import msgspec
from msgspec import Struct
from torch import Tensor, nn
from torch.optim import Optimizer

from slurmft.checkpoint import objects, tensors, values, walk
from slurmft.checkpoint.buckets import Buckets
from slurmft.checkpoint.capture import Capture
from slurmft.checkpoint.shard import Values, newer_format
from slurmft.errors import CorruptError, InputError

VERSION = 1
NOTES = "/"
"""The prefix of the keys of notes. No other key starts with it."""
FROZEN = "/frozen"
"""The key of the form that lists which of the parameters that have no key are frozen."""
EVALUATING = "/evaluating"
"""The key of the form that lists the submodules in eval mode within a module that is training."""
_training = attrgetter("training")


class Form(Struct, frozen=True, omit_defaults=True):
    """What is at a key, apart from its values."""

    kind: Literal["tensor", "flattened", "value", "generator", "container", "object", "groups"]
    type: str = ""  # A tensor's dtype, or an object's class.
    shape: tuple[int, ...] = ()
    parameter: bool = False
    requires_grad: bool = False
    on_gpu: bool = False
    shared: bool = False  # It has shared its memory with another key since the run began.
    same_as: str = ""  # An earlier entry that training has made the very same tensor.
    empty: bytes = b""  # A container of the same type, encoded.
    children: tuple[str, ...] = ()  # For "groups", the parameters that have state but no group.
    groups: tuple[tuple[str, ...], ...] = ()
    param_names: tuple[tuple[str, ...], ...] = ()
    settings: tuple[str, ...] = ()  # The names that any of the groups has.

    @property
    def gist(self) -> object:
        """As much of it as the keys of a snapshot tell."""
        if self.kind == "tensor":
            return self.type, self.shape
        return "value" if self.kind == "value" else "other"


class Note(Struct, frozen=True, omit_defaults=True):
    version: int
    start: Form | None = None
    now: Form | None = None
    converts: bool = False  # The object leaves it to torch to cast its optimizer's state back.

    @staticmethod
    def decode(encoded: bytes, key: str) -> "Note":
        try:
            fields = values.decode(encoded, key)
            if fields["version"] > VERSION:
                raise newer_format(f"the note on {key}", fields["version"], VERSION)
            return msgspec.convert(fields, Note)
        except (msgspec.ValidationError, TypeError, KeyError) as error:
            raise CorruptError(f"the note on {key} is malformed: {error}") from error


def groups_key(path: str) -> str:
    return path + "/param_groups"


class History:
    """Owns the forms that the state began with, the notes on its changes, and DDP's buckets."""

    def __init__(self, survey: Capture, keeps_modes: bool = True) -> None:
        self.keeps_modes = keeps_modes
        self._objects: list[int] = []
        self._parts: list[tuple[str, Any]] = []
        self._seen: object = None
        self._notes: Values = []
        # The parameters that have no key, since no module in the state has them, by their paths.
        self.unnamed: dict[str, Tensor] = {}
        held = [(path, p) for path, p in self.parts(survey) if isinstance(p, nn.Module)]
        found: list[tuple[str, Tensor]] = [
            (f"{path}.{n}", p) for path, module in held for n, p in module.named_parameters()
        ]
        for path, optimizer in self.optimizers(survey).items():
            found += [(f"{path}.{n}", p) for n, p in enumerate(objects.parameters_of(optimizer))]
        known = set(map(id, survey.owned().values()))
        for path, parameter in found:
            if id(parameter) not in known:
                known.add(id(parameter))
                self.unnamed[path] = parameter
        self._shared = {key for key in _sharing(survey) if not survey.is_member(key)}
        self._first_aliases = _aliases(survey)
        self._first_evaluating = {key: _evaluating(key, m) for key, m in survey.modules.items()}
        self.start = self.forms(survey)
        self._keys = set(self._names(survey).values())  # Of tied tensors, only the first.
        self._schedules = {key: objects.schedule(owner) for key, owner in survey.objects.items()}
        self.buckets = Buckets(self._names(survey))
        self._submodules = {key: set(walk.submodules(m)) for key, m in survey.modules.items()}

    def parts(self, found: walk.Walk) -> list[tuple[str, Any]]:
        """The optimizers and modules inside the state's objects."""
        if (ids := list(map(id, found.objects.values()))) != self._objects:
            self._objects = ids
            self._parts = [p for item in found.objects.items() for p in objects.parts(*item)]
        return self._parts

    def optimizers(self, found: walk.Walk) -> dict[str, Optimizer]:
        """Every optimizer in the state, and each in its objects that has groups of its own."""
        unique = {id(item[1]): item for item in reversed(found.optimizers)}
        for path, part in self.parts(found):
            if isinstance(part, Optimizer) and {"param_groups", "state"} <= vars(part).keys():
                unique.setdefault(id(part), (path, part))
        return dict(sorted(unique.values(), key=lambda item: item[0]))  # A wrapper comes first.

    def forms(self, found: walk.Walk) -> dict[str, Form]:
        forms = {key: _form(kind) for key, kind in found.kinds.items()}
        forms |= {key: _container_form(container) for key, container in found.containers.items()}
        owned, shared = found.owned(), self._still_shared(found)
        forms |= {key: _tensor_form(tensor, key in shared) for key, tensor in owned.items()}
        for key, first in _aliases(found).items() - self._first_aliases.items():
            forms[key] = msgspec.structs.replace(forms[key], same_as=first)
        forms[FROZEN] = Form("container", children=self._frozen())
        forms[EVALUATING] = Form("container", children=self._evaluating(found))
        names = self._names(found)
        for path, optimizer in self.optimizers(found).items():
            groups = optimizer.param_groups
            used = set(map(id, objects.parameters_of(optimizer)))
            states = (item for item in optimizer.state.items() if isinstance(item[0], Tensor))
            idle = [id(p) for p, state in states if id(p) not in used and state]
            forms[groups_key(path)] = Form(
                "groups",
                children=tuple(names[p] for p in idle if p in names),
                groups=tuple(tuple(names.get(id(p), "") for p in g["params"]) for g in groups),
                param_names=tuple(tuple(g.get("param_names", ())) for g in groups),
                settings=tuple(sorted({str(name) for group in groups for name in group})),
            )
        return forms

    def notes(self, capture: Capture, layout: object) -> Values:
        """They are worked out again only if the layout is another, or some structure in it is."""
        seen: tuple[Any, ...] = layout, list(capture.kinds.items()), capture.trainable
        seen += self._still_shared(capture), self.unwalked(capture)
        seen += _aliases(capture), list(map(_training, capture.descendants))
        if seen != self._seen:
            keys: dict[Note, list[str]] = {}
            for key, note in self._compare(capture):
                keys.setdefault(note, []).append(NOTES + key)
            self._notes = [
                (names, values.encode(msgspec.to_builtins(note, builtin_types=[bytes]), names[0]))
                for note, names in keys.items()
            ]
            self._seen = seen
        return self._notes

    def unwalked(self, found: walk.Walk) -> object:
        """What the notes depend on that a walk may not have read, since objects can hide it."""
        if not (found.objects or found.optimizers or self.unnamed):
            return None
        groups = [group for o in self.optimizers(found).values() for group in o.param_groups]
        members = [(list(map(id, group["params"])), list(group)) for group in groups]
        return members, list(map(objects.schedule, found.objects.values())), self._frozen()

    def _names(self, found: walk.Walk) -> dict[int, str]:
        return {id(t): key for key, t in reversed((found.owned() | self.unnamed).items())}

    def _frozen(self) -> tuple[str, ...]:
        return tuple(path for path, tensor in self.unnamed.items() if not tensor.requires_grad)

    def _evaluating(self, found: walk.Walk) -> tuple[str, ...]:
        """A module that is in eval mode as a whole is taken to be amid an evaluation."""
        first = self._first_evaluating
        return tuple(
            path
            for key, module in found.modules.items()
            for is_seen in [self.keeps_modes and module.training]
            for path in (_evaluating(key, module) if is_seen else first.get(key, ()))
        )

    def _still_shared(self, found: walk.Walk) -> set[str]:
        return self._shared and self._shared & _sharing(found)

    def _compare(self, capture: Capture) -> Iterator[tuple[str, Note]]:
        forms, owned = self.forms(capture), capture.owned()
        for key in forms | self.start:
            start, now = self.start.get(key), forms.get(key)
            if start != now:
                if reason := self._obstacle(capture, key, start, now):
                    raise InputError(f"cannot save {key or 'the state'}: {reason}")
                yield key, Note(VERSION, start, now)
        for key in capture.opaque:
            if key not in self.start:
                raise InputError(
                    f"cannot save {key}: a restore could not make a tensor of its class again. "
                    "Keep its inner tensors instead"
                )
        for key, tensor in zip(capture.keys, capture.tensors, strict=True):
            if tensor.is_cuda and key not in owned and not tensors.is_distributed(tensor):
                yield key, Note(VERSION, now=Form("tensor", on_gpu=True))
        saved = set(map(id, capture.tensors))
        for key, owner in capture.objects.items():
            if objects.schedule(owner) != self._schedules.get(key):
                raise InputError(
                    f"cannot save {key}: it follows other functions than when the run began, and "
                    "its state_dict does not hold them. Give it its whole schedule before you "
                    "enter the Worker or call restore()"
                )
            if any(_is_converted(part, saved) for _, part in objects.parts(key, owner)):
                yield key + "/", Note(VERSION, converts=True)

    def _obstacle(self, capture: Capture, key: str, start: Form | None, now: Form | None) -> str:
        """Why a new process could not repeat a change, if it could not."""
        module_key, _, part = key.rpartition("/")
        if (module := capture.modules.get(module_key)) is not None:
            return self._obstacle_in_module(capture, key, module, start, now)
        if now is None:
            return ""
        if now.kind == "object":
            was = f"a {start.type}" if start and start.kind == "object" else "not"
            return (
                f"it is a {now.type}, and was {was} there when the run began. A restore fills "
                "objects but cannot make them, so make it and put it in the state before you "
                "enter the Worker or call restore(), even if it is used only later"
            )
        if now.kind == "groups":
            names = {name for group in now.groups for name in group}
            late = names - self._keys
            if "" in names or any(map(capture.is_member, late)):
                return (
                    "it has gained a parameter that a restore could not find. Put the parameter's "
                    "module in the state from the start"
                )
        is_new = not start or start.kind not in ("container", "value")
        if now.kind == "container" and not now.empty and is_new:
            return f"a restore could not make a {type(capture.containers[key]).__name__} again"
        if start is None and now.kind != "groups":
            try:
                walk.name_of(part)
            except (ValueError, SyntaxError):
                return "it was added under a name that is not text, a number or a tuple of those"
        return ""

    def _obstacle_in_module(
        self, capture: Capture, key: str, module: nn.Module, start: Form | None, now: Form | None
    ) -> str:
        if start and now:
            same = (start.kind, start.gist) == (now.kind, now.gist)
            if same or type(capture.owned()[key]) in tensors.ORDINARY:
                return ""
            return "a module's sharded or quantized tensor cannot change its shape or dtype"
        module_key, _, part = key.rpartition("/")
        path, form = walk.name_of(part).rpartition(".")[0], start or now
        built = self._submodules.get(module_key, ())
        is_buffer = form and not form.parameter and path in built
        parts = walk.submodules(module)
        above = (part for name, part in parts.items() if f"{path}.".startswith(name and name + "."))
        if (is_buffer and path in parts) or any(map(walk.loads_its_own_way, above)):
            return ""
        return (
            f"it was {'removed from' if start else 'added to'} the module in training, which the "
            "module's load_state_dict cannot repeat. Build the whole module before you enter the "
            "Worker or call restore(), and freeze what is not used yet"
        )


def _form(kind: Any) -> Form:
    return Form(kind) if isinstance(kind, str) else Form("object", kind.__name__)  # type: ignore[arg-type]


def _container_form(container: Any) -> Form:
    empty = walk.like(container, [])
    same = type(empty) is type(container)
    return Form(
        "container",
        empty=values.encode(empty, "") if same else b"",
        children=tuple(walk.segment(name) for name, _ in walk.children(container)),
    )


def _evaluating(key: str, module: nn.Module) -> list[str]:
    parts = walk.submodules(module) if module.training else {}
    return [f"{key}/{path}" for path, part in parts.items() if not part.training]


def _aliases(found: walk.Walk) -> dict[str, str]:
    """For each entry of a container that is the same tensor as an earlier one, that one's key."""
    first: dict[int, str] = {}
    named = ((key, first.setdefault(id(tensor), key)) for key, tensor in found.entries())
    return {key: earlier for key, earlier in named if earlier != key}


def _sharing(found: walk.Walk) -> set[str]:
    addresses = {key: tensors.address(tensor) for key, tensor in found.owned().items()}
    counts = Counter(addresses.values())
    return {key for key, address in addresses.items() if address and counts[address] > 1}


def _tensor_form(tensor: Tensor, shared: bool) -> Form:
    return Form(
        "flattened" if tensors.inner(tensor) else "tensor",
        values.dtype_name(tensor.dtype),
        () if nn.parameter.is_lazy(tensor) else tuple(tensor.shape),
        parameter=isinstance(tensor, nn.Parameter),
        requires_grad=tensor.requires_grad and tensor.is_leaf,
        on_gpu=tensor.is_cuda,
        shared=shared,
    )


def _is_converted(part: Any, saved: set[int]) -> bool:
    """Whether it is an optimizer whose moments are saved as copies, which torch's cast suits."""
    if not isinstance(part, Optimizer):
        return False
    moments = [
        (parameter, moment)
        for parameter, state in vars(part).get("state", {}).items()
        if isinstance(parameter, Tensor) and isinstance(state, dict)
        for field, moment in state.items()
        if field != "step"
    ]
    return any(id(moment) not in saved for _, moment in moments) and all(
        isinstance(moment, Tensor) and moment.dtype == parameter.dtype
        for parameter, moment in moments
    )
