"""Finds the model among a checkpoint's keys, and gives its tensors the model's own names."""

import re
from collections.abc import Iterable

from slurmft.errors import InputError

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_INNER = ("module", "ema_model", "averaged_model")  # what wrappers call the model in them
_STAGE = re.compile(r"^\[\d+\]\.")


def is_parameter(key: str) -> bool:
    """Whether the key is a parameter's, as far as its name can tell."""
    return key.endswith(("weight", "bias"))


def of_model(keys: Iterable[str], module: str | None) -> dict[str, str]:
    """The keys under `module`, a dotted path into the state, by their names within it."""
    keys = sorted(set(keys))
    owners = sorted({key.rpartition("/")[0].replace("/", ".") for key in keys if is_parameter(key)})
    choices = f"the state has weights under {', '.join(map(repr, owners[:20])) or 'no name'}"
    if module is None:
        if "model" not in owners and len(owners) != 1:
            raise InputError(f"name the model with --module: {choices}")
        module = "model" if "model" in owners else owners[0]
    prefix = module.replace("/", ".") + "." if module else ""
    dotted = {key: _WRAPPERS.sub("", key.replace("/", ".")) for key in keys}
    found = {
        name.removeprefix(prefix): key
        for key, name in dotted.items()
        if (name.startswith(prefix) if prefix else "/" not in key)
    }
    if not found:
        raise InputError(f"there are no tensors under --module {module}: {choices}")
    if all(_STAGE.match(name) for name in found):  # a list of pipeline stages
        merged = {_STAGE.sub("", name): key for name, key in found.items()}
        if len(merged) < len(found):
            raise InputError(f"the modules in {module} share names: choose one, as {module}.[0]")
        found = merged
    return _unwrapped(found)


def _unwrapped(found: dict[str, str]) -> dict[str, str]:
    """Drops wrappers such as DDP and an average of weights, with any counters of their own."""
    while True:
        inner = {name.partition(".")[0] for name in found if "." in name}
        inner -= {"online_model"} if "ema_model" in inner else set()
        own_weights = any(is_parameter(name) for name in found if "." not in name)
        if own_weights or not (wrapper := next((w for w in _INNER if inner == {w}), None)):
            return found
        prefix = wrapper + "."
        found = {n.removeprefix(prefix): key for n, key in found.items() if n.startswith(prefix)}
