"""Fault-tolerant LLM training on Slurm.

The names in `__all__` are the public Python API. Every submodule is internal and may change.
They load on first use, so that importing slurmft does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slurmft.adapters.protection import protect
    from slurmft.checkpoint.checkpointer import Checkpointer
    from slurmft.config import Config
    from slurmft.data.loader import DataLoader
    from slurmft.errors import Error
    from slurmft.launcher.api import launch, restart
    from slurmft.worker.batches import Batches
    from slurmft.worker.reentry import in_place
    from slurmft.worker.worker import Worker

__version__ = "0.1.0"
__all__ = [
    "Batches",
    "Checkpointer",
    "Config",
    "DataLoader",
    "Error",
    "Worker",
    "in_place",
    "launch",
    "protect",
    "restart",
]

_MODULES = {
    "Batches": "slurmft.worker.batches",
    "Checkpointer": "slurmft.checkpoint.checkpointer",
    "Config": "slurmft.config",
    "DataLoader": "slurmft.data.loader",
    "Error": "slurmft.errors",
    "Worker": "slurmft.worker.worker",
    "in_place": "slurmft.worker.reentry",
    "launch": "slurmft.launcher.api",
    "protect": "slurmft.adapters.protection",
    "restart": "slurmft.launcher.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'slurmft' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
