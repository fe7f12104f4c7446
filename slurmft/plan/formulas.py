"""The arithmetic of a run, from its config alone.

With `assume.parameters` the model is a user's own, and rules of thumb stand in for the trainer.
Phases give steps other sizes, so a step's tokens, FLOPs and seconds are means over the run.
"""

import itertools
import math
from statistics import NormalDist

from slurmft.config import Config
from slurmft.config.phases import periods
from slurmft.config.ranks import node_count
from slurmft.control.snapshots.intervals import young_daly_seconds
from slurmft.train import flops
from slurmft.train.parameters import SAVED_BYTES_PER_PARAMETER, distinct, held

HELD_BYTES_PER_PARAMETER = SAVED_BYTES_PER_PARAMETER + 4  # and a gradient, which no snapshot needs


def hosts(config: Config) -> int:
    """The number of hosts that train, without the spares."""
    return node_count(config)


def parameters(config: Config) -> int:
    return math.ceil(config.assume.parameters) or distinct(config.model)


def held_parameters(config: Config) -> int:
    return math.ceil(config.assume.parameters) or held(config.model)


def tokens(config: Config) -> int:
    return sum(n * each.train.global_batch * each.data.seq_len for _, n, each in periods(config))


def step_tokens(config: Config) -> float:
    return tokens(config) / config.train.steps


def rule_of_thumb_step_flops(config: Config) -> float:
    return 6.0 * parameters(config) * step_tokens(config)


def _phase_flops(config: Config) -> list[tuple[float, float]]:
    """Each phase's share of the steps, and the FLOPs of one of them."""
    of = rule_of_thumb_step_flops if config.assume.parameters else flops.step_flops
    return [(n / config.train.steps, of(each)) for _, n, each in periods(config) if n]


def step_flops(config: Config) -> float:
    return sum(share * each for share, each in _phase_flops(config))


def job_flops_per_second(config: Config) -> float:
    return config.parallel.world_size * config.assume.chip_flops * config.assume.mfu


def step_seconds(config: Config) -> float:
    if largest_seconds := config.assume.step_seconds:
        return largest_seconds * (step_flops(config) / max(f for _, f in _phase_flops(config)))
    return step_flops(config) / job_flops_per_second(config)


def state_bytes(config: Config) -> int:
    """One snapshot of the whole job. Each replica of the model saves its own copy."""
    assume = config.assume
    each = assume.snapshot_bytes_per_parameter if assume.parameters else SAVED_BYTES_PER_PARAMETER
    return math.ceil(held_parameters(config) * each * config.parallel.dp_replicas)


def upload_seconds(config: Config) -> float:
    return state_bytes(config) / (config.assume.store_gb_per_second * 1e9)


def kept_checkpoints(config: Config) -> int:
    """The most that retention leaves at the end of a run with no failures."""
    keep, steps = config.checkpoint, config.train.steps
    days = math.ceil(steps * step_seconds(config) / 86400) if keep.keep_daily else 0
    milestones = steps // keep.keep_every_steps if keep.keep_every_steps else 0
    return min(steps, keep.keep_last + days + milestones)


def job_mtbf_seconds(config: Config) -> float:
    return config.assume.chip_mtbf_hours * 3600 / config.parallel.world_size


def waste(
    stall_seconds: float,
    restart_seconds: float,
    mtbf_seconds: float,
    interval_seconds: float | None = None,
) -> float:
    """The share of wall time lost, by default at the best interval. A first-order formula."""
    if interval_seconds is None:
        interval_seconds = young_daly_seconds(stall_seconds, mtbf_seconds)
    saving = stall_seconds / interval_seconds if stall_seconds else 0.0
    return saving + (interval_seconds / 2 + restart_seconds) / mtbf_seconds


def spares_needed(mean_in_repair: float, confidence: float) -> int:
    """The fewest with which that share of failures find one free.

    If failures are independent, the number of hosts in repair is Poisson, whatever the spread of
    repair times. A failure needs one spare more than those have taken.
    """
    if mean_in_repair > 500:  # exp(-mean) nears underflow, and the normal curve is within a host
        spread = NormalDist().inv_cdf(confidence)
        skew = (spread**2 - 1) / 6
        return math.ceil(mean_in_repair + spread * math.sqrt(mean_in_repair) + skew - 0.5) + 1
    below = chance = math.exp(-mean_in_repair)
    for spares in itertools.count(1):
        if below >= confidence:
            break
        chance *= mean_in_repair / spares
        below += chance
    return spares
