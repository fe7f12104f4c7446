"""Finds NaNs and infinities, traces their origin, and lowers the learning rate after a rollback."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from itertools import compress
from operator import attrgetter
from typing import Any, Self

import torch
from torch.distributed.tensor import DTensor
from torch.nn.utils import get_total_norm

from slurmft.checkpoint import facts, foreign
from slurmft.checkpoint._copy import Engine, Witness, descendants, entries, maybe_not_finite, unwrap
from slurmft.checkpoint.tensors import ORDINARY
from slurmft.torch_private import optional, required
from slurmft.worker.blocks import models_in, tensors_in, values_in
from slurmft.worker.guards.readback import Number


def weights(state: Mapping[str, Any]) -> list[torch.Tensor]:
    """This rank's part of the parameters or, with no module, of the state's own tensors."""
    found = [weight for model in models_in(state) for weight in model.parameters()]
    return _local(found or tensors_in(state))


def _local(found: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    with torch.no_grad():
        local = (w.to_local() if isinstance(w, DTensor) else w for w in dict.fromkeys(found))
        return [
            w.detach()
            for w in local
            if _is_readable(w) and w.numel() and w.untyped_storage().nbytes()
        ]


def suspects(
    state: Mapping[str, Any],
    scalars: Mapping[str, Number],
    parameters: "Trained | None" = None,
    meanwhile: Callable[[], None] = lambda: None,
) -> dict[str, Number]:
    """The numbers that must be finite after a step, by the words for what each stands for.

    Under a GradScaler an overflow is ordinary, and only the parameters count. `meanwhile` is
    called once, if possible while other threads read the parameters.
    """
    scaled = any(map(_scales_loss, values_in(state)))
    named = () if scaled else (("loss", "the loss"), ("grad_norm", "the gradient norm"))
    found = {words: scalars[name] for name, words in named if name in scalars}
    unproven = (parameters or Trained()).unproven(list(models_in(state)), meanwhile)
    if trained := unproven and _local(unproven):
        # The largest magnitude cannot overflow, and is NaN if any element is. Weights on the CPU
        # are kept apart, since a copy to or from there would wait for the GPU.
        parts = ([w for w in trained if w.is_cpu == on_cpu] for on_cpu in (True, False))
        found["a parameter"] = sum(0 * get_total_norm(part, math.inf) for part in parts if part)
    return found


def _scales_loss(value: Any) -> bool:
    if adapter := foreign.adapter_of(value):
        return bool(adapter.scales_loss(value))
    return isinstance(value, torch.amp.GradScaler) and value.is_enabled()


def first_not_finite(suspects: Mapping[str, float]) -> str:
    return next((words for words, value in suspects.items() if not math.isfinite(value)), "")


class Trained:
    """Finds the parameters that are being trained. It owns the record of its last walk."""

    def __init__(self, engine: Engine | None = None) -> None:
        self._engine = engine
        self._recording = facts.Recording[tuple[Witness, facts.Pick]]()

    def unproven(
        self, models: list[torch.nn.Module], meanwhile: Callable[[], None] = lambda: None
    ) -> list[torch.Tensor]:
        """Their local parts, less those that one native pass finds to be finite."""
        found: list[Any] = []
        if (last := self._recording.last) and last[0].holds(0, models, found):
            unproven = maybe_not_finite(list(last[1](found)), torch.Tensor, self._engine, meanwhile)
            if not unproven or last[0].holds(1, [], found):
                self._recording.on_hit()
                return unproven
        else:
            meanwhile()
        trained = list(filter(attrgetter("requires_grad"), _parameters(models)))
        found = unwrap(trained, DTensor, required.LOCAL_TENSOR)
        if not ORDINARY.issuperset(map(type, found)):
            found = _local(found)
        try:  # FSDP's first version leaves views of memory that it has freed.
            sizes = list(map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, found)))
        except NotImplementedError:  # A sparse tensor has no storage.
            return found
        found = list(compress(found, sizes))
        self._recording.on_miss(lambda: _record(models, trained, found))
        return maybe_not_finite(found, torch.Tensor, self._engine)


def _parameters(models: list[torch.nn.Module]) -> list[torch.Tensor]:
    modules = [m for model in models for m in descendants(model, required.MODULE_CHILDREN, True)[0]]
    return entries(modules, required.MODULE_PARAMETERS)[0]


def _record(
    models: list[torch.nn.Module], trained: list[torch.Tensor], readable: list[torch.Tensor]
) -> tuple[Witness, facts.Pick]:
    witness = Witness()
    witness.start(models)
    for model in models:
        facts.of_modules(witness, model, (required.MODULE_PARAMETERS,))
    facts.of_freezing(witness, [p for p in _parameters(models) if not p.requires_grad])
    facts.of_tensors(witness, trained)
    witness.start([])  # Whether one has been frozen since matters only if it is not proven finite.
    facts.of_freezing(witness, trained)
    pick = facts.pick(witness, readable)
    witness.close()
    return witness, pick


class Tracer:
    """Owns the name of the first operation that makes a NaN or +inf out of operands with none.

    Values from other ranks are not blamed on this one. -inf is ignored, since masks are full of it.
    """

    def __init__(self) -> None:
        self.origin = ""
        self._leaves = optional.tree_leaves
        self._mode = optional.dispatch_mode(self._dispatch)

    def __enter__(self) -> Self:
        self._mode.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._mode.__exit__(*exception)

    def _dispatch(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor then dispatches its local operations here.
        name = str(func)
        # Uninitialised memory may hold anything, and a view's may be filled at any moment.
        blind = not name.startswith("aten.") or func.is_view or "empty" in name or "resize" in name
        if self.origin or blind:
            return func(*args, **kwargs)
        clean = not self._is_bad((args, kwargs))
        result = func(*args, **kwargs)
        if clean and self._is_bad((result, args[:1])):  # _foreach_ operations return nothing.
            self.origin = name
        return result

    def _is_bad(self, tree: Any) -> bool:
        return any(_is_readable(t) and not (t < math.inf).all() for t in self._leaves(tree))


def _is_readable(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.is_floating_point()
        and value.itemsize > 1  # Few operations accept FP8.
        and value.layout == torch.strided
        and not value.is_meta
    )


def lower_rates(state: Mapping[str, Any], factor: float) -> Callable[[], None]:
    """Scales each optimizer's rate inside its `step()`, unseen by schedulers. Returns the undo."""
    hooks = ExitStack()
    rates: list[Any] = []

    def before(optimizer: torch.optim.Optimizer, *_: object) -> None:
        rates[:] = [group["lr"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * factor

    def after(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    for value in values_in(state):
        if adapter := foreign.adapter_of(value):
            value = adapter.optimizer(value)
        if isinstance(value, torch.optim.Optimizer):
            hooks.enter_context(value.register_step_pre_hook(before))
            hooks.enter_context(value.register_step_post_hook(after))
    return hooks.close
