"""The runs that this user has launched, for `slurmft list`. Each has a file in the user's state."""

import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path

import msgspec

from slurmft.errors import InputError
from slurmft.history.jobs import state_folder
from slurmft.history.rundir import RunDir, read_json
from slurmft.system import files

log = logging.getLogger(__name__)


class KnownRun(msgspec.Struct, kw_only=True):
    """A job's entry has these fields too."""

    version: int = 1
    run_dir: str = ""


def remember(run: RunDir) -> None:
    """Never raises: a home that is full or read-only must not stop a run."""
    name = hashlib.sha256(os.fsencode(run.path)).hexdigest()[:32]
    try:
        with files.no_retry():
            files.make_folder(folder := state_folder() / "runs", parents=True)
            entry = msgspec.json.encode(KnownRun(run_dir=str(run.path)))
            files.replace_file(folder / f"{name}.json", entry, sync=False)
    except (OSError, UnicodeError) as error:
        log.warning("`slurmft list` will not show this run: %s", error)


def known_runs() -> list[RunDir]:
    """Those that are still there, whether they were launched or only submitted."""
    paths = set()
    for folder in ("runs", "jobs"):
        for file in files.list_folder(state_folder() / folder, ".json"):
            with suppress(InputError):
                paths.add(read_json(file, KnownRun).run_dir)
    runs = {Path(path).resolve(): RunDir(path) for path in sorted(paths) if path}.values()
    return [run for run in runs if os.path.exists(run.info_file) or os.path.exists(run.jobs)]
