"""Adds up its batches' indexes for 12 steps, and prints in every way that a script can.

Files in the folder named by its argument steer it. Step N waits while hold-N is there, and says so
with at-N. It prints 3 MiB if flood-N is there, and fails the run if bug-N is.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch

import slurmft
from slurmft.errors import InputError

folder, state = Path(sys.argv[1]), {"total": torch.zeros(2)}
with slurmft.Worker(state) as worker:
    for step in worker.steps(12):
        while (folder / f"hold-{step}").exists():
            (folder / f"at-{step}").touch()
            time.sleep(0.01)
        print(f"python {step}", "." * 5000)
        os.write(2, f"descriptor {step}\n".encode())
        subprocess.run(["echo", f"child {step}"], check=True)
        if (folder / f"flood-{step}").exists():
            print(("." * 1023 + "\n") * 3072)
        if (folder / f"bug-{step}").exists():
            raise InputError("a bug of the user's")
        state["total"] += worker.batch_index
        worker.report(loss=state["total"][0])
