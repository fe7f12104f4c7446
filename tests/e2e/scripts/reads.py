"""Reads through Batches and through `fetch`. A file in the folder of its argument spoils a batch.

again-N   sample N of the loader's data is different after the first restart
fetch-N   batch N of the fetched data is different
"""

import os
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import slurmft

folder = Path(sys.argv[1])
restarted = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"


class Data:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return index + torch.rand(()) + (restarted and (folder / f"again-{index}").exists())


def read(index):
    return torch.tensor(index + (folder / f"fetch-{index}").exists())


torch.manual_seed(0)
model = torch.nn.Linear(1, 1)
batches = slurmft.Batches(DataLoader(Data()))
with slurmft.Worker({"model": model, "batches": batches}) as worker:
    for _ in worker.steps(14):
        worker.report(loss=model(batches.at(worker.batch_index) + worker.fetch(read)).abs())
