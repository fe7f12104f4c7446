"""What the guards catch of seeded corruptions in the real trainer, and what they cost at 405B.

The ranks are real processes with a tiny model. This process stands in for the controller and the
spare: it orders comparisons and audits, replays evidence, and settles a mismatch by a third run.
After each trial all ranks go back to the state from before it.
"""

import argparse
import itertools
import math
import multiprocessing
import os
import random
import socket
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from common import at_most, positive

from slurmft import Config
from slurmft.health.corruption import NormOutliers, dissenters
from slurmft.train import loop
from slurmft.train.layout import microbatches
from slurmft.worker.drills.fault_injection import corrupt_products, flip_parameter
from slurmft.worker.guards import MAX_EVIDENCE_BYTES, Guards, audit, claimed, evidence, replay
from slurmft.worker.guards.checksum import checksum

CPU = torch.device("cpu")
COMPARE_EVERY, AUDIT_EVERY = 4, 2
PERMANENT = 24  # steps, after which a trial is given up
SPARE = -1
TINY = ["model.dim=32", "model.ffn_dim=48", "data.seq_len=16", "train.micro_batch=2"]
# With 2 KiB for each product, these tiny ones are cut down as those of a large model are.
LAYOUTS = {
    "dp3, FSDP, bf16, cut products": ("pp=1 dp=3", "bf16", 2048),
    "dp3, replicas, bf16": ("pp=1 dp=3 dp_replicas=3", "bf16", audit.PRODUCT_BYTES),
    "tp2 pp2 dp2, FSDP, fp32": ("tp=2 pp=2 dp=2", "fp32", audit.PRODUCT_BYTES),
}


class Fault(NamedTuple):
    rank: int
    kind: str  # "parameter", or the products that it strikes: "all", "one form", "1 in 20"
    direction: str
    bit: int
    place: float
    steps: int


class Order(NamedTuple):
    compare: bool
    audit: bool
    fault: Fault | None  # in force in this step, on whichever rank
    keep: bool  # the state before this step, to go back to
    go_back: bool


class Rank(AbstractContextManager):
    """Takes the place of `Worker` in the trainer's loop."""

    def __init__(self, pipe, rank: int, state: dict) -> None:
        self._pipe, self._rank, self._state = pipe, rank, state
        self._guards = Guards(state)
        self._training, self._flips = False, 0

    def __exit__(self, *_) -> None:
        self._guards.close()

    def fetch(self, read):
        return read(self.batch_index)

    def report(self, **scalars) -> None:
        pass

    def steps(self, _total: int) -> Iterator[int]:
        undo, kept = None, []
        for step, order in enumerate(iter(self._pipe.recv, None), 1):
            if undo and not order.fault:
                undo()
                undo = None
            if order.go_back:
                torch._foreach_copy_(self._tensors(), kept)
            if order.keep:
                kept, self._flips = [tensor.clone() for tensor in self._tensors()], 0
                if order.fault.rank == self._rank:
                    undo = self._cause(order.fault)
            self._guards.begin_step(step, compare=order.compare, audit=order.audit)
            self.batch_index, self._training = step - 1, True
            yield step
            self._training = False
            self._pipe.send((self._guards.end_step(), self._flips))

    def _tensors(self) -> list[torch.Tensor]:
        weights, moments = self._state["model"].parameters(), self._state["optimizer"].state
        tensors = [tensor for weight in weights for tensor in (weight, *moments[weight].values())]
        return [getattr(tensor, "_local_tensor", tensor).detach() for tensor in tensors]

    def _cause(self, fault: Fault) -> Callable[[], None]:
        if fault.kind == "parameter":
            self._flips = 1
            return flip_parameter(self._state, fault.bit, fault.place)
        chance, forms = random.Random(fault.place), set()

        def when(*operands: torch.Tensor) -> bool:
            """A chip knows nothing of passes: the fault is in the kernels that a pass uses."""
            form = tuple((tensor.shape, tensor.stride()) for tensor in operands)
            direction = "backward" if torch._C._current_graph_task_id() >= 0 else "forward"
            wanted = fault.kind != "one form" or (not forms and chance.random() < 0.3)
            if self._training and direction == fault.direction and wanted:
                forms.add(form)
            struck = form in forms and (fault.kind != "1 in 20" or chance.random() < 0.05)
            self._flips += struck and self._training
            return struck

        return corrupt_products(fault.bit, fault.place, when)


def run_rank(config: Config, rank: int, port: int, pipe, product_bytes: int) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(config.parallel.world_size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    audit.PRODUCT_BYTES = product_bytes
    loop.Worker = lambda state, lazy: Rank(pipe, rank, state)
    loop.main(config)


class Run:
    """A host is a tensor-parallel group."""

    def __init__(self, pipes: list, ranks_per_host: int, counts: Counter) -> None:
        self._pipes, self._per_host, self._counts = pipes, ranks_per_host, counts
        self._norms = NormOutliers(len(pipes))
        self._rotation = itertools.cycle(range(len(pipes) // self._per_host))
        self._suspects: set[int] = set()
        self._step = self.flips = 0

    def step(self, fault: Fault | None, keep: bool = False, go_back: bool = False) -> dict:
        """The hosts that were found guilty, and by which check. Under None, a tie."""
        self._step += 1
        hosts = self._suspects | (
            {next(self._rotation)} if self._step % AUDIT_EVERY == 0 else set()
        )
        compare = self._step % COMPARE_EVERY == 0
        for rank, pipe in enumerate(self._pipes):
            pipe.send(Order(compare, rank // self._per_host in hosts, fault, keep, go_back))
        readings, flips = zip(*(pipe.recv() for pipe in self._pipes), strict=True)
        self.flips = sum(flips)
        dissent = dissenters((r, *one) for r, mine in enumerate(readings) for one in mine.checksums)
        found: dict = {rank // self._per_host: "comparison" for rank in dissent.wrong}
        if dissent.tied:
            found[None] = "tie"
        for rank, mine in enumerate(readings):
            self._norms.add(rank, *mine.grad_norm)
            if mine.evidence and (guilty := self._judge(mine.evidence, rank, fault)) is not None:
                found[guilty] = "audit after a norm" if guilty in self._suspects else "audit"
        self._suspects = {rank // self._per_host for rank in self._norms.end_step()}
        self._counts["steps with a fault" if fault else "healthy steps"] += 1
        self._counts["healthy norm alarms"] += not fault and bool(self._suspects)
        return found

    def _judge(self, record: bytearray, rank: int, fault: Fault | None) -> int | None:
        self._counts["audits of a rank"] += 1
        repair = fault and fault.rank == SPARE and corrupt_products(fault.bit, fault.place)
        second = replay(record, CPU)
        if repair:
            repair()
        if second == claimed(record):
            return None
        third = replay(record, CPU)
        if third == claimed(record):
            return SPARE
        return rank // self._per_host if third == second else None


@contextmanager
def start(layout: str, counts: Counter) -> Iterator[tuple[Run, Config]]:
    sizes, dtype, product_bytes = LAYOUTS[layout]
    overrides = [*TINY, f"train.dtype={dtype}", *(f"parallel.{size}" for size in sizes.split())]
    parallel = Config.load("demo", *overrides, "train.global_batch=24").parallel
    config = Config.load("demo", *overrides, f"train.global_batch={2 * parallel.dp * parallel.pp}")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    fork, pipes, ranks = multiprocessing.get_context("fork"), [], []
    for rank in range(config.parallel.world_size):
        ours, theirs = fork.Pipe()
        arguments = (config, rank, port, theirs, product_bytes)
        ranks.append(fork.Process(target=run_rank, args=arguments, daemon=True))
        ranks[-1].start()
        theirs.close()
        pipes.append(ours)
    yield Run(pipes, config.parallel.tp, counts), config
    for pipe in pipes:
        pipe.send(None)
    for process in ranks:
        process.join()


def draw(chance: random.Random, config: Config, number: int) -> Fault:
    kind = ("all", "one form", "1 in 20", "parameter")[number % 4]
    steps = (1, 4, PERMANENT)[number % 3]
    rank = chance.randrange(config.parallel.world_size)
    if number % 24 == 8:
        rank = SPARE
    if kind == "parameter" and config.parallel.dp_replicas > 1:
        steps = PERMANENT  # a replica stays wrong
    bit = chance.randrange(16 if config.train.dtype == "bf16" else 32)
    return Fault(rank, kind, chance.choice(["forward", "backward"]), bit, chance.random(), steps)


def trials(layout: str, count: int, seed: int, counts: Counter, rows: dict) -> None:
    chance = random.Random(f"{layout} {seed}")
    with start(layout, counts) as (run, config):
        counts["wrong verdicts"] += sum(len(run.step(None)) for _ in range(12))
        number = 0
        while number < count:
            fault = draw(chance, config, number)
            for steps in range(1, fault.steps + 1):
                if found := run.step(fault, keep=steps == 1):
                    break
            struck = run.flips or fault.rank == SPARE
            host = fault.rank // config.parallel.tp
            counts["wrong verdicts"] += len(found.keys() - {host, None})
            for pause in range(chance.randint(1, 2)):
                counts["wrong verdicts"] += len(run.step(None, go_back=pause == 0))
            if not struck and not found:
                continue  # it was over before it met a product
            number += 1
            counts[f"named by {found[host]}" if host in found else "not named"] += 1
            lasting = "permanent" if fault.steps == PERMANENT else f"{fault.steps} step(s)"
            what = fault.kind if fault.kind == "parameter" else f"products, {fault.kind}"
            labels = ["all", f"by duration: {lasting}", f"by layout: {layout}"]
            labels.append(f"by kind: {'the spare' if host == SPARE else what}, {lasting}")
            if fault.kind != "parameter" and host != SPARE:
                labels.append(f"by pass: {fault.direction}")
            for label in labels:
                rows[label].append((steps if host in found else 0, bool(found)))


def detection(count: int, seed: int) -> None:
    counts, rows = Counter(), defaultdict(list)
    for layout in LAYOUTS:
        began_at = time.monotonic()
        trials(layout, math.ceil(count / len(LAYOUTS)), seed, counts, rows)
        took = f"{time.monotonic() - began_at:.0f} s at load {os.getloadavg()[0]:.0f}"
        print(f"{layout}: {took}, {counts['wrong verdicts']} wrong verdicts so far", flush=True)
    print(f"Comparing every {COMPARE_EVERY} steps; auditing 1 of 3 or 4 hosts every {AUDIT_EVERY}")
    print(f"{'':48}{'trials':>7}{'named':>7}{'tie':>5}{'steps: median':>15}{'most':>6}")
    for label, results in sorted(rows.items()):
        taken = [steps for steps, _ in results if steps]
        ties = sum(seen for _, seen in results) - len(taken)
        steps = f"{statistics.median(taken):15g}{max(taken):6}" if taken else ""
        print(f"{label:48}{len(results):7}{len(taken) / len(results):7.0%}{ties:5}{steps}")
    print("; ".join(f"{name}: {value}" for name, value in sorted(counts.items())))
    at_most("wrong verdicts", counts["wrong verdicts"], 0)


def seconds(function: Callable[[], object], rounds: int = 5) -> float:
    """The median CPU time of this thread, which other work on the machine does not add to."""
    times = []
    for _ in range(rounds):
        began_at = time.thread_time()
        function()
        times.append(time.thread_time() - began_at)
    return statistics.median(times)


def audited(work: Callable[[], object]) -> bytearray:
    guards = Guards({})
    guards.begin_step(1, compare=False, audit=True)
    work()
    return guards.end_step().evidence


def cost(options: argparse.Namespace) -> None:
    config = Config.load("llama3-405b", "data.paths=['builtin://python-stdlib']")
    model, tp, world_size = config.model, config.parallel.tp, config.parallel.world_size
    layers, tokens = config.parallel.stages_per_rank, config.data.seq_len
    kv = model.dim // model.heads * model.kv_heads
    widths = [width // tp for width in (*[model.dim, kv] * 2, *[model.ffn_dim] * 3)]
    weights, tensors = layers * model.dim * sum(widths), layers * (len(widths) + 2)
    calls = layers * microbatches(config) * 4  # forward, again, and two backward
    samples = audit.MAX_KINDS * audit.PER_KIND

    print("\nMeasured here on one core, at the 405B preset's sizes")
    weight = torch.randn(model.dim).bfloat16().repeat(max(widths), 1)
    gradient, size = weight.float(), f"{max(widths)} x {model.dim}"
    print(f"  checksum of a {size} bf16 weight: {seconds(lambda: checksum(weight)) * 1e3:.0f} ms")
    print(f"  norm of its fp32 gradient: {seconds(gradient.norm) * 1e3:.0f} ms")
    x = torch.randn(tokens + model.dim).bfloat16().unfold(0, model.dim, 1)[:tokens].contiguous()
    record = audited(lambda: x @ weight[: min(widths)].T)
    print(
        f"  a {tokens} x {model.dim} x {min(widths)} product: {len(record) / 1e6:.2f} MB of "
        f"evidence; its replay {'agrees' if replay(record, CPU) == claimed(record) else 'DIFFERS'}"
    )
    small = [torch.ones(2, 2 + form) for form in range(12)]  # as many forms as a layer has
    pairs = [(one, one.T) for one in small] * (calls * len(widths) // len(small))

    def products() -> None:
        for left, right in pairs:
            torch.mm(left, right)

    tap = seconds(lambda: audited(products), 3) - seconds(products, 3)
    kept = [torch.ones(audit.PRODUCT_BYTES, dtype=torch.uint8) for _ in range(samples)]
    header = evidence.decode(record)[0]
    packing = seconds(lambda: evidence.encode(header, kept))
    launches = seconds(lambda: [checksum(small[0]) for _ in range(tensors)])
    norming = seconds(lambda: [torch._foreach_norm(small[:9]) for _ in range(layers)])
    print(f"  tapping and sampling a step's {len(pairs)} products: {tap * 1e3:.0f} ms of host time")
    print(f"  packing {MAX_EVIDENCE_BYTES >> 20} MiB of evidence: {packing * 1e3:.0f} ms")
    detectors(world_size, world_size // config.parallel.dp)

    memory, flops, link = options.gpu_gb_s * 1e9, options.gpu_tflops * 1e12, options.link_gb_s * 1e9
    print(
        f"ASSUMED, as no GPU was measured: memory {options.gpu_gb_s} GB/s, products "
        f"{options.gpu_tflops} TFLOP/s, copies to the host {options.link_gb_s} GB/s, a step of "
        f"{options.step_seconds} s.\nHost time counts in full, as if the GPU hid none of it."
    )
    # At worst, every sample is of the layer's largest product. Its operands are written, and its
    # output is read.
    elements = tokens * model.dim + (tokens + model.dim) * max(widths)
    filled = 2 * tokens * model.dim * max(widths) / flops + 2 * elements / memory
    costs = {
        "norms": (4 * weights / memory + norming, 1),
        "comparison": (2 * weights / memory + launches, options.compare_every),
        "audit": (
            tap + samples * filled + packing + MAX_EVIDENCE_BYTES / link,
            options.audit_every,
        ),
    }
    shares = {name: 100 * s / every / options.step_seconds for name, (s, every) in costs.items()}
    for name, (each, every) in costs.items():
        print(f"  {name}: {each * 1e3:.1f} ms every {every} step(s), {shares[name]:.3f}%")
    at_most("estimated percent of step time", sum(shares.values()), 1)
    hosts = world_size // config.cluster.ranks_per_host
    hours = hosts * options.audit_every * options.step_seconds / 3600
    print(f"A rotation over {hosts} hosts takes {hours:.1f} h, divided by the hosts in one audit")


def detectors(world_size: int, keys: int, steps: int = 2000) -> None:
    """The norms are synthetic: 10% noise with a long tail, shared by the ranks of a replica."""
    chance, outliers, times, alarms = np.random.default_rng(0), NormOutliers(world_size), [], 0
    for rank in range(world_size):
        outliers.add(rank, rank % keys, 1.0)
    for _ in range(steps):
        batches = 0.1 * chance.standard_t(4, world_size // keys).repeat(keys)
        outliers._norms[:] = np.exp(batches + chance.normal(0, 0.02, world_size))  # `add`, in bulk
        began_at = time.thread_time()
        alarms += bool(outliers.end_step())
        times.append(time.thread_time() - began_at)
    adding = seconds(lambda: [outliers.add(rank, rank % keys, 1.0) for rank in range(world_size)])
    votes = [(rank, rank % keys, 7) for rank in range(world_size)]
    judging, voting = statistics.median(times), seconds(lambda: dissenters(votes))
    print(
        f"  the controller at {world_size} ranks: adding norms {adding * 1e3:.1f} ms, judging them "
        f"{judging * 1e3:.1f} ms, a vote {voting * 1e3:.1f} ms\n"
        f"  alarms on synthetic healthy norms with a long tail: {alarms} in {steps} steps"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--only", choices=["detection", "cost"], help="run one half")
    parser.add_argument("--trials", type=positive, default=108, help="corruptions")
    parser.add_argument("--seed", type=int, default=0, help="of the corruptions")
    for name, default, meaning in (
        ("compare-every", 100, "steps between comparisons, for the cost"),
        ("audit-every", 10, "steps between audits, for the cost"),
        ("step-seconds", 6, "assumed"),
        ("gpu-gb-s", 2000, "assumed speed of a GPU's memory"),
        ("gpu-tflops", 500, "assumed speed of bf16 products"),
        ("link-gb-s", 5, "assumed speed of copies to pageable host memory"),
    ):
        parser.add_argument(f"--{name}", type=positive, default=default, help=meaning)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.only != "cost":
        detection(options.trials, options.seed)
    if options.only != "detection":
        cost(options)


if __name__ == "__main__":
    main()
