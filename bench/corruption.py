"""What the guards catch of seeded corruptions at the default intervals, and what they cost.

The ranks are real processes that run the real trainer and guards on a tiny model. This process
stands in for the controller and a spare: it counts votes, orders audits and replays their evidence.
Each trial begins at a random step number, and afterwards all ranks go back to the state before it.
If a lasting fault has not been found in 40 steps, only compared and audited steps are played.
"""

import argparse
import itertools
import math
import mmap
import multiprocessing
import os
import random
import socket
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from common import at_most, positive

from slurmft import Config
from slurmft.control.policies.audits import MAX_STEPS_BETWEEN, ROUNDS
from slurmft.health import corruption
from slurmft.health.corruption import NormOutliers, dissenters, right_answer
from slurmft.protocol import messages as msg
from slurmft.train import loop
from slurmft.train.layout import microbatches
from slurmft.worker.drills.fault_injection import corrupt_products
from slurmft.worker.guards import MAX_EVIDENCE_BYTES, Guards, audit, claimed, evidence, replay
from slurmft.worker.guards.checks import Checks
from slurmft.worker.guards.checksum import checksum
from slurmft.worker.guards.kernel_test import Form, KernelTest, Operand, kernel_test_of
from slurmft.worker.guards.state_check import StateCheck

CPU, GPU = torch.device("cpu"), torch.device("cuda")
PLAYED_STEPS = 40
TINY = ["model.dim=32", "model.ffn_dim=48", "data.seq_len=16", "train.micro_batch=2"]
# In the first layout the budgets are so small that products are cut down as a large model's are.
LAYOUTS = {
    "dp3, FSDP, bf16, cut products": ("pp=1 dp=3", "bf16", True),
    "dp3, replicas, bf16": ("pp=1 dp=3 dp_replicas=3", "bf16", False),
    "tp2 pp2 dp2, FSDP, fp32": ("tp=2 pp=2 dp=2", "fp32", False),
}
CUT_PRODUCT_BYTES, CUT_FLOOR, CUT_PERIOD = 2048, 1.5e5, 32
FLIP, SMALL = "a flipped bit in the state", "products of small values only"
BAND = "values of one magnitude, in one form"
PRODUCTS = ("all products", "one form of product", "1 product in 20")
# Each kind of fault, and for how many steps it lasts. 0 is a single product.
FAULTS = [
    *((kind, math.inf) for kind in (*PRODUCTS, SMALL, BAND, FLIP, FLIP)),
    *itertools.product(PRODUCTS[:2], [0]),
    *itertools.product(PRODUCTS, (1, 4)),
]


class Fault(NamedTuple):
    rank: int
    kind: str
    steps: float
    direction: str
    bit: int
    place: float
    is_new_process: bool  # It has the fault from its start, and so has no right answers of its own.


class Order(NamedTuple):
    generation: int
    step: int
    audit: bool
    fault: Fault | None  # in force in this step, on whichever rank


class Rank(AbstractContextManager):
    """Takes the place of `Worker` in the trainer's loop, and of the link to an agent."""

    step, stop_at = 0, None

    def __init__(self, pipe, rank: int, config: Config, state: dict) -> None:
        self._pipe, self.rank, self._config, self._state = pipe, rank, config, state
        self._checks = Checks(self, config.numerics, state)
        self._sent, self._training, self._strikes, self.generation = [], False, 0, 0

    def __exit__(self, *_) -> None:
        self._checks.close()

    def config_at(self, config, step):
        return config

    def fetch(self, read):
        return read(self.step)

    def report(self, **scalars) -> None:
        pass

    def send(self, message, fd: int | None = None) -> None:
        self._sent.append(mmap.mmap(fd, 0)[:] if fd else message)

    def steps(self, _total: int) -> Iterator[int]:
        undo, kept, fault = None, [], None
        for order in iter(self._pipe.recv, None):
            if undo and not order.fault:
                undo = undo()
            is_trial, self.step = order.generation != self.generation and order.fault, order.step
            if order.generation != self.generation and not order.fault and kept:
                torch._foreach_copy_(self._tensors(), kept)
                if fault.is_new_process and fault.rank == self.rank:
                    self._start_anew()
            if is_trial:
                kept, fault = [tensor.clone() for tensor in self._tensors()], order.fault
                if fault.is_new_process and fault.rank == self.rank:
                    self._start_anew()
            self.generation, self.audit_step = order.generation, order.step if order.audit else None
            self._sent, self._strikes = [], 0
            self._checks.begin_step(order.step, 1, trace=False, last=False)
            if is_trial and fault.rank == self.rank:
                undo = self._cause(fault)
            self._training = True
            yield order.step
            self._training = False
            outcome = self._checks.judge(self._checks.end_step(order.step, {}))
            self._pipe.send((outcome, self._sent, self._strikes))

    def _start_anew(self) -> None:
        self._checks.close()
        kernel_test_of.cache_clear()
        self._checks = Checks(self, self._config.numerics, self._state)

    def _tensors(self) -> list[torch.Tensor]:
        weights, moments = self._state["model"].parameters(), self._state["optimizer"].state
        tensors = [tensor for weight in weights for tensor in (weight, *moments[weight].values())]
        return [getattr(tensor, "_local_tensor", tensor).detach() for tensor in tensors]

    def _cause(self, fault: Fault) -> Callable[[], None] | None:
        chance, forms, struck = random.Random(fault.place), {}, []
        side = chance.choice([-2, -1])
        if fault.kind == FLIP:
            tensors = [tensor for tensor in self._tensors() if tensor.numel() > 1]
            if self._config.parallel.dp_replicas > 1:
                tensors = tensors[::3]  # Of replicas, only the parameters are compared.
            memory = chance.choice(tensors).numpy().reshape(-1).view(np.uint8)
            memory[chance.randrange(len(memory))] ^= 1 << fault.bit % 8
            self._strikes = 1
            return None

        def when(*operands: torch.Tensor) -> bool:
            """A chip knows nothing of passes: the fault is in the kernels that a pass uses."""
            form = tuple((tensor.shape, tensor.stride()) for tensor in operands)
            direction = "backward" if torch._C._current_graph_task_id() >= 0 else "forward"
            if self._training and direction == fault.direction and chance.random() < 0.3:
                forms.update({} if forms else {form: chance.choice(exponents(operands[side]))})
            strikes = {
                PRODUCTS[0]: lambda: True,
                PRODUCTS[1]: lambda: form in forms,
                PRODUCTS[2]: lambda: chance.random() < 0.05,
                BAND: lambda: form in forms and forms[form] in exponents(operands[side]),
                SMALL: lambda: any(operand.abs().max() < 0.5 for operand in operands),
            }[fault.kind]() and not (struck and fault.steps == 0)
            struck.extend([True] * (strikes and not struck))
            self._strikes += strikes and self._training
            return strikes

        return corrupt_products(fault.bit, fault.place, when)


def exponents(tensor: torch.Tensor) -> list[int]:
    return torch.frexp(tensor.detach().float()).exponent.flatten().tolist()


def run_rank(config: Config, rank: int, port: int, pipe, is_cut: bool) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(config.parallel.world_size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    if is_cut:
        audit.PRODUCT_BYTES, corruption.KERNEL_TEST_FLOORS["cpu"] = CUT_PRODUCT_BYTES, CUT_FLOOR
    loop.Worker = lambda state, lazy: Rank(pipe, rank, config, state)
    loop.main(config)


class Finding(NamedTuple):
    host: int
    check: str
    clean_step: int


class Run:
    """A host is a tensor-parallel group, and one is audited at a time."""

    def __init__(self, pipes: list, config: Config, counts: Counter) -> None:
        self._pipes, self._per_host, self._counts = pipes, config.parallel.tp, counts
        self._hosts, self._compare_every = len(pipes) // self._per_host, 100
        assert config.numerics.compare_every_steps == 100 and self._hosts <= ROUNDS
        self._agreed: dict[int, int] = {}
        self.generation = self.strikes = 0

    def next_due(self, step: int) -> int:
        """The next step that is compared or audited."""
        return min(
            step + every - step % every for every in (MAX_STEPS_BETWEEN, self._compare_every)
        )

    def step(self, step: int, fault: Fault | None) -> list[Finding]:
        turn, beyond = divmod(step, MAX_STEPS_BETWEEN)
        for rank, pipe in enumerate(self._pipes):
            is_audited = not beyond and turn % self._hosts == rank // self._per_host
            pipe.send(Order(self.generation, step, is_audited, fault))
        outcomes, sent, strikes = zip(*(pipe.recv() for pipe in self._pipes), strict=True)
        self.strikes = sum(strikes)
        self._counts["steps with a fault" if fault else "healthy steps"] += 1
        alarms = [outcome.alarm for outcome in outcomes if outcome.alarm]
        names = {msg.Miscomputed: "self-test", msg.Flipped: "state check"}
        if found := [
            Finding(alarm.rank // self._per_host, names[type(alarm)], alarm.clean_step)
            for alarm in alarms
            if type(alarm) in names
        ]:
            return found
        if alarms:  # The controller would replay the step to find the host, as for any NaN.
            return [Finding(fault.rank // self._per_host if fault else -1, "NaN", step - 1)]
        audited_step = step - self._hosts * MAX_STEPS_BETWEEN - 1
        for rank in dissenters(one for outcome in outcomes for one in outcome.checksums).wrong:
            found.append(
                Finding(rank // self._per_host, "comparison", step - self._compare_every - 1)
            )
        votes: dict = defaultdict(lambda: defaultdict(dict))
        for rank, message in ((r, message) for r, mine in enumerate(sent) for message in mine):
            if isinstance(message, bytes) and replay(message, CPU) != claimed(message):
                found.append(Finding(rank // self._per_host, "audit", audited_step))
            for key, answer in message.answers if isinstance(message, msg.Answered) else ():
                clean_step = audited_step if message.clean_step is None else message.clean_step
                votes[key][answer][rank // self._per_host] = clean_step
        for key, sides in votes.items():
            right = right_answer(sides, self._agreed.get(key))
            if right is not None and len(sides.get(right, ())) > 1:
                self._agreed[key] = right
            for hosts in (hosts for answer, hosts in sides.items() if answer != right):
                found += [Finding(host, "vote", clean_step) for host, clean_step in hosts.items()]
        return found


@contextmanager
def start(layout: str, counts: Counter) -> Iterator[tuple[Run, Config]]:
    sizes, dtype, is_cut = LAYOUTS[layout]
    overrides = [*TINY, f"train.dtype={dtype}", *(f"parallel.{size}" for size in sizes.split())]
    parallel = Config.load("demo", *overrides, "train.global_batch=24").parallel
    config = Config.load("demo", *overrides, f"train.global_batch={2 * parallel.dp * parallel.pp}")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    fork, pipes, ranks = multiprocessing.get_context("fork"), [], []
    for rank in range(config.parallel.world_size):
        ours, theirs = fork.Pipe()
        arguments = (config, rank, port, theirs, is_cut)
        ranks.append(fork.Process(target=run_rank, args=arguments, daemon=True))
        ranks[-1].start()
        theirs.close()
        pipes.append(ours)
    yield Run(pipes, config, counts), config
    for pipe in pipes:
        pipe.send(None)
    for process in ranks:
        process.join()


def draw(chance: random.Random, config: Config, number: int) -> Fault:
    kind, steps = FAULTS[number % len(FAULTS)]
    bit = chance.randrange(16 if config.train.dtype == "bf16" else 32)
    rank, direction = chance.randrange(config.parallel.world_size), ("forward", "backward")
    is_new = steps == math.inf and chance.random() < 0.3
    return Fault(rank, kind, steps, chance.choice(direction), bit, chance.random(), is_new)


def play(run: Run, fault: Fault, step: int) -> tuple[list[Finding], int, int | None]:
    """What was found, in which step, and the first step whose training was struck."""
    run.generation += 1
    struck_in, last = None, step + (ROUNDS + 1) * MAX_STEPS_BETWEEN
    for played in itertools.count(1):
        found = run.step(step, fault)
        struck_in = struck_in or (step if run.strikes else None)
        if found or played >= fault.steps or step >= last:
            return found, step, struck_in
        step = step + 1 if played < PLAYED_STEPS else run.next_due(step)
    raise AssertionError


def trials(layout: str, count: int, seed: int, counts: Counter, rows: dict) -> None:
    chance, number = random.Random(f"{layout} {seed}"), 0
    is_new = is_cut = LAYOUTS[layout][2]
    with start(layout, counts) as (run, config):
        while number < count:
            # The last of these healthy steps is compared. In a new process, each large form runs.
            for step in (1, *range(3201 - (CUT_PERIOD if is_new else 1), 3201)):
                counts["wrong verdicts"] += len(run.step(step, None))
            fault = draw(chance, config, number)
            is_new = is_cut and fault.is_new_process
            found, step, struck_in = play(run, fault, chance.randrange(2000, 18_000))
            run.generation += 1
            host = fault.rank // config.parallel.tp
            counts["wrong verdicts"] += any(finding.host != host for finding in found)
            if not struck_in and not found:
                continue  # It was over before it met a product.
            number += 1
            first = min(found, key=lambda finding: finding.clean_step, default=None)
            is_undone = first and first.clean_step < (struck_in or math.inf)
            counts[f"caught by {first.check}" if first else "missed"] += 1
            counts["caught, but not all undone"] += bool(first and not is_undone)
            span = {0: "one product", 1: "1 step", 4: "4 steps"}.get(fault.steps)
            labels = [f"passing: {span}", "passing"] if span else ["lasting"]
            labels += [] if span else [f"lasting: {fault.kind}", f"lasting, in {layout}"]
            for label in labels:
                rows[label].append(step - first.clean_step if first and is_undone else None)


def detection(count: int, seed: int) -> None:
    counts, rows = Counter(), defaultdict(list)
    for layout in LAYOUTS:
        began_at = time.monotonic()
        trials(layout, math.ceil(count / len(LAYOUTS)), seed, counts, rows)
        took = f"{time.monotonic() - began_at:.0f} s at load {os.getloadavg()[0]:.0f}"
        print(f"{layout}: {took}, {counts['wrong verdicts']} wrong verdicts so far", flush=True)
    print(f"{'':48}{'trials':>7}{'caught':>7}{'steps lost: median':>20}{'most':>6}")
    for label, results in sorted(rows.items()):
        lost = [steps for steps in results if steps is not None]
        steps = f"{statistics.median(lost):20g}{max(lost):6}" if lost else ""
        print(f"{label:48}{len(results):7}{len(lost):7}{steps}")
    print("; ".join(f"{name}: {value}" for name, value in sorted(counts.items())))
    at_most("wrong verdicts", counts["wrong verdicts"], 0)
    at_most("lasting faults that were missed", rows["lasting"].count(None), 0)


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
    config = Config.load(
        "llama3-405b",
        "data.paths=['builtin://python-stdlib']",
        "data.seq_len=8192",
        "train.global_batch=2048",
    )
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
    forms = layer_forms(tokens, model.dim, widths)
    testing = host_seconds_of_kernel_test(len(forms))
    summing = host_seconds_of_state_check(tensors)
    print(f"  the kernel test's calls for {len(forms)} forms: {testing * 1e3:.1f} ms of host time")
    print(
        f"  the state check's calls for {3 * tensors} tensors: {summing * 1e3:.1f} ms of host time"
    )
    detectors(world_size, world_size // config.parallel.dp)

    memory, flops, link = options.gpu_gb_s * 1e9, options.gpu_tflops * 1e12, options.link_gb_s * 1e9
    print(
        f"ASSUMED, as no GPU was measured: memory {options.gpu_gb_s} GB/s, products "
        f"{options.gpu_tflops} TFLOP/s, copies to the host {options.link_gb_s} GB/s, a step of "
        f"{options.step_seconds} s.\nHost time counts in full, as if the GPU hid none of it,"
        "\nbut the kernel test and the state check wait for nothing, and take the longer one."
    )
    # At worst, every sample is of the layer's largest product. Its operands are written, and its
    # output is read.
    elements = tokens * model.dim + (tokens + model.dim) * max(widths)
    filled = 2 * tokens * model.dim * max(widths) / flops + 2 * elements / memory
    budget = corruption.kernel_test_budget(2 * weights * tokens * calls / layers, "cuda")
    whole = sum(form.cost(GPU) for form in forms)
    state_bytes = 12 * weights / config.parallel.dp
    costs = {
        "kernel test, cut": (max(budget / flops, testing), 1),
        "kernel test, whole": (
            max(whole / flops, testing),
            corruption.kernel_test_period(whole, budget),
        ),
        "state check": (max(2 * state_bytes / memory, summing), 1),
        "norms": (4 * weights / memory + norming, 1),
        "comparison": (2 * weights / memory + launches, config.numerics.compare_every_steps),
        "audit": (
            tap + samples * filled + packing + MAX_EVIDENCE_BYTES / link,
            MAX_STEPS_BETWEEN,
        ),
    }
    shares = {name: 100 * s / every / options.step_seconds for name, (s, every) in costs.items()}
    for name, (each, every) in costs.items():
        print(f"  {name}: {each * 1e3:.1f} ms every {every} step(s), {shares[name]:.3f}%")
    at_most("estimated percent of step time", sum(shares.values()), 1)
    hours = ROUNDS * MAX_STEPS_BETWEEN * options.step_seconds / 3600
    print(f"Every host is audited within {hours:.1f} h")


def layer_forms(tokens: int, dim: int, widths: list[int]) -> list[Form]:
    """Of a layer's weights: the forward product, and the two of the backward pass."""
    sides = {(dim, width) for width in widths} | {(widths[0], dim), (widths[-1], dim)}
    shapes = [s for k, n in sides for s in ((tokens, k, n), (tokens, n, k), (n, tokens, k))]
    pairs = [(Operand((m, k), (k, 1)), Operand((k, n), (n, 1))) for m, k, n in shapes]
    return [Form("mm", torch.bfloat16, pair, {}, {}) for pair in pairs]


def host_seconds_of_kernel_test(forms: int) -> float:
    """With tiny products, and the calls of the checksum that a GPU's outputs get."""
    test, small = KernelTest(CPU), [torch.ones(2, 2 + form) for form in range(forms)]
    for one in small:
        test.observe("mm", (one, one.T), {}, one)
    return seconds(lambda: (test.run(1, 1)(), [checksum(one) for one in small]))


def host_seconds_of_state_check(count: int) -> float:
    weights = [torch.nn.Parameter(torch.ones(128)) for _ in range(count)]
    optimizer = torch.optim.AdamW(weights, fused=True)
    sum(weights).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    with closing(StateCheck({"optimizer": optimizer}, set())) as check:
        check.begin_step(1, 1)
        checked = seconds(optimizer.step, 21)
    return checked - seconds(optimizer.step, 21)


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
    parser.add_argument("--trials", type=positive, default=90, help="corruptions")
    parser.add_argument("--seed", type=int, default=0, help="of the corruptions")
    for name, default, meaning in (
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
