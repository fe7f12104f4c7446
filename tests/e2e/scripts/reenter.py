"""Leaves its Worker in good order and by an error, and then steps as callbacks would."""

import os
import threading
from contextlib import suppress

import pytest
import torch

import slurmft

rank = int(os.environ["RANK"])
state = {"total": torch.zeros(1)}


def train(worker, step):
    state["total"] += step + rank
    worker.report(loss=state["total"][0])


with slurmft.Worker(state) as worker:
    assert worker.step == 0, "a process was restarted"

with slurmft.Worker(state) as worker:
    with pytest.raises(slurmft.Error, match="only one"), slurmft.Worker(state):
        pass
    for step in worker.steps(2):
        train(worker, step)

with pytest.raises(slurmft.Error, match="same models"), slurmft.Worker({"total": torch.zeros(1)}):
    pass

state["total"].fill_(-1)
with suppress(ZeroDivisionError), worker:
    for step in worker.steps(6):
        train(worker, step)
        if step == 4:
            raise ZeroDivisionError

with slurmft.Worker(state) as worker:
    assert (worker.step, state["total"].item()) == (3, 6 + 3 * rank)
    while worker.step < 6:
        train(worker, worker.begin_step(6))
        with pytest.raises(slurmft.Error, match="call end_step"):
            worker.begin_step()
        worker.end_step()

assert [thread.name for thread in threading.enumerate()].count("slurmft_slots") == 1
