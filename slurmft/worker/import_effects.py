"""What an import has changed and produced: the evidence that a process may be forked after it."""

import hashlib
import importlib.util
import os
import pickle
import random
import signal
import sysconfig
import types
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from enum import Enum
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID

import numpy
import torch

DEPTH = 4
_ADDRESSES = range(1 << 44, 1 << 47)  # Tables are often keyed by id(), which no two hosts share.
_LABELS = {"SESSION_ID"}  # transformers draws this for the user agent of its downloads.
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_SLURMFT = str(Path(__file__).parents[1]) + os.sep
_PLAIN = (
    *(str, bytes, bytearray, int, float, complex, type(None), Enum, PurePath),
    *(date, time, timedelta, UUID, numpy.generic, torch.dtype, torch.device),
)


def is_installed(path: str) -> bool:
    """Whether a file belongs to Python or an installed package, and not to the user's own code."""
    return path.startswith(_STANDARD_LIBRARY) or not {"site-packages", "dist-packages"}.isdisjoint(
        path.split(os.sep)
    )


def is_library_file(path: str) -> bool:
    return is_installed(path) or path.startswith(_SLURMFT)


def is_library(module: str) -> bool:
    top = module.partition(".")[0]
    with suppress(ValueError, ImportError):
        if spec := importlib.util.find_spec(top):
            places = [spec.origin] if spec.origin else spec.submodule_search_locations or []
            return all(p in ("built-in", "frozen") or is_library_file(p) for p in places)
    return False


def digests(modules: Mapping[str, object]) -> dict[str, str]:
    """A module's digest is the same in two processes if it came to hold the same values."""
    describer = _Describer(modules)
    return {name: describer.digest(module) for name, module in modules.items()}


def process_state() -> dict[str, object]:
    """What a forked worker would lose, share, or set for itself."""
    return unforkable_state() | {
        "Python's generator": random.getstate(),
        "NumPy's generator": pickle.dumps(numpy.random.get_state(legacy=False)),
        "torch's generator": torch.default_generator.get_state().numpy().tobytes(),
        "signal handlers": [signal.getsignal(number) for number in signal.valid_signals()],
    }


def unforkable_state() -> dict[str, object]:
    """What a fork would lose or share. CUDA's driver shows as both threads and open files."""
    return {
        "CUDA": torch.cuda.is_initialized(),
        "the threads": len(os.listdir("/proc/self/task")),
        "the open files": len(os.listdir("/proc/self/fd")),
    }


def _namespace(thing: object) -> dict[str, Any]:
    """Never runs a lazy module's code, as getattr would."""
    try:
        return dict(object.__getattribute__(thing, "__dict__"))
    except (AttributeError, TypeError):
        return {}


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
        if kind in (dict, OrderedDict, defaultdict):
            yield from sorted(self._describe(item, depth + 1) for item in list(value.items()))
        elif kind in (list, tuple, set, frozenset, deque):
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
        elif issubclass(kind, numpy.random.RandomState):
            # Libraries keep NumPy's global one, which each worker seeds anew.
            yield pickle.dumps(value.get_state(legacy=False))
        elif issubclass(kind, (numpy.random.BitGenerator, numpy.random.SeedSequence)):
            yield repr(value.state)
        elif kind in (types.SimpleNamespace, Namespace) or (
            kind.__module__ in self._modules and not issubclass(kind, types.ModuleType)
        ):
            yield self.members(value, depth)
