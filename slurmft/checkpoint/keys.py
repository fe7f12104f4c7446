"""The keys of the files in a store.

    manifests/ID.json               a checkpoint is complete exactly when this exists
    shards/NN/ID/rank-R.shard       NN is R mod 64, as S3 limits the request rate of each prefix
    indexes/ID.index                the manifest again, for ranks that each need a little of it
    started/ID-wWORLD               written before any shard, so that no sweep has to list them all
    readers/ID-NONCE                someone is reading ID
    marks/ID.KIND                   ID is pinned, abandoned and so on; see `marks`
    claims/NUMBER.json              whose the store is; see `claims`

The folder may hold other files too, so a file counts as slurmft's only if its whole key matches.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.store import Store

SHARD_PREFIXES = 64

_ID = r"g(?P<generation>\d{6,})-s(?P<step>\d{9,})"
_TEMPORARY = r"(?P<temporary>\.[0-9a-f]+\.tmp)?"
_PATTERNS = {
    folder: re.compile(f"{folder}/{name}{_TEMPORARY}")
    for folder, name in {
        "manifests": rf"{_ID}\.json",
        "shards": rf"\d\d/{_ID}/rank-\d{{5,}}\.shard",
        "indexes": rf"{_ID}\.index",
        "started": rf"{_ID}-w(?P<world_size>\d+)",
        "readers": rf"{_ID}-[0-9a-f]{{16}}",
        "marks": rf"{_ID}\.(?P<kind>[a-z]+(-[0-9a-f]{{16}})?)",
    }.items()
}


class Found(NamedTuple):
    key: str
    id: SnapshotId
    modified: float
    temporary: bool  # What an unfinished write left.
    world_size: int  # 0 where the key does not say.
    kind: str  # Of a mark.


def _name(id: SnapshotId) -> str:
    return f"g{id.generation:06d}-s{id.step:09d}"


def manifest(id: SnapshotId) -> str:
    return f"manifests/{_name(id)}.json"


def shard_folder(id: SnapshotId, rank: int) -> str:
    return f"shards/{rank % SHARD_PREFIXES:02d}/{_name(id)}/"


def shard(id: SnapshotId, rank: int) -> str:
    return f"{shard_folder(id, rank)}rank-{rank:05d}.shard"


def index(id: SnapshotId) -> str:
    return f"indexes/{_name(id)}.index"


def started(id: SnapshotId, world_size: int) -> str:
    return f"started/{_name(id)}-w{world_size}"


def reader(id: SnapshotId, nonce: bytes) -> str:
    return f"readers/{_name(id)}-{nonce.hex()}"


def mark(id: SnapshotId, kind: str) -> str:
    return f"marks/{_name(id)}.{kind}"


def parse(key: str, modified: float = 0.0) -> Found | None:
    pattern = _PATTERNS.get(key.partition("/")[0])
    if not pattern or not (match := pattern.fullmatch(key)):
        return None
    fields = match.groupdict()
    id = SnapshotId(int(fields["generation"]), int(fields["step"]))
    world_size, kind = int(fields.get("world_size", 0)), fields.get("kind", "")
    return Found(key, id, modified, bool(fields["temporary"]), world_size, kind)


def find(store: Store, folder: str) -> Iterator[Found]:
    """What slurmft wrote under a folder."""
    for entry in store.list(folder):
        if found := parse(entry.key, entry.modified):
            yield found
