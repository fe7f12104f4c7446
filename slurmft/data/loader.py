"""Batches as a pure function of (seed, step, data-parallel rank).

Step s takes positions [s * global_batch, (s + 1) * global_batch) of one endless shuffled order, and
each rank takes a slice of those. So the step is the only state, and it suits any number of ranks.
"""

import functools
import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import Self, get_args

import numpy as np
import torch
import torch.distributed as dist

from slurmft.checkpoint import corpora
from slurmft.config.schema import Dtype
from slurmft.data.catalog import USED_SUFFIX, Catalog
from slurmft.data.samples import Samples, Split
from slurmft.data.source import Source
from slurmft.data.stream import TokenStream
from slurmft.errors import InputError
from slurmft.system.files import exists

_Path = str | os.PathLike[str]
_SAMPLED_FILES, _SAMPLED_TOKENS = 64, 1024  # Every rank reads these, where there is no catalog.
log = logging.getLogger(__name__)


class DataLoader:
    """An endless iterator of (inputs, targets): int64, [global_batch / dp_size, seq_len], on CPU.

    `paths`, `weights`, `dtype`, `validation_fraction` and `validation_paths` mean what the keys
    of a config's [data] mean, and `split="validation"` reads what they hold out. `dp_rank` and
    `dp_size` default to torch.distributed's rank and world size, or to one process without it.
    With `vocab_size`, a token beyond it raises. `catalog` names a file that keeps the list of
    data files: the first loader writes it, and later ones read it instead of opening them all.
    Under `slurmft run` that is by default a file in the run's directory.
    It owns the open data files and the number of the next batch.
    """

    def __init__(
        self,
        paths: _Path | Iterable[_Path],
        *,
        seq_len: int,
        global_batch: int,
        seed: int = 0,
        dp_rank: int | None = None,
        dp_size: int | None = None,
        vocab_size: int | None = None,
        validation_fraction: float = 0.0,
        split: Split = "train",
        weights: Iterable[float] = (),
        dtype: Dtype = "",
        validation_paths: _Path | Iterable[_Path] = (),
        catalog: _Path | None = None,
    ) -> None:
        if dp_rank is None and dp_size is None:
            joined = dist.is_initialized()
            dp_rank, dp_size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        if dp_rank is None or dp_size is None or not 0 <= dp_rank < dp_size:
            raise InputError(f"give both {dp_rank=} and {dp_size=}, with 0 <= dp_rank < dp_size")
        if global_batch < 1 or global_batch % dp_size:
            raise InputError(f"{global_batch=} must be a positive multiple of {dp_size=}")
        if seq_len < 1:
            raise InputError(f"{seq_len=} must be at least 1")
        if not 0 <= seed < 2**64:
            raise InputError(f"{seed=} must be from 0 to 2**64 - 1")
        if not 0 <= validation_fraction < 1:
            raise InputError(f"{validation_fraction=} must be at least 0 and below 1")
        if split not in get_args(Split):
            raise InputError(f"{split=} must be 'train' or 'validation'")
        if dtype not in get_args(Dtype):
            raise InputError(f"{dtype=} must be one of the strings {get_args(Dtype)[1:]}")

        paths, validation_paths = _listed(paths), _listed(validation_paths)
        file = None if catalog is None else Path(catalog)
        run_catalogs = os.environ.get("SLURMFT_CATALOGS")
        # A run that was stored before its scripts' data was listed has no such folder.
        is_older_run = bool(run_catalogs and not exists(Path(run_catalogs)))
        if file is None and run_catalogs and not is_older_run:
            name = ascii(([os.path.abspath(path) for path in paths + validation_paths], dtype))
            file = Path(run_catalogs, f"{blake2b(name.encode(), digest_size=8).hexdigest()}.json")
        files = Catalog.load(file, dtype)
        files.refuses_mixups = not is_older_run
        known = len(files.entries)
        samples = functools.partial(
            Samples,
            files,
            paths,
            weights=list(weights),
            validation_fraction=validation_fraction,
            validation_paths=validation_paths,
            split=split,
            seq_len=seq_len,
            seed=seed,
            at_least=global_batch,
            vocab_size=vocab_size,
        )
        self._samples = samples()
        if file and len(files.entries) > known:  # Only data that is fit to train on is recorded.
            files.stamp()
            self._samples = samples()
            try:
                files.save(file)
            except InputError as error:
                if catalog is not None:
                    raise
                log.warning("slurmft: the list of data files is not kept: %s", error)
        self._stream = self._samples.stream
        if file is None and split == "train":
            found = self._stream.sources
            asked = ascii([os.path.abspath(path) for path in paths])
            name = f"{asked[:200]} ({blake2b(asked.encode(), digest_size=4).hexdigest()})"
            corpora.follow(self, name, f"{len(found):,} files (digest {_digest(found)})")
        self._sample_tokens = seq_len + 1
        self._global_batch = global_batch
        self._rows = range(
            dp_rank * global_batch // dp_size, (dp_rank + 1) * global_batch // dp_size
        )
        self._step = 0
        is_of_run = catalog is None and dp_rank == 0
        self._used_marker = file.with_suffix(USED_SUFFIX) if file and is_of_run else None

    def seek(self, step: int) -> None:
        """The next batch will be the one that follows `step` completed steps."""
        if step < 0:
            raise InputError(f"cannot seek to step {step}: steps count from 0")
        self._step = step

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[torch.Tensor, torch.Tensor]:
        rows = [self._stream.read(start, self._sample_tokens) for start in self._batch_starts()]
        if self._step and self._used_marker:
            with suppress(OSError):  # The next batch tries again.
                self._used_marker.touch()
                self._used_marker = None
        self._step += 1
        for start in self._batch_starts():
            self._stream.prefetch(start, self._sample_tokens)
        batch = np.stack(rows)
        return torch.from_numpy(batch[:, :-1].copy()), torch.from_numpy(batch[:, 1:].copy())

    def _batch_starts(self) -> list[int]:
        return [self._samples.start(self._step * self._global_batch + row) for row in self._rows]


def _digest(sources: Sequence[Source]) -> str:
    """Shards that are made again often have their old sizes, so a few of their tokens count too."""
    digest = blake2b(ascii([(each.path, each.tokens) for each in sources]).encode(), digest_size=8)
    stream = TokenStream(sources[:: -(-len(sources) // _SAMPLED_FILES)])
    for start, source in zip(stream.starts, stream.sources, strict=False):
        if count := min(_SAMPLED_TOKENS, source.tokens):
            digest.update(stream.read(start + (source.tokens - count) // 2, count).tobytes())
    return digest.hexdigest()


def _listed(paths: _Path | Iterable[_Path]) -> list[str]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [os.fspath(path) for path in listed]
