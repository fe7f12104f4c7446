"""Accelerate's prepared optimizer, which hides the real one and the scaler of fp16 training.

Its prepared models, schedulers and loaders need no adapter.
"""

from typing import Any

from slurmft.errors import InputError

_SCALER = "scaler"


def state_dict(owner: Any) -> dict[str, Any]:
    if type(owner).__name__ == "DeepSpeedOptimizerWrapper":
        raise InputError(
            "cannot save Accelerate's wrapper of a DeepSpeed optimizer: leave it out of the state, "
            "since the prepared model is an engine that holds the optimizer"
        )
    state: dict[str, Any] = owner.state_dict()
    return state | {_SCALER: owner.scaler.state_dict()} if scales_loss(owner) else state


def load_state_dict(owner: Any, state: dict[str, Any]) -> None:
    owner.load_state_dict({name: item for name, item in state.items() if name != _SCALER})
    if _SCALER in state and scales_loss(owner):
        owner.scaler.load_state_dict(state[_SCALER])


def optimizer(owner: Any) -> Any:
    return owner.optimizer


def scales_loss(owner: Any) -> bool:
    return owner.scaler is not None and bool(owner.scaler.is_enabled())
