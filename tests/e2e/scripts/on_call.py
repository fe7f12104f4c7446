"""A light loop whose batch 7 is NaN. Files in the folder named by its argument steer it:

hold-N   step N waits until the file is gone; hold-0 holds up the script's start
bug      every step raises
"""

import sys
import time
from pathlib import Path

import torch

import slurmft

folder = Path(sys.argv[1])


def wait(step):
    while (folder / f"hold-{step}").exists():
        time.sleep(0.02)


wait(0)
state = {"weight": torch.ones(2)}
with slurmft.Worker(state) as worker:
    for step in worker.steps(100):
        wait(step)
        if (folder / "bug").exists():
            raise ZeroDivisionError("<img src=x onerror=window.pwned=1> is a bug")
        state["weight"] *= torch.nan if worker.batch_index == 7 else 0.9
        print("".join(f"step {step}, line {line}\n" for line in range(9)), end="", flush=True)
        worker.report(loss=state["weight"][0])
