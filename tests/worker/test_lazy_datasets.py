"""Sound datasets that open things as they read are neither refused nor changed by a probe."""

import io

import numpy as np
import pytest
from torch.utils.data import DataLoader, Dataset

from slurmft import Batches
from slurmft.errors import InputError
from tests.worker.test_replay import plain_loop, resumed

SHARDS, ROWS = 8, 5


class Sharded(Dataset):
    def __len__(self):
        return SHARDS * ROWS

    def __getitem__(self, index):
        return self.read(*divmod(index, ROWS))


class Reader:
    def __init__(self, shard):
        self.first = shard * ROWS


class SwapsItsReader(Sharded):
    def __init__(self):
        self.shard, self.reader = 0, Reader(0)

    def read(self, shard, row):
        if shard != self.shard:
            self.shard, self.reader = shard, Reader(shard)
        return self.reader.first + row


class MakesReaders(Sharded):
    def __init__(self):
        self.readers = {}

    def read(self, shard, row):
        return self.readers.setdefault(shard, Reader(shard)).first + row


class CountsBesideItsReaders(MakesReaders):
    def __init__(self):
        self.readers, self.reads = {}, 0

    def read(self, shard, row):
        self.reads += 1
        return super().read(shard, row) + self.reads / 1024


class KeepsAFewFilesOpen(Sharded):
    def __init__(self):
        self.files, self.order = {}, []

    def read(self, shard, row):
        if shard in self.files:
            self.order.remove(shard)
        else:
            self.files[shard] = io.BytesIO(bytes(range(shard * ROWS, (shard + 1) * ROWS)))
            if len(self.order) == 3:
                self.files.pop(self.order.pop(0)).close()
        self.order.append(shard)
        return self.files[shard].getvalue()[row]


class LoadsShardsOfAnySize(Sharded):
    shard = None

    def read(self, shard, row):
        if shard != self.shard:
            self.shard, self.rows = shard, np.full(ROWS if shard < 2 else 200_000, shard * ROWS)
        return self.rows[row] + row


@pytest.mark.parametrize(
    "kind, options",
    [
        (SwapsItsReader, {"shuffle": True}),
        (MakesReaders, {"shuffle": True}),
        (CountsBesideItsReaders, {"shuffle": True}),
        (KeepsAFewFilesOpen, {"shuffle": True}),
        (LoadsShardsOfAnySize, {"sampler": [4, 5, 6, 7, 8, 9, 4, 5, *range(10, 40)]}),
    ],
)
def test_a_dataset_that_opens_things_gives_a_plain_loops_batches(kind, options, tmp_path):
    def make():
        return DataLoader(kind(), 2, **options)

    assert resumed(make, [5, 24], tmp_path) == plain_loop(make, 24)


class CachesUnseededDraws(MakesReaders):
    def read(self, shard, row):
        return self.readers.setdefault(shard * ROWS + row, np.random.default_rng().random())


class SeedsAsItOpens(Sharded):
    """A new process would open the file again, and so replace the restored generator."""

    file = None

    def read(self, shard, row):
        if self.file is None:
            self.file, self.dice = io.BytesIO(), np.random.default_rng(3)
        return shard * ROWS + row + self.dice.random()


@pytest.mark.parametrize("kind", [CachesUnseededDraws, SeedsAsItOpens])
def test_one_that_no_resume_could_repeat_is_refused_at_once(kind):
    with pytest.raises(InputError, match=f"{kind.__name__} cannot be resumed exactly"):
        Batches(DataLoader(kind(), 2)).at(0)
