"""The built-in trainer. Step N waits while the folder named by its argument has a file hold-N."""

import os
import sys
import time
from pathlib import Path

import slurmft
from slurmft.train import loop

folder, steps = Path(sys.argv[1]), slurmft.Worker.steps


def held_steps(worker, *arguments):
    for step in steps(worker, *arguments):
        while (folder / f"hold-{step}").exists():
            time.sleep(0.05)
        yield step


slurmft.Worker.steps = held_steps
loop.main(slurmft.Config.load(os.environ["SLURMFT_CONFIG"]))
