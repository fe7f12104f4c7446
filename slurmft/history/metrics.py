"""Per-step metrics on disk: one file of JSON lines for each generation that trained.

A file's name holds the step that it follows. Rows of earlier files beyond that step were undone,
and the surviving history leaves them out. A restarted controller begins another file.
"""

import json
from typing import Any

from slurmft.history.rundir import RunDir
from slurmft.protocol.messages import CONTENT_BITS, StepDone
from slurmft.system import files

# This holds about a million rows. Further rows are dropped while the disk stays full.
FINGERPRINT = "batch_fingerprint"
MAX_WAITING_BYTES = 256 << 20


def row(step: StepDone, now: float) -> dict[str, Any]:
    has_batches = step.fingerprint and step.fingerprint % (1 << CONTENT_BITS)
    return {
        "step": step.step,
        "loss": None,
        "grad_norm": None,
        **step.scalars,
        **({FINGERPRINT: step.fingerprint} if has_batches else {}),
        "step_time_ms": step.seconds * 1e3,
        "stall_ms": step.stall_seconds * 1e3,
        "generation": step.generation,
        "time": now,
    }


class MetricsWriter:
    """Owns the rows that wait to be written, and the files that they are for, oldest first."""

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._files: list[files.Appender] = []

    def begin(self, generation: int, resume_step: int) -> None:
        """Starts a branch. Like `add`, it reaches the disk with the next `flush`."""
        # If the file is there, a controller that died began it, and wrote no whole row.
        path = self._run.metrics / f"{generation:06}-from-{resume_step}.jsonl"
        self._files.append(files.Appender(path, truncate=True))

    def add(self, values: dict[str, Any]) -> None:
        if self._files and sum(file.unsynced_bytes for file in self._files) < MAX_WAITING_BYTES:
            # The standard library's JSON, as it alone keeps a NaN loss a NaN.
            self._files[-1].add(json.dumps(values, separators=(",", ":")).encode() + b"\n")

    def flush(self, sync: bool = False) -> None:
        """Readers rely on a file having all its rows by the time that the next one exists."""
        while len(self._files) > 1:
            self._files[0].flush(sync=True)
            self._files.pop(0).close()
        for file in self._files:
            file.flush(sync)

    def append(self, values: dict[str, Any]) -> None:
        self.add(values)
        self.flush()

    def close(self) -> None:
        self.flush(sync=True)
        while self._files:
            self._files.pop().close()
