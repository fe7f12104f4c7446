"""The states of random number generators, as plain values."""

import random
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from slurmft.checkpoint.tensors import small_bytes


@dataclass
class PerRank:
    """A plain value that is restored as a generator is: in place, and each rank's own.

    In another world size it is left as it is, unless all the ranks that saved it agreed.
    """

    value: Any


GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState, PerRank)
_TWISTER = struct.Struct("<625I")


def state_of(generator: Any) -> Any:
    """`generator` is one of GENERATORS, or the module `random` or `numpy.random`."""
    if isinstance(generator, PerRank):
        return generator.value
    if isinstance(generator, torch.Generator):
        return small_bytes(state := generator.get_state()) or state.numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "getstate"):
        version, words, gauss = generator.getstate()
        return version, _TWISTER.pack(*words), gauss
    return generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, PerRank):
        generator.value = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(_tensor(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        version, words, gauss = state
        generator.setstate((version, _TWISTER.unpack(words), gauss))
    else:
        generator.set_state(state)


def _globals() -> dict[str, Any]:
    return {"python": random, "numpy": np.random, "torch": torch.default_generator}


def capture() -> dict[str, Any]:
    """This process's global generators. Of the GPUs', only the current device's."""
    states = {name: state_of(generator) for name, generator in _globals().items()}
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state().numpy().tobytes()
    return states


def same_seed(states: dict[str, Any]) -> dict[str, Any]:
    """The states, among another rank's, whose generator has the same seed in this process.

    Only torch's states tell their seed, in their first bytes.
    """
    now = capture()
    names = {"torch", "cuda"} & now.keys() & states.keys()
    return {name: states[name] for name in names if states[name][:8] == now[name][:8]}


def restore(states: dict[str, Any]) -> None:
    for name, generator in _globals().items():
        if name in states:
            set_state(generator, states[name])
    if "cuda" in states and torch.cuda.is_available():
        torch.cuda.set_rng_state(_tensor(states["cuda"]))


def _tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
