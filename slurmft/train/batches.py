"""A rank's batches. Only a pipeline's first and last stages read any."""

from slurmft import Config, DataLoader
from slurmft.data.corpus import catalog_file
from slurmft.data.samples import Split
from slurmft.system import files
from slurmft.train.mesh import Mesh
from slurmft.train.passes import Batch


def open_loader(config: Config, mesh: Mesh, split: Split) -> DataLoader | None:
    if 0 < mesh.pp_rank < config.parallel.pp - 1:
        return None
    catalog = catalog_file(config)  # the launcher writes it: under plain torchrun there is none
    return DataLoader(
        config.data.paths,
        seq_len=config.data.seq_len,
        global_batch=config.train.global_batch,
        seed=config.run.seed,
        dp_rank=mesh.dp_rank,
        dp_size=config.parallel.dp,
        vocab_size=config.model.vocab_size,
        validation_fraction=config.data.validation_fraction,
        split=split,
        weights=config.data.weights,
        dtype=config.data.dtype,
        validation_paths=config.data.validation_paths,
        catalog=catalog if files.exists(catalog) else None,
    )


def batch_at(loader: DataLoader | None, index: int) -> Batch:
    if loader is None:
        return None
    loader.seek(index)
    return next(loader)
