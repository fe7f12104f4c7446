"""`protect` and `run.attach`: sends a Trainer's `train` or `fit` through its adapter.

The method is replaced in the framework's own class, so that a subclass's code stays outside it.
"""

import functools
import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from slurmft.errors import InputError
from slurmft.worker import link

Trainer = TypeVar("Trainer")

# For each module that defines a `Trainer`: the method that trains, and the adapter.
_FRAMEWORKS = {
    "transformers.trainer": ("train", "slurmft.adapters.transformers"),
    "lightning.pytorch.trainer.trainer": ("fit", "slurmft.adapters.lightning"),
    "pytorch_lightning.trainer.trainer": ("fit", "slurmft.adapters.lightning"),
}
_is_lazy: "WeakKeyDictionary[Any, bool]" = WeakKeyDictionary()  # for each protected Trainer
_protects_all = False


def protect(trainer: Trainer, *, lazy: bool = False) -> Trainer:
    """Makes a transformers or Lightning Trainer fault-tolerant, and returns it.

    `lazy` is as for a `Worker`. Outside `slurmft run` this changes nothing.
    """
    modules = [kind.__module__ for kind in type(trainer).__mro__ if kind.__name__ == "Trainer"]
    if (module := next(filter(_FRAMEWORKS.__contains__, modules), None)) is None:
        raise InputError(
            "slurmft.protect takes a transformers.Trainer or a lightning.Trainer, not a "
            f"{type(trainer).__name__}: use a slurmft.Worker for any other loop"
        )
    if is_under_run():
        importlib.import_module(_FRAMEWORKS[module][1]).check(trainer)
        _intercept(module)
        _is_lazy[trainer] = lazy
    return trainer


def attach() -> None:
    """Protects every Trainer of this process. It imports no framework, but waits for the script."""
    global _protects_all
    _protects_all = True
    for module in _FRAMEWORKS.keys() & sys.modules.keys():  # The zygote has imported these.
        _intercept(module)
    sys.meta_path.insert(0, _Finder)


class _Finder:
    """Finds a Trainer's module as usual, and intercepts its class as soon as that exists."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _FRAMEWORKS or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            _intercept(name)

        loader.exec_module = exec_module
        return spec


def is_under_run() -> bool:
    return link.current is not None


@functools.cache
def _intercept(module: str) -> None:
    name, adapter = _FRAMEWORKS[module]
    kind = sys.modules[module].Trainer
    stock = getattr(kind, name)

    @functools.wraps(stock)
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(stock, trainer)
        if not (_protects_all or trainer in _is_lazy):
            return call(*args, **kwargs)
        lazy = _is_lazy.get(trainer, False)
        return importlib.import_module(adapter).train(trainer, call, lazy, *args, **kwargs)

    setattr(kind, name, train)
