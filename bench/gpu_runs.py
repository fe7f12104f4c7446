"""Local runs for the GPU acceptance run, driven and watched through the command line."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from slurmft.cli import main as slurmft

REPO = Path(__file__).resolve().parent.parent


def cli(*arguments: object) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if slurmft([str(argument) for argument in arguments]):
            raise SystemExit(f"FAILED slurmft {arguments[0]}")
    return output.getvalue()


def expect(holds: object, what: str) -> bool:
    print(f"{'ok' if holds else 'FAILED':7}{what}")
    return bool(holds)


class Run:
    """One `slurmft run` process and its run directory."""

    def __init__(self, folder: Path, config: str, keys: list[str], script: list[str]) -> None:
        self.path, self._log = folder / "run", folder / "console.txt"
        command = [sys.executable, "-m", "slurmft", "run", config, f"run.dir={self.path}", *keys]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "--", *script] if script else command,
                cwd=folder,
                stdout=log,
                stderr=log,
                env=os.environ | {"HF_HUB_OFFLINE": "1"},
            )

    def output(self) -> str:
        return self._log.read_text()

    def status(self) -> dict[str, Any]:
        return json.loads(cli("status", self.path, "--json"))

    def metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in cli("metrics", self.path).splitlines()]

    def until(self, condition: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
        while self.process.poll() is None:
            if (self.path / "run.json").exists() and condition(status := self.status()):
                return status
            time.sleep(0.25)
        raise SystemExit("FAILED the run ended too soon")

    def finish(self) -> dict[str, Any]:
        if self.process.wait():
            raise SystemExit("FAILED the run did not complete")
        return self.status()


@contextlib.contextmanager
def running(name: str, config: str, keys: list[str], script: list[str]) -> Iterator[Run]:
    """Kills the run at the end, and keeps all of its directory but the checkpoints."""
    with tempfile.TemporaryDirectory() as folder:
        run = Run(Path(folder), config, keys, script)
        try:
            yield run
        except BaseException:
            print(f"The {name} run printed:\n{run.output()[-6000:]}")
            raise
        finally:
            run.process.kill()
            run.process.wait()
            if kept := os.environ.get("KEEP_LOGS_IN"):
                bulky = shutil.ignore_patterns("checkpoints", "compile-cache", "launch.json")
                with contextlib.suppress(shutil.Error):  # The run's last files may be vanishing.
                    shutil.copytree(folder, Path(kept, name), ignore=bulky)


def print_incidents(status: dict[str, Any]) -> None:
    for incident in status["incidents"]:
        phases = ", ".join(f"{name} {took:.2f}" for name, took in incident["phases"].items())
        print(f"       step {incident['step']}: {incident['summary']}")
        sources = " and ".join(incident["restored_from"]) or "nothing"
        print(f"         {sum(incident['phases'].values()):.2f} s, from {sources}: {phases}")
    for note in status["notes"]:
        print(f"       note: {note}")
