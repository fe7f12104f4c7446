"""What an adapter must remember even when the run goes back. Both files are in the run's logs."""

import logging
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from slurmft.errors import InputError
from slurmft.system import files

KEPT_BYTES = 1 << 20  # of the list of logged steps, which is about 30,000 of them
SAME_LOSS = 0.01  # Kernels that are not deterministic move a loss by far less than this share.
log = logging.getLogger(__name__)


class Start(Struct):
    version: Literal[1] = 1
    checkpoint: str | None = None  # the framework's own, which the run began from
    choices: dict[str, str | int] = {}


class StartNote:
    """Owns what the framework chose when the run began, and would choose otherwise now."""

    def __init__(self, logs: Path, writes: bool) -> None:
        self._path, self._writes = logs / "trainer-start.json", writes
        self._now, self._gone = Start(), ""
        self._first: Start | None = None
        with suppress(FileNotFoundError, ValueError):
            self._first = msgspec.json.decode(files.read_file(self._path), type=Start)

    def checkpoint(self, chosen: str | None) -> str | None:
        """The framework's checkpoint to load, in place of the one that the script has chosen.

        A script often asks for the newest. If this run wrote it, a fault may have cut it short or
        undone its steps, so the run starts as it first did, and the Worker restores the rest.
        """
        if chosen and self._first and not self._is_older_than_the_run(chosen):
            chosen = self._first.checkpoint
            if chosen and "://" not in chosen and not files.exists(Path(chosen)):
                self._gone, chosen = chosen, None
        self._now.checkpoint = chosen
        return chosen

    def first_choice(self, name: str) -> str | int | None:
        return self._first.choices.get(name) if self._first else None

    def choose(self, name: str, value: str | int) -> None:
        self._now.choices[name] = value

    def on_restored(self, step: int) -> None:
        if self._gone and not step:
            raise InputError(
                f"the run is back at its start, and {self._gone}, which it began from, has been "
                "deleted: start a new run from another checkpoint"
            )
        if self._writes and (self._first is None or (not step and self._now != self._first)):
            try:
                files.replace_file(self._path, msgspec.json.encode(self._now))
            except OSError as error:
                log.warning("slurmft: cannot write %s: %s", self._path, error)

    def _is_older_than_the_run(self, path: str) -> bool:
        try:
            return os.stat(path).st_mtime < files.status_of(self._path).st_mtime
        except OSError:
            return False


class LoggedSteps:
    """Owns the batch and loss of each step that the framework's loggers have been given."""

    def __init__(self, logs: Path, writes: bool) -> None:
        self._path, self._writes = logs / "trainer-steps.jsonl", writes
        self._seen: dict[int, tuple[int, float | None]] = {}
        with suppress(OSError), open(self._path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - KEPT_BYTES))
            for line in file:
                with suppress(ValueError):
                    self._remember(*msgspec.json.decode(line, type=tuple[int, int, float | None]))

    def is_new(self, step: int, batch: int, loss: float) -> bool:
        """A step that is done again is logged again only if the run has taken another course."""
        old_batch, old_loss = self._seen.get(step, (None, None))
        if not self._writes or old_batch != batch:
            return True
        return old_loss is not None and not math.isclose(loss, old_loss, rel_tol=SAME_LOSS)

    def add(self, step: int, batch: int, loss: float) -> None:
        if self._writes:
            self._remember(step, batch, loss)
            with suppress(OSError), open(self._path, "ab") as file:
                file.write(msgspec.json.encode((step, batch, loss)) + b"\n")

    def _remember(self, step: int, batch: int, loss: float | None) -> None:
        while self._seen and next(reversed(self._seen)) >= step:
            self._seen.popitem()
        self._seen[step] = (batch, loss)
