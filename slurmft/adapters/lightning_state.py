"""What a Lightning Trainer holds between two batches, which is more than its checkpoints do."""

import builtins
import dataclasses
import importlib
from collections import defaultdict
from typing import Any

import torch
from torchmetrics import Metric

from slurmft.adapters.attributes import (
    Attributes,
    ModuleSettings,
    Unsaveable,
    by_name,
    generators,
    numbered,
    pack,
    stateful_parts,
    unpack,
)
from slurmft.errors import InputError

_LOOP_FIELDS = (
    *("_restarting", "_loaded_from_state_dict", "_resuming_from_checkpoint", "_restart_stage"),
    *("_batches_that_stepped", "_skip_next_val", "_has_run"),
)
_LOGGER_FIELDS = (
    *("_progress_bar_metrics", "_logged_metrics", "_callback_metrics"),
    *("_current_fx", "_first_loop_iter"),
)
_RESULT_FIELDS = ("value", "cumulated_batch_size", "has_reset", "_update_count", "_forward_cache")
# ModelCheckpoint's own state leaves these out.
_CALLBACK_FIELDS = (
    *("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation"),
    "current_score",
)


class LightningState:
    """Owns the state's entries, and the first attributes of the module and of the callbacks."""

    def __init__(self, trainer: Any, lightning: Any) -> None:
        self._trainer, module = trainer, trainer.lightning_module
        results = f"{lightning.__name__}.trainer.connectors.logger_connector.result"
        self._results = importlib.import_module(results)
        self._saver = lightning.callbacks.ModelCheckpoint
        epoch = trainer.fit_loop.epoch_loop
        self._loops = {
            "fit": trainer.fit_loop,
            "epoch": epoch,
            "validation": epoch.val_loop,
            "automatic": epoch.automatic_optimization,
            "manual": epoch.manual_optimization,
        }
        owners = by_name([*trainer.callbacks, *filter(None, [trainer.datamodule])])
        bases = (lightning.Callback.state_dict, lightning.LightningDataModule.state_dict)
        self._stateful = {n: o for n, o in owners.items() if type(o).state_dict not in bases}
        self._attributes = {
            name: Attributes(owner)
            for name, owner in owners.items()
            if name not in self._stateful and _first_stock_class(owner, lightning) == "Callback"
        }
        ignored = {*vars(lightning.LightningModule()), "_compiled_call_impl"}
        self._attributes[""] = Attributes(module, ignored=ignored)
        self._settings = ModuleSettings(module)
        self._metrics = {n: m for n, m in module.named_modules() if isinstance(m, Metric)}
        self.entries: dict[str, Any] = {
            "model": trainer.strategy.model,
            "scaler": getattr(trainer.precision_plugin, "scaler", None),
            **numbered("optimizer", trainer.optimizers),
            **numbered("scheduler", [c.scheduler for c in trainer.lr_scheduler_configs]),
            **generators(owners, module),
        }
        # A callback that has a `state_dict` speaks for all that it holds, except for modules.
        held = stateful_parts(owners | {"module": module}, list(self.entries.values()))
        for path, part in held.items():
            if path.rpartition(".")[0] not in self._stateful or isinstance(part, torch.nn.Module):
                self.entries[path] = part

    def save(self) -> dict[str, Any]:
        trainer, validation = self._trainer, self._loops["validation"]
        large: list[torch.Tensor] = []
        return {
            "trainer": (bool(trainer.should_stop), trainer.accumulate_grad_batches),
            "loops": {name: _save_loop(loop) for name, loop in self._loops.items()},
            "validated_batches": dict(validation._seen_batches_per_dataloader),
            "logged": pack(_fields(trainer._logger_connector, _LOGGER_FIELDS)),
            "results": {
                key: _save_result(result)
                for key, result in self._loops["epoch"]._results.items()
                if result.meta.sync.group is None
            },
            "metrics": {
                name: pack(_fields(metric, [*metric._defaults, "_update_count"]), large)
                for name, metric in self._metrics.items()
            },
            "stateful": {name: _save_own(name, owner) for name, owner in self._stateful.items()},
            "settings": self._settings.save(),
            "attributes": {name: part.save() for name, part in self._attributes.items()},
        }

    def load(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        trainer.should_stop, accumulation = saved["trainer"]
        if any(type(c).__name__ == "GradientAccumulationScheduler" for c in trainer.callbacks):
            trainer.accumulate_grad_batches = accumulation
        for name, loop in self._loops.items():
            fields, progress = saved["loops"][name]
            vars(loop).update(fields)
            for field, counters in progress.items():
                getattr(loop, field).load_state_dict(counters)
        seen = defaultdict(int, saved["validated_batches"])
        self._loops["validation"]._seen_batches_per_dataloader = seen
        vars(trainer._logger_connector).update(unpack(saved["logged"]))
        for name in self._metrics.keys() & saved["metrics"].keys():
            vars(self._metrics[name]).update(unpack(saved["metrics"][name]), _computed=None)
        results = self._loops["epoch"]._results
        results.clear()
        results.update({key: self._result(*item) for key, item in saved["results"].items()})
        for name in self._stateful.keys() & saved["stateful"].keys():
            own, fields = unpack(saved["stateful"][name])
            owner = self._stateful[name]
            vars(owner).update(fields)
            if isinstance(owner, self._saver) and "dirpath" in own:
                own["dirpath"] = owner.dirpath  # In another folder it would forget its best models.
            owner.load_state_dict(own)
        self._settings.load(saved["settings"])
        for name in self._attributes.keys() & saved["attributes"].keys():
            self._attributes[name].load(saved["attributes"][name])

    def _result(self, meta: dict[str, Any], sync: Any, is_tensor: bool, fields: Any) -> Any:
        """Makes what `self.log` has accumulated under one name."""
        is_builtin, name = meta["reduce_fx"]
        reduction = getattr(builtins if is_builtin else torch, name)
        metadata = self._results._Metadata(**meta | {"reduce_fx": reduction})
        should, rank_zero_only = sync
        metadata.sync = self._results._Sync(self._trainer.strategy.reduce, should, rank_zero_only)
        result = self._results._ResultMetric(metadata, is_tensor)
        result.to(self._trainer.strategy.root_device)
        vars(result).update(unpack(fields))
        if not is_tensor:
            result.value = self._trainer.lightning_module.get_submodule(metadata.metric_attribute)
        return result


def _first_stock_class(owner: Any, lightning: Any) -> str:
    """Lightning's own callbacks that have no `state_dict` only show progress or log."""
    kinds = (kind for kind in type(owner).__mro__ if kind.__module__.startswith(lightning.__name__))
    return next(kinds, object).__name__


def _fields(owner: Any, names: Any) -> dict[str, Any]:
    return {name: vars(owner)[name] for name in names if name in vars(owner)}


def _save_loop(loop: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    progress = {n: _counters(v) for n, v in vars(loop).items() if n.endswith("_progress")}
    return _fields(loop, _LOOP_FIELDS), progress


def _counters(progress: Any) -> Any:
    """The same as its `state_dict`, which takes ten times as long."""
    if not dataclasses.is_dataclass(progress):
        return progress
    return {name: _counters(item) for name, item in vars(progress).items()}


def _save_result(result: Any) -> tuple[Any, ...]:
    meta, sync = dict(vars(result.meta)), result.meta.sync
    del meta["_sync"]
    name = meta["reduce_fx"].__name__
    meta["reduce_fx"] = (meta["reduce_fx"] is getattr(builtins, name, None), name)
    fields = _fields(result, _RESULT_FIELDS if result.is_tensor else _RESULT_FIELDS[1:])
    return meta, (sync.should, sync.rank_zero_only), result.is_tensor, pack(fields)


def _save_own(name: str, owner: Any) -> Any:
    try:
        return pack((owner.state_dict(), _fields(owner, _CALLBACK_FIELDS)), [])
    except Unsaveable as error:
        raise InputError(
            f"cannot save {name}: its state_dict holds a {error}, which is not a tensor or a "
            "plain value"
        ) from None
