"""A Llama of 1.1B parameters on one GPU: its MFU, what protection costs it, and its recoveries.

docs/benchmarks.md gives the method.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import at_least, at_most, print_table
from gpu_runs import expect, print_incidents, running

from slurmft import Config
from slurmft.config.render import to_toml
from slurmft.train.flops import step_flops

WARM_STEPS = 8
TIMED_STEPS = {"eager": 12, "compiled": 30}
COMMON = ['data.paths=["builtin://python-stdlib"]', "train.steps=1000", "train.warmup_steps=200"]
LLAMA = [  # The shape of TinyLlama.
    *("model.vocab_size=32000", "model.dim=2048", "model.layers=22", "model.ffn_dim=5632"),
    *("model.heads=32", "model.kv_heads=4", "data.seq_len=4096"),
    *("train.global_batch=16", "train.micro_batch=2"),
]
REHEARSAL = ["model.layers=1", "train.dtype=fp32", "train.micro_batch=16"]

# The trainer by itself. In place of its Worker, which would write checkpoints, is one that only
# counts steps, reads the reported numbers, and prints the time at each step's end.
UNPROTECTED = """
import contextlib, runpy, time, slurmft
class Counter(contextlib.AbstractContextManager):
    step = batch_index = 0
    def __init__(self, state, lazy): pass
    def __exit__(self, *error): pass
    def steps(self, total):
        for self.batch_index in range(total):
            yield self.batch_index + 1
    def fetch(self, read):
        return read(self.batch_index)
    def config_at(self, config, step):
        return config
    def report(self, **scalars):
        if "loss" in {name: float(value) for name, value in scalars.items()}:
            print(time.perf_counter(), flush=True)
slurmft.Worker = Counter
runpy.run_module("slurmft.train", run_name="__main__")
"""


def unprotected(config_file: Path, steps: int) -> list[float]:
    env = os.environ | {"SLURMFT_CONFIG": str(config_file), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", UNPROTECTED]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        ends = list(
            map(float, itertools.islice(process.stdout, WARM_STEPS - 1, WARM_STEPS + steps))
        )
        process.kill()
    if len(ends) <= steps:
        raise SystemExit("FAILED the trainer ended too soon")
    return [1e3 * (end - start) for start, end in itertools.pairwise(ends)]


def protected(config_file: Path, steps: int) -> tuple[list[float], float | None, bool]:
    """The steps' times, the peak FLOP/s, and whether the run then recovered from two faults."""
    last = WARM_STEPS + steps
    faults = f"faults=[kill-worker:rank=0,step={last + 1},kill-host:rank=0,step={last + 4}]"
    with running("protected", str(config_file), ["cluster.spares=1", faults], []) as run:
        status = run.until(lambda s: s["step"] >= last)
        rows = run.metrics()[:last]
        print("Step times in ms:", *(f"{row['step_time_ms']:.0f}" for row in rows))
        print("Stalls in ms:", *(f"{row['stall_ms']:.0f}" for row in rows))
        status = run.until(lambda s: sum("first_step" in i["phases"] for i in s["incidents"]) >= 2)
        print_incidents(status)
    kinds = [incident["kind"] for incident in status["incidents"]]
    recovered = expect(kinds == ["worker_exit", "host_lost"], "it recovers from both faults")
    return [row["step_time_ms"] for row in rows[WARM_STEPS:]], rows[0].get("peak_flops"), recovered


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=list(TIMED_STEPS))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    keys = [*COMMON, *(LLAMA if options.device == "cuda" else REHEARSAL)]
    keys += [f"train.device={options.device}", f"train.compile={options.mode == 'compiled'}"]
    with tempfile.TemporaryDirectory() as folder:
        config_file = Path(folder, "llama.toml")
        config_file.touch()
        config = Config.load(str(config_file), *keys)
        config_file.write_text(to_toml(config))
        steps = TIMED_STEPS[options.mode]
        times = {"no protection": unprotected(config_file, steps)}
        print("Step times in ms, unprotected:", *(f"{took:.0f}" for took in times["no protection"]))
        times["default protection"], peak, recovered = protected(config_file, steps)

    rows = {}
    for name, each in times.items():
        mean = statistics.mean(each)
        mfu = 1e5 * step_flops(config) / mean / peak if peak else float("nan")
        rows[name] = [mean, statistics.median(each), max(each), mfu]
    print_table(
        f"{options.mode}, {steps} steps", ["mean ms", "median ms", "worst ms", "MFU %"], rows
    )
    bare, guarded = rows.values()
    if options.mode == "compiled":
        at_least("MFU with default protection, %", guarded[3], 38)
    at_most("added by default protection, %", 100 * (guarded[0] / bare[0] - 1), 1)
    return int(not recovered)


if __name__ == "__main__":
    sys.exit(main())
