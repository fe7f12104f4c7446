"""A Checkpointer's standing in its store: its claim, its generation, and the branch that it is on.

Reading changes nothing, so a script may look at any step of a store that another job is writing.
The claim is made, and later steps are marked as left, only when there is a save to write.
"""

import contextlib
import logging
from typing import Any, NamedTuple

from slurmft.checkpoint import claims, marks
from slurmft.checkpoint.coordinator import Coordinator
from slurmft.checkpoint.ids import Branch, SnapshotId
from slurmft.checkpoint.repository import Repository
from slurmft.errors import CorruptError, OwnershipError, StoreError

DEFAULT_KEEP_LAST = 3
_KEEP_LAST = "checkpoint.keep_last"  # A run's manifests have it under this key too.
log = logging.getLogger(__name__)


class _Seen(NamedTuple):
    claim_number: int
    generation: int  # The highest that the store has.
    checkpoints: list[SnapshotId]
    run: str  # The run that owns the store, if one does.
    keep_last: int  # That of the newest checkpoint's writer, or the default if that is more.


def _gone(uri: str) -> StoreError:
    return StoreError(f"{uri} has been unmounted, moved or emptied: put it back")


class Tenure:
    """Owns what was last seen of the store, the numbering of saves, and what retention spares.

    The writer's thread calls `claim`, `mark_branch` and `prune`. It is idle during `look` and
    `on_restored`.
    """

    def __init__(
        self,
        repository: Repository,
        coordinator: Coordinator,
        keep_last: int | None,
        keep_daily: bool,
    ) -> None:
        self._repository, self._coordinator = repository, coordinator
        self._keep_last, self._keep_daily = keep_last, keep_daily
        self._claim = claims.new("checkpointer")
        self._generation, self._last_step = 0, -1
        self._restored: SnapshotId | None = None  # Until a save goes on from it.
        self._marked_generation = 0
        self._has_saved = False
        self.damaged: set[SnapshotId] = set()
        self.refusal = ""  # Why it may not save.
        self.look()
        self._inherited = self._seen.checkpoints  # Retention spares them until a restore.

    @property
    def keep_last(self) -> int:
        """What protects data stays until a script changes it by name."""
        return self._keep_last or self._seen.keep_last

    def identity(self) -> dict[str, Any] | None:
        """What a manifest tells the next writer."""
        is_raised = self.keep_last > DEFAULT_KEEP_LAST
        return {"settings": {_KEEP_LAST: self.keep_last}} if is_raised else None

    def look(self) -> None:
        """Notes who has the store. A save takes it over only from that writer."""
        repository = self._repository
        seen = self._coordinator.ask(self._survey, _Seen)
        if repository.token and not seen.claim_number:
            raise _gone(repository.uri)
        if repository.token and seen.claim_number == repository.token[0]:
            return
        if repository.token:
            repository.token, self._claim = None, claims.new("checkpointer")
        self._seen, self._last_step = seen, -1
        self._generation = max(self._generation + self._has_saved, seen.generation + 1)
        instead = "save to another place and call restore(warm_start=...)"
        self.refusal = seen.run and str(claims.refusal(repository.uri, seen.run, instead))

    def on_restored(self, id: SnapshotId | None) -> None:
        self._inherited, self._restored = [], id
        if id and id.step < self._last_step:
            self._generation, self._last_step = self._generation + 1, -1

    def next_id(self, step: int) -> SnapshotId:
        """If the step has gone back, a new generation keeps later saves the newer ones."""
        if self.refusal:
            raise OwnershipError(self.refusal)
        if self._inherited and not self._has_saved and self._coordinator.rank == 0:
            log.warning(
                "saving to %s without restoring from it: its older checkpoints are kept, but "
                "the next restore() will take the new ones",
                self._repository.uri,
            )
        self._generation += step <= self._last_step
        self._last_step, self._has_saved = step, True
        return SnapshotId(self._generation, step)

    def claim(self) -> None:
        if not self._repository.token:
            self._repository.token = self._coordinator.ask(self._take, claims.Token)

    def mark_branch(self, new: SnapshotId) -> None:
        """Marks what `new` does not descend from, before it is committed. For rank 0 alone."""
        repository, base = self._repository, self._restored
        if not base and new.generation == self._marked_generation:
            return
        repository.check_claim()
        step = min(base.step, new.step) if base else new.step
        ids = set(repository.find()) - self.damaged - repository.marks().abandoned
        left = sorted(id for id in ids if id.step > step or (base and id > base))
        branches: dict[SnapshotId, Branch | None] = {base: None} if base else {}
        if base and base.step > step:
            left = sorted({*left, base})
        for id in left:
            branches[id] = "tip" if id == left[-1] else "left"
        marks.set_branches(repository.store, branches)
        self._restored, self._marked_generation = None, new.generation

    def prune(self) -> None:
        repository = self._repository
        repository.prune(self.keep_last, self._keep_daily, self._inherited, self.damaged)
        repository.reconcile({}, known=())

    def _survey(self) -> _Seen:
        repository = self._repository
        number, claim = claims.standing(repository.store)
        ids, run = repository.find(), str(claim) if claim and claim.kind == "run" else ""
        identity: dict[str, Any] = {}
        for id in reversed(ids):
            with contextlib.suppress(CorruptError):
                identity = repository.manifest(id).identity or {}
                break
        if not claim and identity.keys() - {"settings"}:
            run = "a run of `slurmft run`"  # It is from before claims were made.
        keep_last = max(DEFAULT_KEEP_LAST, identity.get("settings", {}).get(_KEEP_LAST, 0))
        return _Seen(number, repository.newest_generation(), ids, run, keep_last)

    def _take(self) -> claims.Token:
        repository, seen = self._repository, self._seen
        number, claim = claims.standing(repository.store)
        is_rival = claim and claim != self._claim and number != seen.claim_number
        if not number and (seen.claim_number or (seen.checkpoints and not repository.find())):
            raise _gone(repository.uri)
        if not is_rival and repository.newest_generation() <= seen.generation:
            token = claims.take(repository.store, self._claim, seen.claim_number)
            if repository.newest_generation() <= seen.generation:
                return token
        raise OwnershipError(
            f"{claim or 'another job'} has begun to write to {repository.uri} since this "
            "Checkpointer last read it: give each job a place of its own, or restore() again"
        )
