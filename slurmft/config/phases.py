"""A config's [[phases]], each as the whole config that holds from its step on."""

import math
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from slurmft.config.schema import Config, Phase

KEYS = tuple(f.encode_name for f in msgspec.structs.fields(Phase) if f.name != "start_step")
_MAX_SAMPLES_IN_BLOCK = 16  # of the longest, where a block is to suit several lengths


class Period(NamedTuple):
    """The steps before the first phase, or those of one phase."""

    start_step: int
    steps: int  # how many of the run's steps lie in it, which may be none
    config: Config  # it has no phases

    @property
    def label(self) -> str:
        """What to put before a problem with it."""
        return f"in the phase from step {self.start_step:,}, " if self.start_step > 1 else ""


def periods(config: Config) -> list[Period]:
    """A phase keeps what it does not name, except that other paths drop the earlier weights."""
    configs = [replace(config, phases=())]
    for phase in config.phases:
        data, train = configs[-1].data, configs[-1].train
        if phase.paths is not None:
            data = replace(data, paths=phase.paths, weights=())
        if phase.weights is not None:
            data = replace(data, weights=phase.weights)
        data = replace(data, seq_len=phase.seq_len or data.seq_len)
        train = replace(train, global_batch=phase.global_batch or train.global_batch)
        configs.append(replace(configs[-1], data=data, train=train))
    starts, end = [1, *(phase.start_step for phase in config.phases)], config.train.steps + 1
    return [
        Period(start, max(0, min(following, end) - start), each)
        for start, following, each in zip(starts, [*starts[1:], end], configs, strict=True)
    ]


def number_at(config: Config, step: int) -> int:
    """The index in `periods` of the one that has this step."""
    return sum(phase.start_step <= step for phase in config.phases)


def named_values(phase: Phase) -> dict[str, Any]:
    """What a phase sets, by dotted key, as JSON holds it."""
    values = msgspec.json.decode(msgspec.json.encode(phase))
    return {key: values[key] for key in KEYS if key in values}


def all_paths(config: Config) -> list[str]:
    named = (path for phase in config.phases for path in phase.paths or ())
    return list(dict.fromkeys([*config.data.paths, *named]))


def block_len(config: Config) -> int:
    """data.block_len, or by default whole samples of each phase that reads a source in use."""
    first, *later = (period.config.data for period in periods(config))
    lengths, used = [first.seq_len], set(first.paths)
    for data in later:
        if not data.paths or used.intersection(data.paths):
            lengths.append(data.seq_len)
        used.update(data.paths)
    common, longest = math.lcm(*lengths), max(lengths)
    return config.data.block_len or (
        common if common <= _MAX_SAMPLES_IN_BLOCK * longest else longest
    )


def shuffle(config: Config) -> str:
    """data.shuffle, or by default "apart" if a phase weights the first paths or reads just some."""
    first, *later = (period.config.data for period in periods(config))
    paths = set(first.paths)
    is_apart = any(
        not paths.isdisjoint(data.paths) and (data.weights or not paths.issubset(data.paths))
        for data in later
    )
    return config.data.shuffle or ("apart" if is_apart else "together")
