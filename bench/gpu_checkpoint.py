"""Checkpoints of GPU tensors: their rate beside a pinned copy, and their cost beside the peers'.

docs/benchmarks.md gives the method.
"""

import contextlib
import gc
import itertools
import statistics
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import savers
import torch
from common import (
    Tensors,
    at_least,
    interleave,
    make_parser,
    make_tensors,
    print_table,
    time_ms,
    workspace,
)
from savers import Saver

from slurmft.checkpoint import _copy
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.slot import Slot
from slurmft.checkpoint.snapshotter import Snapshotter

STEP_MS = 400
OURS, CONTROL = "slurmft, lazy", "no checkpoint"
PEERS: dict[str, Callable[[Tensors, Path], Saver]] = {
    "DCP pinned, thread": partial(savers.TunedDcp, process=False, lazy=True),
    "DCP pinned, process": partial(savers.TunedDcp, process=True, lazy=True),
    "torch-checkpointing": savers.TorchCheckpointing,
}


class Snapshots:
    """Takes snapshots as a worker does: two slots in turn, and another thread seals them."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.snapshotter = Snapshotter(state, 0, 1)
        self.slots = [Slot.create(self.snapshotter.nbytes() + 4096, "bench") for _ in range(2)]
        for slot in self.slots:
            self.snapshotter.prepare(slot)
        self.steps = itertools.count(1)
        self.sealer = ThreadPoolExecutor(1)

    def take(self, lazy: bool) -> Future[int]:
        step = next(self.steps)
        self.slot = self.slots[step % 2]
        snapshot = self.snapshotter.take(SnapshotId(0, step), lambda _: self.slot, lazy=lazy)
        return self.sealer.submit(snapshot.wait)

    def close(self) -> None:
        self.sealer.shutdown()
        self.snapshotter.close()
        for slot in self.slots:
            slot.close()


def device_ms(function: Callable[[], object]) -> float:
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else torch.cpu.synchronize
    synchronize()
    return time_ms(lambda: (function(), synchronize()))


def rates(megabytes: int, count: int, rounds: int, device: str) -> list[float]:
    """GB/s of a plain pinned copy, of the engine alone, and of a whole snapshot and restore."""
    state = make_tensors(megabytes, count, device)
    on_gpu = device == "cuda"
    whole = torch.cat(list(state.values()))
    pinned = torch.empty(whole.shape, pin_memory=on_gpu)
    snapshots = Snapshots(state)
    nbytes = snapshots.take(lazy=False).result()

    each = whole.nbytes // count
    stride = each + -each % 64
    segments = [(t.data_ptr(), i * stride, each) for i, t in enumerate(state.values())]
    plan = _copy.Plan(segments, count * stride, 1 << 18, 0 if on_gpu else -1)
    region, crcs = Slot.create(count * stride, "bench"), bytearray(count * stride // (1 << 16) + 4)
    pin, engine = _copy.Pinned(region.view) if on_gpu else None, _copy.Engine(1)
    stream = torch.cuda.current_stream().cuda_stream if on_gpu else 0
    methods = {
        "plain": partial(pinned.copy_, whole, non_blocking=True),
        "engine": lambda: engine.save(plan, region.view, crcs, False, stream).wait(),
        "snapshot": lambda: snapshots.take(lazy=False).result(),
        "restore": lambda: snapshots.snapshotter.load(snapshots.slot.view[:nbytes]),
    }
    for method in methods.values():
        method()
    rows = interleave({n: lambda m=m: [device_ms(m)] for n, m in methods.items()}, rounds)
    assert torch.equal(torch.cat(list(state.values())), whole)
    if pin:
        pin.close()
    region.close()
    snapshots.close()
    return [whole.nbytes / 1e6 / took for (took,) in rows.values()]


class Training:
    """Passes of a transformer in bf16, then a write to all the state, and a wait as for logging."""

    def __init__(self, state: Tensors, device: str) -> None:
        width, tokens, step_ms = (1024, 2048, STEP_MS) if device == "cuda" else (32, 16, 10)
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        layer = torch.nn.TransformerEncoderLayer(width, 8, 4 * width, dropout=0, batch_first=True)
        self.model = torch.nn.TransformerEncoder(layer, 3).to(device, dtype)
        self.batch = torch.rand(8, tokens, width, device=device, dtype=dtype)
        self.tensors, self.passes = list(state.values()), 1
        self.passes = max(1, round(step_ms / min(device_ms(self.compute) for _ in range(5))))
        for _ in range(5):  # until the GPU's clock has settled under load
            self.step()

    def compute(self) -> None:
        for _ in range(self.passes):
            self.model(self.batch).square().mean().backward()

    def step(self, saver: Saver | None = None) -> None:
        if saver:
            saver.save()
        self.compute()
        if saver:
            saver.fence()
        torch._foreach_add_(self.tensors, 1e-3)

    def cost(self, saver: Saver) -> list[float]:
        """What one checkpoint adds to its own step, and to all steps until it is durable."""
        self.step()
        quiet = [device_ms(self.step)]
        busy = [device_ms(partial(self.step, saver))]
        while saver.working():
            busy.append(device_ms(self.step))
        saver.wait()
        quiet.append(device_ms(self.step))
        saver.discard()
        usual = statistics.mean(quiet)
        print(f"{type(saver).__name__} added {busy[0] - usual:.1f} ms to a step of {usual:.0f}")
        return [busy[0] - usual, sum(busy) - len(busy) * usual, len(busy), usual]


def costs(megabytes: int, rounds: int, device: str, folder: Path) -> dict[str, list[float]]:
    state = make_tensors(megabytes, device=device)
    kinds = PEERS | {OURS: partial(savers.Slurmft, lazy=True), CONTROL: Saver}
    with contextlib.ExitStack() as stack:
        ready = {}
        for number, (name, kind) in enumerate(kinds.items()):
            ready[name] = saver = kind(state, folder / str(number))
            stack.callback(saver.close)
            saver.save()
            saver.fence()
        for saver in ready.values():
            saver.wait()
            saver.discard()
        gc.freeze()
        training = Training(state, device)
        return interleave({n: partial(training.cost, s) for n, s in ready.items()}, rounds)


def main() -> None:
    parser = make_parser(__doc__, rounds=5)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    megabytes, rounds, device = options.megabytes, options.rounds, options.device
    if device == "cpu":
        megabytes, rounds = max(1, megabytes // 200), 1
    with workspace(options) as folder, savers.process_group():
        counts = (30, 300, 5000) if options.megabytes < 1000 else (300,)
        rows = {f"{n:,} tensors": rates(megabytes, n, rounds, device) for n in counts}
        columns = ["pinned copy", "copy + CRC32C", "snapshot", "restore"]
        print_table(f"{megabytes} MB, in GB/s", columns, rows)
        for name, (plain, engine, *_) in rows.items():
            at_least(f"copy + CRC32C of {name}, % of the pinned copy", 100 * engine / plain, 90)
        rows = costs(megabytes, rounds, device, folder)
    columns = ["to its step", "until durable", "steps so long", "a quiet step"]
    print_table(f"Added by one checkpoint of {megabytes} MB, in ms", columns, rows)
    # Noise can make a small cost look like none, so ours counts as at least the control's size.
    ours = max(rows[OURS][0], abs(rows[CONTROL][0]))
    at_least("the best peer's time added over ours", min(rows[n][0] for n in PEERS) / ours, 3)


if __name__ == "__main__":
    main()
