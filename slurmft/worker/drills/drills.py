"""Causes each fault of `faults=` and `slurmft inject` at its step, once in the run."""

import math
import os
import random
import signal
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from slurmft.config import Config
from slurmft.config.faults import Fault, parse_fault
from slurmft.history.drills import marker
from slurmft.history.rundir import RunDir
from slurmft.system import files, lookup
from slurmft.worker.drills import fault_injection
from slurmft.worker.drills.slowdown import slow_down
from slurmft.worker.guards.nans import weights
from slurmft.worker.guards.switch import Switch

SPIKE_FACTOR = 10.0


def _host_file(config: Config, kind: str) -> Path:
    """The file that marks a fault of the host, which outlasts any restart of its ranks."""
    return RunDir(config.run.dir).faults / f"{kind}-host-{os.environ['SLURMFT_HOST']}"


def apply_host_faults(config: Config) -> None:
    """Makes an audit's process compute as wrongly as the workers on its host do."""
    if (config.run.allow_inject or config.faults) and lookup.is_file(_host_file(config, "sdc")):
        _corrupt_products()


def _corrupt_products() -> None:
    """Each host corrupts another element, or else two faulty hosts would agree in an audit."""
    fault_injection.corrupt_products(place=random.Random(os.environ["SLURMFT_HOST"]).random())


class Drills:
    """Owns the faults that are still to come on this rank, and those that are in force."""

    def __init__(self, config: Config, rank: int, fence: Callable[[], None]) -> None:
        self._config = config
        self._folder = RunDir(config.run.dir).faults
        self._faults = list(map(parse_fault, config.faults))
        self._rank = rank
        self._fence = fence
        self._armed = config.run.allow_inject or bool(config.faults)
        self._host_faults: set[str] = set()
        self._hooks = ExitStack()

    def before(self, state: dict[str, Any], step: int, batch: int, injected: Iterable[str]) -> None:
        """Causes the faults in numbers and in speed, which come before the step's work."""
        if not self._armed:
            return
        for fault in map(parse_fault, injected):
            self._faults.append(fault._replace(step=max(fault.step, step)))
        for fault in self._due(step, ("nan", "spike", "slow", "sdc", "flip")):
            if fault.kind in ("nan", "spike"):
                marker = self._folder / f"{fault.kind}-batch-{batch}-rank-{fault.rank}"
                files.replace_file(marker, b"")
            elif fault.kind == "flip":
                self._fence()
                fault_injection.flip_parameter(state)
            else:
                files.replace_file(_host_file(self._config, fault.kind), str(fault.factor).encode())
        for kind, factor in (("nan", math.nan), ("spike", SPIKE_FACTOR)):
            if lookup.is_file(self._folder / f"{kind}-batch-{batch}-rank-{self._rank}"):
                self._fence()
                for weight in weights(state):
                    weight.mul_(factor)
        for kind in {"slow", "sdc"} - self._host_faults:
            if lookup.is_file(file := _host_file(self._config, kind)):
                self._host_faults.add(kind)
                with Switch(f"the {kind} drill"):
                    if kind == "slow":
                        self._hooks.callback(slow_down(state, float(files.read_file(file) or 1)))
                    else:
                        _corrupt_products()

    def after(self, step: int) -> None:
        """Causes kills and hangs just before the step is reported, so that all its work is lost."""
        for fault in self._due(step, ("kill-worker", "kill-host", "hang")):
            if fault.kind == "hang":
                threading.Event().wait()
            if fault.kind == "kill-host":
                os.kill(int(os.environ["SLURMFT_AGENT_PID"]), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)

    def remove_hooks(self) -> None:
        """Takes the drills out of the script's models. A slow host is slowed again next step."""
        self._hooks.close()
        self._host_faults.discard("slow")

    def _due(self, step: int, kinds: tuple[str, ...]) -> list[Fault]:
        """This rank's faults that are due and have not been caused yet.

        A spike strikes every rank, since a later stage might normalise one stage's damage away.
        """
        mine = (
            fault._replace(rank=self._rank)
            for fault in self._faults
            if fault.kind in kinds
            and fault.step == step
            and (fault.rank == self._rank or fault.kind == "spike")
        )
        return [fault for fault in mine if self._is_first(fault)]

    @files.retrying
    def _is_first(self, fault: Fault) -> bool:
        self._folder.mkdir(exist_ok=True)
        try:
            marker(RunDir(self._config.run.dir), fault).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True
