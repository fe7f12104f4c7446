"""Simulated goodput at 16,384 chips: over many seeds, and held to the formula and to every step."""

import argparse
import statistics
from collections import Counter
from pathlib import Path

from common import at_least, at_most, positive

from slurmft import Config
from slurmft.plan import formulas
from slurmft.simulation import seeds, study
from slurmft.simulation.faults import Trace, read_trace

FORMULA = ("simulate.causes=crashes", "simulate.spikes_per_day=0", "numerics.audit=false")
# The mean goodput that is aimed at, by restart time: on the trace, and on Llama 3's mix.
TARGETS = {60: (99.0, 98.5), 20: (99.5, 99.5)}
# Five days on 128 hosts, with a fault in each hour and a half, and a spike a day.
FIVE_DAYS = (
    *("parallel.dp=8", "cluster.spares=12", "assume.step_seconds=6", "train.steps=72000"),
    *("train.global_batch=2048", "data.seq_len=8192"),
    *("assume.chip_mtbf_hours=1500", "simulate.spikes_per_day=1"),
)


def over_seeds(trace: Trace | None, restart_seconds: int, first: int, count: int) -> None:
    config = Config.load(
        "llama3-405b", f"assume.restart_seconds={restart_seconds}", f"run.seed={first}"
    )
    result = seeds.summarise(runs := list(seeds.play(seeds.configs(config, count), trace)))
    worst, faults = result["worst_incident"], sorted(run["faults"] for run in runs)
    name = trace.name if trace else "Llama 3's mix"
    shares = {cause: share for cause, share in result["mean_shares"].items() if share}
    print(
        f"{name}, a restart of {restart_seconds} s, seeds {first} to {first + count - 1}:",
        f"{faults[0]} to {faults[-1]} faults, {sum(run['requeues'] for run in runs)} requeues",
        ", ".join(f"{cause} {share:.3%}" for cause, share in shares.items()),
        f"worst: seed {result['worst_seed']}; seed {worst['seed']}'s {worst['summary']}",
        f"{statistics.mean(run['cpu_seconds'] for run in runs):.1f} s of CPU a run",
        sep="\n    ",
        flush=True,
    )
    at_most("runs that did not complete", sum(run["state"] != "completed" for run in runs), 0)
    at_most("runs that end corrupt", sum(run["undetected_corruption"] for run in runs), 0)
    at_least("mean goodput, %", 100 * result["mean_goodput"], TARGETS[restart_seconds][not trace])
    at_least("worst goodput, %", 100 * result["worst_goodput"], 98)
    at_most("worst incident, hours", worst["lost_seconds"] / 3600, 3)
    at_most("longest computing, seconds", max(run["cpu_seconds"] for run in runs), 60)


def against_the_formula(stall_seconds: int, restart_seconds: int) -> None:
    costs = (f"assume.stall_seconds={stall_seconds}", f"assume.restart_seconds={restart_seconds}")
    config = Config.load("llama3-405b", *costs, *FORMULA)
    waste = 1 - study.simulate(config, None)["goodput"]["fraction"]
    formula = formulas.waste(stall_seconds, restart_seconds, formulas.job_mtbf_seconds(config))
    what = f"points between {waste:.2%} and the formula's {formula:.2%}"
    at_most(what, 100 * abs(waste - formula), 2)


def against_every_step(count: int) -> None:
    kinds, means = [], []
    for name, every_step in (("with shortcuts", False), ("every step", True)):
        configs = seeds.configs(Config.load("llama3-405b", *FIVE_DAYS), count)
        results = [study.simulate(config, None, every_step=every_step) for config in configs]
        incidents = [incident for result in results for incident in result["incidents"]]
        costs = sorted(incident["lost_seconds"] for incident in incidents)
        kinds.append(Counter(incident["kind"] for incident in incidents))
        means.append(100 * statistics.mean(result["goodput"]["fraction"] for result in results))
        tail = ", ".join(f"{cost:.0f}" for cost in costs[-5:])
        print(f"{name}: {means[-1]:.3f}%, {len(costs)} incidents: {dict(kinds[-1].most_common())}")
        print(f"    median {statistics.median(costs):.0f} s, the worst {tail} s", flush=True)
    differing = ((kinds[0] - kinds[1]) + (kinds[1] - kinds[0])).total()
    at_most("incidents that differ in kind, %", 100 * differing / kinds[1].total(), 5)
    at_most("points of goodput between them", abs(means[0] - means[1]), 0.05)


def main() -> None:
    parts = ("seeds", "formula", "shortcuts")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="InfiniteHBD's fault_trace.json")
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=positive, default=20)
    parser.add_argument("--short-seeds", type=positive, default=2, help="seeds for the shortcuts")
    args = parser.parse_args()
    trace = read_trace(args.trace, 400)
    for restart_seconds in TARGETS if "seeds" in args.only else ():
        for faults in (trace, None):
            over_seeds(faults, restart_seconds, args.first, args.seeds)
    for stall_seconds, restart_seconds in ((5, 120), (60, 600)) if "formula" in args.only else ():
        against_the_formula(stall_seconds, restart_seconds)
    if "shortcuts" in args.only:
        against_every_step(args.short_seeds)


if __name__ == "__main__":
    main()
