"""Samplers, datasets and loaders of the kinds that people write, and loops that read them."""

import functools
import itertools
import random

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from slurmft import Batches

SIZE, BATCH = 10, 2


class Sized:
    def __len__(self):
        return SIZE


class InPlace(Sized):
    def __init__(self):
        self.ids = list(range(SIZE))

    def __iter__(self):
        random.shuffle(self.ids)
        return iter(self.ids)


class Buckets(Sized):
    """Shuffles its buckets and each of them in place, as it gets to it."""

    def __init__(self):
        self.buckets = [list(range(first, SIZE, 3)) for first in range(3)]
        self.generator = np.random.default_rng(1)

    def __iter__(self):
        self.generator.shuffle(self.buckets)
        for bucket in self.buckets:
            np.random.shuffle(bucket)
            yield from bucket


class CountsAtTheEnd(Sized):
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        yield from np.random.default_rng(self.passes).permutation(SIZE).tolist()
        self.passes += 1


class CountsAtTheStart(Sized):
    def __init__(self):
        self.passes = itertools.count()

    def __iter__(self):
        return iter(random.Random(next(self.passes)).sample(range(SIZE), SIZE))


class DrawsAsItGoes(Sized):
    """Its draws come between dropout's."""

    def __iter__(self):
        pool = list(range(SIZE))
        while pool:
            yield pool.pop((torch.randint(99, ()).item() + random.randrange(99)) % len(pool))


class MakesItsGenerator(Sized):
    generator = None

    def __iter__(self):
        self.generator = self.generator or torch.Generator().manual_seed(4)
        yield from torch.randperm(SIZE, generator=self.generator).tolist()


SAMPLERS = {
    "in order": lambda: None,
    "random": lambda: RandomSampler(range(SIZE)),
    "seeded": lambda: RandomSampler(range(SIZE), generator=torch.Generator().manual_seed(5)),
    "weighted": lambda: WeightedRandomSampler(range(1, SIZE + 1), SIZE),
    "sharded": lambda: DistributedSampler(range(SIZE), num_replicas=2, rank=1),
    "stateful sharded": lambda: StatefulDistributedSampler(range(SIZE), num_replicas=1, rank=0),
    "in place": InPlace,
    "buckets": Buckets,
    "counts at the end": CountsAtTheEnd,
    "counts at the start": CountsAtTheStart,
    "draws as it goes": DrawsAsItGoes,
    "makes its generator": MakesItsGenerator,
}


def noise():
    return torch.rand(()).item() + random.random() + np.random.rand()


class Plain(Sized):
    def __getitem__(self, index):
        return float(index)


class Augmented(Sized):
    def __getitem__(self, index):
        return index + noise()


class OwnGenerator(Sized):
    def __init__(self):
        generator = np.random.default_rng(2)
        self.transforms = [abs, lambda sample: sample + generator.random()]

    def __getitem__(self, index):
        return self.transforms[1](index)


class ByEpoch(Sized):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return index + 100.0 * self.epoch


class Reshuffled(Sized):
    def __init__(self):
        self.samples = [torch.tensor(float(index)) for index in range(SIZE)]

    def set_epoch(self, _):
        random.shuffle(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


class CountsReads(Sized):
    def __init__(self):
        self.reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return index + 100.0 * self.reads


class KeepsAShardOpen(Sized):
    """Its shard's number must not be restored without the open shard."""

    def __init__(self):
        self.number = self.shard = None

    def __getitem__(self, index):
        if self.number != index // 4:
            self.number, self.shard = index // 4, memoryview(bytes(range(index // 4 * 4, 99)))
        return float(self.shard[index % 4])


class CachesItsDraws(Sized):
    def __init__(self):
        self.cache = {}

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = index + noise()
        return self.cache[index]


class Rewritten(Sized):
    def __init__(self):
        self.samples = np.zeros((SIZE, 2000))

    def __getitem__(self, index):
        self.samples[index, 7] += noise()
        return index + self.samples[index, 7]


def share():
    """This worker's samples. Workers get unequal numbers of batches."""
    info = get_worker_info()
    return list(range(SIZE)[info.id :: info.num_workers] if info else range(SIZE))


class Stream(IterableDataset):
    def __iter__(self):
        return map(float, share())


class ShuffleBuffer(IterableDataset):
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        held = []
        for sample in share():
            held.append(sample + 100.0 * self.passes)
            if len(held) == 4:
                yield held.pop(random.randrange(4))
        yield from held
        self.passes += 1


class StreamByEpoch(IterableDataset):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (sample + 100.0 * self.epoch + noise() for sample in share())


class StatefulStream(IterableDataset):
    """Its state has its place, and nothing of its augmentation."""

    def __init__(self):
        self.place = self.reads = 0

    def __iter__(self):
        for sample in share()[self.place :]:
            self.place, self.reads = self.place + 1, self.reads + 1
            yield sample + noise()
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


MAPS = {
    "plain": Plain,
    "augmented": Augmented,
    "own generator": OwnGenerator,
    "by epoch": ByEpoch,
    "reshuffled": Reshuffled,
    "counts reads": CountsReads,
    "keeps a shard open": KeepsAShardOpen,
    "caches its draws": CachesItsDraws,
    "rewritten": Rewritten,
}
STREAMS = {
    "stream": Stream,
    "shuffle buffer": ShuffleBuffer,
    "stream by epoch": StreamByEpoch,
    "stateful stream": StatefulStream,
}
WORKERS = {
    "none": {},
    "one": {"num_workers": 1},
    "two": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


class Unseeded(Sized):
    def __getitem__(self, index):
        return index + np.random.default_rng().random()


class ReadOnce(IterableDataset):
    def __init__(self):
        self.source = (float(sample) for sample in itertools.count())

    def __iter__(self):
        return itertools.islice(self.source, SIZE)


class Memoized(Sized):
    def __init__(self):
        self.sample = functools.cache(lambda index: index + noise())

    def __getitem__(self, index):
        return self.sample(index)


UNREPEATABLE = {"unseeded": Unseeded, "read once": ReadOnce, "memoized": Memoized}


def prepared(loader, **options):
    from accelerate import Accelerator, DataLoaderConfiguration

    config = DataLoaderConfiguration(**options)
    return Accelerator(cpu=True, dataloader_config=config).prepare(loader)


def accelerate(**mode):
    return lambda *arguments, **options: prepared(DataLoader(*arguments, **options), **mode)


KINDS = {
    "torch": DataLoader,
    "torchdata": StatefulDataLoader,
    "accelerate": accelerate(dispatch_batches=False),
    "accelerate seedable": accelerate(use_seedable_sampler=True),
    "accelerate stateful": accelerate(use_stateful_dataloader=True, dispatch_batches=False),
    "accelerate both": accelerate(use_stateful_dataloader=True, use_seedable_sampler=True),
    "accelerate dispatching": accelerate(dispatch_batches=True),
}


def make_loader(kind="torch", dataset="plain", sampler="in order", workers="none"):
    data = (MAPS | STREAMS | UNREPEATABLE)[dataset]()
    if hasattr(data, "set_epoch") and isinstance(data, IterableDataset):
        data.set_epoch(0)
    order = None if isinstance(data, IterableDataset) else SAMPLERS[sampler]()
    return KINDS[kind](data, BATCH, sampler=order, **WORKERS[workers])


def seed(number=0):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def by_hand(loader, place):
    """The loop of a script that knows nothing of slurmft."""
    while True:
        inner = getattr(loader.batch_sampler, "sampler", None)
        for part in {id(p): p for p in (loader, inner, loader.sampler, loader.dataset)}.values():
            if hasattr(part, "set_epoch"):
                part.set_epoch(place["epoch"])
        yield from loader
        place["epoch"] += 1


def reading(loader, bare):
    """The entries for the state, and a function that gives the batch with an index."""
    if not bare:
        batches = Batches(loader)
        return {"batches": batches}, batches.at
    place = {"epoch": 0}
    stream = by_hand(loader, place)
    return {"loader": loader, "place": place}, lambda _: next(stream)
