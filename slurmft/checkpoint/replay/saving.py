"""A cursor's record as part of a state, and what a change of layout or of data does to it."""

import logging
from typing import Any

import msgspec
import torch.distributed as dist
from msgspec import Struct

from slurmft.checkpoint.replay.cursor import END, Cursor, Mark, Record, Start
from slurmft.checkpoint.replay.fingerprint import ledger
from slurmft.checkpoint.replay.frozen import Frozen
from slurmft.checkpoint.rng import PerRank
from slurmft.errors import MismatchError

FORMAT = 2  # The first had no record, and `Batches` and `loaders` still read it.
# The start of an epoch is saved in these parts, so that those that are alike on all ranks can be
# restored in another world size even if the rest differ.
_KINDS = ("scalars", "containers", "generators")
_DIFFERENCES_SHOWN = 3
log = logging.getLogger(__name__)


class _Own(Struct):
    """What only the rank that saved it can use."""

    record: Record
    proven: bool
    design: str
    setup: str
    settings: dict[str, str]


class SavedCursor(Cursor):
    """Also owns what was known of the loader when the loaded record was saved."""

    def __init__(self, loader: Any, name: str, exact: bool = True, version: str = "") -> None:
        super().__init__(loader, name, exact)
        sampler = getattr(loader, "batch_sampler", None)
        sizes = [getattr(p, "batch_size", None) for p in (loader, sampler)]
        self.design = f"{version} {sizes} {getattr(loader, 'num_workers', 0)} {self._source()}"
        self._loaded: _Own | None = None
        self._kinds: dict[str, str] = {}

    def state_dict(self) -> dict[str, Any]:
        record, self.in_state = self.saved(), True
        parts: dict[str, Frozen] = {kind: {} for kind in _KINDS}
        for key, value in sorted(record.start.values.items()):
            kind = self._kinds.get(key) or self.attributes.kind_of(key)
            parts[kind][key] = value
        record.start = msgspec.structs.replace(record.start, values={})
        own = _Own(record, self.proven, self.design, ledger.setup, self.attributes.settings)
        if loaded := self._loaded:  # Nothing has been read since, so nothing has been checked.
            own.setup, own.settings = loaded.setup, loaded.settings
        boxes = {kind: PerRank(part) for kind, part in parts.items()}
        return {
            "format": FORMAT,
            "ranks": ranks(),
            "own": PerRank(msgspec.msgpack.encode(own)),
        } | boxes

    def load_state_dict(self, state: dict[str, Any], fallback: Record | None = None) -> None:
        """`fallback` is the place to take in another world size, where that is allowed."""
        if state["format"] != FORMAT:
            raise ValueError(f"its state has format {state['format']}: upgrade slurmft")
        parts = {kind: state[kind].value for kind in _KINDS}
        self._kinds = {key: kind for kind in _KINDS for key in parts[kind]}
        values = {key: value for part in parts.values() for key, value in part.items()}
        if state["ranks"] != ranks():
            if fallback is None:
                raise ValueError(
                    f"its loader's state is for {state['ranks']} ranks, not {ranks()}, and samples "
                    "would be lost or repeated. Use the same number of ranks, or a warm start"
                )
            fallback.start.values = values | fallback.start.values
            self.take_up(fallback)
            return
        own = msgspec.msgpack.decode(state["own"].value, type=_Own)
        record = own.record
        record.start.values = values
        rebuilt = own.setup != ledger.setup and self._differences(own)
        if own.design != self.design or rebuilt:
            log.warning("slurmft: %s has been changed, and goes on at the same place", self.name)
            kept = {key: value for key, value in values.items() if key not in parts["containers"]}
            self.take_up(_place_only(record, kept))
        else:
            self.load(record)
            self._loaded, self.proven = own, own.proven or not self.exact

    def take_up(self, record: Record) -> None:
        """Loads a place that comes with no fingerprint, and so is not checked."""
        self._loaded, self.proven = None, not self.exact
        self.load(record)

    def resume_saved(self) -> tuple[Any, Frozen]:
        own, self._loaded = self._loaded, None
        if own is None:
            return self.resume(None)
        if own.setup == ledger.setup:
            return self.resume(lambda: self._complaint(own))
        try:
            return self.resume(lambda: "")
        except MismatchError:
            log.warning("slurmft: with the run's new arguments, %s gives other data", self.name)
            self.proven = not self.exact
            self.record = _place_only(self.record, self.record.start.values)
            return END, self.resume(None)[1]

    def _differences(self, own: _Own) -> list[str]:
        now = self.attributes.settings
        return [
            f"{key} was {old}, and is {now[key]}"
            for key, old in own.settings.items()
            if now.get(key, old) != old
        ]

    def _complaint(self, own: _Own) -> str:
        cause = "; ".join(self._differences(own)[:_DIFFERENCES_SHOWN]) or (
            "its settings are the same, so its files have changed, or it depends on something "
            "that is not saved"
        )
        return (
            f"{self.name} does not give the batch that it gave before the save (batch "
            f"{self.record.position} of its epoch, from {self._source()}): {cause}. Put the data "
            "back as it was or, if the change is meant, use slurmft.Batches(loader, version=...) "
            "with a new version"
        )


def _place_only(record: Record, values: Frozen) -> Record:
    marks = {number: Mark(own=mark.own) for number, mark in record.marks.items()}
    start = Start(values, record.start.epoch, record.start.quiet)
    place = Record(start, record.position, record.finished, marks=marks, trusted=record.trusted)
    place.generators = record.generators
    return place


def ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1
