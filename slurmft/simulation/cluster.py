"""The truth about the simulated cluster, which the controller never sees."""

import random
import zlib
from collections.abc import Callable, Container
from typing import Literal

import numpy as np

from slurmft.checkpoint.ids import SnapshotId
from slurmft.config import Config
from slurmft.health.findings import Finding
from slurmft.plan import formulas
from slurmft.simulation.clock import Clock
from slurmft.simulation.state import State
from slurmft.simulation.store import Store
from slurmft.simulation.timings import Timings


class Hardware:
    """Owns what is wrong with each host, and when it will be repaired."""

    def __init__(self) -> None:
        self.slow: dict[str, float] = {}  # the share by which each host's steps are longer
        self.wrong: set[str] = set()
        # Where a wrong host errs: in any product; only in training's, at their full size; only in
        # those and not on whole numbers; or only on values that no self-test has.
        self.shows_in: Literal["any product", "training's products", "some values", "audits"]
        self.shows_in = "training's products"
        self.making_nans: set[str] = set()
        self.broken: dict[str, Finding] = {}  # what each host's probes and preflight find
        self.dead: set[str] = set()
        self._repaired_at: dict[str, float] = {}

    def checksum(self, host: str) -> int:
        """The checksum of a product that every sound host computes alike."""
        return zlib.crc32(host.encode()) if host in self.wrong else 0

    def take_for_repair(self, host: str, until: float) -> None:
        self._repaired_at.setdefault(host, until)

    def call_off_repair(self, host: str) -> None:
        """The host is back in the run, so nobody will mend what goes wrong with it now."""
        self._repaired_at.pop(host, None)

    def finish_repairs(self, now: float) -> None:
        for host in [host for host, until in self._repaired_at.items() if until <= now]:
            for table in (self.slow, self.broken, self._repaired_at):
                table.pop(host, None)
            for group in (self.wrong, self.making_nans, self.dead):
                group.discard(host)


class Network:
    """Owns the faults of the network."""

    def __init__(self) -> None:
        self.cut_until: dict[str, float] = {}
        self.lag_seconds: dict[str, float] = {}  # the most that a message is late
        self.controller_cut_until = self.duplicate_chance = 0.0

    def healed_at(self, hosts: Container[str]) -> float:
        """The time from which all of these hosts can reach each other."""
        return max((until for host, until in self.cut_until.items() if host in hosts), default=0.0)


class Cluster:
    """Owns the clock, the random numbers, and everything physical."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.fitted = config  # the config of the current launch, which may have shrunk
        self.timings = Timings.of(config, config)
        self.rng = random.Random(config.run.seed)
        self.noise = np.random.default_rng(config.run.seed)
        self.clock = Clock()
        self.hardware = Hardware()
        self.network = Network()
        self.save_steps: set[int] = set()  # after which the script calls Worker.save
        self.store = Store(config.checkpoint)
        self.states: dict[SnapshotId, State] = {}  # what each snapshot holds
        self.bad_batches: dict[int, Literal["spike", "nan"]] = {}
        self.work = {
            "tokens": float(formulas.step_tokens(config)),
            "flops": formulas.step_flops(config),
            "peak_flops": config.assume.chip_flops * config.parallel.world_size,
        }
        self.jitter: Callable[[], float] = lambda: 0.0  # seconds that are added to each message
        self.is_reentrant = False  # whether the script can recover in place
        self.misses_deadline: Callable[[], bool] = lambda: False  # asked of each survivor
        self.kept_ranks = 0  # how often a rank has recovered in place
        self.start_ticking: Callable[[], None] = lambda: None  # called when something goes wrong
