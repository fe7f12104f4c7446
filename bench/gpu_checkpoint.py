"""Snapshots of GPU tensors: their rate beside a plain pinned copy, and their cost to a step.

bench/gpu.sh builds the extension and runs this. docs/gpu.md gives the method.
"""

import itertools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from common import at_least, at_most, interleave, make_parser, make_tensors, print_table, time_ms

from slurmft.checkpoint import _copy
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.slot import Slot
from slurmft.checkpoint.snapshotter import Snapshotter

WIDTH, LAYERS, TOKENS = 1024, 3, 2048  # 453 MB of weights and moments, near a rank's share of 405B
STEP_MS, STEPS = 500, 8


class Snapshots:
    """Takes them as a worker does: two slots in turn, and another thread seals them."""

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
    torch.cuda.synchronize()
    return time_ms(lambda: (function(), torch.cuda.synchronize()))


def rates(megabytes: int, count: int, rounds: int) -> list[float]:
    """GB/s of a plain pinned copy, of the engine alone, and of a whole snapshot and restore."""
    state = make_tensors(megabytes, count, "cuda")
    whole = torch.cat(list(state.values()))
    pinned = torch.empty(whole.shape, pin_memory=True)
    snapshots = Snapshots(state)
    nbytes = snapshots.take(lazy=False).result()

    each = whole.nbytes // count
    stride = each + -each % 64
    segments = [(t.data_ptr(), i * stride, each) for i, t in enumerate(state.values())]
    plan = _copy.Plan(segments, count * stride, 1 << 18, torch.cuda.current_device())
    region, crcs = Slot.create(count * stride, "bench"), bytearray(count * stride // (1 << 16) + 4)
    pin, engine = _copy.Pinned(region.view), _copy.Engine(1)
    stream = torch.cuda.current_stream().cuda_stream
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
    pin.close()
    region.close()
    snapshots.close()
    return [whole.nbytes / 1e6 / took for (took,) in rows.values()]


def step_times(rounds: int) -> dict[str, list[float]]:
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, dropout=0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, LAYERS).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batch = torch.rand(8, TOKENS, WIDTH, device="cuda")

    def step(microbatches: int) -> None:
        for _ in range(microbatches):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(batch).float().square().mean()
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # Logging waits for the GPU, which leaves the host no lead to hide a call in.

    microbatches = max(1, round(STEP_MS / min(device_ms(partial(step, 1)) for _ in range(5))))
    snapshots = Snapshots({"model": model, "optimizer": optimizer})
    snapshots.take(lazy=False).result()

    def run(lazy: bool | None) -> list[float]:
        def steps() -> None:
            for _ in range(STEPS):
                sealed = None if lazy is None else snapshots.take(lazy)
                step(microbatches)
                if sealed:
                    sealed.result()

        return [device_ms(steps) / STEPS]

    modes = {"no snapshots": None, "lazy, every step": True, "blocking, every step": False}
    rows = interleave({name: partial(run, lazy) for name, lazy in modes.items()}, rounds)
    snapshots.close()
    (plain,) = rows["no snapshots"]
    return {name: [took, 100 * (took / plain - 1)] for name, (took,) in rows.items()}


def main() -> None:
    options = make_parser(__doc__, rounds=5, writes=False).parse_args()
    if not (_copy.has_cuda and torch.cuda.is_available()):
        raise SystemExit("This needs a GPU and a build with nvcc: see bench/gpu.sh")
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name()}")

    rows = {f"{n:,} tensors": rates(options.megabytes, n, options.rounds) for n in (30, 300, 5000)}
    columns = ["pinned copy", "copy + CRC32C", "snapshot", "restore"]
    print_table(f"{options.megabytes} MB, in GB/s", columns, rows)
    for name, (plain, engine, *_) in rows.items():
        at_least(f"copy + CRC32C of {name}, % of the pinned copy", 100 * engine / plain, 90)

    rows = step_times(options.rounds)
    print_table("A training step", ["ms", "% added"], rows)
    at_most("added by a lazy snapshot every step, %", rows["lazy, every step"][1], 1)


if __name__ == "__main__":
    main()
