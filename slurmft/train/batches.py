"""A rank's batches. Only a pipeline's first and last stages read any."""

import numpy as np
import torch

from slurmft import Config
from slurmft.data.catalog import Catalog
from slurmft.data.corpus import catalog_file
from slurmft.data.phases import Mix, PhasedSamples
from slurmft.train.mesh import Mesh
from slurmft.train.passes import Batch


class Loader:
    """Owns the open data files. A batch is a pure function of its index and the run's skips."""

    def __init__(self, config: Config, mesh: Mesh) -> None:
        # The launcher writes the catalog. Under plain torchrun there is none.
        catalog = Catalog.load(catalog_file(config), config.data.dtype)
        self.samples = PhasedSamples(config, catalog, config.train.validates)
        self._reads = mesh.pp_rank in (0, config.parallel.pp - 1)
        self._dp_rank, self._dp = mesh.dp_rank, config.parallel.dp

    def read(self, mix: Mix, batch: int) -> Batch:
        if not self._reads:
            return None
        stream, tokens = self.samples.stream, mix.seq_len + 1
        rows = np.stack([stream.read(start, tokens) for start in self._starts(mix, batch)])
        for start in self._starts(mix, batch + 1):
            stream.prefetch(start, tokens)
        return torch.from_numpy(rows[:, :-1].copy()), torch.from_numpy(rows[:, 1:].copy())

    def _starts(self, mix: Mix, batch: int) -> list[int]:
        count = mix.global_batch // self._dp
        return [mix.start(batch, self._dp_rank * count + row) for row in range(count)]


def batch_at(loader: Loader, index: int) -> Batch:
    return loader.read(*loader.samples.find(index))
