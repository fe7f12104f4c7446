"""The versions that each adapter knows, and how it refuses what it cannot protect."""

import functools
import re
from collections.abc import Mapping
from importlib import metadata

from slurmft.errors import InputError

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


def refuse(subject: str, modes: Mapping[str, object]) -> None:
    """Raises if any of the modes, by their descriptions, is in use."""
    if used := [mode for mode, is_used in modes.items() if is_used]:
        raise InputError(
            f"slurmft cannot protect {subject} with {'; nor with '.join(used)}. "
            "See docs/frameworks.md"
        )
