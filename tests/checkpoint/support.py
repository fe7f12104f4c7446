"""States to save, ways to damage them, and real processes that start quickly."""

import contextlib
import copy
import json
import multiprocessing
import os
import signal
import socket
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from slurmft import Checkpointer
from slurmft.checkpoint.reader import Reader
from slurmft.checkpoint.repository import Repository
from slurmft.checkpoint.store import Store
from tests.e2e.harness import cli

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [__name__, "pytest", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"]
)


def training(seed, optimizer=torch.optim.AdamW, **settings):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 1))
    optimizer = optimizer(model.parameters(), **({"lr": 0.01} | settings))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state):
    loss = state["model"](torch.randn(4, 8)).square().mean()
    loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()
    return loss.item()


def contents(state):
    return copy.deepcopy({name: item.state_dict() for name, item in state.items()})


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    else:
        assert found == expected


def save(uri, state, step=1, **settings):
    with Checkpointer(uri, state, **settings) as checkpointer:
        checkpointer.save(step)


def restore(uri, state, step=None, **settings):
    with Checkpointer(uri, state) as checkpointer:
        return checkpointer.restore(step, **settings)


def counter(elements=200_000):
    """A state of a few chunks, for `save_steps` to fill with the step."""
    return {"x": torch.full((elements,), -1.0)}


def save_steps(uri, steps, **settings):
    state = counter()
    with Checkpointer(uri, state, **settings) as checkpointer:
        checkpointer.restore()
        for step in steps:
            state["x"].fill_(step)
            checkpointer.save(step).wait()


def restored_step(uri, step=None):
    step = restore(uri, state := counter(), step)
    assert state["x"].eq(-1 if step is None else step).all()
    return step


def steps_in(uri):
    return [id.step for id in Repository(str(uri)).find()]


def listed(where):
    """The rows of `ckpt list --json`, as (step, its flags that are set)."""
    status, out, err = cli("ckpt", "list", where, "--json")
    assert status == 0, err
    flags = ("pinned", "abandoned", "tip", "held_by")
    return [(row["step"], *(flag for flag in flags if row[flag])) for row in json.loads(out)]


def digest(uri):
    repository = Repository(str(uri))
    with Reader(repository, repository.find()[-1]) as reader:
        return reader.digest()


def shard_file(folder, step, rank=0):
    (path,) = Path(folder).glob(f"shards/*/*-s{step:09d}/rank-{rank:05d}.shard")
    return path


def manifest_file(folder, step):
    (path,) = Path(folder).glob(f"manifests/*-s{step:09d}.json")
    return path


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 0x10
    path.write_bytes(data)


@contextlib.contextmanager
def slow_storage():
    """No shard is written until the event is set."""
    gate, write = threading.Event(), Store.write_blob

    def gated(*arguments):
        gate.wait()
        return write(*arguments)

    Store.write_blob = gated
    try:
        yield gate
    finally:
        gate.set()
        Store.write_blob = write


def run_process(function, *arguments):
    process = PROCESSES.Process(target=function, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def _rank(rank, world_size, port, function, arguments):
    signal.alarm(240)  # A rank that hangs must not outlive the tests.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    dist.init_process_group("gloo", rank=rank, world_size=world_size)
    function(rank, *arguments)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def run_ranks(world_size, function, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ranks = [
        PROCESSES.Process(target=_rank, args=(rank, world_size, port, function, arguments))
        for rank in range(world_size)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * world_size
