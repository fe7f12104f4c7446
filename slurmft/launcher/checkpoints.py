"""Opens the catalog of the checkpoints that a user names, with what their run knows of them."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from slurmft.checkpoint import keys
from slurmft.checkpoint.catalog import CheckpointCatalog
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.repository import Repository
from slurmft.errors import CorruptError, InputError
from slurmft.history.journal import read_record
from slurmft.history.rundir import RunDir
from slurmft.report.locate import checkpoint_uri, find_run
from slurmft.system import lookup

log = logging.getLogger(__name__)


def parse_place(text: str) -> tuple[str, SnapshotId | None]:
    """Splits RUN_OR_URI@STEP or a manifest's path into the run or store, and the checkpoint."""
    store, folder, name = text.rpartition("/manifests/")
    if folder and (found := keys.parse(f"manifests/{name}")):
        if found.id not in (repository := Repository(checkpoint_uri(store))).find():
            raise InputError(f"{repository.uri} does not have {found.id}")
        return store, found.id
    if not (match := re.fullmatch(r"(.+)@([0-9]{1,18})", text)):
        return text, None
    # A store's own name may end like that.
    if Repository(text).find() if "://" in text else lookup.is_present(text):
        return text, None
    return match[1], open_catalog(match[1]).candidates(int(match[2]))[0]


def open_catalog(run_or_uri: str) -> CheckpointCatalog:
    def abandoned() -> set[SnapshotId]:
        run = run_of(run_or_uri)
        try:
            return {c.id for c in read_record(run).checkpoints if c.abandoned} if run else set()
        except CorruptError as error:  # A damaged journal must not lock the weights away.
            log.warning("only the store can tell which checkpoints are abandoned: %s", error)
            return set()

    return CheckpointCatalog(Repository(checkpoint_uri(run_or_uri)), abandoned)


def run_of(run_or_uri: str) -> RunDir | None:
    """Returns the run that is named, or whose checkpoints are in the named folder."""
    with suppress(InputError):
        return find_run(run_or_uri)
    folder = Path(run_or_uri).expanduser().resolve()
    run = RunDir(folder.parent)
    with suppress(InputError):  # Its run.json may be damaged, or the user's own.
        uri = run.exists() and run.checkpoint_uri(run.info().checkpoint_uri)
        if uri and Path(uri).resolve() == folder:
            return run
    return None
