"""A DeepSpeed engine in the state: its weights, ZeRO's flat partitions, scaler, schedule, counters.

Each rank saves its own tensors where they are, so neither a save nor a restore communicates.
"""

from typing import Any

import torch
from deepspeed import DeepSpeedEngine, PipelineEngine
from torch import Tensor

from slurmft.adapters.support import check_version, refuse
from slurmft.errors import InputError

FORMAT = 1
_COUNTERS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")
_WRAPPERS = ("DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3", "BF16_Optimizer")
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def state_dict(engine: Any) -> dict[str, Any]:
    _check(engine)
    base, weights, scaler = optimizer(engine), _weights(engine), _loss_scaler(engine)
    own = set(map(id, weights.values()))
    masters = dict(enumerate(_masters(engine)))
    return {
        "format": FORMAT,
        "counters": {name: getattr(engine, name) for name in _COUNTERS},
        "module": weights,
        "masters": {number: master for number, master in masters.items() if id(master) not in own},
        "moments": {n: dict(base.state[m]) for n, m in masters.items() if base.state.get(m)},
        "groups": [{k: v for k, v in g.items() if k != "params"} for g in base.param_groups],
        "scaler": {name: getattr(scaler, name) for name in _SCALER_FIELDS if hasattr(scaler, name)},
        "scheduler": engine.lr_scheduler and engine.lr_scheduler.state_dict(),
    }


@torch.no_grad()
def load_state_dict(engine: Any, state: dict[str, Any]) -> None:
    if state["format"] != FORMAT:
        raise ValueError(f"it has format {state['format']}: upgrade slurmft")
    base, masters = optimizer(engine), _masters(engine)
    if engine.zero_optimization_partition_weights():
        engine.optimizer.checkpoint_event_prologue()  # This drops any gathered copies.
        engine.optimizer.invalidate_secondary_tensor()
    pairs = [(weight, state["module"][name]) for name, weight in _weights(engine).items()]
    for own, saved in pairs + [(masters[n], saved) for n, saved in state["masters"].items()]:
        if saved is not own:
            own.copy_(saved)
    for number, master in enumerate(masters):
        if number in state["moments"]:
            base.state[master].update(state["moments"][number])
        else:
            base.state.pop(master, None)
    for group, saved in zip(base.param_groups, state["groups"], strict=True):
        group.update(saved)
    for name, value in state["scaler"].items():
        setattr(_loss_scaler(engine), name, value)
    if engine.lr_scheduler:
        engine.lr_scheduler.load_state_dict(state["scheduler"])
    for name, count in state["counters"].items():
        setattr(engine, name, count)


def optimizer(engine: Any) -> Any:
    return getattr(engine.optimizer, "optimizer", engine.optimizer)


def scales_loss(engine: Any) -> bool:
    return bool(engine.fp16_enabled())


def _check(engine: Any) -> None:
    check_version("deepspeed")
    if not isinstance(engine, DeepSpeedEngine):
        raise InputError(
            f"cannot save a {type(engine).__name__}: put only the DeepSpeed engine in the state, "
            "which holds its optimizer and its scheduler"
        )
    wrapper = engine.optimizer
    kind, offloads = (
        type(wrapper).__name__,
        (engine.zero_offload_param(), engine.zero_offload_optimizer()),
    )
    scalers = (
        engine.torch_autocast_z0_gradscaler,
        getattr(wrapper, "torch_autocast_gradscaler", 0),
    )
    modes = {
        "pipeline parallelism": isinstance(engine, PipelineEngine),
        f"the optimizer {kind}": kind not in _WRAPPERS
        and not isinstance(wrapper, torch.optim.Optimizer),
        "offloading to NVMe": any(part and part.device == "nvme" for part in offloads),
        "offloading a part of the optimizer": getattr(wrapper, "backup_optimizer", None),
        "ZenFlow": engine.zenflow,
        "Muon": getattr(wrapper, "use_muon", False) or "Muon" in type(optimizer(engine)).__name__,
        "torch_autocast in fp16": any(scalers),
    }
    refuse("a DeepSpeed engine", modes)
    is_counted = engine._is_gradient_accumulation_boundary is None
    is_midway = engine.micro_steps % engine.gradient_accumulation_steps()
    if is_counted and engine.managed_gradient_accumulation() and is_midway:
        raise InputError(
            "cannot save a DeepSpeed engine between two batches of one update, since no gradients "
            f"are saved: train on {engine.gradient_accumulation_steps()} batches in each step"
        )


def _weights(engine: Any) -> dict[str, Tensor]:
    """Under ZeRO 3 a parameter is empty, and this rank's part of it is its `ds_tensor`."""
    found = engine.module.state_dict(keep_vars=True)
    return {name: getattr(item, "ds_tensor", item) for name, item in found.items()}


def _masters(engine: Any) -> list[Tensor]:
    """What the optimizer updates. ZeRO 3 lends them to it one at a time."""
    if engine.zero_optimization_partition_weights():
        return list(engine.optimizer.fp32_partitioned_groups_flat)
    return [master for group in optimizer(engine).param_groups for master in group["params"]]


def _loss_scaler(engine: Any) -> Any:
    return getattr(engine.optimizer, "loss_scaler", None)
