"""The guards on real ranks. Run as a script, this file forks them and prints what they saw."""

import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from slurmft import Config
from slurmft.health.corruption import dissenters
from slurmft.torch_private import optional
from slurmft.train import loop
from slurmft.worker.drills.fault_injection import corrupt_products, flip_parameter
from slurmft.worker.guards import Guards, claimed, replay
from slurmft.worker.guards.checksum import checksum
from slurmft.worker.guards.replicas import local
from tests.support import REPO

VICTIM = 2
MESHES = {"fsdp": (4,), "hsdp": (2, 2), "replicas": (4, 1)}
TRAINER = ["parallel.tp=2", "train.dtype=bf16", "train.activation_checkpointing=true"]
TRAINER += ["model.dim=16", "model.ffn_dim=16", "data.seq_len=8", "train.global_batch=8"]


def own_loop(rank):
    dist.init_process_group("gloo")
    seen = {kind: two_steps(kind, rank) for kind in ("plain", "ddp", *MESHES)}
    dist.barrier()
    return seen


def spoil_gathered(group):
    for copy in group.gathered() or ():
        copy.data[0] += 1


def two_steps(kind, rank):
    """Of two microbatches each. Before the second step, the victim's copy is corrupted."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
    batches = torch.randn(4, 2, 6, 5)[rank]
    gradients = torch.autograd.grad(model(batches).square().sum(), list(model.parameters()))
    if kind == "ddp":
        model = DistributedDataParallel(model)
    elif kind in MESHES:
        names = ("replica", "shard")[-len(MESHES[kind]) :]
        mesh = init_device_mesh("cpu", MESHES[kind], mesh_dim_names=names)
        fully_shard([model[0]], mesh=mesh)
        fully_shard(model, mesh=mesh)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.01)}
    guards, steps = Guards(state), []
    for step in (1, 2):
        if (step, rank, kind) == (2, VICTIM, "fsdp"):  # Only its gathered copy has a twin.
            group = optional.fsdp_groups(model.modules())[0]
            group.after_gather(partial(spoil_gathered, group))
        elif (step, rank) == (2, VICTIM):
            flip_parameter(state)
        guards.begin_step(step, compare=True, audit=False)
        for last, batch in enumerate(batches):
            if kind in MESHES:
                model.set_requires_gradient_sync(bool(last))
            with model.no_sync() if kind == "ddp" and not last else nullcontext():
                model(batch).square().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        steps.append(guards.end_step())
    guards.close()
    return {"steps": steps, "norm": nn.utils.get_total_norm(gradients).item()}


class Guarded(nullcontext):
    """In place of the trainer's Worker: two healthy steps, and one with a faulty victim."""

    step = 0

    def __init__(self, rank, on, seen, state, lazy):
        super().__init__(self)
        self.rank, self.seen, self.model = rank, seen, state["model"]
        self.guards = Guards(state if on else {})
        self.on = on

    def config_at(self, config, step):
        return config

    def fetch(self, read):
        return read(self.batch_index)

    def report(self, **scalars):
        pass

    def steps(self, total):
        for index in range(3 if self.on else 2):
            self.batch_index = index
            faulty = (index, self.rank) == (2, VICTIM)
            repair = corrupt_products() if faulty else bool
            self.guards.begin_step(index, compare=self.on, audit=self.on)
            yield index + 1
            checksums, norm, evidence = self.guards.end_step()
            repair()
            agrees = evidence and replay(evidence, torch.device("cpu")) == claimed(evidence)
            weights = [checksum(local(weight)).item() for weight in self.model.parameters()]
            self.seen.append({"sums": checksums, "norm": norm, "agrees": agrees, "bits": weights})


def trainer(on, rank):
    seen = []
    loop.Worker = partial(Guarded, rank, on, seen)
    loop.main(Config.load("demo", *TRAINER))
    return seen


def run_rank(job, rank, size, port, pipe):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    signal.alarm(300)  # a rank that hangs must not outlive the tests
    pipe.send(job(rank))


def on_ranks(job, size):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    fork, pipes = multiprocessing.get_context("fork"), []
    for rank in range(size):
        ours, theirs = fork.Pipe()
        fork.Process(target=run_rank, args=(job, rank, size, port, theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    return [pipe.recv() for pipe in pipes]


@pytest.fixture(scope="module")
def seen():
    env = {**os.environ, "PYTHONPATH": str(REPO)}
    return json.loads(subprocess.check_output([sys.executable, __file__], env=env, timeout=300))


def vote(checksums_by_rank):
    return dissenters((rank, *one) for rank, mine in enumerate(checksums_by_rank) for one in mine)


@pytest.mark.parametrize(
    ("kind", "entries", "dissent"),
    [
        ("plain", 0, ([], [])),
        ("ddp", 1, ([VICTIM], [])),
        ("fsdp", 1, ([VICTIM], [])),
        ("replicas", 1, ([VICTIM], [])),
        ("hsdp", 2, ([], [0, VICTIM])),  # its twin, and not the rank that gathers its shard
    ],
)
def test_a_flipped_parameter_sets_its_rank_apart(seen, kind, entries, dissent):
    ranks = [rank[kind] for rank in seen["own"]]
    healthy, flipped = ([rank["steps"][step][0] for rank in ranks] for step in (0, 1))
    assert [len(mine) for mine in healthy] == [entries] * 4
    assert vote(healthy) == ([], [])
    assert vote(flipped) == dissent


@pytest.mark.parametrize("kind", ["ddp", *MESHES])
def test_the_norm_is_of_the_gradient_before_the_reduction(seen, kind):
    keys, norms = zip(*(rank[kind]["steps"][0][1] for rank in seen["own"]), strict=True)
    assert norms == pytest.approx([rank[kind]["norm"] for rank in seen["own"]], rel=1e-5)
    assert len(set(keys)) == 1 and len(set(norms)) == 4


def test_the_trainer_is_unchanged_and_only_its_faulty_rank_fails_an_audit(seen):
    on, off = (list(zip(*seen[name], strict=True)) for name in ("on", "off"))
    assert [[r["bits"] for r in step] for step in on[:2]] == [[r["bits"] for r in s] for s in off]
    for number, step in enumerate(on):
        assert [rank["agrees"] for rank in step] == [(number, r) != (2, VICTIM) for r in range(8)]
        assert vote(rank["sums"] for rank in step) == ([], [])
        for keys in ([rank["norm"][0] for rank in step], [rank["sums"][0][0] for rank in step]):
            assert keys[:4] == keys[4:] and len(set(keys)) == 4  # each stage and tensor slice


if __name__ == "__main__":
    jobs = {"own": (own_loop, 4), "on": (partial(trainer, True), 8)}
    jobs["off"] = (partial(trainer, False), 8)
    print(json.dumps({name: on_ranks(*job) for name, job in jobs.items()}))
