"""Drives the real controller through a whole run of made-up faults, on a virtual clock.

It writes a run directory for `status` and `dashboard` to show: the run.dir given here, or else
the config's with "-simulated" added. Another run.seed gives other faults. With --seeds it plays
that many, from run.seed on, and writes nothing.

examples: slurmft simulate llama3-405b assume.restart_seconds=120
          slurmft simulate llama3-405b --trace fault_trace.json --compare
          slurmft simulate llama3-405b --seeds 20
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from slurmft.cli import config as config_command
from slurmft.config import Config
from slurmft.config.loading import load
from slurmft.report.text import duration, printable
from slurmft.simulation import seeds, study
from slurmft.simulation.faults import Trace, read_trace
from slurmft.simulation.inputs import inputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    config_command.add_arguments(parser)
    parser.add_argument("--trace", metavar="FILE", type=Path, help="faults, in InfiniteHBD's JSON")
    more = parser.add_mutually_exclusive_group()
    more.add_argument(
        "--compare", action="store_true", help="also try other tiers, spares and shrinking"
    )
    more.add_argument("--seeds", metavar="N", type=int, help="give the mean and worst of N seeds")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")


def run(args: argparse.Namespace) -> int:
    config = load(args.config, args.overrides)
    if not any(word.partition("=")[0].strip().lower() == "run.dir" for word in args.overrides):
        config = replace(config, run=replace(config.run, dir=f"{config.run.dir}-simulated"))
    trace = args.trace and read_trace(args.trace.expanduser(), config.simulate.trace_hosts)
    others = list(study.policies(config)) if args.compare else []
    for each in (config, *(other for _, other in others)):
        study.check(each, trace)
    if args.seeds is not None:
        return _run_seeds(config, trace, args.seeds, args.json)
    result = study.simulate(config, trace, write=True)
    result |= {"run_dir": config.run.dir, "inputs": [i._asdict() for i in inputs(config, trace)]}
    result["policies"] = [_policy("as configured", result)]
    if not args.json:
        print(printable("\n".join(_describe(result))), flush=True)
    if others and not args.json:
        print(f"\n{'policy':<32}{'goodput':>8}{'pace':>9}{'takes':>10}{'requeues':>10}")
        print(_row(result["policies"][0]), flush=True)
    for name, other in others:
        result["policies"].append(
            _policy(name, study.simulate(other, trace, store_only=name == study.STORE_ONLY))
        )
        if not args.json:
            print(_row(result["policies"][-1]), flush=True)
    if args.json:
        print(json.dumps(result))
    return 0


def _run_seeds(config: Config, trace: Trace | None, count: int, as_json: bool) -> int:
    configs, runs = seeds.configs(config, count), []
    if not as_json:
        print(f"SIMULATED\n{'seed':>6}{'goodput':>9}{'takes':>10}{'faults':>8}", end="")
        print(f"{'requeues':>10}  worst incident", flush=True)
    for each in seeds.play(configs, trace):
        runs.append(each)
        if not as_json:
            print(printable(_seed_row(each)), flush=True)
    result = seeds.summarise(runs) | {"inputs": [i._asdict() for i in inputs(config, trace)]}
    print(json.dumps(result) if as_json else printable("\n".join(_describe_seeds(result))))
    return 0


def _seed_row(run: dict[str, Any]) -> str:
    goodput, incident = run["goodput"], run["worst_incident"]
    takes = duration(goodput["wall_seconds"]) if run["state"] == "completed" else run["state"]
    worst = f"{duration(incident['lost_seconds'])}, {incident['kind']}" if incident else "none"
    worst += "; the last checkpoint holds a wrong host's work" * run["undetected_corruption"]
    counts = f"{run['faults']:>8,}{run['requeues']:>10,}"
    return f"{run['seed']:>6}{goodput['fraction']:>9.2%}{takes:>10}{counts}  {worst}"


def _describe_seeds(result: dict[str, Any]) -> Iterator[str]:
    worst = f"{result['worst_goodput']:.2%} at worst, with seed {result['worst_seed']}"
    yield f"\ngoodput     {result['mean_goodput']:.2%} in the mean; {worst}"
    for cause, share in sorted(result["mean_shares"].items(), key=lambda item: -item[1]):
        if cause != "useful" and share >= 0.00005:
            yield f"{'':12}{cause.replace('_', ' '):<17}{share:>8.2%}"
    if incident := result["worst_incident"]:
        cost = f"{duration(incident['lost_seconds'])}, with seed {incident['seed']}"
        yield f"worst       {cost}: {incident['summary']}"
    for run in result["seeds"]:
        if run["state"] != "completed":
            yield f"warning     seed {run['seed']} {run['state']}: {run['reason']}"
    yield ""
    yield from _describe_inputs(result)


def _policy(name: str, result: dict[str, Any]) -> dict[str, Any]:
    done = result["step"] / result["total_steps"]
    return {
        "name": name,
        "state": result["state"],
        "goodput": result["goodput"]["fraction"],
        "wall_seconds": result["goodput"]["wall_seconds"],
        # Unlike goodput, this counts the slower steps of a run that has shrunk as a loss.
        "pace": result["unbroken_seconds"] / result["goodput"]["wall_seconds"] * done,
        "requeues": result["requeues"],
    }


def _row(policy: dict[str, Any]) -> str:
    takes = duration(policy["wall_seconds"]) if policy["state"] == "completed" else policy["state"]
    shares = f"{policy['goodput']:>8.2%}{policy['pace']:>9.2%}"
    return f"{policy['name']:<32}{shares}{takes:>10}{policy['requeues']:>10,}"


def _describe(result: dict[str, Any]) -> Iterator[str]:
    goodput, wall = result["goodput"], result["goodput"]["wall_seconds"]
    yield f"SIMULATED   {result['state']} at step {result['step']:,}: {result['reason']}"
    unbroken = f"the steps alone take {duration(result['unbroken_seconds'])}"
    yield f"goodput     {goodput['fraction']:.2%} of {duration(wall)}; {unbroken}"
    for cause, seconds in sorted(goodput["seconds"].items(), key=lambda item: -item[1]):
        if cause != "useful" and seconds >= 0.005:
            name = cause.replace("_", " ")
            yield f"{'':12}{name:<17}{duration(seconds):>9}{seconds / wall:>8.2%}"
    kinds = Counter(incident["kind"] for incident in result["incidents"]).most_common()
    yield f"faults      {result['faults']:,}, with {result['requeues']:,} requeues"
    yield f"incidents   {', '.join(f'{count:,} {kind}' for kind, count in kinds) or 'none'}"
    if result["undetected_corruption"]:
        yield "warning     the last checkpoint holds a wrong host's work, which nothing caught"
    yield f"run.dir     {result['run_dir']}\n"
    yield from _describe_inputs(result)


def _describe_inputs(result: dict[str, Any]) -> Iterator[str]:
    for each in result["inputs"]:
        yield "{basis:<10}{name:<23}{value:<37} {set_by}".format(**each).rstrip()
