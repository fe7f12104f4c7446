"""A user's loop that recovers in place: `reentrant.py FOLDER ddp|fsdp|rebuilt STEPS [FAULT...]`.

In generation N the last rank dies in the Nth FAULT, which names a phase of its third step or of the
recovery. With "late", rank 0 is also too busy to leave its step. Rank 0 logs what it holds.
"""

import functools
import json
import os
import signal
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import slurmft
from slurmft.torch_private import optional

folder, kind, steps, *faults = sys.argv[1:]
rank, last = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]) - 1
begun = 0  # steps, in this generation


def reach(phase, after_steps=3):
    generation = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if faults[generation : generation + 1] == [phase] and begun == after_steps:
        busy = Path(folder, f"busy-{generation}")
        if phase == "late" and rank == 0:
            busy.touch()
            threading.Event().wait()
        while phase == "late" and not busy.exists():
            pass
        if rank == last:
            os.kill(os.getpid(), signal.SIGKILL)


class Block(nn.Sequential):
    def forward(self, x):
        reach("forward" if self.training else "validation")
        if x.requires_grad:
            x.register_hook(lambda _: reach("backward"))
        return super().forward(x)


def build():
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(nn.Linear(32, 32), nn.Dropout(0.1)) for _ in range(3)))
    if kind != "ddp":
        for part in (*model, model):
            fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    torch.manual_seed(rank)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-2)


if kind != "rebuilt":
    build = functools.cache(build)


def log_holdings(model):
    held = {name: len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task")}
    resident = Path("/proc/self/statm").read_text().split()[1]
    held |= {"bytes": int(resident) * os.sysconf("SC_PAGESIZE"), "pid": os.getpid()}
    with Path(folder, "holdings").open("a") as log:
        print(json.dumps(held | {"model": id(model)}), file=log)


@slurmft.in_place
def train():
    global begun
    begun = 0
    if int(os.environ["TORCHELASTIC_RESTART_COUNT"]) == 2 and kind == "rebuilt":
        del optional.PATHS["TrainingState"]  # as if torch had lost the name
    reach("connecting", 0)
    dist.init_process_group("gloo")
    reach("building", 0)
    module, optimizer = build()
    model = nn.parallel.DistributedDataParallel(module) if kind == "ddp" else module
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.9)
    data = torch.linspace(-1, 1, 60 * 32).view(60, 32)
    batches = slurmft.Batches(DataLoader(data, 4, sampler=DistributedSampler(data)))
    reach("restoring", 0)
    state = {"model": model, "optimizer": optimizer, "lr": scheduler, "batches": batches}
    with slurmft.Worker(state) as worker:
        for _ in worker.steps(int(steps)):
            begun += 1
            if begun == 2 and rank == 0:
                log_holdings(module)
            reach("late")
            for index, x in enumerate(batches.at(worker.batch_index).chunk(2)):
                if kind != "ddp":
                    model.set_requires_gradient_sync(index == 1)
                loss = (model(x) - x).square().mean()
                loss.backward()
                reach("accumulating")
            reach("updating")
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            model.eval()
            with torch.no_grad():
                worker.report(loss=loss, grad_norm=model(data).norm())
            if kind != "ddp":
                model.reshard()
            model.train()
            reach("reporting")
    dist.destroy_process_group()


train()
