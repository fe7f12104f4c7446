"""A run of soak.py, as seen from outside: its commands, its processes, and what they hold."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from recovery_jobs import end_all, family, marked

from slurmft import Config
from slurmft.history.rundir import RunDir
from slurmft.report.locate import Target
from slurmft.report.status import read_status

ROLES = {
    "slurmft": "supervisor",
    "slurmft.launcher.controller_process": "controller",
    "slurmft.agent": "agent",
    "slurmft.agent.zygote": "zygote",
}


class Usage(NamedTuple):
    descriptors: int
    memfds: int  # open or mapped
    threads: int
    megabytes: float  # resident


class Run:
    def __init__(self, path: Path, settings: list[str], script: list[str], env: dict) -> None:
        self.path, self.temporary = path, path.with_suffix(".tmp")
        self._settings = [f"run.dir={path}", *settings]
        self._script = ["--", *script] if script else []
        self._mark = f"BENCH_RUN={path}"
        self._env = {k: v for k, v in os.environ.items() if not k.startswith("AWS_")} | env
        self.node_count = Config.load("demo", *self._settings).parallel.world_size

    def __enter__(self) -> Self:
        self.temporary.mkdir()
        env = {"BENCH_RUN": str(self.path), "TMPDIR": str(self.temporary)}
        self.process = self.begin("run", "demo", *self._settings, *self._script, **env)
        return self

    def __exit__(self, *_: object) -> None:
        end_all(self._mark)
        self.process.wait()

    def begin(self, *arguments: str, **env: str) -> subprocess.Popen:
        with self.path.with_suffix(".log").open("a") as log:
            command = [sys.executable, "-m", "slurmft", *arguments]
            return subprocess.Popen(command, env=self._env | env, stdout=log, stderr=log)

    def status(self) -> dict[str, Any]:
        """What `status --json` prints, without a process for each look."""
        return read_status(Target(RunDir(self.path)))

    def history(self) -> list[tuple[int, float, float]]:
        rows = map(json.loads, self._lines("metrics"))
        return [(row["step"], row["loss"], row["grad_norm"]) for row in rows]

    def digest(self) -> str:
        return self._lines("ckpt", "digest")[-1]

    def processes(self) -> set[int]:
        """Orphans are found by their environment, and zombies by their parent."""
        living = family(self.process.pid) if self.process.poll() is None else []
        return {*marked(self._mark), *living}

    def census(self) -> dict[tuple[str, int], Usage]:
        """By role and pid. Workers last only until the next fault, so they are left out."""
        roles, found = {}, {}
        for pid in family(self.process.pid):
            with suppress(OSError, IndexError, KeyError):  # it has just ended
                folder = Path("/proc", str(pid))
                words = (folder / "cmdline").read_text().split("\0")
                lines = (folder / "status").read_text().splitlines()
                facts = {key: value for key, _, value in (line.partition(":") for line in lines)}
                roles[pid] = ROLES[words[words.index("-m") + 1]] if "-m" in words else None
                if roles[pid] and roles[pid] != roles.get(int(facts["PPid"])):  # or else a fork
                    megabytes = int(facts["VmRSS"].split()[0]) / 1024
                    found[roles[pid], pid] = Usage(
                        *_descriptors(folder), int(facts["Threads"]), megabytes
                    )
        return found

    def _lines(self, *arguments: str) -> list[str]:
        command = [sys.executable, "-m", "slurmft", *arguments, str(self.path)]
        return subprocess.check_output(command, env=self._env, text=True).splitlines()


def _descriptors(process: Path) -> tuple[int, int]:
    """How many are not memfds, and how many memfds there are."""
    maps = (process / "maps").read_text().splitlines()
    others, memfds = 0, {int(line.split()[4]) for line in maps if "/memfd:" in line}
    for link in (process / "fd").iterdir():
        with suppress(FileNotFoundError):
            if os.readlink(link).startswith("/memfd:"):
                memfds.add(link.stat().st_ino)
            else:
                others += 1
    return others, len(memfds)
