"""Everything that `slurmft plan` says of a config, as the JSON that it prints."""

import math
from typing import Any

from slurmft.config import Config
from slurmft.control.snapshots.intervals import durable_seconds, snapshot_steps, young_daly_seconds
from slurmft.plan import formulas
from slurmft.plan.memory import Sizing, peak
from slurmft.protocol.pins import SLOTS_PER_MIRROR, older_budget_bytes, older_slots, slots_per_rank

GB = 1e9
INPUTS = (  # the keys of [assume] that a plan reads
    *("chip_flops", "mfu", "step_seconds", "chip_memory_gb", "runtime_memory_gb"),
    *("chip_mtbf_hours", "stall_seconds", "restart_seconds", "repair_hours", "spare_confidence"),
    *("peer_gb_per_second", "store_gb_per_second", "parameters", "snapshot_bytes_per_parameter"),
)
Sheet = dict[str, Any]


def fill(config: Config, sizing: Sizing | None) -> Sheet:
    """Without `sizing` the model is a user's own, whose state is taken to be spread evenly."""
    ranks, steps = config.parallel.world_size, config.train.steps
    held_bytes = formulas.HELD_BYTES_PER_PARAMETER * formulas.parameters(config)
    rule_flops = formulas.rule_of_thumb_step_flops(config) * steps
    even_bytes = math.ceil(formulas.state_bytes(config) / ranks)
    shard_bytes = max(rank.shard_bytes for rank in sizing.ranks) if sizing else even_bytes
    return {
        "parameters": formulas.parameters(config),
        "tokens": formulas.tokens(config),
        "chips": ranks,
        "hosts": formulas.hosts(config),
        "flops": formulas.step_flops(config) * steps,
        "step_seconds": formulas.step_seconds(config),
        "training_days": formulas.step_seconds(config) * steps / 86400,
        "rule_of_thumb": {
            "flops": rule_flops,
            "training_days": rule_flops / formulas.job_flops_per_second(config) / 86400,
            "state_bytes": held_bytes,
            "state_per_chip_bytes": math.ceil(held_bytes / ranks),
        },
        "chip_memory": _chip_memory(config, sizing) if sizing else None,
        "snapshot_bytes": formulas.state_bytes(config),
        "shard_bytes": shard_bytes,
        **_failures(config),
        **_tiers(config, shard_bytes),
        "assumed": {key: getattr(config.assume, key) for key in INPUTS},
    }


def _chip_memory(config: Config, sizing: Sizing) -> Sheet:
    peaks = {rank.pp_rank: peak(config, sizing, rank) for rank in sizing.ranks}
    fullest = max(peaks, key=lambda place: sum(peaks[place].values()))
    parts = peaks[fullest] | {"runtime": round(config.assume.runtime_memory_gb * GB)}
    return {
        "peak_bytes": sum(parts.values()),
        "fits": sum(parts.values()) <= config.assume.chip_memory_gb * GB,
        "pp_rank": fullest,
        "parts_bytes": parts,
    }


def _snapshot_every_steps(config: Config) -> int:
    step_seconds, mtbf = formulas.step_seconds(config), formulas.job_mtbf_seconds(config)
    best = snapshot_steps(config.assume.stall_seconds, step_seconds, mtbf)
    return config.checkpoint.snapshot_every_steps or best


def _steps(config: Config, seconds: float) -> int:
    return max(1, round(seconds / formulas.step_seconds(config)))


def _failures(config: Config) -> Sheet:
    assume, mtbf = config.assume, formulas.job_mtbf_seconds(config)
    every = _snapshot_every_steps(config)
    interval = every * formulas.step_seconds(config)
    waste = formulas.waste(assume.stall_seconds, assume.restart_seconds, mtbf, interval)
    in_repair = assume.repair_hours * 3600 / mtbf
    return {
        "job_mtbf_hours": mtbf / 3600,
        "young_daly_seconds": young_daly_seconds(assume.stall_seconds, mtbf),
        "snapshot_every_steps": every,
        "waste_fraction": min(1.0, waste),
        "spares_needed": formulas.spares_needed(in_repair, assume.spare_confidence),
    }


def _tiers(config: Config, shard_bytes: int) -> Sheet:
    assume, step_seconds = config.assume, formulas.step_seconds(config)
    host_bytes = shard_bytes * config.cluster.ranks_per_host
    others = formulas.hosts(config) + config.cluster.spares - 1
    mirrors = min(config.checkpoint.peer_replicas, others)
    upload_seconds = formulas.upload_seconds(config)
    best = durable_seconds(upload_seconds, formulas.job_mtbf_seconds(config))
    every = config.checkpoint.durable_every_steps or _steps(config, best)
    snapshot_seconds = _snapshot_every_steps(config) * step_seconds
    older = older_slots(older_budget_bytes(config), host_bytes)
    slots = slots_per_rank(config) + older + mirrors * SLOTS_PER_MIRROR
    return {
        "host_memory_bytes": host_bytes * slots,
        "older_snapshots_bytes": host_bytes * older,
        "peer_copy_seconds": mirrors * host_bytes / (assume.peer_gb_per_second * GB),
        "peer_bytes_per_second": mirrors * host_bytes / snapshot_seconds,
        "durable_every_steps": every,
        "store_write_seconds": upload_seconds,
        "store_bytes_per_second": formulas.state_bytes(config) / (every * step_seconds),
    }
