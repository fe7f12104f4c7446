"""What a rank measures in each step, so that the controller can tell if its chip is faulty."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slurmft.worker.blocks import models_in
from slurmft.worker.guards.audit import Audit
from slurmft.worker.guards.comparison import Comparison
from slurmft.worker.guards.norms import Norms
from slurmft.worker.guards.replicas import (
    Replicated,
    Sharded,
    find_replicated,
    find_sharded,
    is_plain,
    local,
)
from slurmft.worker.guards.switch import Switch
from slurmft.worker.guards.tap import Observer, Tap


class Readings(NamedTuple):
    checksums: list[tuple[int, int]]  # (key, checksum): ranks with one key must have one checksum
    grad_norm: tuple[int, float] | None  # (key, norm): ranks with one key should have like norms
    evidence: bytearray | None  # for `claimed` and `replay`


class Guards:
    """Owns the rank's three guards: norms, the comparison of replicas, and the audit.

    Keys and checksums fit a signed 64-bit integer. Only a step that compares or is audited waits
    for the GPU. A guard that is off gives no reading.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._models = list(dict.fromkeys(models_in(state)))
        modules = list(dict.fromkeys(part for model in self._models for part in model.modules()))
        self._sharded: list[Sharded] = []
        self._replicated: list[Replicated] = []
        with Switch("the comparison of replicas and of their gradient norms"):
            self._sharded, self._replicated = find_sharded(modules), find_replicated(modules)
        self._comparing = Switch("the comparison of replicas")
        self._auditing = Switch("the audit of matrix products")
        self._norms = Norms(self._sharded, self._replicated)
        self._comparison: Comparison | None = None
        self._audit: Audit | None = None
        self._tap: Tap | None = None
        self._observers: list[Observer] = []

    def begin_step(
        self, step: int, *, compare: bool, audit: bool, observer: Observer | None = None
    ) -> None:
        """Drops the readings of any step that was begun and not ended, as after a restore.

        `observer` is shown this step's products.
        """
        self._abandon_step()
        self._norms.begin_step()
        if compare and self._comparing.on:
            with self._comparing:
                self._comparison = Comparison(self._sharded, self._replicated, self._comparing)
        if (audit or observer) and self._auditing.on:
            device = self.device()
            self._audit = Audit(step, device) if audit else None
            self._observers = [self._audit.observe] if self._audit else []
            self._observers += [observer] if observer else []
            with self._auditing:
                self._tap = Tap(device, self._observers, self._auditing)

    def end_step(self) -> Readings:
        checksums, evidence = [], None
        try:
            if self._comparison and self._comparing.on:
                with self._comparing:
                    checksums = self._comparison.finish()
            grad_norm = self._norms.end_step()
            if self._audit and self._auditing.on:
                with self._auditing:
                    del self._observers[1:]  # What follows is no product of training's.
                    self._audit.make_up_for_none(self._weights())
                    self._close_tap()
                    evidence = self._audit.finish()
            return Readings(checksums, grad_norm, evidence)
        finally:
            self._abandon_step()

    def close(self) -> None:
        self._abandon_step()
        self._norms.close()

    def replicated(self) -> set[int]:
        """The ids of the parameters that a comparison holds against another rank's copy."""
        shards = (
            p for part in self._sharded if len(part.replicas) > 1 for p in part.group.shards()
        )
        wholes = (p for ddp in self._replicated if len(ddp.replicas) > 1 for p in ddp.parameters)
        return {*map(id, shards), *map(id, wholes)}

    def _abandon_step(self) -> None:
        if self._comparison:
            self._comparison.close()
        self._close_tap()
        self._comparison = self._audit = None

    def _close_tap(self) -> None:
        if self._tap:
            self._tap.close()
        self._tap, self._observers = None, []

    def _weights(self) -> list[Tensor]:
        weights = (local(weight) for model in self._models for weight in model.parameters())
        # FSDP's first version leaves views of memory that it has freed.
        return [w for w in weights if is_plain(w) and w.untyped_storage().nbytes()]

    def device(self) -> torch.device:
        """The device that computes the products. Offloaded weights are kept on another."""
        devices = [part.group.device for part in self._sharded] or [
            weight.device for weight in self._weights()
        ]
        gpus = [device for device in devices if device.type == "cuda"]
        if gpus or (not devices and torch.cuda.is_initialized()):
            index = gpus[0].index if gpus else None
            return torch.device("cuda", torch.cuda.current_device() if index is None else index)
        return torch.device("cpu")
