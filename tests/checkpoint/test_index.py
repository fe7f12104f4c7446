"""What one rank reads to restore from a store, however many ranks wrote to it."""

import contextlib
import functools
import shutil
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch

from slurmft.checkpoint import index, keys, manifest, rng, shard, values
from slurmft.checkpoint._copy import checksums
from slurmft.checkpoint.boxes import Box
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.indexed_reader import IndexedReader
from slurmft.checkpoint.repository import Repository
from slurmft.checkpoint.snapshotter import Snapshotter
from slurmft.checkpoint.store import Blob, Store
from slurmft.checkpoint.store.directory import DirectoryStore
from slurmft.errors import CorruptError
from tests.checkpoint.support import flip
from tests.e2e.harness import cli

ID = SnapshotId(1, 7)
COLUMNS = 4
V1 = Path(__file__).with_name("index-v1")


def sealed(rank, world_size, rng_states):
    """Each rank has one element of `grid`, which is its rank, and a copy of `same`."""
    grid = (world_size // COLUMNS, COLUMNS)
    entries = [
        shard.Entry("grid", "int32", 4, grid, True, divmod(rank, COLUMNS), (1, 1), 0),
        shard.Entry("same", "int32", 4, (1,), False, (0,), (1,), 4),
    ]
    plain = [(["note"], values.encode("kept", "note"))]
    sections = shard.Sections(*map(msgspec.msgpack.encode, (entries, plain)), rng_states, b"{}")
    data = np.array([rank, -5], "<i4").tobytes()
    memory = memoryview(bytearray(shard.length(len(data), sections)))
    memory[:12] = data + checksums(memoryview(data), shard.CHUNK_BYTES)
    shard.seal(memory, ID, rank, world_size, len(data), sections)
    return memory


def write(folder, world_size, rng_states=None):
    rng_states = rng_states or values.encode({}, "the RNG states")
    repository, parts = Repository(str(folder)), []
    for rank in range(world_size):  # Not through the store, which would sync each.
        memory, path = sealed(rank, world_size, rng_states), folder / keys.shard(ID, rank)
        if rank < keys.SHARD_PREFIXES:
            path.parent.mkdir(parents=True)
        path.write_bytes(memory)
        parts.append(manifest.describe(memory, shard.Tail.of(memory)))
    repository.store.put(keys.started(ID, world_size), b"")
    repository.commit(ID, parts)
    return repository


def read_box(repository, rank, box):
    grid, same = np.empty((*box.shape, 4), np.uint8), np.empty((1, 4), np.uint8)
    with IndexedReader(repository, ID, rank) as reader:
        assert values.decode(reader.value("note"), "note") == "kept"
        reader.read([("grid", box, grid.__setitem__), ("same", Box((0,), (1,)), same.__setitem__)])
        rows = reader.groups["grid"][0].shape[0]
    whole = np.arange(rows * COLUMNS).reshape(rows, COLUMNS)
    assert np.array_equal(grid.view("<i4")[..., 0], whole[box.slices(Box.whole(whole.shape))])
    assert same.view("<i4").item() == -5


@contextlib.contextmanager
def bytes_read():
    """By kind of file. A rank has no business listing the store."""
    counts, read_into = Counter(), Blob.read_into

    def counted(blob, offset, out):
        counts[Path(blob.uri).suffix] += out.nbytes
        read_into(blob, offset, out)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Blob, "read_into", counted)
        for name in ("list", "get"):
            patch.delattr(DirectoryStore, name)
            patch.setattr(Store, name, functools.partial(pytest.fail, f"{name} was called"))
        yield counts


def test_a_rank_reads_little_more_of_a_checkpoint_of_sixteen_times_the_ranks(tmp_path):
    rng_states, found = values.encode(rng.capture(), "the RNG states"), []
    for world_size in (128, 2048):
        repository = write(tmp_path / str(world_size), world_size, rng_states)
        with bytes_read() as resharded:
            read_box(repository, 77, Box((19, 1), (2, 2)))
        state = {"same": torch.zeros(1, dtype=torch.int32), "note": ""}
        with bytes_read() as restored:  # A stage that has no part in `grid`.
            Snapshotter(state, 77, world_size - COLUMNS).load_checkpoint(repository, ID)
        assert (state["same"].item(), state["note"]) == (-5, "kept")
        assert resharded.keys() == restored.keys() == {".index", ".shard"}
        found.append(resharded + restored)
    small, large = found
    assert large[".shard"] < 1.01 * small[".shard"]
    assert large[".index"] < 2 * small[".index"]  # One more level of the tree.
    assert large[".index"] < (tmp_path / "2048" / keys.manifest(ID)).stat().st_size / 20


def test_the_index_finds_exactly_the_pieces_that_the_manifest_has(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "FAN_OUT", 3)
    repository, random = write(tmp_path, 100), np.random.default_rng(0)
    whole = repository.manifest(ID)
    with repository.store.open_blob(keys.index(ID)) as blob:
        opened = index.Index(blob, ID, 0)
        assert list(opened.manifest.shards) == whole.shards
        for _ in range(100):
            box = Box(*map(tuple, random.integers(0, [25, COLUMNS], (2, 2)).tolist()))
            expected = [p for p in whole.tensors[0].pieces if box.intersect(Box(p.offset, p.shape))]
            assert sorted(opened.pieces(0, box), key=lambda piece: piece.offset) == expected
        assert {index.Index(blob, ID, rank).value_rank(0) for rank in range(100)} == {*range(100)}
        with pytest.raises(CorruptError):
            index.Index(blob, SnapshotId(1, 8), 0)


def test_the_manifest_stands_in_for_a_bad_index_or_a_bad_copy(tmp_path):
    repository, box = write(tmp_path, 64), Box((3, 1), (9, 2))
    path = tmp_path / keys.index(ID)
    sound = path.read_bytes()
    for position in range(0, len(sound), 101):
        path.write_bytes(sound[:position])
        read_box(repository, 63, box)
        path.write_bytes(sound)
        flip(path, position)
        read_box(repository, 63, box)
    path.unlink()
    read_box(repository, 63, box)
    path.write_bytes(sound)
    (tmp_path / keys.shard(ID, 63)).unlink()
    read_box(repository, 63, box)
    with pytest.raises(CorruptError, match="missing"):
        read_box(repository, 0, Box((15, 3), (1, 1)))
    repository.discard(ID, 64)
    assert not repository.store.list("shards/") + repository.store.list("indexes/")


def test_version_1_of_the_index_still_opens(tmp_path):
    repository = write(tmp_path, 40)
    shutil.copy(V1, tmp_path / keys.index(ID))
    (tmp_path / keys.manifest(ID)).unlink()
    read_box(repository, 9, Box((0, 0), (10, COLUMNS)))


def test_verify_finds_any_damage_to_the_index(tmp_path):
    write(tmp_path, 64)
    path = tmp_path / keys.index(ID)
    sound, other = path.read_bytes(), V1.read_bytes()
    flipped = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in (0, 400, -9)]
    for data in (*flipped, sound[:516], b"", sound + b"x", other):
        path.write_bytes(data)
        status, out, _ = cli("ckpt", "verify", tmp_path)
        assert status == 1 and ".index" in out
    path.write_bytes(sound)
    assert cli("ckpt", "verify", tmp_path)[0] == 0


def test_a_rank_refuses_another_runs_shard_without_reading_the_manifest_otherwise(tmp_path):
    def restore(rank):
        stored = Repository(str(tmp_path / "ours"))
        Snapshotter({}, rank, 4).load_checkpoint(stored, ID)

    ours, theirs = write(tmp_path / "ours", 4), tmp_path / "theirs"
    write(theirs, 4, values.encode({"other": 1}, "the RNG states"))
    shutil.copy(theirs / keys.shard(ID, 2), tmp_path / "ours" / keys.shard(ID, 2))
    with pytest.raises(CorruptError, match="not the shard that its manifest names"):
        restore(2)
    checksum = ours.manifest(ID).shards[1].checksum
    with bytes_read() as counts:
        ours.check_shard(ID, 1, checksum)
    assert counts.keys() == {".index"}
