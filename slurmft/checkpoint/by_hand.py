"""What a person does to checkpoints. It needs no claim, so it is safe while their run is live."""

import shlex
from typing import Any

from slurmft.checkpoint import marks
from slurmft.checkpoint.catalog import CheckpointCatalog
from slurmft.checkpoint.ids import SnapshotId
from slurmft.errors import CorruptError, InputError


def describe(catalog: CheckpointCatalog, ids: list[SnapshotId]) -> list[dict[str, Any]]:
    """The rows of `slurmft ckpt list --json`, oldest first."""
    repository, rows = catalog.repository, []
    marked, surviving, wanted = repository.marks(), set(catalog.surviving()), set(ids)
    for found in repository.checkpoints():
        if (id := found.id) not in wanted:
            continue
        row = {
            "step": id.step,
            "generation": id.generation,
            "uri": found.uri,
            "created_at": found.created_at,
            "pinned": "pinned" in marked.of(id),
            "abandoned": id not in surviving,
            "tip": "tip" in marked.of(id),
            "held_by": marks.holders(repository.store, id, marked.of(id)),
            "ranks": None,
            "bytes": None,
            "error": None,
        }
        try:
            manifest = repository.manifest(id)
            row["created_at"], row["ranks"] = manifest.created_at, manifest.world_size
            row["bytes"] = sum(shard.nbytes for shard in manifest.shards)
        except CorruptError as error:
            if id not in repository.find():  # Retention has just deleted it.
                continue
            row["error"] = str(error)
        rows.append(row)
    return rows


def pin(catalog: CheckpointCatalog, step: int, named: SnapshotId | None = None) -> str:
    id = named or catalog.candidates(step)[0]
    if not catalog.repository.keep(id, "pinned"):
        raise InputError(f"retention has just deleted {id} from {catalog.repository.uri}")
    return f"{id}: pinned"


def unpin(catalog: CheckpointCatalog, step: int, named: SnapshotId | None = None) -> str:
    """Also lifts the holds of other runs, which may have been deleted since."""
    repository, lines = catalog.repository, []
    marked = repository.marks()
    for id in [named] if named else repository.find(step):
        for holder in marks.holders(repository.store, id, marked.of(id)):
            lines.append(f"{id}: no longer held by {holder}")
        lines += [f"{id}: unpinned"] * ("pinned" in marked.of(id))
        for kind in marked.of(id):
            if kind.startswith(("pinned", "held")):
                marks.remove(repository.store, [id], kind)
    return "\n".join(lines) or f"step {step} was not pinned"


def remove(catalog: CheckpointCatalog, step: int, named: SnapshotId | None = None) -> str:
    """Removes one checkpoint. Where several have the step, the least valued goes first."""
    repository, surviving = catalog.repository, catalog.surviving()
    marked = repository.marks()
    kept = marked.having("pinned", "held")
    id = named or min(repository.find(step), key=lambda id: (id in surviving, id in kept, id))
    if [id] in (surviving, repository.find()):
        raise InputError(
            f"{id} is the only checkpoint in {repository.uri} that a run could resume from, so it "
            "stays: to be rid of it, delete the whole store"
        )
    if id in kept or not repository.remove(id):
        holders = ", ".join(marks.holders(repository.store, id, marked.of(id)))
        raise InputError(
            f"{id} is {f'held by {holders}' if holders else 'pinned'}: first run `slurmft ckpt "
            f"unpin {shlex.quote(repository.uri)} --step {step}`"
        )
    return f"{id}: removed"
