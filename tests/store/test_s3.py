"""S3 through a proxy that breaks things, in front of a real MinIO."""

import gc
import json
import logging
import os
import shlex
import subprocess
import sys
import threading
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmft.checkpoint import keys as layout
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.store import open_store, remote, retry, s3_bucket
from slurmft.checkpoint.store.blob import MAX_BLOB_BYTES
from slurmft.errors import CorruptError, StoreError
from tests.minio import ACCESS_KEY, BUCKET, SECRET_KEY, Minio, make_certificate
from tests.store import proxy as faults
from tests.store.proxy import Proxy
from tests.store.shards import MIB, floats, read, same, write
from tests.support import REPO, wait_for

DATA = floats(11 * MIB)  # three parts
COMMON = [faults.reset, faults.slow_down, faults.error(500, "InternalError")]


def probed(uri, compression="none"):
    """A store that knows its server, so that the next requests are a shard's own."""
    store = open_store(uri, compression)
    store.probe()
    return store


def unfinished(store):
    keys = []
    store.abort_uploads(keys.append)
    return sorted(keys)


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_a_shard_survives_faults_at_every_stage(s3_uri, proxy, compression):
    store = probed(s3_uri, compression)
    for operation in ("head", "create", "part", "complete", "range", "list", "delete"):
        proxy.fail(operation, *COMMON)
    proxy.fail("part", faults.corrupt_request, faults.lose_reply, faults.error_in_200)
    proxy.fail("part", faults.refuse_unread)
    proxy.fail("complete", faults.error_in_200, faults.lose_reply)
    proxy.fail("range", faults.cut_reply, faults.error_in_200, *map(faults.resize_reply, (1, -1)))
    write(store, "shard", DATA)
    assert same(read(store, "shard"), DATA)
    assert unfinished(store) == []
    store.delete(["shard"])
    assert store.list() == [] and proxy.pending() == []


def test_single_puts_and_gets_survive_faults(s3_uri, proxy):
    store = probed(s3_uri)
    proxy.fail("put", *COMMON, faults.corrupt_request, faults.error_in_200)
    write(store, "shard", DATA[:MIB])
    assert same(read(store, "shard"), DATA[:MIB]) and proxy.pending() == []

    conflict = faults.error(409, "ConditionalRequestConflict")
    proxy.fail("put", *COMMON, faults.corrupt_request, faults.error_in_200, conflict)
    proxy.fail("put", faults.lose_reply)
    proxy.fail("get", *COMMON, faults.corrupt_reply, faults.cut_reply)
    assert store.put("manifest", b"mine" * 100, exclusive=True)
    assert proxy.pending() == []


@pytest.mark.parametrize(("operation", "size"), [("put", MIB), ("large put", 5 * MIB)])
def test_a_reply_is_understood_however_its_end_is_marked(s3_uri, proxy, operation, size):
    store = probed(s3_uri)
    head, body = b"HTTP/1.1 400 No\r\n", b"<Code>Refused</Code>"
    for reply, close in [
        (head + b"CONTENT-LENGTH:20\r\n\r\n" + body, False),
        (head + b"Transfer-Encoding: chunked\r\n\r\n14\r\n" + body + b"\r\n0\r\n\r\n", False),
        (head + b"\r\n" + body, True),
    ]:
        proxy.fail(operation, faults.raw_reply(reply, close))
        with pytest.raises(StoreError, match="HTTP 400, Refused"):
            write(store, "shard", DATA[:size])


def test_a_compressed_block_damaged_on_the_way_is_fetched_again(s3_uri, proxy):
    store = open_store(s3_uri)
    write(store, "shard", DATA[:MIB])
    proxy.fail("range", faults.relay, faults.corrupt_reply, faults.relay, faults.relay)
    proxy.fail("range", faults.corrupt_reply)
    assert same(read(store, "shard"), DATA[:MIB]) and proxy.pending() == []


def test_stalled_requests_are_given_up_and_repeated(s3_uri, proxy, monkeypatch):
    monkeypatch.setattr(s3_bucket, "_STALL_SECONDS", 1.0)
    store = probed(s3_uri)
    for operation in ("part", "complete", "range"):
        proxy.fail(operation, faults.stall)
    write(store, "shard", DATA)
    assert same(read(store, "shard"), DATA) and proxy.pending() == []


def test_parts_travel_together_and_can_be_cancelled(s3_uri, proxy, monkeypatch):
    monkeypatch.setattr(s3_bucket, "_STALL_SECONDS", 3600.0)
    store, cancel = probed(s3_uri), threading.Event()
    proxy.fail("part", *[faults.stall] * 3)
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write, store, "shard", DATA, cancel)
        try:
            wait_for(lambda: not proxy.pending(), "all three parts to be in flight")
            assert unfinished(store) == ["shard"]
        finally:
            cancel.set()
        with pytest.raises(StoreError, match="cancelled"):
            writing.result()
    assert store.list() == unfinished(store) == []


def test_an_upload_aborted_by_another_is_not_taken_for_a_lost_reply(s3_uri, proxy):
    store = open_store(s3_uri, "none")
    write(store, "shard", floats(len(DATA), seed=1))

    def abort_first(request):
        store.abort_uploads(lambda key: True)
        faults.relay(request)

    proxy.fail("complete", abort_first)
    with pytest.raises(StoreError, match="NoSuchUpload"):
        write(store, "shard", DATA)


def test_abandoned_uploads_are_aborted_and_no_others(s3_uri, proxy):
    store, neighbour = probed(s3_uri), probed(f"{s3_uri}-2")
    for target, key in [(store, "old/shard"), (store, "new/shard"), (neighbour, "old/shard")]:
        proxy.fail("create", faults.lose_reply)
        write(target, key, DATA)
    assert unfinished(store) == ["new/shard", "old/shard"]
    store.abort_uploads(lambda key: key.startswith("old/"))
    assert (unfinished(store), unfinished(neighbour)) == (["new/shard"], ["old/shard"])


def test_giving_up_is_bounded_and_tells_no_secret(s3_uri, proxy, monkeypatch, caplog):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3")
    caplog.set_level(logging.DEBUG)
    store = probed(s3_uri)
    cases = [
        ([faults.error(500, "InternalError")] * 3, "HTTP 500, InternalError"),
        ([faults.reset] * 3, "cannot write s3://"),
        ([faults.error(403, "AccessDenied")] * 2, "HTTP 403, AccessDenied"),
        ([faults.error(507, "XMinioStorageFull")], "StorageFull"),
    ]
    for broken, message in cases:
        proxy.fail("put", *broken)
        with pytest.raises(StoreError, match=message) as raised:
            write(store, "shard", b"data")
        assert proxy.pending() == []
        told = "".join(traceback.format_exception(raised.value)) + caplog.text
        assert proxy.paths("put")[-1].rpartition("X-Amz-Signature=")[2][:64] not in told
        assert "X-Amz-Credential" not in told and SECRET_KEY not in told


@pytest.mark.parametrize(("status", "longest"), [(500, 5), (503, 20)])
def test_waits_between_attempts_are_random_growing_and_capped(status, longest):
    def delays():
        request = retry.Retry(100, lambda: None, retry.Window())
        return [request.delay_seconds(retry.Failure("write", status, "")) for _ in range(99)]

    first = delays()
    assert first != delays()
    assert first[0] <= 0.1 and longest / 4 < max(first) <= longest


def test_an_object_that_goes_or_changes_under_a_reader_is_noticed(s3_uri):
    store = open_store(s3_uri, "none")
    write(store, "shard", b"first")
    with store.open_blob("shard") as blob:
        write(store, "shard", b"other")
        with pytest.raises(StoreError, match="PreconditionFailed"):
            blob.read(0, 2)
        store.delete(["shard"])
        with pytest.raises(CorruptError, match="NoSuchKey"):
            blob.read(0, 2)


def test_listing_and_deleting_go_past_a_thousand_keys(s3_uri):
    store = open_store(s3_uri)
    keys = [f"{i:04}" for i in range(1003)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: store.put(key, b""), keys))
    assert [entry.key for entry in store.list()] == keys
    store.delete(keys)
    assert store.list() == []


@given(st.integers(0, MAX_BLOB_BYTES), st.booleans())
def test_parts_stay_within_the_limits_of_s3(size, compress):
    part_bytes, window = remote.plan_upload(size, compress)
    assert 5 * MIB <= part_bytes < 5 << 30 and size / part_bytes < 10_000 and window >= 2


def test_keys_are_spread_evenly_over_prefixes_that_outlast_a_checkpoint():
    def prefixes(step):
        keys = (layout.shard(SnapshotId(1, step), rank) for rank in range(1024))
        return Counter(key.partition("/g0")[0] for key in keys)

    assert prefixes(1) == prefixes(2) and list(prefixes(1).values()) == [16] * 64


def test_an_outage_ends_and_the_region_is_found(tmp_path, s3_uri, monkeypatch):
    with Minio(tmp_path, region="eu-north-1") as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        store = open_store(s3_uri)
        write(store, "1", b"a single put comes first")
        server.stop()
        for call in (lambda: write(store, "2", DATA), lambda: read(store, "1"), store.list):
            with pytest.raises(StoreError, match="Could not connect"):
                call()
        server.start()
        write(store, "2", DATA)
        assert [entry.key for entry in store.list()] == ["1", "2"]


def test_a_wrong_setup_is_named_and_never_looks_empty_or_corrupt(s3_uri, monkeypatch):
    with pytest.raises(StoreError, match="there is no bucket absent"):
        open_store("s3://absent/run").open_blob("shard")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    store = open_store(s3_uri)
    with pytest.raises(StoreError, match="SignatureDoesNotMatch"):
        store.list()
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(StoreError, match="Unable to locate credentials"):
        store.list()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    assert store.list() == []


def test_a_missing_libcurl_is_explained(s3_uri, tmp_path):
    (tmp_path / "libcurl.so.4").touch()
    code = f"from slurmft.checkpoint.store import open_store; open_store('s3://{BUCKET}').list()"
    search = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])])
    result = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"LD_LIBRARY_PATH": search},
        cwd=REPO,
        capture_output=True,
        text=True,
    )
    assert "StoreError" in result.stderr and "S3 needs libcurl" in result.stderr


@pytest.mark.parametrize("source", ["process", "file"])
def test_credentials_can_change_in_mid_upload(source, minio, s3_uri, proxy, tmp_path, monkeypatch):
    path = tmp_path / "credentials"

    def issue():
        issued = minio.client("sts").assume_role(
            RoleArn="arn:minio:iam:::role/x", RoleSessionName="xx", DurationSeconds=900
        )["Credentials"]
        if source == "process":  # They last 15 minutes, which botocore takes as due for a refresh.
            path.write_text(json.dumps(issued | {"Version": 1}, default=str))
        else:
            path.write_text(
                "[default]\naws_access_key_id={AccessKeyId}\naws_session_token={SessionToken}\n"
                "aws_secret_access_key={SecretAccessKey}\n".format(**issued)
            )
        return issued["AccessKeyId"]

    def rotate(request):
        keys.append(issue())
        (faults.slow_down if source == "process" else faults.error(400, "ExpiredToken"))(request)

    keys = [issue()]
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    if source == "process":
        config = tmp_path / "config"
        config.write_text(f"[default]\ncredential_process = cat {shlex.quote(str(path))}\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    else:
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path))
    store = probed(s3_uri)
    proxy.fail("part", faults.relay, faults.relay, rotate)
    write(store, "shard", DATA)
    assert keys[0] in proxy.paths("part")[0] and keys[1] in proxy.paths("part")[-1]
    assert same(read(store, "shard"), DATA)


def test_tls_trusts_the_given_bundle_and_nothing_else(minio, s3_uri, tmp_path, monkeypatch):
    certificate = make_certificate(tmp_path / "server.pem")
    bundle = tmp_path / "bundle.pem"
    bundle.write_bytes(certificate.read_bytes())
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    with Proxy(minio.port, certificate) as secure:
        monkeypatch.setenv("AWS_ENDPOINT_URL", secure.endpoint)
        with pytest.raises(StoreError, match="CERTIFICATE_VERIFY_FAILED"):
            open_store(s3_uri).list()

        monkeypatch.setenv("AWS_CA_BUNDLE", str(bundle))
        store, fooled = open_store(s3_uri), open_store(s3_uri)
        write(store, "shard", DATA)
        assert same(read(store, "shard"), DATA)

        # botocore is connected, so this is refused by libcurl's own check.
        fooled.list()
        make_certificate(bundle)
        with pytest.raises(StoreError, match="SSL peer certificate"):
            write(fooled, "shard", b"data")


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_the_proxy_variables_are_followed(scheme, minio, s3_uri, tmp_path, monkeypatch):
    certificate = make_certificate(tmp_path / "server.pem") if scheme == "https" else None
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with Proxy(minio.port, certificate) as server, Proxy(server.server_port) as gateway:
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "server.pem"))
        monkeypatch.setenv(f"{scheme.upper()}_PROXY", gateway.endpoint)
        # Nothing listens here, so a request that skips the gateway fails.
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"{scheme}://127.0.0.1:1")
        write(open_store(s3_uri), "shard", DATA)

        gateway.seen.clear()
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        assert same(read(open_store(s3_uri), "shard"), DATA) and gateway.seen == []


def test_on_request_a_store_keeps_one_connection_whatever_it_has_done(s3_uri, caplog):
    writer, store = open_store(s3_uri, "none"), open_store(s3_uri, "none")
    write(writer, "shard", DATA)
    store.keep_one_connection()
    gc.collect()  # Earlier tests' stores must not close theirs meanwhile.
    before = psutil.Process().num_fds()
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: same(read(store, "shard"), DATA), range(8)))
    assert psutil.Process().num_fds() <= before + 1 and not caplog.records
