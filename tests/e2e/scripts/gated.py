"""Counts to its second argument. It waits before a step while the first holds a file wait-STEP."""

import sys
import time
from pathlib import Path

import torch

import slurmft

folder, steps, saves = Path(sys.argv[1]), int(sys.argv[2]), set(map(int, sys.argv[3:]))
state = {"total": torch.zeros(2)}
with slurmft.Worker(state) as worker:
    for step in worker.steps(steps):
        while (folder / f"wait-{step}").exists():
            time.sleep(0.02)
        state["total"] += 1
        worker.report(total=state["total"][0])
        if step in saves:
            worker.save(step)
