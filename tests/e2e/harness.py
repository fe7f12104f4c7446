"""Drives `slurmft run` as a user would, and watches it from outside."""

import contextlib
import io
import itertools
import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

from slurmft.cli import main
from tests.support import wait_for

SCRIPTS = Path(__file__).parent / "scripts"


def cli(*arguments):
    """Runs a quick command in this process. Returns its status, stdout and stderr."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return status, out.getvalue(), err.getvalue()


class RunView:
    """What can be seen of a run. Subclasses know whether it is alive, and what it has printed."""

    def __init__(self, path):
        self.path = path
        self._generation = 0

    def status(self):
        status, out, err = cli("status", self.path, "--json")
        assert status == 0, err
        return json.loads(out)

    def until(self, condition, what):
        looks = itertools.count()

        def check():
            alive = next(looks) % 10 or self.is_alive()
            status = self.status() if self._exists() else None
            if status and status["generation"] > self._generation and condition(status):
                return status
            assert alive, "the run has ended"

        try:
            return wait_for(check, what, 200, pause_seconds=0.05)
        except AssertionError as error:
            raise AssertionError(f"waiting for {what}: {error}\n{self.output()}") from None

    def until_step(self, step, generation=0):
        return self.until(
            lambda s: (
                s["state"] == "running" and s["step"] >= step and s["generation"] >= generation
            ),
            f"step {step}",
        )

    def host_of(self, rank):
        hosts = self.status()["hosts"]
        return next(h for h in hosts if any(worker["rank"] == rank for worker in h["workers"]))

    def metrics(self, *names):
        rows = map(json.loads, cli("metrics", self.path)[1].splitlines())
        return [tuple(row[name] for name in names) for row in rows]

    def history(self):
        return self.metrics("step", "loss", "grad_norm")

    def digest(self, *more):
        status, out, err = cli("ckpt", "digest", self.path, *more)
        assert status == 0, err
        return out.splitlines()[-1]

    def _exists(self):
        return (self.path / "run.json").exists()


class Run(RunView):
    def __init__(self, path, *overrides, script=(), env=None, preset="demo"):
        super().__init__(path)
        self._preset, self._overrides = preset, overrides
        self._script = ["--", *map(str, script)] if script else []
        self._mark = uuid.uuid4().hex
        self._env = os.environ | (env or {}) | {"TEST_RUN_MARK": self._mark}
        self._log = path.with_name(path.name + ".out")
        self.process = None

    def arguments(self, *more):
        return ["run", self._preset, f"run.dir={self.path}", *self._overrides, *more, *self._script]

    def start(self, *more):
        self._generation = self.status()["generation"] if self._exists() else 0
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "slurmft", *self.arguments(*more)],
                stdout=log,
                stderr=log,
                env=self._env,
                start_new_session=True,
            )
        return self

    def finish(self, expect=0):
        status = self.process.wait(700)
        assert status == expect, self.output()
        wait_for(lambda: not self.processes(), "every process of the run to end", 30)
        return self

    def close(self):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        if self.process:
            self.process.wait()

    def output(self):
        return self._log.read_text()

    def is_alive(self):
        return self.process.poll() is None

    def kill_worker(self, rank):
        (pid,) = (w["pid"] for w in self.host_of(rank)["workers"] if w["rank"] == rank)
        os.kill(pid, signal.SIGKILL)

    def processes(self):
        """All that this run started, however deep, found by the environment that they inherit."""
        found = []
        for environ in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if self._mark.encode() in environ.read_bytes():
                    found.append(int(environ.parent.name))
        return found
