"""The checkpoint that a run started from, which it holds in the other run's store.

The run may go back to step 0 at any time, and must then find the same weights. So the origin is
chosen once, passed from launch to launch, and held until the run completes.
"""

import logging
from contextlib import suppress

from slurmft.checkpoint import marks
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.repository import Repository
from slurmft.config import Config
from slurmft.errors import InputError, StoreError
from slurmft.history.journal import read_record
from slurmft.history.rundir import RunDir
from slurmft.launcher.checkpoints import open_catalog, parse_place

Origin = tuple[str, SnapshotId]
log = logging.getLogger(__name__)


def choose(where: str) -> Origin:
    """The launcher chooses, so that all ranks read one checkpoint even if that run is live."""
    try:
        place, named = parse_place(where)
    except InputError as error:
        raise InputError(f"checkpoint.warm_start: {error}") from None
    catalog = open_catalog(place)
    uri = catalog.repository.uri
    if not (id := named or catalog.choose()):
        raise InputError(f"checkpoint.warm_start: there are no checkpoints in {uri}")
    return uri, id


def recorded(run: RunDir) -> Origin | None:
    with suppress(InputError):
        return run.launch().warm_start
    return None


def hold(run: RunDir, run_id: str, chosen: Origin | None, where: str) -> Origin | None:
    """Returns this launch's origin, which a run with checkpoints takes from its last launch."""
    earlier = recorded(run)
    is_settled = run.exists() and read_record(run).ever_checkpointed
    origin = earlier if is_settled else chosen
    try:
        while origin and not _keep(run, run_id, origin) and not is_settled:
            origin = choose(where)  # Retention was quicker.
    except StoreError as error:  # The store may be read-only for us.
        log.warning("cannot keep retention off checkpoint.warm_start's checkpoint: %s", error)
    if earlier != origin:
        release(run)
    return origin


def release(run: RunDir) -> None:
    with suppress(InputError, StoreError):  # `ckpt list` shows the hold, and `unpin` lifts it.
        if origin := recorded(run):
            marks.remove(Repository(origin[0]).store, [origin[1]], f"held-{run.id()}")


def check_step_zero(run: RunDir, config: Config) -> None:
    """Refuses to take a run back to a start that it could not repeat."""
    origin = recorded(run)
    if origin and origin[1] not in Repository(origin[0]).find():
        why = f"{origin[1]} is no longer in {origin[0]}"
    elif config.checkpoint.warm_start and not origin:
        why = "the run has no record of which checkpoint that was"
    else:
        return
    raise InputError(
        f"cannot go back to step 0, which came from checkpoint.warm_start: {why}. Go back to one "
        "of the run's own checkpoints, or start a new run"
    )


def _keep(run: RunDir, run_id: str, origin: Origin) -> bool:
    repository, id = Repository(origin[0]), origin[1]
    return id in repository.find() and repository.keep(id, f"held-{run_id}", str(run.path))
