"""DDP with ZeRO, beside a state that changes in every way. It reports a hash of each step."""

import hashlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import slurmft

sys.path.insert(0, str(Path(__file__).parents[3]))
from tests.checkpoint import parts

STEPS = 8


def build():
    torch.manual_seed(0)
    model, net = parts.model(), torch.nn.parallel.DistributedDataParallel(parts.model())
    zero = ZeroRedundancyOptimizer(net.parameters(), torch.optim.AdamW, lr=0.01)
    state = {"model": model, "optimizer": parts.OPTIMIZERS["dcp"](model), "net": net, "zero": zero}
    changes = [part(state) for part in parts.CHANGES.values()]
    torch.manual_seed(dist.get_rank())

    def train(step):
        log = [change(step) for change in changes]
        for module, optimizer in ((model, state["optimizer"]), (net, zero)):
            module.zero_grad()
            module(torch.randn(4, 4)).square().mean().backward()
            optimizer.step()
            log += [parameter.tolist() for parameter in module.parameters()]
        return int(hashlib.sha256(repr(log).encode()).hexdigest()[:12], 16)

    return state, train


def unprotected(rank, path):
    hashes = list(map(build()[1], range(1, STEPS + 1)))
    if rank == 0:
        path.write_text(repr(hashes))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    state, train = build()
    with slurmft.Worker(state) as worker:
        for step in worker.steps(STEPS):
            worker.report(hash=train(step))
