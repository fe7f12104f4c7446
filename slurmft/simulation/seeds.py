"""One config under consecutive seeds, on all cores: the mean, the worst, and the worst incident."""

import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from slurmft.config import Config
from slurmft.errors import InputError
from slurmft.simulation import study
from slurmft.simulation.faults import Trace

MAX_SEEDS = 1000
MAX_PROCESSES = 8  # It may well run on a login node.
Result = dict[str, Any]


def configs(config: Config, count: int) -> list[Config]:
    if not 1 <= count <= MAX_SEEDS:
        raise InputError(f"--seeds must be from 1 to {MAX_SEEDS:,}, and is {count:,}")
    seeds = range(config.run.seed, config.run.seed + count)
    return [replace(config, run=replace(config.run, seed=seed)) for seed in seeds]


def play(configs: list[Config], trace: Trace | None) -> Iterator[Result]:
    """Yields each one's result, in order."""
    processes = min(len(configs), len(os.sched_getaffinity(0)), MAX_PROCESSES)
    leave_ctrl_c = (signal.SIGINT, signal.SIG_IGN)  # to this process, which ends the others
    with multiprocessing.get_context("spawn").Pool(processes, signal.signal, leave_ctrl_c) as pool:
        yield from pool.imap(partial(_play_one, trace), configs)


def _play_one(trace: Trace | None, config: Config) -> Result:
    began, result = time.process_time(), study.simulate(config, trace)
    worst = max(result.pop("incidents"), key=_cost, default=None)
    return result | {
        "seed": config.run.seed,
        "worst_incident": worst and worst | {"seed": config.run.seed},
        "cpu_seconds": time.process_time() - began,
    }


def summarise(runs: list[Result]) -> Result:
    accounts = [run["goodput"] for run in runs]
    worst = min(runs, key=lambda run: run["goodput"]["fraction"])
    incidents = filter(None, (run["worst_incident"] for run in runs))
    return {
        "simulated": True,
        "mean_goodput": statistics.mean(each["fraction"] for each in accounts),
        "worst_goodput": worst["goodput"]["fraction"],
        "worst_seed": worst["seed"],
        "worst_incident": max(incidents, key=_cost, default=None),
        "mean_shares": {
            cause: statistics.mean(a["seconds"][cause] / a["wall_seconds"] for a in accounts)
            for cause in accounts[0]["seconds"]
        },
        "seeds": runs,
    }


def _cost(incident: Result) -> float:
    return float(incident["lost_seconds"])
