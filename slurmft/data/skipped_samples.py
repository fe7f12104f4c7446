"""Finds where in the built-in trainer's files the skipped batches lie. No token is loaded."""

import csv
import itertools
from collections.abc import Iterator

from slurmft.config import Config
from slurmft.data.catalog import Catalog
from slurmft.data.corpus import catalog_file
from slurmft.data.phases import PhasedSamples
from slurmft.history.entries import Incident, Sample
from slurmft.history.rundir import RunDir
from slurmft.protocol.overrides import ScheduleOverrides

SHOWN_SAMPLES = 16
MAX_SAMPLES = 2_000_000


def describe_batches(
    config: Config, first_batch_index: int, count: int, overrides: ScheduleOverrides | None = None
) -> Iterator[tuple[int, str, int, int]]:
    """(batch index, file, token offset in that file, tokens) for each sample, in row order.

    Batches count from 0. A sample has seq_len + 1 tokens, and one that runs over the end of a file
    gives an entry for each. Offsets in text do not count a BOM or the CR of a CRLF.
    """
    if first_batch_index < 0:
        raise ValueError(f"batches count from 0, not from {first_batch_index}")
    samples = PhasedSamples(config, Catalog.load(catalog_file(config), config.data.dtype))
    samples.place((overrides or ScheduleOverrides()).batch_of)
    for index in range(first_batch_index, first_batch_index + count):
        mix, batch = samples.find(index)
        for row in range(mix.global_batch):
            spans = samples.stream.spans(mix.start(batch, row), mix.seq_len + 1)
            for source, offset, tokens in spans:
                yield index, source.path, offset, tokens


def write_skipped(
    run: RunDir, config: Config, incident: Incident, overrides: ScheduleOverrides | None = None
) -> list[Sample]:
    """Lists the samples in a file, and returns the first few."""
    spans = (describe_batches(config, *span, overrides) for span in incident.skipped)
    found = itertools.chain.from_iterable(spans)
    shown = list(itertools.islice(found, SHOWN_SAMPLES))
    with run.skipped_file(incident.number).open("w", newline="") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerow(["batch", "path", "token_offset", "tokens"])
        writer.writerows(itertools.chain(shown, itertools.islice(found, MAX_SAMPLES)))
    return [Sample(*sample) for sample in shown]
