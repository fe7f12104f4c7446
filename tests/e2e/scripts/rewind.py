"""Uses Worker.save and Worker.restore, in and outside steps()."""

import os

import pytest
import torch

import slurmft

rank = int(os.environ["RANK"])
state = {"total": torch.zeros(1)}
with slurmft.Worker(state) as worker:
    state["total"] += 100  # A resume from step 0 must not count this twice.
    worker.save(0)
    seen = []
    for step in worker.steps(4):
        state["total"] += step + rank
        worker.report(loss=step)
        worker.save(step)
        seen.append(step)
    with pytest.raises(slurmft.Error, match="step 77 is neither"):
        worker.restore(77)
    state["total"].fill_(-1)
    worker.restore(3)
    assert (seen, worker.step, state["total"].item()) == ([1, 2, 3, 4], 3, 106 + 3 * rank)
    for step in worker.steps(100):
        worker.report(loss=step)
        if step == 5:
            break
