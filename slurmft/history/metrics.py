"""Per-step metrics on disk: one file of JSON lines for each generation that trained.

A file's name holds the step that it follows. Rows of earlier files beyond that step were undone,
and the surviving history leaves them out. A restarted controller begins another file.
"""

import json
from typing import Any

from slurmft.history.journal import Appender
from slurmft.history.rundir import RunDir
from slurmft.protocol.messages import StepDone


def row(step: StepDone, now: float) -> dict[str, Any]:
    return {
        "step": step.step,
        "loss": None,
        "grad_norm": None,
        **step.scalars,
        "step_time_ms": step.seconds * 1e3,
        "stall_ms": step.stall_seconds * 1e3,
        "generation": step.generation,
        "time": now,
    }


class MetricsWriter:
    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._file: Appender | None = None

    def begin(self, generation: int, resume_step: int) -> None:
        self.close()
        self._run.metrics.mkdir(exist_ok=True)
        path = self._run.metrics / f"{generation:06}-from-{resume_step}.jsonl"
        path.unlink(missing_ok=True)  # a controller that died began it, and wrote no whole row
        self._file = Appender(path)

    def append(self, values: dict[str, Any]) -> None:
        if self._file:
            # The standard library's JSON, as it alone keeps a NaN loss a NaN.
            self._file.append(json.dumps(values, separators=(",", ":")).encode() + b"\n")

    def sync(self) -> None:
        if self._file:
            self._file.sync()

    def close(self) -> None:
        if file := self._file:
            self._file = None
            try:
                file.sync()
            finally:
                file.close()
