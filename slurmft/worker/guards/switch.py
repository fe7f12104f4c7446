"""Switches a guard off when torch lacks a private name that it needs, so that the run goes on."""

import logging
from collections.abc import Callable
from types import TracebackType

import torch

from slurmft.health.findings import Finding
from slurmft.torch_private import optional

log = logging.getLogger(__name__)

report: Callable[[Finding], None] = lambda finding: None  # noqa: E731
"""In a worker, this puts a note in the run's status."""


class Switch:
    """Owns whether one guard is on. A `with` block that meets a missing name ends there, and the
    guard is off from then on. The block must hold only the guard's work, and none of training's."""

    def __init__(self, guard: str) -> None:
        self._guard = guard
        self.on = True

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if not isinstance(error, optional.ERRORS):
            return False
        if self.on:
            self.on = False
            summary = f"{self._guard} is off: it does not work with torch {torch.__version__}"
            evidence = f"{type(error).__name__}: {error}"[:1000]
            log.warning("slurmft: %s (%s)", summary, evidence)
            report(Finding("torch", "note", summary, evidence))
        return True
