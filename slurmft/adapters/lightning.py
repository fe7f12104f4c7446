"""Protects Lightning's `Trainer`, from the package `lightning` or `pytorch_lightning`.

The Trainer starts up as it did at step 0, and the Worker restores it after `on_train_start`. Its
own ways of restarting are not used, since they repeat or leave out parts of an epoch. The counters
are set as they were, and the loops are entered with the beginning of the epoch passed over. Each
`advance` that follows an update ends one step and begins the next.
"""

import copy
import csv
import importlib
import inspect
import math
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from slurmft.adapters.attributes import Unsaveable, pack, unpack
from slurmft.adapters.lightning_state import LightningState
from slurmft.adapters.steps import Part, Steps, WentBack, start_persistent_workers
from slurmft.adapters.support import check_version, refuse

Stock = Callable[..., Any]

_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy")
_CALLBACKS = ("BatchSizeFinder", "LearningRateFinder", "ModelPruning", "StochasticWeightAveraging")


def check(trainer: Any) -> None:
    package = _package(trainer).__name__
    check_version(package.partition(".")[0].replace("_", "-"))
    strategy, ranks = trainer.strategy, int(os.environ.get("WORLD_SIZE", 1))
    base = next(k.__name__ for k in type(strategy).__mro__ if k.__module__.startswith(package))
    method = getattr(strategy, "_start_method", "popen")
    callbacks = {kind.__name__ for found in trainer.callbacks for kind in type(found).__mro__}
    modes = {f"the callback {name}": name in callbacks for name in _CALLBACKS}
    modes |= {
        f"the strategy {base}": base not in _STRATEGIES,
        f"processes that it starts by {method}": method != "popen",
        "reload_dataloaders_every_n_epochs": trainer.reload_dataloaders_every_n_epochs,
        f"the device {strategy.root_device}": strategy.root_device.type not in ("cpu", "cuda"),
        f"devices x num_nodes = {trainer.world_size} in a run of {ranks} ranks": (
            trainer.world_size != ranks
        ),
    }
    refuse("a Lightning Trainer", modes)


def train(trainer: Any, stock: Stock, lazy: bool, *args: Any, **kwargs: Any) -> Any:
    if any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks):
        return stock(*args, **kwargs)  # A Tuner's trial is undone when it ends.
    check(trainer)
    with Steps(lazy) as steps:
        _Fit(trainer, steps)
        return stock(*args, **kwargs)


def _package(trainer: Any) -> Any:
    modules = (kind.__module__ for kind in reversed(type(trainer).__mro__))
    module = next(name for name in modules if name.endswith(".trainer.trainer"))
    return importlib.import_module(module.removesuffix(".trainer.trainer"))


class _Fit:
    """Owns the place in Lightning's loops, and the names of the checkpoints that it has written."""

    def __init__(self, trainer: Any, steps: Steps) -> None:
        self._trainer, self._steps, self._lightning = trainer, steps, _package(trainer)
        self._loop = loop = trainer.fit_loop
        self._epoch = epoch = loop.epoch_loop
        self._restored: dict[str, Any] | None = None  # until the loops have taken it up
        self._has_updated = self._has_ended = self._is_resuming = False
        self._files: set[str] = set()
        self._weights = 0  # in matrix products
        self._as_batch: Stock = lambda batch: batch  # A mapping is saved as a dict.
        self._fetch_began_at = 0.0
        # Lightning's own handler of SIGTERM would end the script as if training were over.
        steps.replace(trainer._signal_connector, "register_signal_handlers", lambda: None)
        steps.wrap(trainer._checkpoint_connector, "_select_ckpt_path", self._choose_checkpoint)
        steps.wrap(trainer.strategy, "setup_environment", self._keep_folders)
        steps.wrap(loop, "_load_combined_loader_states", self._follow_loader)
        steps.wrap(loop, "run", self._run)
        steps.wrap(loop, "reset", lambda stock: steps.is_entered or stock())
        steps.wrap(loop, "on_run_start", self._start)
        steps.wrap(loop, "on_advance_start", lambda stock: self._is_resuming or stock())
        steps.wrap(loop, "on_run_end", self._end)
        steps.wrap(epoch, "reset", lambda stock: self._is_resuming or stock())
        steps.wrap(epoch, "on_run_start", self._begin_epoch)
        steps.wrap(epoch, "advance", self._advance)

    def _choose_checkpoint(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        chosen = stock(*args, **kwargs)
        return self._steps.note.checkpoint(os.fspath(chosen) if chosen else None)

    def _keep_folders(self, stock: Stock) -> None:
        """Each start would otherwise log and save into a new `version_N`."""
        check(self._trainer)  # The module's own callbacks have joined by now.
        stock()
        note, left = self._steps.note, []
        for name, logger in self._versioned_loggers().items():
            if (version := note.first_choice(name)) is not None:
                if logger._version not in (None, version):  # as after a `validate`
                    left.append(os.path.join(logger.log_dir, "checkpoints"))
                    logger.finalize("success")
                    logger._experiment = None
                logger._version = version
                if isinstance(logger, self._lightning.loggers.CSVLogger):
                    self._continue_csv(logger)
        for callback in self._checkpointers():
            if callback.dirpath in (None, *left):
                callback.dirpath = note.first_choice(callback.state_key)

    def _continue_csv(self, logger: Any) -> None:
        """A new writer deletes the file that it finds."""
        if not self._trainer.is_global_zero or logger._experiment is not None:
            return
        stock = importlib.import_module(self._lightning.loggers.CSVLogger.__module__)
        methods = {"_check_log_dir_exists": lambda _: None}
        writer = type("ExperimentWriter", (stock.ExperimentWriter,), methods)(logger.log_dir)
        if writer._fs.isfile(writer.metrics_file_path):
            with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
                writer.metrics_keys = next(csv.reader(file), [])
        logger._experiment = writer

    def _follow_loader(self, stock: Stock) -> None:
        stock()
        combined = self._loop._combined_loader
        loader, *others = combined.flattened
        step = self._trainer.lightning_module.training_step
        takes_iterator = "dataloader_iter" in inspect.signature(step).parameters
        modes = {
            "several train loaders": others,
            f"a train loader that is a {type(loader).__name__}": not isinstance(loader, DataLoader),
            "a training_step that takes dataloader_iter": takes_iterator,
        }
        refuse("a Lightning Trainer", modes)
        if type(loader) is DataLoader:  # A callback that peeks into it must not move our place.
            combined._flattened = [loader := copy.copy(loader)]
        self._steps.follow(loader)

    def _run(self, stock: Stock) -> None:
        with self._steps:  # The Worker must be left before Lightning takes the model apart.
            while True:
                try:
                    stock()
                    return
                except WentBack:
                    self._take_up()

    def _start(self, stock: Stock) -> None:
        trainer, steps, epoch = self._trainer, self._steps, self._epoch
        if steps.is_entered:
            return
        stock()
        try:
            self._save_prefetched()
        except Unsaveable as error:
            refuse("a Lightning Trainer", {f"a stream whose batches hold a {error}": True})
        for batch, *_ in self._loop._data_fetcher.batches:
            if isinstance(batch, Mapping):
                self._as_batch = type(batch)
        steps.wrap(epoch.automatic_optimization, "run", self._train_on)
        steps.wrap(epoch.manual_optimization, "run", self._train_on)
        for owner, name, section in (
            (epoch.val_loop, "run", "validation"),
            (trainer, "save_checkpoint", "saving"),
        ):
            steps.declare(owner, name, section)
            steps.wrap(owner, name, self._unless_not_finite)
        for logger in trainer.loggers:
            steps.wrap(logger, "log_metrics", self._log_later)
        for name, logger in self._versioned_loggers().items():
            steps.note.choose(name, logger.version)
        for callback in self._checkpointers():
            steps.note.choose(callback.state_key, str(callback.dirpath))
            steps.wrap(callback, "file_exists", self._file_exists)
            steps.wrap(callback, "_save_checkpoint", self._note_file)
            steps.wrap(callback, "_link_checkpoint", self._note_file)
            if trainer.is_global_zero and callback._fs.exists(callback.dirpath):
                self._files.update(map(os.path.basename, callback._fs.find(callback.dirpath)))
        self._files = trainer.strategy.broadcast(self._files)
        module = trainer.lightning_module
        matrices = (m.weight for m in module.modules() if isinstance(m, nn.Linear))
        self._weights = sum(weight.numel() for weight in matrices)
        self._state = LightningState(trainer, self._lightning)
        steps.state.update(self._state.entries, trainer=Part(self._save, self._load))
        steps.enter(trainer.strategy.root_device, autocasts="16" in str(trainer.precision))
        if steps.worker.step:  # A warm start takes only tensors, and begins at the beginning.
            self._take_up()

    def _take_up(self) -> None:
        """Sets the loops to the restored place. After `WentBack` they have to be left first."""
        assert self._restored
        trainer, saved, fetcher = self._trainer, self._restored, self._loop._data_fetcher
        if saved["has_validated"]:
            trainer.validating = True
            with torch.random.fork_rng(devices=[]):
                self._epoch.val_loop.setup_data()
            combined = self._epoch.val_loop._combined_loader
            start_persistent_workers(() if combined is None else combined.flattened)
        self._restored, trainer.training = None, True
        self._state.load(saved)
        self._has_updated, self._is_resuming = False, not self._has_ended
        trainer.lightning_module.zero_grad()
        if self._has_ended:
            self._reopen_epoch()
        if self._loop.done:
            return
        self._has_ended = False
        fetcher.iterator = iter(fetcher.combined_loader)  # the rest of the saved epoch
        fetcher.fetched, fetcher.done, batches = saved["fetcher"]
        fetcher.batches = [(self._as_batch(batch), *place) for batch, *place in unpack(batches)]
        if self._is_resuming and (bar := trainer.progress_bar_callback):
            bar.on_train_epoch_start(trainer, trainer.lightning_module)

    def _reopen_epoch(self) -> None:
        """If `max_steps` has cut an epoch short and is now higher, that epoch goes on."""
        trainer, progress = self._trainer, self._loop.epoch_progress
        is_over = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if not (is_over or self._epoch._num_ready_batches_reached()):
            self._is_resuming = True
            for counters in (progress.total, progress.current):
                counters.processed -= 1
                counters.completed -= 1

    def _begin_epoch(self, stock: Stock, fetcher: Any) -> None:
        if not self._is_resuming:
            stock(fetcher)
        self._is_resuming = False
        fetcher._start_profiler, fetcher._stop_profiler = self._before_fetch, self._after_fetch

    def _before_fetch(self) -> None:
        self._epoch._on_before_fetch()
        self._fetch_began_at = time.perf_counter()

    def _after_fetch(self) -> None:
        self._steps.add(data_wait_ms=1e3 * (time.perf_counter() - self._fetch_began_at))
        self._epoch._on_after_fetch()

    def _advance(self, stock: Stock, fetcher: Any) -> None:
        steps, epoch = self._steps, self._epoch
        if self._has_updated:
            self._has_updated = False
            steps.end()
        steps.begin(self._steps_left())
        if steps.must_skip:
            self._skip(fetcher)
            return
        begun = epoch.batch_progress.total.ready
        stock(fetcher)
        has_read = epoch.batch_progress.total.ready > begun
        self._has_updated = has_read and not epoch._should_accumulate()

    def _skip(self, fetcher: Any) -> None:
        """Drops one update's batches. Any validation or end of the epoch then follows as usual."""
        epoch, is_whole = self._epoch, False
        while not is_whole:
            next(fetcher)
            epoch.batch_progress.increment_by(1, is_last_batch=fetcher.done)
            is_whole = not epoch._should_accumulate()
        self._steps.skipped += 1
        epoch._batches_that_stepped -= 1  # Lightning is about to count this as an update.
        if epoch._num_ready_batches_reached():
            epoch.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def _steps_left(self) -> float:
        trainer = self._trainer
        total = trainer.estimated_stepping_batches
        if total < 0 or not trainer.lightning_module.automatic_optimization:
            return math.inf
        skipped = 0 if total == trainer.max_steps else self._steps.skipped
        return float(total - skipped - trainer.global_step)

    def _end(self, stock: Stock) -> None:
        self._has_ended = True
        self._steps.end()
        self._steps.close()
        stock()

    def _train_on(self, stock: Stock, *args: Any) -> Any:
        batch = args[-1]["batch"]
        ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
        if isinstance(ids, Tensor):
            replicas = getattr(self._trainer.strategy, "distributed_sampler_kwargs", None) or {}
            tokens = ids.numel() * replicas.get("num_replicas", 1)
            self._steps.add(tokens=tokens, flops=6 * self._weights * tokens)
        output = stock(*args)
        if isinstance(loss := output.get("loss"), Tensor) and loss.numel() == 1:
            self._steps.add(loss=loss.detach().float())
        return output

    def _unless_not_finite(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        steps, trainer = self._steps, self._trainer
        if steps.is_open and steps.config.numerics.check_finite:
            weights = (p for p in trainer.lightning_module.parameters() if p.requires_grad)
            local = (p.to_local() if isinstance(p, DTensor) else p for p in weights)
            is_finite = math.isfinite(steps.loss()) or not steps.checks_loss
            is_finite = is_finite and all(torch.isfinite(p).all() for p in local)
            if not trainer.strategy.reduce_boolean_decision(is_finite):
                steps.end_as_not_finite()
        return stock(*args, **kwargs)

    def _log_later(self, stock: Stock, metrics: Any, *args: Any, **kwargs: Any) -> None:
        line, logger = dict(metrics), stock.__self__  # type: ignore[attr-defined]
        self._steps.log_later(lambda: (stock(line, *args, **kwargs), logger.save()))

    def _file_exists(self, stock: Stock, path: str, trainer: Any) -> bool:
        """A file from steps that were undone is overwritten, where Lightning would add `-v1`."""
        return os.path.basename(path) in self._files and bool(stock(path, trainer))

    def _note_file(self, stock: Stock, trainer: Any, *paths: str) -> None:
        stock(trainer, *paths)
        self._files.add(os.path.basename(paths[-1]))

    def _versioned_loggers(self) -> dict[str, Any]:
        kinds = (self._lightning.loggers.CSVLogger, self._lightning.loggers.TensorBoardLogger)
        found = (logger for logger in self._trainer.loggers if isinstance(logger, kinds))
        return {f"{type(logger).__name__} {logger.root_dir}": logger for logger in found}

    def _checkpointers(self) -> list[Any]:
        kind = self._lightning.callbacks.ModelCheckpoint
        return [callback for callback in self._trainer.callbacks if isinstance(callback, kind)]

    def _save_prefetched(self) -> Any:
        """Lightning reads a stream one batch ahead, to know which is its last."""
        batches = self._loop._data_fetcher.batches
        return pack([(dict(b) if isinstance(b, Mapping) else b, *place) for b, *place in batches])

    def _save(self) -> dict[str, Any]:
        fetcher = self._loop._data_fetcher
        return self._state.save() | {
            "has_ended": self._has_ended,
            "has_validated": self._epoch.val_loop._has_run,
            "fetcher": (fetcher.fetched, fetcher.done, self._save_prefetched()),
            "files": sorted(self._files),
        }

    def _load(self, saved: dict[str, Any]) -> None:
        self._restored, self._has_ended = saved, saved["has_ended"]
        self._files = set(saved["files"])
