"""Each step is one microbatch, and every third has an update. The argument picks DDP or FSDP2."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import slurmft

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
if is_sharded := sys.argv[1] == "fsdp":
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
else:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with slurmft.Worker({"model": model, "optimizer": optimizer}) as worker:
    for step in worker.steps(15):
        if is_sharded:
            model.set_requires_gradient_sync(step % 3 == 0)
        loss = model(torch.randn(2, 4) + dist.get_rank()).square().mean()
        loss.backward()
        if step % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()
        worker.report(loss=loss)
        while step == 10 and os.path.exists(sys.argv[2]):
            time.sleep(0.05)
