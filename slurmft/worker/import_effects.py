"""What an import read, changed and produced: the evidence that it may be done ahead of its time."""

import ctypes
import hashlib
import logging
import os
import random
import signal
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import PurePath
from typing import Any

import numpy
import torch

from slurmft.torch_private.compiler import LAZY_FLAG

DEPTH = 4
_ADDRESSES = range(1 << 44, 1 << 47)  # Tables are often keyed by id(), which no two hosts share.
_LABELS = {"SESSION_ID"}  # transformers draws this for the user agent of its downloads.
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_PLAIN = (str, bytes, int, float, type(None), Enum, PurePath, torch.dtype, torch.device)


def is_installed(path: str) -> bool:
    """Whether a file belongs to Python or an installed package, and not to the user's own code."""
    return path.startswith(_STANDARD_LIBRARY) or not {"site-packages", "dist-packages"}.isdisjoint(
        path.split(os.sep)
    )


@dataclass
class Effects:
    modules: dict[str, Any]  # those that were new
    reads: dict[str, str | None]  # environment variables, as they were found
    changes: list[str]  # what else in the process is now different

    def __post_init__(self) -> None:
        # A worker that walked through the modules itself would have to copy their pages.
        self.files = [file for module in self.modules.values() if (file := _file_of(module))]
        # Compiled code can read the environment unseen.
        self.is_native = any(file.endswith(tuple(EXTENSION_SUFFIXES)) for file in self.files)

    def digests(self) -> dict[str, str]:
        """A module's digest is the same in two processes if it came to hold the same values."""
        describer = _Describer(self.modules)
        return {name: describer.digest(module) for name, module in self.modules.items()}


def observe(load: Callable[[], object], state: Callable[[], dict[str, object]]) -> Effects:
    """Calls `load`, and compares `state` before and after."""
    reads: dict[str, str | None] = {}
    environment, plain = dict(os.environ), type(os.environ)

    class Watched(plain):  # type: ignore[valid-type, misc]
        def __getitem__(self, name: str) -> str:
            reads[name] = environment.get(name)
            return super().__getitem__(name)

    known, before = set(sys.modules), state()
    os.environ.__class__ = Watched
    try:
        load()
    finally:
        os.environ.__class__ = plain
    after = state()
    return Effects(
        {name: module for name, module in sys.modules.copy().items() if name not in known},
        reads,
        [name for name, value in before.items() if after.get(name, value) != value],
    )


def settings() -> dict[str, object]:
    """What a script may have set that decides what a later statement computes."""
    return {
        "the default dtype": str(torch.get_default_dtype()),
        "the default device": torch.get_default_device().type,
        "the grad mode": torch.is_grad_enabled(),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "the precision of matmuls": torch.backends.cuda.matmul.fp32_precision,
        "cuDNN's settings": [torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic],
    }


def script_state() -> dict[str, object]:
    """What a script's statements and its imports share, so that their order matters."""
    numpy_state: Any = numpy.random.get_state(legacy=False)
    torch_state = torch.default_generator.get_state()
    return settings() | {
        "the environment": dict(os.environ),
        "the working directory": os.getcwd(),
        "sys.path": list(sys.path),
        "Python's generator": random.getstate(),
        "NumPy's generator": repr(numpy_state),
        # No torch operation can read it safely, since the compiler imports under its fake mode.
        "torch's generator": ctypes.string_at(torch_state.data_ptr(), torch_state.numel()),
        "signal handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "the root logger": (logging.root.level, list(logging.root.handlers)),
    }


def unforkable_state() -> dict[str, object]:
    """What a fork would lose or share. CUDA's driver shows as both threads and open files."""
    return {
        "CUDA": torch.cuda.is_initialized(),
        "the threads": len(os.listdir("/proc/self/task")),
        "the open files": len(os.listdir("/proc/self/fd")),
    }


def bindings() -> dict[str, object]:
    """The functions and switches of every loaded module and class, which an import may patch."""
    found: dict[str, object] = {}
    for name, module in sys.modules.copy().items():
        for key, value in _namespace(module).items():
            if callable(value) or type(value) is bool:
                found[f"{name}.{key}"] = id(value)
            if issubclass(type(value), type) and _namespace(value).get("__module__") == name:
                for member, method in _namespace(value).items():
                    if callable(method):
                        found[f"{name}.{key}.{member}"] = id(method)
    found.pop(LAZY_FLAG, None)
    return found


def _namespace(thing: object) -> dict[str, Any]:
    """Never runs a lazy module's code, as getattr would."""
    try:
        return dict(object.__getattribute__(thing, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _file_of(module: object) -> str | None:
    return file if isinstance(file := _namespace(module).get("__file__"), str) else None


class _Describer:
    """Owns the descriptions made so far, so that a shared table is described only once."""

    def __init__(self, modules: Iterable[str]) -> None:
        self._modules, self._pid = set(modules), os.getpid()
        self._known: dict[tuple[int, int], tuple[object, str]] = {}

    def digest(self, module: object) -> str:
        try:
            return hashlib.sha256(ascii(self.members(module, DEPTH)).encode()).hexdigest()[:32]
        except Exception:  # These are a stranger's objects, and what cannot be read never matches.
            return os.urandom(16).hex()

    def members(self, thing: object, depth: int) -> list[tuple[str, str]]:
        return [
            (name, self._describe(value, depth))
            for name, value in sorted(_namespace(thing).items(), key=lambda item: str(item[0]))
            if name == "__file__" or not (str(name).startswith("__") or name in _LABELS)
        ]

    def _describe(self, value: Any, depth: int) -> str:
        kind = type(value)
        if issubclass(kind, _PLAIN):
            # A library that keeps its process id does so to notice a fork.
            is_local = kind is int and (value in _ADDRESSES or value == self._pid)
            return "local" if is_local else repr(value)
        if (key := (id(value), depth)) not in self._known:
            parts = ascii(list(self._parts(value, depth - 1))) if depth else ""
            text = f"{kind.__qualname__} {hashlib.sha256(parts.encode()).hexdigest()}"
            self._known[key] = (value, text)  # Keeping the value keeps its id from being reused.
        return self._known[key][1]

    def _parts(self, value: Any, depth: int) -> Iterator[object]:
        kind = type(value)
        if kind is dict:
            yield from sorted(self._describe(item, depth + 1) for item in list(value.items()))
        elif kind in (list, tuple, set, frozenset):
            # Order is ignored, since a list that was made from a set has another in each process.
            yield from sorted(self._describe(item, depth) for item in list(value))
        elif kind is types.FunctionType:
            yield value.__code__.co_filename, value.__code__.co_firstlineno
            if value.__module__ in self._modules:
                yield self._describe((value.__defaults__, value.__kwdefaults__), depth)
        elif issubclass(kind, type):
            yield [(base.__module__, base.__qualname__) for base in value.__mro__]
            if _namespace(value).get("__module__") in self._modules:
                yield self.members(value, depth)
        elif kind is numpy.ndarray and not value.dtype.hasobject:
            yield str(value.dtype), value.tobytes()
        elif issubclass(kind, torch.Tensor):
            yield value.dtype, value.device, value.shape
        elif issubclass(kind, (random.Random, numpy.random.Generator, torch.Generator)):
            # Forks would share its stream, so it never matches.
            yield os.urandom(8) if kind is not random.SystemRandom else ""
        elif kind.__module__ in self._modules and not issubclass(kind, types.ModuleType):
            yield self.members(value, depth)
