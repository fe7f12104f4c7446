"""Where in the built-in trainer's files the skipped batches lie, for whoever looks into them."""

import csv
import itertools

from slurmft.config import Config
from slurmft.data.whereabouts import describe_batches
from slurmft.history.entries import Incident, Sample
from slurmft.history.rundir import RunDir

SHOWN_SAMPLES = 16
MAX_SAMPLES = 2_000_000


def write_skipped(run: RunDir, config: Config, incident: Incident) -> list[Sample]:
    """Lists the samples in a file, and returns the first few."""
    found = (sample for span in incident.skipped for sample in describe_batches(config, *span))
    shown = list(itertools.islice(found, SHOWN_SAMPLES))
    with run.skipped_file(incident.number).open("w", newline="") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerow(["batch", "path", "token_offset", "tokens"])
        writer.writerows(itertools.chain(shown, itertools.islice(found, MAX_SAMPLES)))
    return [Sample(*sample) for sample in shown]
