"""What holds for every store, with and without compression."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from slurmft import Checkpointer
from slurmft.checkpoint.store import container, open_store
from slurmft.errors import CorruptError, InputError, StoreError
from tests.e2e.harness import cli
from tests.store.shards import CHUNK_BYTES, MIB, checksums, floats, read, same, write
from tests.support import REPO


@pytest.fixture(params=["directory", "s3", "seaweedfs", "azurite", "gcs"])
def uri(request, tmp_path):
    if request.param == "directory":
        return str(tmp_path / "not yet" / "made")
    return request.getfixturevalue(f"{request.param}_uri")


@pytest.fixture(params=["none", "zstd"])
def store(request, uri):
    return open_store(uri, request.param)


def keys(store, prefix=""):
    return [entry.key for entry in store.list(prefix)]


def test_small_objects_are_put_listed_and_deleted(uri):
    store = open_store(uri)
    assert store.list() == []
    for key in ["b/2", "a/x/1", "ab", "b/1"]:
        assert store.put(key, b"old")
    assert store.put("b/2", b"")
    assert (store.get("b/2"), store.get("ab")) == (b"", b"old")
    assert keys(store) == ["a/x/1", "ab", "b/1", "b/2"]
    assert keys(store, "a") == keys(store, "a/") == ["a/x/1"]
    assert keys(store, "nothing") == []
    entry = store.list()[0]
    assert entry.size == 3 and entry.modified == pytest.approx(time.time(), abs=600)
    assert store.uri_of("b/1") == f"{uri}/b/1"

    store.delete(iter(["a/x/1", "never/there", "b/2"]))
    store.delete([])
    assert keys(store) == ["ab", "b/1"]
    with pytest.raises(CorruptError, match="b/2"):
        store.get("b/2")
    with pytest.raises(CorruptError, match="b/2 is missing"):
        store.open_blob("b/2")


def test_one_exclusive_put_wins_and_only_it_can_be_repeated(uri):
    store = open_store(uri)
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda i: store.put("c/manifest", b"%d" % i, True), range(8)))
    assert sum(won) == 1
    winner = b"%d" % won.index(True)
    assert store.put("c/manifest", winner, exclusive=True)
    assert not store.put("c/manifest", b"late", exclusive=True)
    assert store.get("c/manifest") == winner
    assert keys(store) == ["c/manifest"]


def test_blobs_of_every_shape_come_back_under_any_setting(store):
    reader = open_store(store.uri)
    for size in [0, 3, 4096, MIB, 5 * MIB, 5 * MIB + 1, 33 * MIB + 4099]:
        data = floats(size)
        stored_bytes = write(store, "c/shard", data)
        assert [entry[:2] for entry in store.list()] == [("c/shard", stored_bytes)]
        assert same(read(reader, "c/shard"), data), size


def test_any_range_can_be_read(store):
    data = floats(12 * MIB + 5)
    write(store, "shard", data)
    ranges = [(0, 0), (0, 1), (7, 100), (MIB - 1, 2), (MIB + 3, 9 * MIB), (len(data) - 6, 6)]
    with store.open_blob("shard") as blob, ThreadPoolExecutor(4) as pool:
        assert blob.size == len(data)
        for (offset, size), got in zip(
            ranges, pool.map(lambda r: blob.read(*r), ranges), strict=True
        ):
            assert same(got, data[offset : offset + size]), (offset, size)
        for offset in (-1, len(data) - 1):
            with pytest.raises(CorruptError, match="too few"):
                blob.read(offset, 2)


def test_compression_is_on_by_default_for_object_stores_only(uri):
    stored_bytes = write(open_store(uri), "shard", floats(MIB))
    assert stored_bytes < 0.84 * MIB if "://" in uri else stored_bytes == MIB


def test_chunks_need_not_line_up_with_blocks_or_cover_the_blob(store):
    data = floats(11 * MIB)
    for chunk_bytes in (1000, 3 * MIB + 64):
        store.write_blob("shard", data, checksums(data[: 7 * MIB], chunk_bytes), chunk_bytes)
        assert same(read(store, "shard"), data)


def test_bytes_that_look_like_a_container_come_back_as_they_were(store):
    data = b"tensors" + container.MAGIC
    write(store, "shard", data)
    assert read(store, "shard") == data


@pytest.mark.parametrize("size", [MIB, 12 * MIB])
def test_a_slot_damaged_after_its_snapshot_is_refused(store, size):
    write(store, "shard", b"older")
    data = floats(size)
    crcs = checksums(data)
    data[-1] ^= 1
    with pytest.raises(CorruptError, match="changed in memory"):
        store.write_blob("shard", data, crcs, CHUNK_BYTES)
    assert keys(store) == ["shard"] and read(store, "shard") == b"older"
    store.abort_uploads(lambda key: pytest.fail(f"{key} was left unfinished"))


def test_a_cancelled_write_leaves_nothing(store):
    cancel = threading.Event()
    cancel.set()
    with pytest.raises(StoreError, match="cancelled"):
        write(store, "shard", floats(6 * MIB), cancel)
    assert store.list() == []
    store.abort_uploads(lambda key: pytest.fail(f"{key} was left unfinished"))


def test_eight_ranks_write_at_once_and_their_slots_are_let_go(store):
    shards = [floats(6 * MIB, seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda rank: write(store, f"c/{rank}", shards[rank]), range(8)))
    for rank, shard in enumerate(shards):
        assert same(read(store, f"c/{rank}"), shard)
        slot = shard.obj
        shard.release()
        slot.close()  # BufferError if any view of it survives


def test_the_probe_passes_and_leaves_nothing(uri):
    store = open_store(uri)
    store.probe()
    assert store.list() == []
    store.abort_uploads(lambda key: pytest.fail(f"{key} was left unfinished"))


def test_a_state_is_saved_pruned_verified_and_restored(uri):
    state = {"weight": torch.randn(2 << 20)}  # Its shard has two parts.
    with Checkpointer(uri, state, keep_last=1, keep_daily=False) as checkpointer:
        for step in (1, 2):
            state["weight"] += 1
            checkpointer.save(step).wait()
    assert [key.partition("/")[0] for key in keys(open_store(uri))] == [
        "claims",
        "manifests",
        "shards",
        "started",
    ]
    assert cli("ckpt", "verify", uri)[0] == 0
    restored = {"weight": torch.zeros(2 << 20)}
    with Checkpointer(uri, restored) as checkpointer:
        assert checkpointer.restore() == 2
    assert torch.equal(restored["weight"], state["weight"])


@pytest.mark.parametrize(
    "bad",
    ["", "ftp://b/p", "s3://", "s3:/b/p", "s3://key:hush@bucket/p", "s3://abc/..", "file://x"],
)
def test_a_bad_uri_is_explained(bad):
    with pytest.raises(InputError, match="s3://bucket/prefix") as raised:
        open_store(bad)
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize("bad", ["gs://", "gs:/bucket/p", "az://c@hush.dfs.core.windows.net/p"])
def test_a_bad_cloud_uri_is_explained(bad):
    with pytest.raises(InputError, match=r"gs://bucket/prefix|az://container/prefix") as raised:
        open_store(bad)
    assert "hush" not in str(raised.value)


def test_spellings_of_a_uri_name_the_same_store(tmp_path):
    assert open_store("S3://bucket//a/b/").uri == "s3://bucket/a/b"
    assert open_store("GS://bucket/a/").uri == "gs://bucket/a"
    assert open_store("s3://bucket").uri_of("key") == "s3://bucket/key"
    folder = tmp_path / "a b"
    assert open_store(folder.as_uri()).uri == open_store(f"{folder}/").uri == str(folder)
    assert not folder.exists()


def test_a_directory_needs_neither_torch_nor_a_client_library():
    code = (
        "import sys; from slurmft.checkpoint.store import open_store; open_store('x');"
        "assert not {'torch', 'botocore', 'obstore'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=REPO)
