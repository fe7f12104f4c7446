"""The versions that each adapter knows, and how it refuses what it cannot protect."""

import functools
import re
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from slurmft.errors import InputError

MAX_LIFT = 0.01  # of the peak learning rate
# From the first minor version to the last. The extras in pyproject.toml state the same.
VERSIONS = {
    "transformers": ((5, 17), (5, 27)),
    "accelerate": ((1, 15), (1, 16)),
    "lightning": ((2, 6), (2, 6)),
    "pytorch-lightning": ((2, 6), (2, 6)),
    "deepspeed": ((0, 20), (0, 20)),
    "megatron-core": ((0, 16), (0, 16)),
    "torchtitan": ((0, 3), (0, 3)),
}


def requirement(package: str) -> str:
    (major, minor), (last_major, last_minor) = VERSIONS[package]
    return f"{package}>={major}.{minor},<{last_major}.{last_minor + 1}"


@functools.cache
def check_version(package: str) -> None:
    """An adapter relies on its framework's private names, and on the order of its calls."""
    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        version = "of unknown version"
    first, last = VERSIONS[package]
    if not first <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= last:
        raise InputError(
            f"slurmft does not know {package} {version}: install '{requirement(package)}'"
        )


def check_rate(scheduler: Any, advice: str) -> None:
    """Refuses a restored LambdaLR whose function now gives a higher rate than the run had reached.

    A framework stretches its schedule over the steps that are added, though nobody asked for that.
    """
    if not (functions := getattr(scheduler, "lr_lambdas", None)):
        return
    peak, old = float(scheduler.base_lrs[0]), float(scheduler.get_last_lr()[0])
    if (new := peak * functions[0](scheduler.last_epoch)) - old > MAX_LIFT * peak:
        raise InputError(
            f"this launch would lift the learning rate from {old:.3g} to {new:.3g} in one step. "
            f"Name the schedule that you mean: {advice}"
        )


def refuse(subject: str, modes: Mapping[str, object]) -> None:
    """Raises if any of the modes, by their descriptions, is in use."""
    if used := [mode for mode, is_used in modes.items() if is_used]:
        raise InputError(
            f"slurmft cannot protect {subject} with {'; nor with '.join(used)}. "
            "See docs/frameworks.md"
        )
