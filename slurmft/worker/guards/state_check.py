"""Finds a flipped bit in parameters and moments that have no replica to be compared with.

Only an optimizer's step may change them, so they are summed after each step and again before the
next. Scripts do change them in between, to clip, swap or renormalise. Torch counts most such
changes, but not those made through `data`. What is left is an alarm only if it looks like nothing
that a script does: one of a tensor's sums has moved by a power of two, all else is as it was, and
the tensor has never been clamped.
"""

import logging
import math
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, chain, groupby
from operator import add, methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from slurmft.checkpoint import facts
from slurmft.checkpoint._copy import Engine, Witness, fingerprint, lane_sums, unwrap
from slurmft.checkpoint.tensors import ORDINARY
from slurmft.checkpoint.walk import all_tensors
from slurmft.torch_private import required
from slurmft.worker.blocks import models_in, values_in
from slurmft.worker.guards.clamps import clamps
from slurmft.worker.guards.readback import start_copy
from slurmft.worker.guards.replicas import is_plain
from slurmft.worker.guards.switch import Switch

LANES = 64  # sums for each tensor, so that a change to a whole row moves many
# Views are kept, to save time, only up to this size: they would keep offloaded memory in use.
KEPT_BYTES = 1 << 30
# On a GPU, tensors of one size are stacked and summed at once if a copy costs less than a launch.
SMALL_BYTES, STACKED = 4 << 20, 32
_values = methodcaller("values")
log = logging.getLogger(__name__)


class Flip(NamedTuple):
    what: str
    clean_step: int


class _Layout(NamedTuple):
    """The tensors that are summed, as places in the list of all that an optimizer holds."""

    identity: object  # It differs if any of them has moved.
    places: list[int]
    ends: list[int]  # of each one's sums
    views: list[Tensor] | None


class _Sums(NamedTuple):
    step: int  # in which they were taken
    layout: _Layout
    versions: list[int]
    values: Tensor


class _Watch:
    """Owns what is known of one optimizer's tensors."""

    def __init__(self) -> None:
        self.layout: _Layout | None = None
        self.last: _Sums | None = None  # since its last step
        self.recording = facts.Recording[tuple[Witness, facts.Pick, facts.Pick]]()
        self.rewritten: set[int] = set()  # the places of tensors that the script changes unseen


class StateCheck:
    """Owns the hooks around every optimizer's step, and the comparisons that await a verdict."""

    def __init__(
        self, state: Mapping[str, Any], replicated: set[int], engine: Engine | None = None
    ) -> None:
        """`replicated` has the ids of the parameters that are compared between ranks instead."""
        self._state, self._replicated, self._engine = state, replicated, engine
        self._watches = weakref.WeakKeyDictionary[Optimizer, _Watch]()
        self._pending: list[Callable[[], Flip | None]] = []
        self._step = 0
        self._generation: int | None = None
        self._switch, self._hooks = Switch("the check for flipped bits"), ExitStack()
        with self._switch:
            clamps()
        for register, hook in (
            (register_optimizer_step_pre_hook, self._compare),
            (register_optimizer_step_post_hook, self._remember),
        ):
            self._hooks.enter_context(register(torch.compiler.disable(partial(self._call, hook))))

    def begin_step(self, generation: int, step: int) -> None:
        if generation != self._generation:  # The state has just been restored.
            self._generation, self._step, self._pending = generation, step, []
            for watch in self._watches.values():
                watch.last = None
            for value in values_in(self._state):
                if isinstance(value, Optimizer):
                    self._call(self._remember, value)
        self._step = step

    def forget(self) -> None:
        """Looks at nothing until the next step begins, since the state may be restored."""
        self._generation = None

    def end_step(self, is_last: bool = False) -> Callable[[], Flip | None]:
        """The function waits for this step's comparisons, and any thread may call it."""
        for optimizer in list(self._watches) if is_last else ():  # No later step would look.
            self._call(self._compare, optimizer)
        pending, self._pending = self._pending, []
        return lambda: next(filter(None, (judge() for judge in pending)), None)

    def close(self) -> None:
        self._hooks.close()
        self._watches.clear()

    def _call(self, hook: Callable[[Optimizer, _Watch], None], optimizer: Any, *_: object) -> None:
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if self._switch.on and not is_capturing and self._generation is not None:
            with self._switch, torch.no_grad():
                hook(optimizer, self._watches.setdefault(optimizer, _Watch()))

    def _remember(self, optimizer: Optimizer, watch: _Watch) -> None:
        watch.last = None
        layout, wholes, summed = self._find(optimizer, watch)
        if summed:  # The versions are read first, since summing empties the processor's caches.
            versions = _versions(wholes, summed)
            watch.last = _Sums(self._step, layout, versions, _sum(summed, layout, self._engine))

    def _compare(self, optimizer: Optimizer, watch: _Watch) -> None:
        old, watch.last = watch.last, None
        if not old:
            return
        layout, wholes, summed = self._find(optimizer, watch)
        if layout is not old.layout:
            return
        if _are_equal_on_host(values := _sum(summed, layout, self._engine), old.values):
            return
        change = values - old.values
        moves = start_copy(change) if change.is_cuda else change.tolist
        versions = _versions(wholes, summed)
        self._pending.append(partial(self._judge, optimizer, watch, old, versions, moves))

    def _find(
        self, optimizer: Optimizer, watch: _Watch
    ) -> tuple[_Layout, Sequence[Tensor], list[Tensor]]:
        """The layout, its tensors as the optimizer holds them, and their local tensors."""
        found: list[Any] = []
        if watch.layout and (last := watch.recording.last) and last[0].holds(0, [optimizer], found):
            watch.recording.on_hit()
            return watch.layout, last[1](found), list(last[2](found))
        layout, summed = _lay_out(held := self._held(optimizer), watch)
        wholes = [held[place] for place in layout.places]

        def record() -> tuple[Witness, facts.Pick, facts.Pick]:
            witness = Witness()
            witness.start([optimizer])
            facts.of_tensors(witness, facts.of_optimizer(witness, optimizer))
            picks = facts.pick(witness, wholes), facts.pick(witness, summed)
            witness.close()
            return witness, *picks

        watch.recording.last = None
        if held:  # If all have replicas, the walk is the quicker.
            watch.recording.on_miss(record)
        return layout, wholes, summed

    def _held(self, optimizer: Optimizer) -> list[Any]:
        own = list(chain.from_iterable(group["params"] for group in optimizer.param_groups))
        states = list(optimizer.state.values())
        if replicated := self._replicated:
            own = [p for p in own if id(p) not in replicated]
            states = [s for p, s in optimizer.state.items() if id(p) not in replicated]
        if not {dict}.issuperset(map(type, states)):
            states = [state for state in states if isinstance(state, dict)]
        fields = list(chain.from_iterable(map(_values, states)))
        return own + (fields if all_tensors(fields) else list(filter(torch.is_tensor, fields)))

    def _judge(
        self,
        optimizer: Optimizer,
        watch: _Watch,
        old: _Sums,
        versions: list[int],
        moves: Callable[[], list[Any]],
    ) -> Flip | None:
        unseen: list[tuple[int, int]] = []
        for lane, move in [pair for pair in enumerate(moves()) if pair[1]]:
            number = bisect_right(old.layout.ends, lane)
            place = old.layout.places[number]
            if versions[number] == old.versions[number] and place not in watch.rewritten:
                unseen.append((place, move))
        is_one_bit = len(unseen) == 1 and abs(unseen[0][1]).bit_count() == 1
        if is_one_bit and self._held(optimizer)[unseen[0][0]] not in clamps():
            # The snapshot of the step that took the old sums may have the flip already.
            return Flip(self._name(optimizer, unseen[0][0]), old.step - 1)
        if unseen and not watch.rewritten:
            log.warning(
                "slurmft: %s has changed outside the optimizer's step, as through `.data`: "
                "flipped bits are no longer looked for in tensors that do",
                self._name(optimizer, unseen[0][0]),
            )
        watch.rewritten.update(place for place, _ in unseen)
        return None

    def _name(self, optimizer: Optimizer, place: int) -> str:
        tensor = self._held(optimizer)[place]
        for model in models_in(self._state):
            for name, parameter in model.named_parameters():
                if parameter is tensor:
                    return name
                for field, value in optimizer.state.get(parameter, {}).items():
                    if value is tensor:
                        return f"{field} of {name}"
        return f"tensor {place} of the optimizer"


def _lay_out(held: list[Any], watch: _Watch) -> tuple[_Layout, list[Tensor]]:
    """The layout, which is the last one if nothing has moved, and the local tensors to sum."""
    parts = unwrap(held, DTensor, required.LOCAL_TENSOR)
    identity, layout = _identity(parts), watch.layout
    if not layout or layout.identity != identity:
        places = [n for n, part in enumerate(parts) if _is_readable(part, parts[0].device)]
        places.sort(key=lambda n: parts[n].nbytes)
        views = [_lanes(parts[n]) for n in places]
        ends = list(accumulate(view.shape[1] for view in views))
        is_small = any(v.is_cuda for v in views) and sum(v.nbytes for v in views) <= KEPT_BYTES
        watch.layout = layout = _Layout(identity, places, ends, views if is_small else None)
    return layout, [parts[place] for place in layout.places]


def _sum(summed: list[Tensor], layout: _Layout, engine: Engine | None) -> Tensor:
    if summed[0].is_cpu and (sums := lane_sums(summed, Tensor, LANES, engine)):
        return torch.frombuffer(sums, dtype=torch.int32)
    return torch.cat(list(_column_sums(layout.views or list(map(_lanes, summed)))))


def _identity(parts: list[Tensor]) -> object:
    if ORDINARY.issuperset(map(type, parts)) and (found := fingerprint(parts, Tensor)):
        return found
    # A sparse tensor has no address.
    return [(part.data_ptr(), part.numel()) if is_plain(part) else None for part in parts]


def _versions(wholes: Sequence[Tensor], summed: list[Tensor]) -> list[int]:
    """A DTensor and its local tensor each count their own changes."""
    return list(map(add, map(required.version, wholes), map(required.version, summed)))


def _are_equal_on_host(one: Tensor, other: Tensor) -> bool:
    return one.is_cpu and one.numpy().tobytes() == other.numpy().tobytes()


def _is_readable(tensor: Tensor, device: torch.device) -> bool:
    """A lone number is left out: a clamp through `data` could well move it by a power of two."""
    return (
        is_plain(tensor)
        and tensor.device == device
        and tensor.numel() > 1
        and not tensor.is_inference()
        and (tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last))
        and tensor.untyped_storage().nbytes() >= tensor.nbytes  # FSDP's first version frees some.
    )


def _column_sums(views: list[Tensor]) -> Iterator[Tensor]:
    for _, group in groupby(views, lambda view: (view.shape, view.dtype)):
        alike = list(group)
        if alike[0].nbytes > SMALL_BYTES:
            yield from (view.sum(0, dtype=torch.int32) for view in alike)
            continue
        for first in range(0, len(alike), STACKED):
            yield torch.stack(alike[first : first + STACKED]).sum(1, dtype=torch.int32).view(-1)


def _lanes(tensor: Tensor) -> Tensor:
    """Its bits, as rows of integers."""
    flat = tensor.detach().as_strided((tensor.numel(),), (1,))
    is_whole = not (tensor.nbytes % 4 or tensor.data_ptr() % 4)
    words = flat.view(torch.int32 if is_whole else torch.uint8)
    return words.view(-1, math.gcd(len(words), LANES))
