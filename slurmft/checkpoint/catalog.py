"""Which checkpoint to read. Restores, the controller, `slurmft ckpt` and warm starts all ask here.

A run that goes back starts a new generation, and leaves its later checkpoints on an abandoned
branch. Ids alone show that once the new branch has a checkpoint. Its marks show it at once.
"""

import logging
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING

from slurmft.checkpoint.ids import SnapshotId
from slurmft.errors import InputError

if TYPE_CHECKING:  # Readers of a run's history need `lineage`, and no store.
    from slurmft.checkpoint.repository import Repository

log = logging.getLogger(__name__)


def lineage(ids: Iterable[SnapshotId], *, repeats: bool = False) -> list[SnapshotId]:
    """The checkpoints that the newest one descends from, starting with itself.

    A step counts once, in its newest generation. With `repeats`, its earlier saves count too.
    """
    found: list[SnapshotId] = []
    for id in sorted(ids, reverse=True):
        if not found or id.step < found[-1].step + repeats:
            found.append(id)
    return found


class CheckpointCatalog:
    """Chooses among a repository's checkpoints. It lists them anew each time, and owns no state.

    `journaled` gives those that a run's journal has as abandoned. It may be ahead of the marks,
    and a store of the first release has none.
    """

    def __init__(
        self, repository: "Repository", journaled: Callable[[], Collection[SnapshotId]] = tuple
    ) -> None:
        self.repository = repository
        self._journaled = journaled

    def surviving(self) -> list[SnapshotId]:
        """Those that are not abandoned, newest first."""
        ids = set(self.repository.find())
        ids -= {*self.repository.marks().abandoned, *self._journaled()}
        return lineage(ids, repeats=True)

    def candidates(self, step: int | None = None) -> list[SnapshotId]:
        """The checkpoints to try, best first. Raises InputError if `step` has none.

        An abandoned one is chosen only by its step, and if the surviving history lacks that step.
        """
        surviving = [id for id in self.surviving() if step in (None, id.step)]
        return surviving if surviving or step is None else self.repository.find(step)[-1:]

    def choose(self, step: int | None = None) -> SnapshotId | None:
        """The best candidate. None means that the store has no checkpoint at all."""
        newest = max(self.repository.find(step), default=None)
        best = next(iter(self.candidates(step)), None)
        if newest and not best:
            uri = self.repository.uri
            raise InputError(
                f"the run went back to before every checkpoint in {uri}: name a step to read one"
            )
        if newest and best and best < newest:
            log.warning("taking %s, since the run abandoned %s", best, newest)
        return best
