import json
import shutil
import uuid

import pytest

from slurmft.checkpoint.store import retry
from tests.emulators import Azurite, SeaweedFS, google_environment
from tests.minio import Minio
from tests.store import dialects
from tests.store.proxy import Proxy


def _server(kind):
    @pytest.fixture(scope="package")
    def fixture(tmp_path_factory):
        folder = tmp_path_factory.mktemp(kind.__name__)
        with kind(folder) as server:
            yield server
        shutil.rmtree(folder)

    return fixture


minio = _server(Minio)
seaweedfs = _server(SeaweedFS)
azurite = _server(Azurite)


def _use(monkeypatch, environment):
    """Sets an environment, and returns an empty prefix whose name needs escaping in a URL."""
    monkeypatch.setattr(retry, "_LONGEST_DELAY_SECONDS", 0.01)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return f"runs/é +%41#{uuid.uuid4().hex}"


@pytest.fixture
def use(monkeypatch):
    return lambda environment: _use(monkeypatch, environment)


@pytest.fixture
def s3_uri(minio, monkeypatch):
    return minio.uri(_use(monkeypatch, minio.environment()))


@pytest.fixture
def seaweedfs_uri(seaweedfs, use):
    return seaweedfs.uri(use(seaweedfs.environment()))


@pytest.fixture
def azurite_uri(azurite, use):
    return azurite.uri(use(azurite.environment()))


@pytest.fixture
def proxy(minio, s3_uri, monkeypatch):
    with Proxy(minio.port) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        yield server


@pytest.fixture(scope="package")
def open_bucket(minio):
    """A bucket that takes requests with no signature."""
    client = minio.client()
    client.create_bucket(Bucket="open")
    resources = ["arn:aws:s3:::open", "arn:aws:s3:::open/*"]
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": resources}
    policy = {"Version": "2012-10-17", "Statement": [rule]}
    client.put_bucket_policy(Bucket="open", Policy=json.dumps(policy))
    return "open"


@pytest.fixture
def gcs_uri(proxy, open_bucket, use):
    """No emulator has enough of GCS's XML API, so MinIO stands in for it."""
    proxy.serve = dialects.gcs
    return f"gs://{open_bucket}/{use(google_environment(proxy.endpoint))}"
