import errno
import fcntl
import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from slurmft.checkpoint.store import open_store
from slurmft.errors import CorruptError, StoreError
from tests.store.shards import MIB, floats, read, same, write
from tests.support import REPO


@pytest.mark.parametrize("misalignment", [0, 1])
def test_an_uncompressed_file_is_exactly_the_shard_and_can_be_mapped(tmp_path, misalignment):
    data = floats(2 * MIB + 77)[misalignment:]
    store = open_store(str(tmp_path))
    write(store, "shard", data)
    assert same((tmp_path / "shard").read_bytes(), data)
    with store.open_blob("shard") as blob:
        view = blob.view()
    store.delete(["shard"])
    assert same(view, data)


def test_all_but_the_last_bytes_of_a_shard_go_past_the_page_cache(tmp_path, monkeypatch):
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_WRONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("the temporary folder has no direct I/O")
    real_write, written = os.write, {True: 0, False: 0}

    def count(fd, data):
        size = real_write(fd, data)
        written[bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT)] += size
        return size

    monkeypatch.setattr(os, "write", count)
    write(open_store(str(tmp_path)), "shard", floats(33 * MIB + 77))
    assert written == {True: 33 * MIB, False: 77}


def test_a_file_system_without_direct_io_works(tmp_path, monkeypatch):
    def refuse(fd, command, flags):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(fcntl, "fcntl", refuse)
    write(open_store(str(tmp_path)), "shard", floats(MIB + 1))
    assert same((tmp_path / "shard").read_bytes(), floats(MIB + 1))


def test_a_file_is_synced_before_it_is_named_and_new_folders_after(tmp_path, monkeypatch):
    final = tmp_path / "store" / "c" / "shard"
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, final.exists()))
    )
    write(open_store(str(tmp_path / "store")), "c/shard", b"data")
    folders = [(folder.stat().st_ino, True) for folder in final.parents[:2]]
    assert synced == [(tmp_path.stat().st_ino, False), (final.stat().st_ino, False), *folders]


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_a_refused_write_leaves_nothing_and_spares_the_older_file(tmp_path, compression):
    store = open_store(str(tmp_path), compression)
    store.put("manifest", b"older")
    data = floats(3 * MIB)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))
    try:
        with pytest.raises(StoreError, match="shard: File too large"):
            write(store, "shard", data)
        with pytest.raises(StoreError, match="manifest: File too large"):
            store.put("manifest", bytes(data))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == ["manifest"] and store.get("manifest") == b"older"


FILL_THE_DISK = """
import sys, pytest
from slurmft.checkpoint.store import open_store
from slurmft.errors import StoreError
from tests.store.shards import MIB, floats, read, same, write

store, data = open_store(sys.argv[1]), floats(3 * MIB)
write(store, "1/shard", data)
with pytest.raises(StoreError, match="No space left"):
    write(store, "2/shard", data)
assert [entry.key for entry in store.list()] == ["1/shard"] and same(read(store, "1/shard"), data)
store.delete(["1/shard"])
write(store, "2/shard", data)
"""


def test_a_full_disk_fails_the_write_until_there_is_room(tmp_path):
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=4m tmpfs "$0" && "$@"', tmp_path]
    if subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("this host lets no user mount a private tmpfs")
    subprocess.run([*mount, sys.executable, "-c", FILL_THE_DISK, tmp_path], check=True, cwd=REPO)


def test_what_a_killed_writer_left_is_listed_and_empty_folders_go_with_it(tmp_path):
    code = (
        "import os, sys; from slurmft.checkpoint.store import open_store;"
        "os.fsync = lambda fd: os.kill(os.getpid(), 9); open_store(sys.argv[1]).put('a/b/c', b'x')"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path], cwd=REPO).returncode == -9
    store = open_store(str(tmp_path))
    [leftover] = store.list()
    assert leftover.key.startswith("a/b/c.") and leftover.key.endswith(".tmp")
    store.delete([leftover.key])
    assert os.listdir(tmp_path) == []


def test_writes_survive_deletes_that_remove_their_folders(tmp_path):
    store = open_store(str(tmp_path))

    def churn(name):
        for _ in range(100):
            store.put(f"a/b/{name}", b"x")
            assert f"a/b/{name}" in [entry.key for entry in store.list()]
            store.delete([f"a/b/{name}"])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, range(3)))


def test_an_unusable_folder_is_an_error_and_not_an_empty_store(tmp_path):
    (tmp_path / "file").touch()
    store = open_store(str(tmp_path / "file"))
    with pytest.raises(StoreError, match="Not a directory"):
        store.list()
    with pytest.raises(StoreError, match="cannot write"):
        write(store, "c/shard", b"data")


def test_a_file_cut_short_under_a_reader_is_corrupt(tmp_path):
    store = open_store(str(tmp_path))
    write(store, "shard", floats(MIB))
    with store.open_blob("shard") as blob, pytest.raises(CorruptError, match="cut short"):
        os.truncate(tmp_path / "shard", 10)
        blob.read(0, MIB)
    assert same(read(store, "shard"), floats(10))
