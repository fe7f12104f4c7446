"""How S3's servers differ: regions, redirects, throttling, checksums and conditional writes."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlsplit

import botocore.httpsession
import pytest
import torch
from botocore.awsrequest import AWSResponse
from urllib3 import HTTPResponse

from slurmft import Checkpointer
from slurmft.checkpoint.store import open_store, retry
from slurmft.checkpoint.store.s3_bucket import Bucket
from slurmft.errors import CorruptError, InputError, StoreError
from tests.e2e.harness import cli
from tests.minio import Minio
from tests.store import dialects
from tests.store import proxy as faults
from tests.store.proxy import Proxy
from tests.store.shards import CHUNK_BYTES, MIB, checksums, floats, read, same, write
from tests.store.test_s3 import DATA, probed, unfinished
from tests.support import wait_for


@pytest.mark.parametrize(
    ("region", "refusal"), [("us-east-1", 301), ("eu-north-1", 307), ("ap-east-1", 400)]
)
def test_parts_are_signed_for_the_host_of_the_buckets_own_region(region, refusal, monkeypatch):
    def answer(_, request):
        """This takes the place of botocore's HTTP client, so nothing is sent."""
        right = f"/{region}/s3/" in request.headers["Authorization"].decode()
        status, headers = 200 if right else refusal, {"x-amz-bucket-region": region}
        return AWSResponse(request.url, status, headers, HTTPResponse(io.BytesIO()))

    monkeypatch.setattr(botocore.httpsession.URLLib3Session, "send", answer)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    part = {"Key": "shard", "UploadId": "id", "PartNumber": 1}
    for configured in (region, "us-west-2", None):
        monkeypatch.delenv("AWS_DEFAULT_REGION")
        if configured:
            monkeypatch.setenv("AWS_DEFAULT_REGION", configured)
        # No certificate of AWS covers a host made from a bucket's name with a dot in it.
        name, label = ("plain", "plain.") if configured else ("with.dot", "")
        bucket = Bucket(name, retry.Window())
        url = urlsplit(bucket.presign("sign", "upload_part", part, threading.Event()))
        hosts = [f"{label}s3.{region}.amazonaws.com"]
        hosts += [f"{label}s3.amazonaws.com"] * (region == "us-east-1")
        assert url.scheme == "https" and url.netloc in hosts
        assert f"/{region}/s3/" in parse_qs(url.query)["X-Amz-Credential"][0]


def test_a_part_signed_for_the_wrong_region_is_signed_again(tmp_path, s3_uri, monkeypatch):
    with Minio(tmp_path, region="eu-north-1") as server, Proxy(server.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        store = probed(s3_uri)

        def mislead(request):
            body = b"<Code>AuthorizationQueryParametersError</Code><Region>us-west-2</Region>"
            request.reply(400, {}, body)

        proxy.fail("put", mislead)
        write(store, "shard", b"data")
        regions = [path.split("%2F")[2] for path in proxy.paths("put")[-3:]]
        assert regions == ["eu-north-1", "us-west-2", "eu-north-1"]


@pytest.mark.parametrize("operation", ["create", "part", "complete", "head", "range", "list"])
def test_a_temporary_redirect_is_followed_with_a_new_signature(minio, s3_uri, proxy, operation):
    store = probed(s3_uri)
    with Proxy(minio.port) as other:
        proxy.fail(operation, faults.redirect(307, other.endpoint))
        write(store, "shard", DATA)
        assert same(read(store, "shard"), DATA) and len(store.list()) == 1
        assert other.paths(operation) and not proxy.pending()
        other.serve = faults.reset
        assert len(store.list()) == 1  # It goes back to the endpoint that it was given.


def test_a_permanent_redirect_has_the_bucket_found_again_but_not_for_ever(s3_uri, proxy):
    store = probed(s3_uri)
    proxy.seen.clear()
    proxy.fail("put", faults.redirect(301))
    write(store, "shard", b"data")
    assert [operation for operation, _ in proxy.seen] == ["put", "head", "put"]
    proxy.serve = faults.redirect(307, "https://127.0.0.1:1")  # Another scheme is never taken.
    with pytest.raises(StoreError, match="HTTP 307"):
        store.list()


def test_throttling_is_waited_out_with_fewer_parts_in_flight(s3_uri, proxy):
    store, shard = probed(s3_uri), floats(40 * MIB)  # eight parts
    proxy.fail("put", *[faults.slow_down] * 40)
    assert store.put("marker", b"") and not proxy.pending()

    in_flight, crowds = [], []

    def count(request):
        in_flight.append(request)
        crowds.append(len(in_flight))
        reply = request.forward()
        in_flight.pop()
        request.reply(*reply)

    proxy.fail("part", *[faults.slow_down] * 25, *[count] * 8)
    write(store, "shard", shard)
    assert same(read(store, "shard"), shard)
    assert crowds[0] == 1 and max(crowds) <= 4


def test_the_window_halves_under_throttling_and_grows_back():
    window, sizes = retry.Window(), []
    for change in [window.narrow] * 4 + [window.widen] * 40:
        change()
        sizes.append(window.limit(100))
    assert sizes[:5] == [4, 2, 1, 1, 2] and sizes[4:] == sorted(sizes[4:]) and sizes[-1] == 8


def test_a_throttled_upload_ends_at_its_deadline_or_when_it_is_cancelled(s3_uri, proxy):
    store, cancel = probed(s3_uri), threading.Event()
    proxy.serve = faults.slow_down
    with retry.uploading(0, cancel), pytest.raises(StoreError, match="HTTP 503, SlowDown"):
        write(store, "shard", b"data")

    def upload():
        with retry.uploading(float("inf"), cancel):
            store.get("marker")

    with ThreadPoolExecutor(1) as pool:
        uploading = pool.submit(upload)
        try:
            wait_for(lambda: len(proxy.paths("get")) > 30, "many attempts")
        finally:
            cancel.set()
        with pytest.raises(StoreError, match="cancelled"):
            uploading.result()


def test_a_rank_whose_write_fails_starts_again_and_the_checkpoint_is_kept(s3_uri, proxy):
    with Checkpointer(s3_uri, {"weight": torch.randn(2 << 20)}) as checkpointer:
        proxy.fail("create", *[faults.reset] * retry.MAX_ATTEMPTS)
        proxy.fail("complete", faults.error(404, "NoSuchUpload"))
        assert checkpointer.save(1).wait() == "written"
    assert not proxy.pending() and unfinished(open_store(s3_uri)) == []


@pytest.mark.parametrize(
    ("dialect", "expected"),
    [
        (faults.relay, "full-object CRC32C"),
        (dialects.r2(), "composite CRC32C"),
        (dialects.refuses_checksums, "MD5"),
        (dialects.ignores_checksums, "MD5"),
    ],
)
def test_the_best_checksum_that_the_server_verifies_is_used(
    dialect, expected, proxy, open_bucket, use
):
    proxy.serve = dialect
    uri, shard = f"s3://{open_bucket}/{use({})}", floats(16 * MIB)
    open_store(uri).probe()
    for compression in ("none", "zstd"):
        store = open_store(uri, compression)  # As an agent's, it was not the one that probed.
        write(store, "shard", shard)
        assert store.checksums == expected and same(read(store, "shard"), shard)

    def damage(request):
        request.body = request.body[::-1]
        dialect(request)

    def lose_reply(request):
        request.reply = lambda *_: faults.reset(request)
        dialect(request)

    store = probed(uri)
    proxy.fail("part", damage)
    proxy.fail("complete", lose_reply)
    write(store, "shard", DATA)
    assert same(read(store, "shard"), DATA) and not proxy.pending()
    crcs = checksums(shard)
    shard[-1] ^= 1
    with pytest.raises(CorruptError, match="changed in memory"):
        store.write_blob("shard", shard, crcs, CHUNK_BYTES)
    assert [entry.key for entry in store.list()] == ["shard"] and unfinished(store) == []


def test_a_server_without_conditional_writes_is_refused_at_the_start(
    proxy, open_bucket, use, tmp_path
):
    proxy.serve = dialects.gcs_as_s3
    uri = f"s3://{open_bucket}/{use({})}"
    with pytest.raises(InputError, match=r"If-None-Match.*gs://"):
        Checkpointer(uri, {"weight": torch.zeros(4)})
    status, _, error = cli("run", "demo", f"run.dir={tmp_path}", f"checkpoint.uri={uri}")
    assert status == 2 and "If-None-Match" in error
    proxy.fail("put", faults.error(501, "NotImplemented"))
    with pytest.raises(InputError, match="no conditional writes"):
        open_store(uri).probe()
    assert open_store(uri).list() == []


def test_a_store_that_can_only_be_read_is_restored_from(s3_uri, proxy, caplog):
    with Checkpointer(s3_uri, {"weight": torch.ones(4)}) as checkpointer:
        checkpointer.save(1)
    denied = faults.error(403, "AccessDenied")
    proxy.serve = lambda r: (faults.relay if r.command in ("GET", "HEAD") else denied)(r)
    with Checkpointer(s3_uri, {"weight": torch.zeros(4)}) as checkpointer:
        assert checkpointer.restore() == 1
    assert "saves will fail" in caplog.text and "AccessDenied" in caplog.text
