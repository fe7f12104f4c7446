"""A loader resumes at any batch as if it had never stopped, and leaves dropout's stream alone."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from slurmft.checkpoint.checkpointer import Checkpointer
from slurmft.checkpoint.replay import saving
from slurmft.checkpoint.snapshotter import Snapshotter
from slurmft.errors import InputError, MismatchError
from slurmft.worker.batches import Batches

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|fork)")
STEPS = 8  # an epoch has three


class Noisy:
    """Draws from the global generator, as augmentation does."""

    def __init__(self):
        self.reads = 0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.reads += 1
        return index + torch.rand(())


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(6))


class Bucketing:
    """Shuffles with Python's and numpy's global generators, and with one of its own."""

    def __init__(self):
        self.own = np.random.default_rng(3)

    def __iter__(self):
        return iter(
            self.own.permutation(np.random.permutation(random.sample(range(6), 6))).tolist()
        )


def seed():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


def seeded():
    return torch.Generator().manual_seed(5)


def sharded(kind, sampler, **options):
    return kind(range(12), 2, sampler=sampler(range(12), num_replicas=2, rank=1), **options)


LOADERS = {
    "noisy": lambda: DataLoader(Noisy(), 2, shuffle=True),
    "unbatched": lambda: DataLoader(range(3), None, shuffle=True, generator=seeded()),
    "stream": lambda: DataLoader(Stream(), 2),
    "sharded": lambda: sharded(DataLoader, DistributedSampler),
    "persistent": lambda: DataLoader(range(6), 2, True, num_workers=1, persistent_workers=True),
    "stateful": lambda: StatefulDataLoader(Noisy(), 2, shuffle=True),
    "bucketing": lambda: DataLoader(range(6), 2, sampler=Bucketing()),
    "stateful random": lambda: StatefulDataLoader(range(6), 2, sampler=RandomSampler(range(6))),
    "stateful seeded": lambda: StatefulDataLoader(range(6), 2, True, generator=seeded()),
    "stateful sharded": lambda: sharded(StatefulDataLoader, DistributedSampler),
    "stateful workers": lambda: sharded(
        StatefulDataLoader, StatefulDistributedSampler, num_workers=2
    ),
}


def by_hand(loader, place):
    while True:
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(place["epoch"])
        yield from loader
        place["epoch"] += 1


def step(batch):
    return batch.tolist() if torch.is_tensor(batch) else batch, torch.rand(()).item()


def unbroken(name):
    seed()
    stream = by_hand(LOADERS[name](), {"epoch": 0})
    return [step(next(stream)) for _ in range(STEPS)]


@pytest.mark.parametrize(
    "name, wrapped",
    [*((name, True) for name in LOADERS), ("stateful", False), ("stateful workers", False)],
)
def test_a_loader_resumes_exactly_at_any_batch(name, wrapped, tmp_path):
    def start():
        seed()
        loader = LOADERS[name]()
        if wrapped:
            batches = Batches(loader)
            return {"batches": batches}, batches.at
        state = {"loader": loader, "epoch": 0}
        stream = by_hand(loader, state)
        return state, lambda _: next(stream)

    expected, (state, at) = unbroken(name), start()
    with Checkpointer(tmp_path, state, keep_last=STEPS) as ckpt:
        for done in range(STEPS):
            ckpt.save(done).wait()
            assert step(at(done)) == expected[done]
        if wrapped:  # back, in the same process
            ckpt.restore(1)
            assert [step(at(index)) for index in range(1, STEPS)] == expected[1:]
    for done in (0, 3, 4):
        state, at = start()
        with Checkpointer(tmp_path, state) as ckpt:
            ckpt.restore(done)
            Snapshotter(state, 0, 1).nbytes()  # a Worker looks at the state before its first step
            assert [step(at(index)) for index in range(done, STEPS)] == expected[done:]


def test_resuming_reads_little_and_skipped_batches_are_passed_over():
    torch.manual_seed(0)
    first = Batches(DataLoader(Noisy(), 1, shuffle=True))
    first.at(4)
    second = Batches(DataLoader(data := Noisy(), 1, shuffle=True))
    second.load_state_dict(first.state_dict())
    assert (second.at(5).floor(), data.reads) == (first.at(5).floor(), 2)

    batches = Batches(DataLoader(range(3), None))
    assert [(batches.at(index), batches.epoch) for index in (0, 2, 7)] == [(0, 0), (2, 0), (1, 2)]
    with pytest.raises(InputError, match="batch 6 was asked for after batch 7"):
        batches.at(6)
    with pytest.raises(InputError, match="no batches in epoch 0"):
        Batches([]).at(0)
    with pytest.raises(InputError, match="not an iterator"):
        Batches(iter([1]))


def test_a_stateful_loader_is_refused_in_another_world_size(tmp_path, monkeypatch):
    state = {"batches": Batches(LOADERS["stateful"]())}
    state["batches"].at(0)
    with Checkpointer(tmp_path, state) as ckpt:
        ckpt.save(1).wait()
        monkeypatch.setattr(saving, "ranks", lambda: 2)
        with pytest.raises(MismatchError, match="is for 1 ranks, not 2"):
            ckpt.restore()


def test_a_place_that_the_first_release_saved_is_taken_up():
    """Checkpoints hold these names, so they are a stored format."""
    batches = Batches(DataLoader(range(6), batch_size=2))
    starts = [torch.Generator(), random.Random(), np.random.RandomState()]
    batches.load_state_dict({"place": (4, 1, 1), "globals": starts, "generators": []})
    assert (batches.at(4).tolist(), batches.epoch) == ([2, 3], 1)
    assert batches.state_dict()["place"] == (5, 1, 2)
