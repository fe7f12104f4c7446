"""Prepares a second zygote once the first start is over, and the workers of either one."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from slurmft.config import Config
from slurmft.history.rundir import RunDir
from slurmft.system import files
from slurmft.worker import imports, link, main, sources
from slurmft.worker.import_effects import unforkable_state
from slurmft.worker.rank_variables import RankVariables

START_SECONDS = 20.0  # after which a script that has not entered a Worker is taken to have started
MAX_POLL_SECONDS = 30.0


class Warmth:
    """Owns what a zygote holds beyond torch, and the launch's folder of code."""

    def __init__(self, config_file: str) -> None:
        run = RunDir(Path(config_file).parent)
        launch = run.launch()
        self._config, self._script = Config.load(config_file), list(launch.script)
        self._folder = run.path / "code" / f"{launch.launched_at:.6f}"
        self._started = self._folder / "started.json"  # It has the names of a rank's variables.
        self._code = run.path / "code" / f"{launch.code_of or launch.launched_at:.6f}"
        self._stand_ins: RankVariables | None = None

    @property
    def is_wanted(self) -> bool:
        """The zygote already has all that the built-in trainer needs, unless that compiles."""
        return bool(self._script) or self._config.train.compile

    def run_ahead(self, rehearse: Callable[[Config], object], serve: Callable[[], None]) -> None:
        """Does what it can of a worker's start, and calls `serve`, which returns in each worker.

        The worker then runs the rest of its script. With nothing to do ahead, this just returns.
        """
        began_at = time.monotonic()
        while not files.exists(self._started):
            time.sleep(min(0.25 + (time.monotonic() - began_at) / 20, MAX_POLL_SECONDS))
        if rehearsed := self._config.train.compile:
            before = unforkable_state()
            rehearse(self._config)
            if changed := [name for name, now in unforkable_state().items() if now != before[name]]:
                print(f"slurmft: each worker compiles for itself, since that changes {changed[0]}")
                return
        run_script, fit = partial(main.run_script, self._script), []
        if self._script:
            names = msgspec.json.decode(sources.read_own(self._started), type=list[str])
            self._stand_ins = RankVariables(names)
            sources.pin(self._code)
            fit = imports.find_fit(run_script, self._stand_ins)
        if fit:
            imports.pause_after(fit, serve)
        elif rehearsed:
            serve()
        else:
            return
        run_script()

    def enter_worker(self, rank: int, variables: dict[str, str]) -> None:
        """Sets the rank's variables, and decides how this process will load its code."""
        if self._stand_ins:
            self._stand_ins.fill(variables)
        os.environ.update(variables)
        if self._script:
            sources.pin(self._code)
        if rank == 0 and self.is_wanted and not files.exists(self._started):
            announce = partial(self._announce_start, list(variables))
            threading.Thread(target=announce, name="slurmft_start", daemon=True).start()

    def _announce_start(self, names: list[str]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not (link.current and link.current.has_stepped):
            if not (link.current and link.current.in_use) and time.monotonic() > deadline:
                break
            time.sleep(0.05)
        with suppress(OSError):  # The next start will try again.
            sources.make_folder(self._folder)
            files.replace_file(self._started, msgspec.json.encode(names), private=True, sync=False)
