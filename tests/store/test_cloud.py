"""gs:// and az://, beyond the contract that every store passes."""

import os
import traceback

import pytest

from slurmft.checkpoint.store import cloud, open_store
from slurmft.errors import InputError, StoreError
from tests.emulators import GcsEmulator, google_environment
from tests.store import proxy as faults
from tests.store.proxy import Proxy
from tests.store.shards import MIB, floats, read, same, write

DATA = floats(11 * MIB)  # three parts
BUSY = faults.error(503, "ServerBusy")


@pytest.fixture
def faulty(azurite, azurite_uri, use):
    with Proxy(azurite.port) as server:
        use(azurite.environment(server.endpoint))
        yield server


def test_a_shard_survives_faults_at_every_stage(azurite_uri, faulty):
    store = open_store(azurite_uri)
    for operation in ("part", "complete", "head", "range", "list", "delete", "put"):
        faulty.fail(operation, faults.reset, BUSY, faults.error(500, "InternalError"))
    faulty.fail("part", faults.lose_reply)
    faulty.fail("range", faults.cut_reply)
    faulty.fail("put", faults.lose_reply)
    write(store, "shard", DATA)
    assert same(read(store, "shard"), DATA)
    assert store.put("manifest", b"mine", exclusive=True)
    store.delete(["shard", "manifest"])
    assert store.list() == [] and faulty.pending() == []


def test_throttling_outlasts_obstores_own_patience(azurite_uri, faulty, monkeypatch):
    monkeypatch.setattr(cloud, "_PART_RETRY_SECONDS", 0)
    store = open_store(azurite_uri, "none")
    faulty.fail("put", *[BUSY] * 25)
    faulty.fail("part", *[BUSY] * 3)
    write(store, "small", b"data")
    write(store, "shard", DATA)
    assert same(read(store, "shard"), DATA) and faulty.pending() == []


def test_an_object_that_changes_under_a_reader_is_noticed(azurite_uri):
    store = open_store(azurite_uri, "none")
    write(store, "shard", b"first")
    with store.open_blob("shard") as blob:
        write(store, "shard", b"other")
        with pytest.raises(StoreError, match="HTTP 412"):
            blob.read(0, 2)


def test_a_wrong_setup_is_named_tells_no_secret_and_never_looks_empty(azurite_uri, monkeypatch):
    absent = open_store("az://absent/run")
    for call in (absent.list, lambda: absent.get("key"), lambda: absent.open_blob("key")):
        with pytest.raises(StoreError, match="ContainerNotFound"):
            call()
    monkeypatch.setenv("AZURE_STORAGE_SAS_KEY", "sv=2023-11-03&sig=hush")
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
    for message in ("HTTP 403", "Connection refused"):
        with pytest.raises(StoreError, match=message) as raised:
            open_store(azurite_uri).list()
        assert "hush" not in "".join(traceback.format_exception(raised.value))
        monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_NAME")
    with pytest.raises(InputError, match="Account must be specified"):
        open_store(azurite_uri).list()


def test_a_forked_process_is_refused_and_does_not_hang(azurite_uri):
    store = open_store(azurite_uri)
    store.list()
    if (pid := os.fork()) == 0:
        try:
            store.list()
        except InputError:
            os._exit(7)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7


def test_the_gcs_emulator_as_far_as_it_goes(tmp_path, use):
    def add_headers(request):  # GCS always sends these, and obstore insists on them.
        status, headers, body = request.forward()
        missing = {"ETag": '"1"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        request.reply(status, missing | headers, body)

    with GcsEmulator(tmp_path) as server, Proxy(server.port) as proxy:
        proxy.serve = add_headers
        use(google_environment(proxy.endpoint))
        store = open_store(server.uri("run"))
        assert store.put("small", b"data") and store.get("small") == b"data"
        assert write(store, "shard", DATA[:MIB]) == len(store.get("shard")) < MIB
        with pytest.raises(StoreError, match=r"cannot list .* HTTP 501"):
            store.probe()
