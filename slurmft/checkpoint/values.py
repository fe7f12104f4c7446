"""Plain values as MessagePack, with their types and without pickle.

None, bools, 64-bit ints, floats, strings and bytes stand for themselves. Anything else is an array
that starts with the name of its type. Decoding can build only the types named here.
"""

import functools
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path, PosixPath
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from slurmft.errors import CorruptError, InputError

LEAF = ...
"""In the outline of an object's state, stands for something that is saved under its own key."""

_NATIVE = frozenset({type(None), bool, float, str, bytes})
_FACTORIES = {kind.__name__: kind for kind in (int, float, bool, str, list, tuple, set, dict)}
FACTORIES = (None, *_FACTORIES.values())
_encode = msgspec.msgpack.Encoder().encode


@dataclass
class Flattened:
    """Stands for a tensor subclass, whose inner tensors are saved under their own keys."""

    kind: str  # As "module:class".
    names: list[str]
    context: Any
    shape: tuple[int, ...]  # Of this rank's part.
    strides: tuple[int, ...]
    global_shape: tuple[int, ...] | None  # If it is inside a DTensor.


def encode(value: Any, key: str) -> bytes:
    try:
        return _encode(_pack(value))
    except (TypeError, UnicodeEncodeError, RecursionError) as error:
        raise InputError(f"cannot save {key.rstrip('/')}: {error}") from None


def decode(encoded: bytes, key: str) -> Any:
    try:
        return _unpack(msgspec.msgpack.decode(encoded))
    except (ValueError, TypeError, LookupError, RuntimeError, msgspec.DecodeError) as error:
        raise CorruptError(f"the saved value of {key} is malformed: {error!r}") from error


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise InputError(f"torch {torch.__version__} has no dtype {name!r}: upgrade torch")
    return dtype


def _pack(value: Any) -> Any:
    kind = type(value)
    if kind in _NATIVE or (kind is int and -(1 << 63) <= value < 1 << 63):
        return value
    if kind in _TYPES:
        tag, fields, _ = _TYPES[kind]
        return [tag, *fields(value)]
    if isinstance(value, np.generic):
        return ["numpy.scalar", *_array_fields(np.asarray(value))]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ["namedtuple", kind.__name__, _pack(value._fields), *_items(value)]
    raise TypeError(
        f"{kind.__module__}.{kind.__qualname__} is not a tensor or a plain value. Convert it to "
        "one, or give it state_dict() and load_state_dict() methods"
    )


def _unpack(packed: Any) -> Any:
    if type(packed) is not list:
        return packed
    return _BUILDERS[packed[0]]([_unpack(field) for field in packed[1:]])


def _items(items: Iterable[Any]) -> Iterable[Any]:
    return map(_pack, items)


def _sorted_items(items: Iterable[Any]) -> Iterable[Any]:
    # A set's order differs between processes, and equal values must have equal bytes.
    return sorted(map(_pack, items), key=_encode)


def _pairs(mapping: dict[Any, Any]) -> Iterable[Any]:
    return [x if type(x) in _NATIVE else _pack(x) for pair in mapping.items() for x in pair]


def _dict(fields: list[Any]) -> dict[Any, Any]:
    return dict(zip(fields[::2], fields[1::2], strict=True))


def _defaultdict_fields(value: defaultdict[Any, Any]) -> Iterable[Any]:
    factory = value.default_factory
    if factory not in FACTORIES:
        raise TypeError(f"a defaultdict's factory must be one of {', '.join(_FACTORIES)}")
    return [factory and factory.__name__, *_pairs(value)]


def _array_fields(array: np.ndarray) -> Iterable[Any]:
    if array.dtype.hasobject:
        raise TypeError("a numpy array of Python objects is not a plain value")
    descr = array.dtype.str if array.dtype.kind in "iuf" else dtype_to_descr(array.dtype)
    return [_pack(descr), _pack(array.shape), array.tobytes()]


def _array(fields: list[Any]) -> np.ndarray:
    dtype, shape, data = descr_to_dtype(fields[0]), fields[1], fields[2]
    if not dtype.itemsize:  # An empty string, which `frombuffer` will not take.
        return np.zeros(shape, dtype)
    return np.frombuffer(data, dtype).reshape(shape).copy()


@functools.lru_cache(maxsize=256)
def _record(name: str, fields: tuple[str, ...]) -> Any:
    """A class with the same fields, as the script's own is never looked up."""
    return namedtuple(name, fields, rename=True)


_Build = Callable[[list[Any]], Any]
_TYPES: dict[type, tuple[str, Callable[[Any], Iterable[Any]], _Build]] = {
    list: ("list", _items, list),
    tuple: ("tuple", _items, tuple),
    set: ("set", _sorted_items, set),
    frozenset: ("frozenset", _sorted_items, frozenset),
    deque: ("deque", lambda v: [v.maxlen, *_items(v)], lambda f: deque(f[1:], f[0])),
    dict: ("dict", _pairs, _dict),
    OrderedDict: ("OrderedDict", _pairs, lambda f: OrderedDict(_dict(f))),
    Counter: ("Counter", _pairs, lambda f: Counter(_dict(f))),
    defaultdict: (
        "defaultdict",
        _defaultdict_fields,
        lambda f: defaultdict(f[0] and _FACTORIES[f[0]], _dict(f[1:])),
    ),
    int: ("int", lambda v: [hex(v)], lambda f: int(f[0], 16)),
    complex: ("complex", lambda v: [v.real, v.imag], lambda f: complex(*f)),
    range: ("range", lambda v: _items((v.start, v.stop, v.step)), lambda f: range(*f)),
    bytearray: ("bytearray", lambda v: [bytes(v)], lambda f: bytearray(memoryview(f[0]))),
    PosixPath: ("Path", lambda v: [str(v)], lambda f: Path(f[0])),
    np.ndarray: ("numpy.ndarray", _array_fields, _array),
    torch.Size: ("torch.Size", _items, torch.Size),
    torch.dtype: ("torch.dtype", lambda v: [dtype_name(v)], lambda f: dtype_named(f[0])),
    torch.device: ("torch.device", lambda v: [str(v)], lambda f: torch.device(f[0])),
    type(LEAF): ("leaf", lambda v: [], lambda f: LEAF),
    Flattened: ("flattened", lambda v: _items(vars(v).values()), lambda f: Flattened(*f)),
}
_BUILDERS: dict[str, _Build] = {tag: build for tag, _, build in _TYPES.values()}
_BUILDERS["numpy.scalar"] = lambda fields: _array(fields)[()]
_BUILDERS["namedtuple"] = lambda fields: _record(*fields[:2])(*fields[2:])
