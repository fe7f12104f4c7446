"""Rules that span several keys, and what a resumed run may not change."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from slurmft.config import phases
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


def identity(
    config: Config,
    data_fingerprint: str | None,
    phase_fingerprints: Sequence[str] = (),
    is_split: bool = False,
) -> dict[str, Any]:
    """What makes a run this run. With no fingerprint, a user's script owns model and data.

    `is_split` says that the paths have no weights, and are blended by size for a phase's sake.
    """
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
        "data.block_len": max(phases.block_len(config), config.data.seq_len),
        "is_split": is_split,
        "phases": [
            {
                "start_step": start_step,
                "data.paths": fingerprint,
                "data.seq_len": each.data.seq_len,
                "train.global_batch": each.train.global_batch,
            }
            for (start_step, _, each), fingerprint in zip(
                phases.periods(config)[1:], phase_fingerprints, strict=False
            )
        ],
    }


def check_same_run(
    saved: dict[str, Any], current: dict[str, Any], where: str, step: float = math.inf
) -> None:
    """The run resumes after `step`, so phases that begin later are free to change."""
    if "data.seq_len" in saved:  # A run of format 1 had no phases.
        saved = {"data.block_len": saved["data.seq_len"], "is_split": False} | saved
    changed = [k for k in current if k != "phases" and saved.get(k, current[k]) != current[k]]
    if "data.seq_len" in changed and "data.block_len" in changed:  # One follows from the other.
        changed.remove("data.block_len")
    changes = [_describe_change(key, saved[key], current[key]) for key in changed]
    changes = changes or _changed_phases(saved.get("phases", []), current.get("phases", []), step)
    if not changes:
        return
    advice = "start a new run in another place (checkpoint.warm_start carries the weights over)"
    if set(changed) <= set(phases.KEYS):
        later = "a later step" if step == math.inf else f"a step after {step:,}"
        advice = f"make the change in a [[phases]] table that starts at {later}"
    raise InputError(
        f"cannot resume the run in {where}: {'; '.join(changes)}. Change it back, or {advice}"
    )


def _changed_phases(
    saved: list[dict[str, Any]], current: list[dict[str, Any]], step: float
) -> list[str]:
    begun = ([phase for phase in each if phase["start_step"] <= step] for each in (saved, current))
    for old, new in itertools.zip_longest(*begun, fillvalue={"start_step": math.inf}):
        was, now = old["start_step"], new["start_step"]
        if was < now:
            return [f"phases no longer has the one that began at step {was:,}"]
        if now < was:
            return [f"phases has a new one from step {now:,}, which has been trained already"]
        if changed := [key for key in new if old[key] != new[key]]:
            told = (_describe_change(key, old[key], new[key]) for key in changed)
            return [f"in the phase that began at step {was:,}, {' and '.join(told)}"]
    return []


def _describe_change(key: str, old: Any, new: Any) -> str:
    """The data's fingerprint stands for several keys, and its hashes mean nothing to a person."""
    if key == "is_split":
        key, old, new = "data.shuffle", *("apart" if each else "together" for each in (old, new))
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
