"""A periodic request, so that an outside service notices when the whole job has died."""

import logging
import math
import time

from slurmft.errors import Error
from slurmft.history.rundir import RunDir
from slurmft.report.export.channels import request
from slurmft.report.export.settings import secret_url
from slurmft.report.export.watch import POLL_SECONDS, Watch
from slurmft.system import files

RETRY_SECONDS = 10.0
log = logging.getLogger(__name__)


def serve(watch: Watch) -> None:
    settings = watch.config.alerts
    due_at, failing, beat = -math.inf, False, _beat(watch.run)
    for last in watch.rounds(min(POLL_SECONDS, settings.ping_every_seconds)):
        before, beat = beat, _beat(watch.run)
        if last or beat == before or time.monotonic() < due_at:
            continue
        due_at = time.monotonic() + settings.ping_every_seconds
        try:
            request("GET", secret_url("alerts.ping_from", settings.ping_from))
            failing = False
        except Error as error:
            due_at = min(due_at, time.monotonic() + RETRY_SECONDS)
            if not failing:
                log.warning("the ping failed: %s", error)
            failing = True


def _beat(run: RunDir) -> tuple[int, int] | None:
    """Identifies the summary's current version. It stops changing if the controller freezes."""
    try:
        found = files.status_of(run.summary_file)
    except FileNotFoundError:
        return None
    return found.st_ino, found.st_mtime_ns
