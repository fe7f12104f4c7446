"""Whether a run may use a store, and the claim that each launch makes on it."""

import logging
import os
from collections.abc import Collection
from contextlib import suppress

from slurmft.checkpoint import claims
from slurmft.checkpoint.claims import Claim, Standing, Token
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.repository import Repository
from slurmft.errors import InputError, OwnershipError, StoreError
from slurmft.history.journal import read_record
from slurmft.history.rundir import RunDir
from slurmft.report.locate import checkpoint_uri, find_run

log = logging.getLogger(__name__)


def check(run: RunDir, repository: Repository, stored: Collection[SnapshotId]) -> Standing:
    """Refuses a store that is another's. Returns the claim that this run's would follow."""
    standing = claims.standing(repository.store)
    claim, uri, owner = standing.claim, repository.uri, ""
    if not claim:
        if stored and not _wrote(run, uri, stored):
            owner = "another run or a Checkpointer, since this run did not write its checkpoints"
    elif claim.kind == "checkpointer":
        owner = str(claim)
    elif claim.kind == "run" and claim.run_id == run.id():
        if _is_still_there(claim, uri) and not _same(claim.run_dir, str(run.path)):
            owner = f"{claim}, of which {run.path} is a copy"
    elif claim.kind == "run" and (stored or _is_still_there(claim, uri)):
        owner = str(claim)
    if owner:
        instead = "give this run another checkpoint.uri, and name this one as checkpoint.warm_start"
        raise claims.refusal(uri, owner, instead)
    return standing


def claim(run: RunDir, uri: str, seen: Standing) -> Token:
    """Only the holder of the lease may call this. It cuts off every earlier launch's processes."""
    store, new = Repository(uri).store, claims.new("run", run.id(), str(run.path))
    try:
        number, old = claims.standing(store)
        if number < seen.number:
            raise StoreError(f"{uri} has just been unmounted, moved or emptied: put it back")
        if number != seen.number and not (old and old.run_id == new.run_id):
            raise OwnershipError(f"{old} has just taken {uri}: give each run a place of its own")
        return claims.take(store, new, number)
    except StoreError as error:
        # A run that has trained for weeks goes on, and reports each checkpoint that fails.
        if not seen.claim or (seen.claim.run_id, seen.claim.run_dir) != (new.run_id, new.run_dir):
            raise
        log.warning("going on under the last launch's claim on the store: %s", error)
        return seen.number, seen.claim.nonce


def release(run_or_uri: str) -> str:
    repository = Repository(checkpoint_uri(run_or_uri))
    number, old = claims.standing(repository.store)
    if not number and not repository.find():
        raise InputError(f"{repository.uri} has no owner and no checkpoints")
    if not old or old.kind != "released":
        claims.take(repository.store, claims.new("released"), number)
    was = f" from {old}" if old and old.kind != "released" else ""
    return f"{repository.uri} is released{was}: the next run or Checkpointer to write there owns it"


def recreate(name: str) -> str:
    run, store = find_run(name), Repository(checkpoint_uri(name)).store
    if found := claims.standing(store).claim:
        raise InputError(f"{store.uri} is not lost: it belongs to {found}")
    if not (token := run.launch().claim):
        raise InputError(f"the last launch of {run.path} made no claim on its store")
    number, nonce = token
    claims.recreate(store, claims.new("run", run.id(), str(run.path), nonce), number)
    return f"{store.uri} belongs to the run again; if that is live, it writes a checkpoint there"


def _wrote(run: RunDir, uri: str, stored: Collection[SnapshotId]) -> bool:
    """Whether a store with no claim, as the first release left them, is this run's."""
    if not run.exists():
        return False
    if _same(_store_of(run), uri):
        return True
    return not run.id() and any(known.id in stored for known in read_record(run).checkpoints)


def _is_still_there(claim: Claim, uri: str) -> bool:
    """Whether the directory that a claim names holds that run, and the run uses this store."""
    with suppress(InputError, PermissionError):
        owner = RunDir(claim.run_dir)
        return owner.id() == claim.run_id and _same(_store_of(owner), uri)
    return True  # A directory that cannot be read is not known to be gone.


def _store_of(run: RunDir) -> str:
    return Repository(run.checkpoint_uri(run.info().checkpoint_uri)).uri


def _same(one: str, other: str) -> bool:
    with suppress(OSError):
        return os.path.samefile(one, other)
    return one == other
