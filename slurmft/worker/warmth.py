"""Prepares a second zygote from what the first start has shown, and the workers of either one."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from slurmft.config import Config
from slurmft.history.rundir import RunDir
from slurmft.system import files
from slurmft.worker import link, sources
from slurmft.worker.import_effects import unforkable_state
from slurmft.worker.imports import Environment, Held, Import, Learner

IDLE_SECONDS = 20.0  # without an import, after which a script with no Worker has shown them all
MAX_POLL_SECONDS = 30.0


class Warmth:
    """Owns what a zygote holds beyond torch, and the launch's folder of code and imports."""

    def __init__(self, config_file: str) -> None:
        run = RunDir(Path(config_file).parent)
        launch = run.launch()
        self._config, self._has_script = Config.load(config_file), bool(launch.script)
        self._folder = run.path / "code" / f"{launch.launched_at:.6f}"
        self._lesson = self._folder / "imports.json"
        self._held: Held | None = None

    @property
    def is_wanted(self) -> bool:
        """The zygote already has all that the built-in trainer needs, unless that compiles."""
        return self._has_script or self._config.train.compile

    def acquire(self, rehearse: Callable[[Config], object]) -> bool:
        """Waits for the first start to be over. Returns whether this process is now any warmer."""
        began_at = time.monotonic()
        while not files.exists(self._lesson):
            time.sleep(min(0.25 + (time.monotonic() - began_at) / 20, MAX_POLL_SECONDS))
        if rehearsed := self._config.train.compile:
            before = unforkable_state()
            rehearse(self._config)
            if changed := [name for name, now in unforkable_state().items() if now != before[name]]:
                print(f"slurmft: each worker compiles for itself, since that changes {changed[0]}")
                return False
        self._held = Held()
        for wanted in msgspec.json.decode(sources.read_own(self._lesson), type=list[Import]):
            self._held.add(wanted)
        self._held.hide()
        return rehearsed or bool(self._held)

    def enter_worker(
        self, rank: int, variables: dict[str, str], retire: Callable[[], None]
    ) -> None:
        """Sets the rank's variables, and decides how this process will load its code."""
        environment = Environment(variables)
        os.environ.update(variables)
        if self._has_script:
            sources.pin(self._folder)
        if self._held:
            self._held.serve(environment, retire)
        elif rank == 0 and self.is_wanted and not files.exists(self._lesson):
            learner = Learner(environment) if self._has_script else None
            threading.Thread(
                target=self._teach, args=[learner], name="slurmft_teach", daemon=True
            ).start()

    def _teach(self, learner: Learner | None) -> None:
        while not (link.current and link.current.has_stepped):
            uses_worker = link.current and link.current.in_use
            if learner and not uses_worker and learner.idle_seconds > IDLE_SECONDS:
                break
            time.sleep(0.05)
        if learner:
            learner.stop()
        with suppress(OSError):  # The next start will try again.
            sources.make_folder(self._folder)
            lesson = msgspec.json.encode(learner.imports if learner else [])
            files.replace_file(self._lesson, lesson, private=True, sync=False)
