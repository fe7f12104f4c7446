"""A rank's batches. Only a pipeline's first and last stages read any."""

import numpy as np
import torch

from slurmft import Config
from slurmft.data.catalog import Catalog
from slurmft.data.corpus import catalog_file
from slurmft.data.phases import Mix, PhasedSamples, Piece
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
        stream = self.samples.stream
        rows = [[stream.read(at, n + 1) for at, n in row] for row in self._rows(mix, batch)]
        for row in self._rows(mix, batch + 1):
            for at, n in row:
                stream.prefetch(at, n + 1)
        inputs, targets = (
            np.stack([np.concatenate([piece[cut] for piece in row]) for row in rows])
            for cut in (slice(-1), slice(1, None))
        )
        return torch.from_numpy(inputs), torch.from_numpy(targets)

    def _rows(self, mix: Mix, batch: int) -> list[list[Piece]]:
        count = mix.global_batch // self._dp
        return [mix.pieces(batch, self._dp_rank * count + row) for row in range(count)]


def batch_at(loader: Loader, index: int) -> Batch:
    return loader.read(*loader.samples.find(index))
