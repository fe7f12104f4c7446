"""Copies of a loader's values as bytes, which can be compared, saved and put back."""

import itertools
import random
from collections import deque
from typing import Any

import numpy as np
import torch

from slurmft.checkpoint import rng, values

Frozen = dict[str, bytes]
"""Values by the path of the attribute that holds each."""

_TAG = "slurmft.frozen"
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


def freeze(value: Any) -> bytes:
    """InputError if the value is not made of plain values, tensors and generators."""
    return values.encode(_pack(value), "the loader's state")


def thaw(frozen: bytes, into: Any = None) -> Any:
    """A generator is set in place if `into` is one of its kind."""
    return _unpack(values.decode(frozen, "the loader's state"), into)


def reseeded(generator: Any, seed: int) -> bytes:
    """The state of a new generator of the same kind."""
    return freeze(_new_generator(_kind(generator), seed))


def _kind(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return f"torch {generator.device.type}"
    if isinstance(generator, np.random.Generator):
        return f"numpy {type(generator.bit_generator).__name__}"
    return "python" if isinstance(generator, random.Random) else "RandomState"


def _new_generator(kind: str, seed: int = 0) -> Any:
    library, _, name = kind.partition(" ")
    if library == "torch":
        return torch.Generator(name).manual_seed(seed)
    if library == "numpy":
        algorithms = {each.__name__: each for each in np.random.BitGenerator.__subclasses__()}
        return np.random.Generator(algorithms[name](seed))
    return random.Random(seed) if library == "python" else np.random.RandomState(seed)


def _pack(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, rng.GENERATORS):
        return (_TAG, "generator", _kind(value), rng.state_of(value))
    if isinstance(value, torch.Tensor):
        data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return (_TAG, "tensor", value.dtype, value.shape, data)
    if kind is itertools.count:  # It tells its next number only in its repr.
        first, _, step = repr(value)[6:-1].partition(",")
        return (_TAG, "count", int(first), int(step or 1))
    if kind in (list, tuple, deque):
        kinds = set(map(type, value))
        if kind is list and kinds == {int} and -(1 << 63) <= min(value) <= max(value) < 1 << 63:
            small = 0 <= min(value) <= max(value) < 1 << 32
            return (_TAG, "integers", np.array(value, np.uint32 if small else np.int64))
        if not kinds <= _SCALARS:
            items = map(_pack, value)
            return deque(items, value.maxlen) if kind is deque else kind(items)
    elif isinstance(value, dict):
        packed = value.copy()
        for name, item in value.items():
            packed[name] = _pack(item)
        return packed
    return value


def _unpack(packed: Any, into: Any = None) -> Any:
    if type(packed) is tuple and packed and type(packed[0]) is str and packed[0] == _TAG:
        match packed[1:]:
            case ("generator", kind, state):
                fits = isinstance(into, rng.GENERATORS) and _kind(into) == kind
                rng.set_state(generator := into if fits else _new_generator(kind), state)
                return generator
            case ("tensor", dtype, shape, data):
                flat = torch.empty(len(data), dtype=torch.uint8)
                flat.numpy()[:] = np.frombuffer(data, np.uint8)
                return flat.view(dtype).view(shape)
            case ("count", first, step):
                return itertools.count(first, step)
            case ("integers", array):
                return array.tolist()
    if type(packed) in (list, tuple):
        return type(packed)(map(_unpack, packed))
    if type(packed) is deque:
        return deque(map(_unpack, packed), packed.maxlen)
    if isinstance(packed, dict):
        for name, item in packed.items():
            packed[name] = _unpack(item)
    return packed
