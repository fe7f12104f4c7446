"""A whole run at its real size, and the same faults under other policies."""

import gc
from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from slurmft.config import Config
from slurmft.config.checks import check_cluster
from slurmft.control import events as ev
from slurmft.control.snapshots.intervals import durable_seconds
from slurmft.errors import InputError
from slurmft.launcher.shrink import smaller_layouts
from slurmft.plan import formulas
from slurmft.report.status import status
from slurmft.simulation.clock import EPOCH
from slurmft.simulation.faults import DAY_SECONDS, Trace, schedule
from slurmft.simulation.inputs import mtbf_seconds
from slurmft.simulation.leaps import Leaps
from slurmft.simulation.merged import MergedFleet
from slurmft.simulation.output import Output
from slurmft.simulation.timings import Timings
from slurmft.simulation.world import World

MAX_DAYS, MAX_FAULTS, MAX_FAULTS_BY_HOSTS = 3650, 20_000, 50_000_000
MAX_CHECKPOINTS = 1_000_000
STORE_ONLY = "store only"
PATIENCE = 5  # a run that takes this many times too long, and a day, is stopped


def unbroken_seconds(config: Config) -> float:
    return config.train.steps * Timings.of(config, config).step_seconds


def check(config: Config, trace: Trace | None) -> None:
    check_cluster(config)
    seconds, simulate = unbroken_seconds(config), config.simulate
    per_second = 1 / mtbf_seconds(config, trace) + simulate.spikes_per_day / DAY_SECONDS
    per_second += 1 / (simulate.job_hours * 3600) if simulate.job_hours else 0
    hosts = formulas.hosts(config) + config.cluster.spares
    limit = min(MAX_FAULTS, MAX_FAULTS_BY_HOSTS // hosts)
    if seconds > MAX_DAYS * DAY_SECONDS or seconds * per_second > limit:
        raise InputError(
            f"{seconds / DAY_SECONDS:,.0f} days with about {seconds * per_second:,.0f} faults are "
            f"past the limits, of {MAX_DAYS:,} days and, on {hosts:,} hosts, {limit:,} faults: "
            "lower train.steps"
        )
    timings = Timings.of(config, config)
    every = config.checkpoint.durable_every_steps or (
        durable_seconds(timings.store_seconds, mtbf_seconds(config, trace)) / timings.step_seconds
    )
    if (count := config.train.steps / max(every, 1)) > MAX_CHECKPOINTS:
        raise InputError(
            f"about {count:,.0f} checkpoints are past the limit of {MAX_CHECKPOINTS:,}: lower "
            "train.steps, or raise checkpoint.durable_every_steps"
        )


def simulate(
    config: Config,
    trace: Trace | None,
    write: bool = False,
    store_only: bool = False,
    every_step: bool = False,
) -> dict[str, Any]:
    """With `write`, it also makes `run.dir`. With `every_step`, no step is passed over."""
    world = World(config, partial(MergedFleet, store_only=store_only), schedule(config, trace))
    if not every_step:
        Leaps(world)
    output = Output(config, world) if write else None
    world.controller.listeners += [output] if output else []
    limit_seconds = PATIENCE * unbroken_seconds(config) + DAY_SECONDS
    too_long = ev.StopRequested(f"it was taking over {PATIENCE} times as long as with no faults")
    world.clock.at(EPOCH + limit_seconds, world.supervisor.stop, too_long)
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)  # Otherwise each wave of messages sets off collections.
    try:
        world.run(limit_seconds + DAY_SECONDS)
    finally:
        gc.set_threshold(*thresholds)
        if output:
            output.close()
    found, stored = status(world.controller.record), world.cluster.store.committed_at
    return {
        "simulated": True,
        **{
            key: found[key]
            for key in ("state", "reason", "step", "total_steps", "goodput", "incidents")
        },
        "faults": world.faults_made,
        "requeues": world.supervisor.requeues,
        "unbroken_seconds": unbroken_seconds(config),
        "undetected_corruption": bool(stored and world.cluster.states[max(stored)].corrupted_by),
    }


def policies(config: Config) -> Iterator[tuple[str, Config]]:
    """Each differs from the config in one respect."""
    checkpoint, cluster = config.checkpoint, config.cluster
    alone, paired = (
        replace(config, checkpoint=replace(checkpoint, peer_replicas=n)) for n in (0, 1)
    )
    yield STORE_ONLY, alone
    yield ("own memory, no peer", alone) if checkpoint.peer_replicas else ("peer memory", paired)
    counts = {0, cluster.spares // 4, max(2 * cluster.spares, 1)} - {cluster.spares}
    for spares in sorted(counts):
        yield f"spares: {spares:,}", replace(config, cluster=replace(cluster, spares=spares))
    shrinking = replace(config, cluster=replace(cluster, min_dp=max(1, config.parallel.dp // 2)))
    if cluster.min_dp:
        yield "no shrinking", replace(config, cluster=replace(cluster, min_dp=0))
    elif any(smaller_layouts(shrinking, builtin=not config.assume.parameters)):
        yield f"shrinking, as far as dp={shrinking.cluster.min_dp}", shrinking
