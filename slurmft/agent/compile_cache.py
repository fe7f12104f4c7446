"""Carries torch.compile's cache from the hosts that have compiled to those that may have to.

Workers use a folder on their own host, since thousands of them would swamp a shared one. The hosts
of one pipeline, which between them have compiled every stage, each publish theirs as one archive.
Files are named by a hash of what they hold, so archives merge by plain unpacking.
"""

import hashlib
import io
import logging
import os
import tempfile
import zipfile
from pathlib import Path

from slurmft.history.rundir import RunDir
from slurmft.system import files

MAX_BYTES = 1 << 30
log = logging.getLogger(__name__)


def local_folder(run: RunDir) -> Path | None:
    """Returns the local cache folder, or None if another user could write to it.

    The path is the same on every host, because the cached files refer to one another by path.
    """
    name = hashlib.sha256(os.fsencode(run.path)).hexdigest()[:16]
    folder = Path(tempfile.gettempdir(), f"slurmft-compile-{os.getuid()}-{name}")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return None
    return folder if status.st_uid == os.getuid() and not status.st_mode & 0o077 else None


class CompileCache:
    """Remembers what this host has published and fetched.

    Its methods block, and never raise: a cold cache only costs time.
    """

    def __init__(self, shared: Path, local: Path) -> None:
        self._shared = shared
        self._local = local
        self._published: set[Path] = set()
        self._fetched: set[tuple[str, int]] = set()

    def publish(self, node_rank: int) -> None:
        try:
            found = {f for f in self._local.rglob("*") if f.is_file() and f.suffix != ".lock"}
            if found <= self._published or sum(f.stat().st_size for f in found) > MAX_BYTES:
                return
            with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
                for file in found:
                    archive.write(file, file.relative_to(self._local))
            files.make_folder(self._shared, 0o700)  # It holds code that workers will run.
            path = self._shared / f"seat-{node_rank}.zip"
            files.replace_file(path, data.getvalue(), private=True)
            self._published = found
        except OSError as error:
            log.warning("cannot publish the compile cache: %s", error)

    def fetch(self) -> None:
        try:
            for path in files.list_folder(self._shared, ".zip"):
                version = (path.name, (status := files.status_of(path)).st_mtime_ns)
                if version not in self._fetched and status.st_uid == os.getuid():
                    self._fetched.add(version)
                    self._unpack(path)
        except (OSError, zipfile.BadZipFile) as error:
            log.warning("cannot fetch the compile cache: %s", error)

    @files.retrying
    def _unpack(self, path: Path) -> None:
        """Moves each file into place whole, since a worker may start at any moment."""
        with (
            tempfile.TemporaryDirectory(dir=self._local) as stage,
            zipfile.ZipFile(path) as archive,
        ):
            archive.extractall(stage)
            for file in [file for file in Path(stage).rglob("*") if file.is_file()]:
                target = self._local / file.relative_to(stage)
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)
