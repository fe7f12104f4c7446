"""What is recorded beside a checkpoint, so that no reader needs the journal of its run.

Each mark is a small file of its own, `marks/ID.KIND`, so that a person and a live run never write
the same file. A listing gives them all.

    abandoned   the run went back to before it, since its numbers may be wrong
    left        a person or a script went back to before it; retention treats it as any other
    tip         as `left`, and the newest of its branch; it stays until a person removes it
    pinned      a person keeps it from retention
    held-NAME   another run starts from it, and keeps it from retention
    deleted     it is being deleted on purpose, or was
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import get_args

import msgspec

from slurmft.checkpoint import keys
from slurmft.checkpoint.ids import Branch, SnapshotId
from slurmft.checkpoint.store import Store
from slurmft.errors import CorruptError

BRANCHES: tuple[Branch, ...] = get_args(Branch)


class _Body(msgspec.Struct):
    version: int
    by: str


class Marks:
    """Owns one listing of the marks: for each checkpoint their kinds, and when each was made."""

    def __init__(self, found: Iterable[tuple[SnapshotId, str, float]] = ()) -> None:
        self.made_at: dict[SnapshotId, dict[str, float]] = defaultdict(dict)
        for id, kind, modified in found:
            self.made_at[id][kind] = modified

    def of(self, id: SnapshotId) -> Mapping[str, float]:
        return self.made_at.get(id, {})

    def having(self, *kinds: str) -> set[SnapshotId]:
        """`held` stands for any hold."""
        return {
            id
            for id, found in self.made_at.items()
            if any(kind.partition("-")[0] in kinds for kind in found)
        }

    def branch(self, id: SnapshotId) -> Branch | None:
        """None for a checkpoint of the surviving history."""
        return next((kind for kind in reversed(BRANCHES) if kind in self.of(id)), None)

    @property
    def abandoned(self) -> set[SnapshotId]:
        """Those that only their step can choose."""
        return self.having(*BRANCHES)

    @property
    def kept(self) -> set[SnapshotId]:
        """Those that retention never deletes."""
        return self.having("pinned", "held", "tip")


def read(store: Store) -> Marks:
    found = keys.find(store, "marks/")
    return Marks((file.id, file.kind, file.modified) for file in found if not file.temporary)


def add(store: Store, id: SnapshotId, kind: str, by: str = "") -> None:
    store.put(keys.mark(id, kind), msgspec.json.encode(_Body(1, by)) + b"\n")


def holders(store: Store, id: SnapshotId, kinds: Iterable[str]) -> list[str]:
    """Who made the holds among these marks."""
    found = []
    for kind in (kind for kind in kinds if kind.startswith("held-")):
        try:
            found.append(msgspec.json.decode(store.get(keys.mark(id, kind)), type=_Body).by)
        except (CorruptError, ValueError):  # The name alone makes the mark.
            found.append("another run")
    return found


def remove(store: Store, ids: Collection[SnapshotId], kind: str) -> None:
    store.delete([keys.mark(id, kind) for id in ids])


def set_branches(store: Store, branches: Mapping[SnapshotId, Branch | None]) -> None:
    """Adds before it removes, so that a crash never makes an abandoned checkpoint look sound."""
    old = read(store)
    for id, kind in sorted(branches.items(), reverse=True):  # Tips come first.
        if kind and kind not in old.of(id):
            add(store, id, kind)
    for kind in BRANCHES:
        remove(store, [id for id in old.having(kind) if branches.get(id, kind) != kind], kind)
