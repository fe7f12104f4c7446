"""Protects transformers' `Trainer`, and any subclass that keeps its loop.

The Trainer starts up as it did at step 0, and the Worker restores it after `on_train_begin`. This
file then takes over the loop of epochs, and enters the stock `_run_epoch` at the restored window of
batches. Each call of `get_batch_samples` ends one step and begins the next.
"""

import copy
import itertools
import json
import logging
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers.trainer
from torch.utils.data import DataLoader
from transformers import PrinterCallback, ProgressCallback
from transformers.trainer_utils import get_last_checkpoint

from slurmft.adapters.attributes import (
    Attributes,
    ModuleSettings,
    by_name,
    generators,
    stateful_parts,
)
from slurmft.adapters.steps import Part, Steps, WentBack, number, start_persistent_workers
from slurmft.adapters.support import check_rate, check_version, refuse

Stock = Callable[..., Any]

# These fields of TrainerState are progress. The others follow from the script's arguments.
_PROGRESS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step", "best_model_checkpoint", "stateful_callbacks"),
)
# These begin with other values in a process that has loaded one of the Trainer's checkpoints.
_COUNTERS = ("_globalstep_last_logged", "_initial_global_step", "_initial_num_input_tokens_seen")
_MACHINERY = (
    *("args", "control", "state", "push_in_progress", "_eval_dataloaders"),
    *("data_collator", "train_dataset", "eval_dataset", "_signature_columns"),
)
_BATCHES_IN_A_SECTION = 1000
log = logging.getLogger(__name__)


def check(trainer: Any) -> None:
    check_version("transformers")
    check_version("accelerate")
    args, fsdp = trainer.args, getattr(trainer.accelerator.state, "fsdp_plugin", None)
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    modes = {
        f"a {name} of its own": not _is_stock(getattr(trainer, name))
        for name in ("_inner_training_loop", "_run_epoch")
    }
    modes |= {
        "auto_find_batch_size": args.auto_find_batch_size,
        "enable_jit_checkpoint": args.enable_jit_checkpoint,
        "deepspeed": trainer.is_deepspeed_enabled,
        "FSDP's first version": trainer.is_fsdp_enabled and getattr(fsdp, "fsdp_version", 1) == 1,
        "a quantized model": getattr(trainer.model, "hf_quantizer", None) is not None,
        f"optim={args.optim.value}": "lomo" in args.optim or "layerwise" in args.optim,
        f"the device {args.device}": args.device.type not in ("cpu", "cuda"),
        f"{args.world_size} process in a run of {ranks} ranks (without GPUs, set use_cpu=True)": (
            args.world_size != ranks
        ),
    }
    refuse("a Trainer", modes)


def train(
    trainer: Any,
    stock: Stock,
    lazy: bool,
    resume_from_checkpoint: Any = None,
    trial: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    check(trainer)
    refuse("a Trainer", {"a hyperparameter search": trial is not None})
    with Steps(lazy) as steps:
        origin, folder = resume_from_checkpoint, trainer.args.output_dir
        if origin is True and os.path.isdir(folder):
            origin = get_last_checkpoint(folder) or True
        if origin is not True:  # If it still is, the Trainer raises its own error.
            origin = steps.note.checkpoint(os.fspath(origin) if origin else None)
        _Training(trainer, steps)
        return stock(origin, trial, *args, **kwargs)


class _Skipped(BaseException):
    """A window of batches has been dropped, so the epoch must be entered again after it."""


class _Training:
    """Owns the place in the Trainer's loop, and the rest of what its checkpoints would hold."""

    def __init__(self, trainer: Any, steps: Steps) -> None:
        self._trainer, self._steps = trainer, steps
        self._epoch = self._window = 0  # of the next batches
        self._ended_with: int | None = None  # `max_steps`, once the loop has ended
        self._unread = 0  # the batches before the place of the Trainer's own checkpoint
        self._is_exhausted = self._is_looping = False
        self._began_at_step = 0
        self._restored_schedule: tuple[int, str] | None = None
        self._history = _LogHistory()
        self._begin_epoch = trainer.callback_handler.on_epoch_begin
        steps.wrap(trainer.callback_handler, "on_train_begin", self._start)

    def _start(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        trainer, steps, handler = self._trainer, self._steps, self._trainer.callback_handler
        loader = handler.train_dataloader
        kind = f"a train loader that is a {type(loader).__name__} and no DataLoader"
        refuse("a Trainer", {kind: not isinstance(loader, DataLoader)})
        trainer.control = stock(*args, **kwargs)
        self._take_over()
        owners = by_name(callback for callback in handler.callbacks if not _is_logger(callback))
        self._model = ModuleSettings(trainer.model)
        self._attributes = {name: Attributes(owner) for name, owner in owners.items()}
        self._attributes[""] = Attributes(trainer, ignored=_MACHINERY, always=_COUNTERS)
        steps.follow(loader)
        steps.state.update(
            model=trainer.model_wrapped,
            optimizer=trainer.optimizer.optimizer,
            scheduler=trainer.lr_scheduler,
            scaler=trainer.accelerator.scaler,
            trainer=Part(self._save, self._load),
        )
        known = [*steps.state.values(), trainer.optimizer]
        owners["trainer"] = trainer
        steps.state.update(stateful_parts(owners, known) | generators(owners, trainer.model))
        # A callback that peeks into the data must not move the saved place.
        steps.replace(handler, "train_dataloader", copy.copy(loader))
        steps.enter(trainer.args.device, autocasts=trainer.args.bf16 or trainer.args.fp16)
        self._check_length()
        return trainer.control

    def _schedule(self) -> tuple[int, str]:
        """The run's length, and the arguments that name a schedule."""
        args = self._trainer.args
        named = [args.lr_scheduler_type, args.lr_scheduler_kwargs, args.warmup_steps]
        return self._trainer.state.max_steps, _json(named)

    def _check_length(self) -> None:
        trainer, (length, named) = self._trainer, self._schedule()
        old_length, old_named = self._restored_schedule or (length, named)
        if length != old_length and named == old_named and trainer._created_lr_scheduler:
            advice = "change lr_scheduler_type, or give the Trainer a scheduler of your own"
            check_rate(trainer.lr_scheduler, advice)

    def _take_over(self) -> None:
        trainer, steps = self._trainer, self._steps
        steps.wrap(trainer, "_run_epoch", self._run_epochs)
        steps.wrap(trainer, "get_batch_samples", self._read)
        steps.wrap(trainer, "training_step", self._training_step)
        steps.wrap(trainer, "floating_point_ops", self._count_flops)
        steps.wrap(trainer, "_maybe_log_save_evaluate", self._after_update)
        steps.wrap(trainer, "_evaluate", self._evaluate)
        steps.wrap(trainer, "_load_rng_state", lambda stock, path: path and stock(path))
        steps.declare(trainer, "evaluate", "validation")
        steps.declare(trainer, "predict", "prediction")
        steps.declare(trainer, "_save_checkpoint", "saving")
        # `_run_epochs` calls this hook itself, and the loader is always at its place already.
        steps.replace(trainer.callback_handler, "on_epoch_begin", lambda *given: given[2])
        steps.replace(transformers.trainer, "skip_first_batches", lambda loader, _: loader)
        steps.replace(trainer, "get_resumed_dataloader", lambda loader, _: loader)
        steps.replace(trainer.args, "ignore_data_skip", False)
        for callback in filter(_is_logger, trainer.callback_handler.callbacks):
            steps.wrap(callback, "on_log", self._log_later)
        batch = trainer.args.train_batch_size * trainer.args.gradient_accumulation_steps
        self._replicas = max(1, trainer.get_total_train_batch_size(trainer.args) // batch)

    def _run_epochs(self, stock: Stock, **given: Any) -> None:
        """Runs all the epochs in the Trainer's first call, and then has its own loop stop."""
        trainer, steps, loader = self._trainer, self._steps, given["train_dataloader"]
        size, origin, source = trainer.args.gradient_accumulation_steps, None, loader
        self._windows, self._is_looping = given["num_update_steps_per_epoch"], True
        if not steps.worker.step:
            origin = given["resume_from_checkpoint"]
            self._unread = given["steps_trained_in_current_epoch"]
            self._open_epoch(given["epoch"])
            self._window = self._unread // size
        while self._goes_on(loader):
            try:
                given.update(
                    epoch=self._epoch,
                    epochs_trained=self._epoch,
                    steps_trained_in_current_epoch=self._window * size,
                    train_dataloader=source,
                    resume_from_checkpoint=origin or "",
                )
                origin, source = None, loader
                stock(**given)
                self._end_epoch()
            except _Skipped as skipped:
                (source,) = skipped.args
            except WentBack:
                trainer.model_wrapped.zero_grad()
        steps.close()
        trainer.control.should_training_stop = True
        if (best := trainer.state.best_model_checkpoint) and not os.path.isdir(best):
            log.warning("slurmft: the best checkpoint, %s, was deleted by steps since undone", best)
            trainer.state.best_model_checkpoint = None

    def _goes_on(self, loader: Any) -> bool:
        """A run that has ended goes on if the script now asks for more steps."""
        trainer, state = self._trainer, self._trainer.state
        if state.global_step >= state.max_steps:
            return False
        if self._ended_with is None:
            return True
        if state.global_step < self._ended_with:
            return False
        self._ended_with, trainer.control.should_training_stop = None, False
        if self._window >= self._windows or self._is_exhausted:
            iter(loader)  # The first iterator after a restore is the rest of the saved epoch.
            self._open_epoch(self._epoch + 1)
        return True

    def _open_epoch(self, epoch: int) -> None:
        trainer = self._trainer
        self._epoch, self._window, self._is_exhausted = epoch, 0, False
        trainer.control = self._begin_epoch(trainer.args, trainer.state, trainer.control)

    def _end_epoch(self) -> None:
        """Skipped batches are made up for from one more epoch, so that the schedule ends."""
        trainer, state = self._trainer, self._trainer.state
        extra = math.ceil(self._steps.skipped / self._windows)
        is_last = self._epoch + 1 >= state.num_train_epochs + extra
        if trainer.control.should_training_stop or is_last or state.global_step >= state.max_steps:
            self._ended_with = state.max_steps
            self._steps.end()
        else:
            self._open_epoch(self._epoch + 1)

    def _read(self, stock: Stock, batches: Iterator[Any], count: int, *args: Any) -> Any:
        steps, state = self._steps, self._trainer.state
        while self._unread:
            with steps.section("passing over data"):
                _drop(batches, passed := min(self._unread, _BATCHES_IN_A_SECTION))
            self._unread -= passed
        # After a stream's end the Trainer reads empty windows, which belong to the open step.
        if not self._is_exhausted:
            if state.global_step != self._began_at_step:
                steps.end()
            steps.begin(state.max_steps - state.global_step)
            self._began_at_step = state.global_step
            if steps.must_skip:
                dropped = _drop(batches, count)
                steps.skipped += bool(dropped)
                self._window, self._is_exhausted = self._window + 1, dropped < count
                state.epoch = self._epoch + self._window / self._windows
                raise _Skipped(batches)
        with steps.waiting_for_data():
            samples, items = stock(batches, count, *args)
        self._window, self._is_exhausted = self._window + 1, len(samples) < count
        return samples, items

    def _training_step(self, stock: Stock, model: Any, inputs: Any, *args: Any) -> Any:
        name = getattr(self._trainer.model, "main_input_name", "input_ids")
        if name == "input_ids" and hasattr(inputs, "get") and torch.is_tensor(inputs.get(name)):
            self._steps.add(tokens=inputs[name].numel() * self._replicas)
        loss = stock(model, inputs, *args)
        self._steps.add(loss=loss)  # The Trainer's own logs hide a NaN.
        return loss

    def _count_flops(self, stock: Stock, *args: Any) -> Any:
        if flops := stock(*args):
            self._steps.add(flops=flops * self._replicas)
        return flops

    def _after_update(self, stock: Stock, loss: Any, norm: Any, *args: Any, **kwargs: Any) -> None:
        """The Trainer calls this after each update, and once more at the end of an epoch."""
        if norm is not None and self._steps.is_open:
            self._steps.set(grad_norm=(value := number(norm)))
            if not math.isfinite(value) and self._steps.checks_loss:  # All ranks have this norm.
                self._steps.end_as_not_finite()
        stock(loss, norm, *args, **kwargs)

    def _evaluate(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        """A resumed run is past its `eval_on_start`."""
        return stock(*args, **kwargs) if self._is_looping or not self._steps.worker.step else {}

    def _log_later(self, stock: Stock, args: Any, state: Any, control: Any, **given: Any) -> None:
        state, given["logs"] = copy.copy(state), dict(given["logs"])
        self._steps.log_later(lambda: stock(args, state, control, **given))

    def _save(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "place": (self._epoch, self._window, self._is_exhausted, self._ended_with),
            "progress": _json({name: getattr(trainer.state, name) for name in _PROGRESS}),
            "schedule": self._schedule(),
            "log_history": self._history.save(trainer.state.log_history),
            "control": dict(vars(trainer.control)),
            "model": self._model.save(),
            "attributes": {name: part.save() for name, part in self._attributes.items()},
            "evaluated": list(getattr(trainer, "_eval_dataloaders", ())),
        }

    def _load(self, saved: dict[str, Any]) -> None:
        trainer, state = self._trainer, self._trainer.state
        self._epoch, self._window, self._is_exhausted, self._ended_with = saved["place"]
        self._restored_schedule = saved.get("schedule")  # The first version has none.
        progress = json.loads(saved["progress"])
        progress["stateful_callbacks"] = state.stateful_callbacks | progress["stateful_callbacks"]
        vars(state).update(progress)
        state.log_history[:] = self._history.load(saved["log_history"])
        vars(trainer.control).update(saved["control"])
        self._model.load(saved["model"])
        for name in self._attributes.keys() & saved["attributes"].keys():
            self._attributes[name].load(saved["attributes"][name])
        self._began_at_step = state.global_step
        if trainer.eval_dataset is not None:
            names = [None if name == "eval" else name for name in saved["evaluated"]]
            loaders = (trainer.get_eval_dataloader(name) for name in names)
            start_persistent_workers(getattr(found, "base_dataloader", found) for found in loaders)


class _LogHistory:
    """Owns the Trainer's log as JSON lines, so that a snapshot encodes only the new entries."""

    def __init__(self) -> None:
        self._text, self._count, self._last = b"", 0, None

    def save(self, entries: list[Any]) -> bytes:
        if self._count > len(entries) or (
            self._count and entries[self._count - 1] is not self._last
        ):
            self._text, self._count = b"", 0  # A callback has rewritten the list.
        if added := entries[self._count :]:
            self._text += "".join(_json(entry) + "\n" for entry in added).encode()
            self._count, self._last = len(entries), entries[-1]
        return self._text

    def load(self, text: bytes) -> list[Any]:
        entries = list(map(json.loads, text.splitlines()))
        self._text, self._count, self._last = text, len(entries), entries[-1] if entries else None
        return entries


def _json(value: Any) -> str:
    return json.dumps(value, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))


def _is_stock(method: Any) -> bool:
    code = getattr(method, "__code__", None)
    return code is not None and code.co_filename == transformers.trainer.__file__


def _is_logger(callback: Any) -> bool:
    modules = (kind.__module__ for kind in type(callback).__mro__)
    is_integration = any(name.startswith("transformers.integrations") for name in modules)
    return is_integration or isinstance(callback, PrinterCallback | ProgressCallback)


def _drop(batches: Iterator[Any], count: int) -> int:
    return sum(1 for _ in itertools.islice(batches, count))
