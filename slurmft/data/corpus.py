"""The data of a run of the built-in trainer: its check at launch, and its fingerprint."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path

from msgspec.structs import replace

from slurmft.config import Config
from slurmft.config.phases import all_paths, periods
from slurmft.data.catalog import Catalog, in_threads
from slurmft.data.formats import files_of
from slurmft.data.phases import PhasedSamples
from slurmft.data.samples import Samples, Split
from slurmft.data.source import Source
from slurmft.data.stream import TokenStream
from slurmft.data.vocabulary import BYTES
from slurmft.errors import InputError
from slurmft.system import lookup

# Fingerprints are kept with checkpoints, so these numbers must never change.
_WINDOWS = 256
_WINDOW_TOKENS = 1 << 15
_TOKENS_PER_SOURCE = 256
_WEIGHTS_SHOWN = 8
_MAX_BYTE_VOCABULARY = 512  # A model of bytes has some special tokens too.
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Survey:
    fingerprint: str
    catalog: Catalog
    phase_fingerprints: list[str]
    samples: PhasedSamples

    def save(self, config: Config) -> None:
        """Makes ranks read the files that were checked. Only the lease's holder may call it."""
        self.catalog.stamp()
        self.catalog.save(catalog_file(config))

    def warn(self) -> None:
        for warning in self.samples.warnings():
            log.warning("%s", warning)


def catalog_file(config: Config) -> Path:
    return Path(config.run.dir, "data-files.json")


def samples_of(config: Config, catalog: Catalog, split: Split) -> Samples:
    data, train = config.data, config.train
    return Samples(
        catalog,
        data.paths,
        weights=data.weights,
        validation_fraction=data.validation_fraction,
        validation_paths=data.validation_paths,
        split=split,
        seq_len=data.seq_len,
        seed=config.run.seed,
        at_least=train.global_batch * (1 if split == "train" else train.validation_batches),
        vocab_size=config.model.vocab_size,
    )


def survey(config: Config, resuming: bool = False) -> Survey:
    """Checks the data, and names it by its size, content and weights, wherever the files are."""
    data = config.data
    if config.train.validate_every_steps and not (
        data.validation_fraction or data.validation_paths
    ):
        raise InputError(
            "train.validate_every_steps asks for validation, but no data is held out: "
            "set data.validation_fraction, to 0.01 for example, or data.validation_paths"
        )
    catalog = _recorded(config) if resuming else Catalog(dtype=data.dtype)
    names: list[str] = []
    hashes: dict[tuple[str, ...], str] = {}
    # A run that has trained keeps its held-out end, even if it is now validated on other files.
    fraction = 0.0 if resuming and data.validation_paths else data.validation_fraction
    for period in periods(replace(config, data=replace(data, validation_fraction=fraction))):
        try:
            samples = samples_of(period.config, catalog, "train")
            if config.model.pretrained and not resuming:
                _refuse_bytes(config, samples.stream.sources)
            if config.train.validates:
                held_out = samples_of(period.config, catalog, "validation")
                if data.validation_paths and not names:
                    _hash(held_out.stream)  # This finds bad tokens now, and not hours into the run.
            if (paths := period.config.data.paths) not in hashes:
                hashes[paths] = _hash(samples.stream)
        except InputError as error:
            raise InputError(f"{period.label}{error}") if period.label else error from None
        names.append(_name(samples, hashes[paths]))
    phased = PhasedSamples(config, catalog)
    for number in range(len(names)) if config.train.validates and fraction else ():
        phased.validation(number)
    return Survey(names[0], catalog, names[1:], phased)


def _name(samples: Samples, digest: str) -> str:
    name = f"{samples.stream.tokens} tokens, hash {digest}"
    if len(samples.part_tokens) > 1:
        weights = samples.blend.weights
        parts = repr((weights, samples.part_tokens)).encode()
        shown = ":".join(map(str, weights[:_WEIGHTS_SHOWN]))
        shown += ":..." * (len(weights) > _WEIGHTS_SHOWN)
        name += f", data.weights {shown}, blend {blake2b(parts, digest_size=8).hexdigest()}"
    return name


def _refuse_bytes(config: Config, sources: Sequence[Source]) -> None:
    for source in sources if config.model.vocab_size > _MAX_BYTE_VOCABULARY else ():
        if source.kind != "tokens" or source.vocabulary == BYTES:
            raise InputError(
                f"{source.path} is read as bytes, which are not the tokens that model.pretrained "
                f"knows: run `slurmft tokenize --tokenizer {config.model.pretrained}` first"
            )


def _recorded(config: Config) -> Catalog:
    """The training files that the run has listed. Its validation data is free to change."""
    stored = Catalog.load(catalog_file(config), config.data.dtype)
    catalog = Catalog(dtype=config.data.dtype, refuses_mixups=False)
    for path in filter(stored.entries.__contains__, all_paths(config)):
        files = [source.path for source in stored.entries[path]]
        if gone := in_threads(lambda some: [file for file in some if _is_gone(file)], files):
            # The files may only have been renamed. The fingerprint will tell.
            log.warning("%s is gone, so %s is listed again", gone[0], path)
            continue
        catalog.entries[path] = stored.entries[path]
        with suppress(InputError):
            if (added := set(found := files_of(path)) - set(files)) and found != [path]:
                message = "%s has new files (%d), such as %s: the run goes on without them"
                log.warning(message, path, len(added), min(added))
    catalog.stamp()
    return catalog


def _is_gone(file: str) -> bool:
    return os.path.isabs(file) and not lookup.is_present(file)


def fingerprint(config: Config) -> str:
    return survey(config).fingerprint


def _hash(stream: TokenStream) -> str:
    """Hashes evenly spaced windows, which cover a small corpus, and the start of each source."""

    def heads(sources: Sequence[Source]) -> list[bytes]:
        own = TokenStream(sources, stream.vocab_size)  # a stream belongs to one thread
        return [
            own.read(start, min(_TOKENS_PER_SOURCE, source.tokens)).astype("<u4").tobytes()
            for start, source in zip(own.starts, sources, strict=False)
            if source.tokens
        ]

    length = min(_WINDOW_TOKENS, stream.tokens)
    count = min(_WINDOWS, -(-stream.tokens // length))
    digest = blake2b(digest_size=8)
    for window in range(count):
        start = (stream.tokens - length) * window // max(count - 1, 1)
        digest.update(stream.read(start, length).astype("<u4").tobytes())
    for head in in_threads(heads, stream.sources):
        digest.update(head)
    return digest.hexdigest()
