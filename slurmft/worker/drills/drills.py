"""Fire drills. They only cause the fault: nothing that detects or decides can see this module."""

import math
import os
import random
import signal
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from slurmft.config import Config
from slurmft.config.faults import Fault, parse_fault
from slurmft.history.rundir import RunDir
from slurmft.worker.drills import fault_injection
from slurmft.worker.drills.slowdown import slow_down
from slurmft.worker.guards.nans import weights
from slurmft.worker.guards.switch import Switch

SPIKE_FACTOR = 10.0


def _host_file(config: Config, kind: str) -> Path:
    """Some faults belong to the host, whichever ranks it runs and however often they restart."""
    return RunDir(config.run.dir).faults / f"{kind}-host-{os.environ['SLURMFT_HOST']}"


def afflict_auditor(config: Config) -> None:
    if (config.run.allow_inject or config.faults) and _host_file(config, "sdc").exists():
        _corrupt_products()


def _corrupt_products() -> None:
    """In a place of this host's own, or two wrong hosts would bear each other out."""
    fault_injection.corrupt_products(place=random.Random(os.environ["SLURMFT_HOST"]).random())


class Drills:
    """Owns the faults that are still to come on this rank, and those that it already suffers."""

    def __init__(
        self, config: Config, rank: int, state: dict[str, Any], fence: Callable[[], None]
    ) -> None:
        self._config = config
        self._folder = RunDir(config.run.dir).faults
        self._faults = list(map(parse_fault, config.faults))
        self._rank = rank
        self._state = state
        self._fence = fence
        self._armed = config.run.allow_inject or bool(config.faults)
        self._afflictions: set[str] = set()

    def before(self, step: int, batch: int, injected: Iterable[str]) -> None:
        """Faults in the numbers come before the step's work."""
        if not self._armed:
            return
        for fault in map(parse_fault, injected):
            self._faults.append(fault._replace(step=max(fault.step, step)))
        for fault in self._due(step, ("nan", "spike", "slow", "sdc", "flip")):
            if fault.kind in ("nan", "spike"):
                (self._folder / f"{fault.kind}-batch-{batch}-rank-{fault.rank}").touch()
            elif fault.kind == "flip":
                self._fence()
                with Switch("the flip drill"):
                    fault_injection.flip_parameter(self._state)
            else:
                _host_file(self._config, fault.kind).write_text(str(fault.factor))
        for kind, factor in (("nan", math.nan), ("spike", SPIKE_FACTOR)):
            if (self._folder / f"{kind}-batch-{batch}-rank-{self._rank}").exists():
                self._fence()
                for weight in weights(self._state):
                    weight.mul_(factor)
        for kind in {"slow", "sdc"} - self._afflictions:
            if (file := _host_file(self._config, kind)).exists():
                self._afflictions.add(kind)
                with Switch(f"the {kind} drill"):
                    if kind == "slow":
                        slow_down(self._state, float(file.read_text() or 1))
                    else:
                        _corrupt_products()

    def after(self, step: int) -> None:
        """The others come when its work is done but not yet reported, so that all of it is lost."""
        for fault in self._due(step, ("kill-worker", "kill-host", "hang")):
            if fault.kind == "hang":
                threading.Event().wait()
            if fault.kind == "kill-host":
                os.kill(int(os.environ["SLURMFT_AGENT_PID"]), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)

    def _due(self, step: int, kinds: tuple[str, ...]) -> list[Fault]:
        """Each once. A spike is every rank's: one stage's damage may be normalised away."""
        mine = (
            fault._replace(rank=self._rank)
            for fault in self._faults
            if fault.kind in kinds
            and fault.step == step
            and (fault.rank == self._rank or fault.kind == "spike")
        )
        return [fault for fault in mine if self._is_first(fault)]

    def _is_first(self, fault: Fault) -> bool:
        self._folder.mkdir(exist_ok=True)
        name = f"{fault.kind}-rank-{fault.rank}-step-{fault.step}"
        try:
            (self._folder / name).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True
