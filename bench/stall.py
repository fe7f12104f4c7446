"""What a checkpoint costs training, beside torch.save, DCP, torch-checkpointing and a memcpy.

docs/benchmarks.md gives the method. Needs `pip install '.[bench]'`.
"""

import contextlib
import ctypes
import gc
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import savers
import torch
from common import (
    CORES,
    Tensors,
    at_least,
    at_most,
    interleave,
    make_parser,
    make_tensors,
    print_table,
    time_ms,
    workspace,
)
from savers import Saver

from slurmft.checkpoint.slot import Slot

BLOCKING, LAZY, CONTROL = "slurmft", "slurmft, lazy", "no checkpoint"
SAVERS: dict[str, Callable[[Tensors, Path], Saver]] = {
    "torch.save": savers.TorchSave,
    "DCP default": savers.DefaultDcp,
    "DCP tuned, thread": partial(savers.TunedDcp, process=False, lazy=False),
    "DCP tuned, process": partial(savers.TunedDcp, process=True, lazy=False),
    "DCP tuned, process, lazy": partial(savers.TunedDcp, process=True, lazy=True),
    "torch-checkpointing": savers.TorchCheckpointing,
    BLOCKING: partial(savers.Slurmft, lazy=False),
    LAZY: partial(savers.Slurmft, lazy=True),
}
DCP = [name for name in SAVERS if name.startswith("DCP")]
PEERS = [name for name in SAVERS if name not in (BLOCKING, LAZY)]
SMALL_COUNT, SMALL_BYTES = 5000, 16 << 10
STEP_MS = 150
QUIET_STEPS = 2


class Memcpy:
    """The C library's copy of the whole shard, in one piece for each thread, into a warm slot."""

    def __init__(self, nbytes: int) -> None:
        self.source = torch.rand(nbytes // 4)
        self.slot = Slot.create(nbytes, "memcpy")
        self.slot.warm()
        self.target = torch.frombuffer(self.slot.view, dtype=torch.float32)
        self.pool = ThreadPoolExecutor(CORES)

    def stall(self, threads: int) -> list[float]:
        pairs = zip(self.target.chunk(threads), self.source.chunk(threads), strict=True)
        own, *others = [(to.data_ptr(), part.data_ptr(), part.nbytes) for to, part in pairs]

        def copy() -> None:
            futures = [self.pool.submit(ctypes.memmove, *other) for other in others]
            ctypes.memmove(*own)
            for future in futures:
                future.result()

        return [time_ms(copy)]


class Training:
    """On one core: forward and backward passes of a real model, then a write to all the state."""

    def __init__(self, state: Tensors) -> None:
        self.tensors = list(state.values())
        layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
        self.model = torch.nn.TransformerEncoder(layer, 4)
        self.batch = torch.rand(2, 128, 256)
        self.passes = 1
        self.passes = math.ceil(STEP_MS / min(time_ms(self.compute) for _ in range(5)))

    def compute(self) -> None:
        for _ in range(self.passes):
            self.model(self.batch).square().mean().backward()

    def update(self) -> None:
        torch._foreach_add_(self.tensors, 1e-3)

    def step(self) -> None:
        self.compute()
        self.update()

    def cost(self, saver: Saver) -> list[float]:
        """The stall and the training time lost, with training going on until it is durable."""
        quiet = [time_ms(self.step) for _ in range(QUIET_STEPS)]
        start = time.perf_counter()
        stall = time_ms(saver.save)
        self.compute()
        stall += time_ms(saver.fence)
        self.update()
        steps = 1
        while saver.working():
            self.step()
            steps += 1
        saver.wait()
        elapsed = 1e3 * (time.perf_counter() - start)
        quiet += [time_ms(self.step) for _ in range(QUIET_STEPS)]
        tidy(saver)
        return [stall, elapsed - steps * statistics.mean(quiet)]


def tidy(saver: Saver) -> None:
    """Leaves nothing for the next method to pay for."""
    saver.discard()
    os.sync()


def idle_cost(saver: Saver) -> list[float]:
    """The stall and the time until durable, with the fence straight after the call."""
    stall = time_ms(saver.save) + time_ms(saver.fence)
    durable = stall + time_ms(saver.wait)
    tidy(saver)
    return [stall, durable]


@contextlib.contextmanager
def started(
    names: list[str], state: Tensors, folder: Path, warm_ups: int
) -> Iterator[tuple[dict[str, Saver], dict[str, float]]]:
    """The savers, warmed up, and the time from making each one to the end of its first stall."""
    ready, cold = {}, {}
    with contextlib.ExitStack() as stack:
        for number, name in enumerate(names):
            start = time.perf_counter()
            saver = ready[name] = SAVERS[name](state, folder / str(number))
            stack.callback(saver.close)
            cold[name] = 1e3 * (time.perf_counter() - start) + idle_cost(saver)[0]
            for _ in range(warm_ups):
                idle_cost(saver)
        # Or a full collection, which scans all of torch, would land on one method by chance.
        gc.freeze()
        yield ready, cold


def large_tensors(megabytes: int, rounds: int, folder: Path) -> None:
    state = make_tensors(megabytes)
    memcpy = Memcpy(sum(tensor.nbytes for tensor in state.values()))
    floors = {f"memcpy, {n} of {CORES} cores": partial(memcpy.stall, n) for n in sorted({1, CORES})}
    training = Training(state)
    with started(list(SAVERS), state, folder, 1) as (ready, cold):
        idle = interleave({n: partial(idle_cost, s) for n, s in ready.items()} | floors, rounds)
        ready[CONTROL] = Saver(state, folder / "control")
        busy = interleave({n: partial(training.cost, s) for n, s in ready.items()}, rounds)
    print_table(
        f"{megabytes} MB in {len(state)} tensors, steps of {time_ms(training.step):.0f} ms, in ms",
        ["blocking stall", "until durable", "call + fence", "training lost", "first stall"],
        {n: [*idle[n], *busy[n], cold[n]] if n in SAVERS else idle[n] for n in idle},
    )

    stall, best_dcp = idle[BLOCKING][0], min(idle[name][0] for name in DCP)
    print(f"Stall seconds per checkpoint: {stall / 1e3:.4f}, lazy {busy[LAZY][0] / 1e3:.4f}")
    print(f"Training lost with no checkpoint, which is noise: {busy[CONTROL][1]:.2f} ms")
    at_least("fastest DCP blocking stall over ours", best_dcp / stall, 2)
    at_most("our blocking stall over the memcpy", stall / min(idle[n][0] for n in floors), 1.1)
    at_most("lazy call + fence, ms", busy[LAZY][0], 2)
    at_most("that over torch-checkpointing's", busy[LAZY][0] / busy["torch-checkpointing"][0], 1)
    # Noise can make a small loss look like none, but it is never less than the stall.
    lost = {name: max(figures) for name, figures in busy.items()}
    at_least("best peer's training lost over ours", min(map(lost.get, PEERS)) / lost[LAZY], 3)
    soonest = min(idle[name][1] for name in PEERS)
    at_most("our time until durable over the best peer's", idle[LAZY][1] / soonest, 1)


def small_tensors(rounds: int, folder: Path) -> None:
    state = make_tensors(SMALL_COUNT * SMALL_BYTES / 1e6, SMALL_COUNT)
    # Fenced at once, DCP's lazy mode is its process mode with one more thread in the way.
    modes = [name for name in DCP if "lazy" not in name]
    with started([*modes, BLOCKING], state, folder, 1) as (ready, _):
        idle = interleave({n: partial(idle_cost, s) for n, s in ready.items()}, rounds)
    title = f"{SMALL_COUNT:,} tensors of {SMALL_BYTES >> 10} KiB, in ms"
    print_table(title, ["blocking stall", "until durable"], idle)
    best_dcp = min(idle[name][0] for name in modes)
    at_least("fastest DCP blocking stall over ours", best_dcp / idle[BLOCKING][0], 30)


def deep_model(rounds: int, folder: Path) -> None:
    result = folder / "deep.json"
    settings = [
        f"run.dir={folder / 'deep'}",
        "parallel.pp=1",
        "parallel.dp=1",
        "cluster.spares=0",
        "checkpoint.durable_every_steps=1000000",
    ]
    script = [str(Path(__file__).with_name("stall_deep.py")), str(result), str(rounds)]
    command = [sys.executable, "-m", "slurmft", "run", "demo", *settings, "--", *script]
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode:
        raise SystemExit(f"the deep model's run failed:\n{run.stdout}{run.stderr}")
    rows = json.loads(result.read_text())
    print_table(
        "32 FSDP2 layers and AdamW, 1,536 tensors, saved after every step, in ms",
        ["between steps", "of it, CPU", "fence", "update", "step", "in all"],
        rows,
    )
    between, _, _, update, step, total = rows["slurmft Worker, lazy"]
    *_, bare_update, _, bare = rows["no Worker"]
    at_most("the Worker between steps, ms", between, 2)
    at_most("the same, in percent of the step", 100 * between / step, 1)
    print(f"Its hooks add {update - bare_update:.2f} ms to the update")
    print(f"In all it adds {total - bare:.2f} ms, or {100 * (total / bare - 1):.1f}%, to a step")


def main() -> None:
    parser = make_parser(__doc__, rounds=5)
    parser.add_argument("--only", choices=["large", "small", "deep"], help="print one table")
    options = parser.parse_args()
    with workspace(options) as folder, savers.process_group():
        if options.only in (None, "large"):
            large_tensors(options.megabytes, options.rounds, folder)
        if options.only in (None, "small"):
            small_tensors(min(3, options.rounds), folder)  # DCP takes seconds to write them.
        if options.only in (None, "deep"):
            deep_model(options.rounds, folder)


if __name__ == "__main__":
    main()
