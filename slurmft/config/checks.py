"""Rules that span several keys, and what a resumed run may not change."""

import re
from typing import Any

import msgspec

from slurmft.config.faults import parse_fault
from slurmft.config.schema import Config
from slurmft.errors import InputError

MAX_RANKS = 262_144
_FINGERPRINT = re.compile(
    r"(?P<tokens>\d+) tokens, hash (?P<hash>\w+)(, data\.weights (?P<weights>\S+), blend \w+)?"
)


def check_cluster(config: Config) -> None:
    ranks, per_host = config.parallel.world_size, config.cluster.ranks_per_host
    if ranks + config.cluster.spares * per_host > MAX_RANKS:
        raise InputError(f"the limit is {MAX_RANKS:,} ranks, those of spares included")
    if ranks % per_host:
        fits = [count for count in range(1, min(ranks, 16) + 1) if ranks % count == 0]
        raise InputError(
            f"parallel.tp x pp x dp = {ranks} ranks do not fill whole hosts of "
            f"cluster.ranks_per_host = {per_host}; these would: {', '.join(map(str, fits))}"
        )
    try:
        re.compile(config.cluster.domain_pattern)
    except re.error as error:
        raise InputError(f"cluster.domain_pattern is not a regular expression: {error}") from None
    for text in config.faults:
        parse_fault(text, ranks)


def identity(config: Config, data_fingerprint: str | None) -> dict[str, Any]:
    """What makes a run this run. With no fingerprint, a user's script owns model and data."""
    order = {
        "run.seed": config.run.seed,
        "data.skip_batches": [list(span) for span in config.data.skip_batches],
    }
    if data_fingerprint is None:
        return {"trainer": "a script", **order}
    return {
        "trainer": "built-in",
        **order,
        **{f"model.{key}": value for key, value in msgspec.structs.asdict(config.model).items()},
        "data.paths": data_fingerprint,
        "data.seq_len": config.data.seq_len,
        "data.validation_fraction": config.data.validation_fraction,
        "train.global_batch": config.train.global_batch,
    }


def check_same_run(saved: dict[str, Any], current: dict[str, Any], where: str) -> None:
    changes = [
        _describe_change(key, saved[key], value)
        for key, value in current.items()
        if key in saved and saved[key] != value
    ]
    if changes:
        raise InputError(
            f"cannot resume the run in {where}: {'; '.join(changes)}. Change it back, or start a "
            "new run in another place (checkpoint.warm_start carries the weights over)"
        )


def _describe_change(key: str, old: Any, new: Any) -> str:
    """The data's fingerprint stands for several keys, and its hashes mean nothing to a person."""
    was, now = (_FINGERPRINT.fullmatch(str(value)) for value in (old, new))
    if key != "data.paths" or not was or not now:
        return f"{key} was {old!r} and is now {new!r}"
    if was["tokens"] != now["tokens"]:
        counts = (f"{int(found['tokens']):,}" for found in (was, now))
        return "data.paths had {} tokens and now has {}".format(*counts)
    if was["hash"] != now["hash"]:
        return "data.paths has as many tokens as before, but other ones, or in another order"
    if was["weights"] != now["weights"]:
        weights = (found["weights"] or "empty" for found in (was, now))
        return "data.weights was {} and is now {}".format(*weights)
    return "data.weights gives other shares to the files of data.paths"
