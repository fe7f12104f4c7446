"""What the adapters of trainers share: a `Worker` that is driven from inside a framework's loop.

A step lasts from just before its batches are read until just before the next step's are. So it
includes the logging, evaluation and saving that follow its update, and the turn of an epoch. A
snapshot is then always at the same line of the framework's loop, and no hook is called twice.
"""

import functools
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Self

import torch
from torch.distributed.tensor import DTensor

from slurmft.adapters.notes import LoggedSteps, StartNote
from slurmft.config import Config
from slurmft.errors import InputError
from slurmft.history.rundir import RunDir
from slurmft.train.flops import peak_flops
from slurmft.worker import link
from slurmft.worker.worker import Worker

FORMAT = 1  # of what the adapters put in the state
_has_trained = False


class WentBack(BaseException):
    """The run has restored an earlier step in this process, so the loop must be entered again."""


class Part:
    """An entry of the state that two functions save and load."""

    __slots__ = ("load_state_dict", "state_dict")

    def __init__(self, save: Callable[[], Any], load: Callable[[Any], None]) -> None:
        self.state_dict, self.load_state_dict = save, load


def run_config() -> Config:
    return Config.load(os.environ["SLURMFT_CONFIG"])


class Steps:
    """Owns the Worker, the changes to the framework's objects, and the current step's figures."""

    worker: Worker  # from `follow` on

    def __init__(self, lazy: bool) -> None:
        self.config = config = run_config()
        if link.current and link.current.in_place:
            raise InputError(
                "a framework's Trainer cannot recover in place: remove slurmft.in_place from the "
                "function that trains it"
            )
        if _has_trained:
            raise InputError(
                "a run protects one training, and this script begins a second: start another run "
                "for it, from the first one's saved model"
            )
        if 0 < config.cluster.min_dp < config.parallel.dp:
            raise InputError(
                "a framework's Trainer resumes only with the same number of ranks, since it "
                "counts its own batches: set cluster.min_dp=0"
            )
        logs, is_first = RunDir(config.run.dir).logs, os.environ.get("RANK", "0") == "0"
        self.note = StartNote(logs, is_first)
        self.state: dict[str, Any] = {}
        self.skipped = 0  # the steps' worth of batches that have been dropped
        self.is_entered = self.is_open = False
        self._lazy, self._section = lazy, ""
        self._logged = LoggedSteps(logs, is_first)
        self._exits = ExitStack()
        self._fixed: dict[str, float] = {}
        self._sums: dict[str, Any] = {}
        self._logs: list[Callable[[], object]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self.is_entered = self.is_open = False
        self._exits.__exit__(*error)

    def close(self) -> None:
        """Leaves the Worker, and gives the framework's objects their own methods back."""
        self.__exit__(None, None, None)

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """Sets an object's attribute until the training ends."""
        if name in vars(owner):
            self._exits.callback(vars(owner).__setitem__, name, vars(owner)[name])
        else:
            self._exits.callback(vars(owner).pop, name, None)
        vars(owner)[name] = value

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Has an object's method call `wrapper(method, ...)` instead."""
        stock = getattr(owner, name)
        self.replace(owner, name, functools.wraps(stock)(functools.partial(wrapper, stock)))

    def declare(self, owner: Any, name: str, section: str) -> None:
        """Makes each call of a method a section."""

        def call(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self.section(section):
                return stock(*args, **kwargs)

        self.wrap(owner, name, call)

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        """A method that calls itself, as for several evaluation sets, is counted once."""
        outer, self._section = self._section, name
        try:
            with self.worker.section(name) if self.is_entered and name != outer else nullcontext():
                yield
        finally:
            self._section = outer

    def follow(self, loader: Any) -> None:
        """Call this before the framework first iterates its loader."""
        self.state["adapter"] = Part(lambda: (FORMAT, self.skipped), self._load)
        self.state["loader"] = loader
        self.worker = Worker(self.state, lazy=self._lazy)

    def enter(self, device: torch.device, autocasts: bool) -> None:
        """Restores the state, which must be whole by now."""
        global _has_trained
        self._exits.enter_context(self.worker)
        self.is_entered = _has_trained = True
        self.note.on_restored(self.worker.step)
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
        is_half = autocasts or any(p.itemsize == 2 for p in self.state["model"].parameters())
        if peak := peak_flops(name, "bf16" if is_half else "fp32"):
            self._fixed["peak_flops"] = peak * self.config.parallel.world_size

    def begin(self, steps_left: float) -> None:
        """Begins a step, unless one is open. If the run is told to stop, this raises SystemExit."""
        if not self.is_open:
            last = self.worker.step + max(1, steps_left)
            self.worker.begin_step(int(last) if math.isfinite(last) else None)
            self.is_open, self._sums, self._logs = True, {}, []

    @property
    def must_skip(self) -> bool:
        """Whether the next batches are to be dropped. Add one to `skipped` for a step's worth."""
        return self.worker.batch_index - self.worker.step > self.skipped

    def add(self, **amounts: Any) -> None:
        """Adds to the step's metrics. A tensor is read only when the step ends."""
        for name, amount in amounts.items():
            self._sums[name] = self._sums[name] + amount if name in self._sums else amount

    def set(self, **values: Any) -> None:
        self._sums.update(values)

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        began_at = time.perf_counter()
        yield
        self.add(data_wait_ms=1e3 * (time.perf_counter() - began_at))

    def log_later(self, write: Callable[[], object]) -> None:
        """Holds a line of the framework's log back until its step is known to be sound."""
        if self.is_open:
            self._logs.append(write)
        else:
            write()

    def end(self) -> None:
        """Checks and snapshots the open step, if any. Raises WentBack if it was not kept."""
        if not self.is_open:
            return
        worker, self.is_open = self.worker, False
        step, batch = worker.step + 1, worker.batch_index
        worker.report(**self._sums, **self._fixed)
        worker.end_step()
        if worker.step != step:
            raise WentBack
        if self._logs and self._logged.is_new(step, batch, loss := self.loss()):
            for write in self._logs:
                write()
            self._logged.add(step, batch, loss)

    @property
    def checks_loss(self) -> bool:
        """Whether a loss or a gradient norm that is not finite is sure to undo its step."""
        scaler = self.state.get("scaler")
        return self.config.numerics.check_finite and not (scaler and scaler.is_enabled())

    def end_as_not_finite(self) -> None:
        """All ranks call this, so that bad weights are not evaluated, or saved over good ones."""
        self.add(loss=math.nan)
        self.worker.save(self.worker.step + 1)  # A step that is to be saved is judged at once.
        self.end()

    def loss(self) -> float:
        return number(self._sums.get("loss", 0.0))

    def _load(self, saved: tuple[int, int]) -> None:
        if saved[0] != FORMAT:
            raise ValueError(f"it has format {saved[0]}: upgrade slurmft")
        self.skipped = saved[1]


def number(value: Any) -> float:
    return float(value.full_tensor() if isinstance(value, DTensor) else value)


def start_persistent_workers(loaders: Iterable[Any]) -> None:
    """Only the first pass of such a loader draws a seed, and the run has made that pass already."""
    with torch.random.fork_rng(devices=[]):
        for loader in loaders:
            if getattr(loader, "persistent_workers", False):
                iter(loader)
