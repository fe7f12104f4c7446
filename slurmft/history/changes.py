"""The keys whose changes keep their step, so that a run which goes back repeats itself.

They say what the built-in trainer computes. Any other key says how, which changes at most the
rounding, or how the run is looked after. Its newest value holds wherever the run is.
"""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from slurmft.config.schema import Train
from slurmft.history.entries import Change

_SCHEDULE = ("lr", "min_lr_fraction", "warmup_steps", "decay", "decay_start_step", "decay_steps")
_OPTIMIZER = ("weight_decay", "beta1", "beta2", "eps", "clip_norm")
STEPWISE_KEYS = tuple(f"train.{name}" for name in (*_SCHEDULE, *_OPTIMIZER, "micro_batch"))


def standing(changes: Sequence[Change]) -> list[Change]:
    """Leaves out those that a newer change, from an earlier step, has replaced."""
    kept: list[Change] = []
    for new in changes:
        if new.keeps_step:
            kept = [old for old in kept if old.key != new.key or old.step <= new.step]
        kept.append(new)
    return kept


def values_at(changes: Sequence[Change], step: int) -> dict[str, Any]:
    """What this step is trained with, for each key that has such changes. The newest one wins."""
    values: dict[str, Any] = {}
    for change in filter(lambda change: change.keeps_step, changes):
        values.setdefault(change.key, change.old)
        if change.step < step:
            values[change.key] = change.new
    return values


def train_at(train: Train, changes: Sequence[Change], step: int) -> Train:
    if all(change.step < step for change in changes):
        return train
    values = values_at(changes, step)
    return replace(train, **{key.removeprefix("train."): value for key, value in values.items()})
