"""How far each exporter has got: export/NAME.json in the run directory. A stored format."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from slurmft.errors import InputError
from slurmft.history.rundir import RunDir
from slurmft.system import files

FORMAT_VERSION = 1
log = logging.getLogger(__name__)


class State(msgspec.Struct, kw_only=True):
    version: int = FORMAT_VERSION


S = TypeVar("S", bound=State)


def directory(run: RunDir) -> Path:
    return run.path / "export"


def path(run: RunDir, name: str) -> Path:
    return directory(run) / f"{name}.json"


def check_version(file: Path) -> None:
    version = FORMAT_VERSION
    with suppress(OSError, msgspec.DecodeError):
        version = msgspec.json.decode(files.read_file(file), type=State).version
    if version > FORMAT_VERSION:
        raise InputError(
            f"{file} has format {version}, and this slurmft reads up to {FORMAT_VERSION}: "
            "upgrade slurmft"
        )


def load(file: Path, kind: type[S]) -> S:
    check_version(file)
    try:
        return msgspec.json.decode(files.read_file(file), type=kind)
    except (FileNotFoundError, NotADirectoryError):
        return kind()
    # Exporting some rows twice is better than exporting no more.
    except msgspec.DecodeError as error:
        log.warning("%s is damaged, so its exporter starts afresh: %s", file, error)
        return kind()


def save(file: Path, state: State) -> None:
    files.make_folder(file.parent)
    files.replace_file(file, msgspec.json.encode(state))
