"""Finds where in the built-in trainer's files the skipped batches lie. No token is loaded."""

import csv
import itertools
from collections.abc import Iterator

from slurmft.config import Config
from slurmft.data.catalog import Catalog
from slurmft.data.corpus import catalog_file, samples_of
from slurmft.history.entries import Incident, Sample
from slurmft.history.rundir import RunDir

SHOWN_SAMPLES = 16
MAX_SAMPLES = 2_000_000


def describe_batches(
    config: Config, first_batch_index: int, count: int
) -> Iterator[tuple[int, str, int, int]]:
    """(batch index, file, token offset in that file, tokens) for each sample, in row order.

    Batches count from 0. A sample has seq_len + 1 tokens, and one that runs over the end of a file
    gives an entry for each file. Offsets in text do not count a BOM or the CR of a CRLF.
    """
    if first_batch_index < 0:
        raise ValueError(f"batches count from 0, not from {first_batch_index}")
    data, rows = config.data, config.train.global_batch
    samples = samples_of(config, Catalog.load(catalog_file(config), data.dtype), "train")
    for position in range(first_batch_index * rows, (first_batch_index + count) * rows):
        for source, offset, tokens in samples.stream.spans(
            samples.start(position), data.seq_len + 1
        ):
            yield position // rows, source.path, offset, tokens


def write_skipped(run: RunDir, config: Config, incident: Incident) -> list[Sample]:
    """Lists the samples in a file, and returns the first few."""
    found = (sample for span in incident.skipped for sample in describe_batches(config, *span))
    shown = list(itertools.islice(found, SHOWN_SAMPLES))
    with run.skipped_file(incident.number).open("w", newline="") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerow(["batch", "path", "token_offset", "tokens"])
        writer.writerows(itertools.chain(shown, itertools.islice(found, MAX_SAMPLES)))
    return [Sample(*sample) for sample in shown]
