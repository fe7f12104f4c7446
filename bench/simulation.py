"""Simulated goodput at 16,384 chips: against the formula, on a real trace, and by restart time."""

import argparse
import itertools
import time
from pathlib import Path

from common import at_least, at_most

from slurmft import Config
from slurmft.plan import formulas
from slurmft.simulation import study
from slurmft.simulation.faults import Trace, read_trace

HEADLINE = ("assume.step_seconds=6", "assume.restart_seconds=60", "slurm.requeue_seconds=600")
NO_SPIKES = "simulate.spikes_per_day=0"
FORMULA = ("simulate.causes=crashes", NO_SPIKES, "numerics.audit=false")
RESTARTS = (5, 60, 240, 1200)
MORE_RESTARTS = (
    "health.max_restarts=20"  # at 1,200 s a burst of faults breaks five restarts in a row
)
LEVELS = (0.90, 0.97, 0.99)
Curve = list[tuple[float, float]]


def run(trace: Trace | None, *overrides: str) -> tuple[float, float]:
    """Goodput, and the seconds of computing."""
    began = time.perf_counter()
    result = study.simulate(Config.load("llama3-405b", *HEADLINE, *overrides), trace)
    seconds, goodput = time.perf_counter() - began, result["goodput"]
    assert result["state"] == "completed" and not result["undetected_corruption"], result["reason"]
    shares = {c: s / goodput["wall_seconds"] for c, s in goodput["seconds"].items() if s}
    print(
        f"{' '.join(overrides)}: {goodput['wall_seconds'] / 86400:.1f} days, {result['faults']} "
        f"faults, {result['requeues']} requeues, in {seconds:.0f} s\n   ",
        ", ".join(f"{cause} {share:.2%}" for cause, share in shares.items()),
        flush=True,
    )
    return goodput["fraction"], seconds


def crossing(curve: Curve, level: float) -> float | None:
    """Wall time is linear in the restart time, so goodput's inverse is interpolated."""
    for (first, high), (second, low) in itertools.pairwise(curve):
        if high >= level >= low:
            return first + (second - first) * (1 / level - 1 / high) / (1 / low - 1 / high)
    return None


def plot(curves: dict[str, Curve], path: Path) -> None:
    import numpy as np
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7, 4), layout="constrained").subplots()
    between = np.geomspace(RESTARTS[0], RESTARTS[-1], 200)
    for (name, curve), offset in zip(curves.items(), ((5, 4), (-34, -13)), strict=True):
        restarts, goodputs = np.array(curve).T
        (line,) = axes.plot(between, 100 / np.interp(between, restarts, 1 / goodputs), label=name)
        axes.plot(restarts, 100 * goodputs, "o", color=line.get_color())
        for level in LEVELS:
            if seconds := crossing(curve, level):
                axes.plot(seconds, 100 * level, "x", color=line.get_color())
                where = {"xytext": offset, "textcoords": "offset points", "color": line.get_color()}
                axes.annotate(f"{seconds:.0f} s", (seconds, 100 * level), **where)
    for level in LEVELS:
        axes.axhline(100 * level, color="grey", linewidth=0.6, linestyle="--")
    axes.set(xscale="log", xlabel="Assumed restart time, seconds", ylabel="Goodput, %")
    axes.set(title="Simulated: 16,384 chips for two months on the InfiniteHBD trace")
    axes.set_xticks(RESTARTS, map(str, RESTARTS))
    axes.set_yticks([90, 93, 95, 97, 99, 100])
    axes.margins(x=0.1)
    axes.legend(loc="center left")
    axes.figure.savefig(path, dpi=110)


def main() -> None:
    parts = ("formula", "trace", "restarts")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="InfiniteHBD's fault_trace.json")
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--plot", type=Path, default=Path("docs/goodput.png"))
    args = parser.parse_args()
    trace = read_trace(args.trace, 400)
    for stall, restart in ((5, 120), (60, 600)) if "formula" in args.only else ():
        costs = (f"assume.stall_seconds={stall}", f"assume.restart_seconds={restart}")
        waste = 1 - run(None, *costs, *FORMULA)[0]
        formula = formulas.waste(
            stall, restart, formulas.job_mtbf_seconds(Config.load("llama3-405b"))
        )
        what = f"points between {waste:.2%} and the formula's {formula:.2%}"
        at_most(what, 100 * abs(waste - formula), 2)
    if "trace" in args.only:
        results = [run(trace, f"run.seed={seed}") for seed in range(args.seeds)]
        at_least("the lowest goodput on the trace, %", 100 * min(g for g, _ in results), 98)
        at_most("the longest computing, seconds", max(s for _, s in results), 60)
    if "restarts" in args.only:
        variants = {
            "The trace's faults": (MORE_RESTARTS, NO_SPIKES),
            "With an assumed spike in 5 days": (MORE_RESTARTS,),
        }
        curves = {
            name: [(s, run(trace, f"assume.restart_seconds={s}", *more)[0]) for s in RESTARTS]
            for name, more in variants.items()
        }
        for name, curve in curves.items():
            print(name, {f"{level:.0%}": crossing(curve, level) for level in LEVELS})
        plot(curves, args.plot)


if __name__ == "__main__":
    main()
