"""Loaders that the script changes as it trains, restored in a new process and in the same one."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

from slurmft import Batches
from slurmft.checkpoint.snapshotter import Snapshotter
from tests.checkpoint.test_changes import shard_of

STEPS = 10


class Heaviest:
    def __init__(self, weights):
        self.weights = weights

    def __iter__(self):
        return iter(np.argsort(self.weights, kind="stable")[::-1][:12].tolist())


def prioritized(sampler):
    """Each step lowers a few weights among thousands."""
    batches = Batches(DataLoader(range(200_000), 3, sampler=sampler))

    def step(index):
        for sample in (batch := batches.at(index).tolist()):
            sampler.weights[sample] *= 0.01
        return batch

    return {"batches": batches}, step


def ramped():
    loader = DataLoader(range(30), 2, shuffle=True)
    batches = Batches(loader)

    def step(index):
        if index == 2:
            loader.batch_sampler.batch_size = 4
        return batches.at(index).tolist()

    return {"batches": batches}, step


def iterated_by_the_script():
    sampler = DistributedSampler(range(12), 1, 0)
    state = {"loader": DataLoader(range(12), 3, sampler=sampler), "epoch": 0}

    def forever():
        while True:
            sampler.set_epoch(state["epoch"])
            yield from state["loader"]
            state["epoch"] += 1

    batches = forever()
    return state, lambda _: next(batches).tolist()


WEIGHTS = [1e-9] + [1.0] * 20 + [1e-9] * 4979
LOOPS = {
    "a tensor of weights": lambda: prioritized(WeightedRandomSampler(WEIGHTS, 12)),
    "an array of weights": lambda: prioritized(Heaviest(np.array(WEIGHTS))),
    "a list of weights": lambda: prioritized(Heaviest(list(WEIGHTS))),
    "a long array": lambda: prioritized(Heaviest(np.array(WEIGHTS + [1e-9] * 135_000))),
    "a long list": lambda: prioritized(Heaviest(WEIGHTS + [1e-9] * 15_000)),
    "a batch that grows": ramped,
    "an iterator that outlives the restore": iterated_by_the_script,
}


@pytest.mark.parametrize("name", LOOPS)
def test_it_goes_on_exactly_from_any_step(name):
    torch.manual_seed(0)
    state, step = LOOPS[name]()
    snapshotter = Snapshotter(state, 0, 1)
    shards, expected = [], []
    for index in range(STEPS):
        shards.append(shard_of(snapshotter, index))
        expected.append(step(index))
    for done in (6, 4, 2, 1, 0):
        snapshotter.load(shards[done])
        assert list(map(step, range(done, STEPS))) == expected[done:], done
        new_state, new_step = LOOPS[name]()
        Snapshotter(new_state, 0, 1).load(shards[done])
        assert list(map(new_step, range(done, STEPS))) == expected[done:], done
