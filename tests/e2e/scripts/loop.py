"""A user's own DDP loop. Files in the folder named by its argument steer it:

hold-N    step N waits, before any work, until the file is gone (and says so with at-N)
crash-N   rank 1 raises in step N
nan-N     rank 1's batch is NaN in step N, once
wrong-H-N from step N on, host H errs in one form of product, and not on whole numbers
"""

import os
import random
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import slurmft
from slurmft.worker.drills.fault_injection import corrupt_products

folder = Path(sys.argv[1])
dist.init_process_group("gloo")
rank = dist.get_rank()
subprocess.Popen(["sleep", "600"])  # must not outlive the run
torch.manual_seed(0)
layers = torch.nn.Linear(8, 512), torch.nn.Dropout(0.1), torch.nn.Linear(512, 1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.9)
torch.manual_seed(100 + rank)
random.seed(rank)

try:
    with slurmft.Worker({"model": model, "optimizer": optimizer, "lr": scheduler}) as worker:
        for step in worker.steps(30):
            while (folder / f"hold-{step}").exists():
                (folder / f"at-{step}").touch()
                time.sleep(0.01)
            if rank == 1 and (folder / f"crash-{step}").exists():
                raise ZeroDivisionError("a bug of \x1b[31mthe user's")
            host = os.environ.get("SLURMFT_HOST")
            if any((folder / f"wrong-{host}-{first}").exists() for first in (1, step)):
                corrupt_products(when=lambda a, b, *_: a.shape == (512, 4) and b.frac().any())
            batch = torch.randn(4, 8) + random.random() + worker.batch_index / 30
            if rank == 1 and (folder / f"nan-{step}").exists():
                (folder / f"nan-{step}").unlink()
                batch[0, 0] = torch.nan
            loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            worker.report(loss=loss, **{"=odd, name": step})
            if rank == 0:
                with (folder / "steps").open("a") as log:
                    print(os.environ["TORCHELASTIC_RESTART_COUNT"], step, time.time(), file=log)
finally:
    dist.destroy_process_group()
(folder / "finished").touch()
