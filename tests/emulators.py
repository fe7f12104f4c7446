"""Object stores other than MinIO, as real servers on loopback. `.ci/install-stores` installs them.

with Azurite(folder) as server:
    env = os.environ | server.environment()
    uri = server.uri("run")
"""

import base64
import email.utils
import hmac
import json
import os
import shutil
import socket
import subprocess
import urllib.request
from pathlib import Path

import botocore.config
import botocore.exceptions
import botocore.session

from tests.minio import ACCESS_KEY, BUCKET, SECRET_KEY
from tests.support import REPO, require, wait_for

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_ports(count):
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


class _Server:
    """Owns one server process, which has an empty bucket once the `with` is entered."""

    scheme: str
    program: str  # under .tools

    def __init__(self, folder):
        path = REPO / ".tools" / self.program
        self._program = require(shutil.which(path), f"{path.name}, from .ci/install-stores")
        self._folder = Path(folder)
        self.port, *self._other_ports = free_ports(8)
        self.endpoint = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        log_path = self._folder / "log"
        with log_path.open("ab") as log:
            self._process = subprocess.Popen(
                [self._program, *self._arguments()],
                cwd=self._folder,
                env={"HOME": str(self._folder), "PATH": os.environ["PATH"]},
                stdout=log,
                stderr=log,
            )

        def ready():
            assert self._process.poll() is None, log_path.read_text()
            try:
                self._make_bucket()
                return True
            except (OSError, botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                return False

        try:
            wait_for(ready, f"{type(self).__name__} to start")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def uri(self, prefix):
        return f"{self.scheme}://{BUCKET}/{prefix}"


class SeaweedFS(_Server):
    scheme, program = "s3", "seaweedfs/bin/weed"

    def _arguments(self):
        keys = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
        user = {"name": "tester", "credentials": [keys], "actions": ["Admin"]}
        (self._folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        names = [f"{s}.port{kind}" for s in ("master", "volume", "filer") for kind in ("", ".grpc")]
        ports = zip([*names, "s3.port.grpc"], self._other_ports, strict=True)
        return [
            *[
                "server",
                "-s3",
                "-s3.config=s3.json",
                "-dir=.",
                "-ip=127.0.0.1",
                "-ip.bind=127.0.0.1",
            ],
            *["-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024"],
            *["-volume.max=16", "-volume.minFreeSpace=0", "-s3.port.iceberg=0"],
            f"-s3.port={self.port}",
            *(f"-{name}={port}" for name, port in ports),
        ]

    def _make_bucket(self):
        client = botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=self.endpoint,
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            config=botocore.config.Config(proxies={}),
        )
        if not client.list_buckets()["Buckets"]:
            client.create_bucket(Bucket=BUCKET)
        client.put_object(Bucket=BUCKET, Key="ready", Body=b"The volume server is up too.")

    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
        }


class Azurite(_Server):
    scheme, program = "az", "azurite/node_modules/.bin/azurite-blob"
    # The emulator's built-in account, whose key Microsoft publishes.
    ACCOUNT = "devstoreaccount1"
    KEY = "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw=="

    def _arguments(self):
        options = "--blobHost 127.0.0.1 --silent --disableTelemetry --skipApiVersionCheck"
        return [*options.split(), "--blobPort", str(self.port)]

    def _make_bucket(self):
        headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
        path = f"/{self.ACCOUNT}/{BUCKET}"
        signed = ["PUT", *[""] * 11, *(f"{name}:{value}" for name, value in headers.items())]
        signed += [f"/{self.ACCOUNT}{path}", "restype:container"]
        digest = hmac.digest(base64.b64decode(self.KEY), "\n".join(signed).encode(), "sha256")
        headers["Authorization"] = f"SharedKey {self.ACCOUNT}:{base64.b64encode(digest).decode()}"
        url = f"{self.endpoint}{path}?restype=container"
        _DIRECT.open(urllib.request.Request(url, headers=headers, method="PUT")).close()

    def environment(self, endpoint=None):
        return {
            "AZURE_STORAGE_ENDPOINT": f"{endpoint or self.endpoint}/{self.ACCOUNT}",
            "AZURE_STORAGE_ACCOUNT_NAME": self.ACCOUNT,
            "AZURE_STORAGE_ACCOUNT_KEY": self.KEY,
            "no_proxy": "127.0.0.1",
        }


def google_environment(endpoint):
    """With a token given, no library looks for credentials anywhere."""
    return {"GOOGLE_BASE_URL": endpoint, "GOOGLE_BEARER_TOKEN": "testing", "no_proxy": "127.0.0.1"}


class GcsEmulator(_Server):
    """Of the XML API, which obstore speaks, it has only plain writes and reads of one object."""

    scheme, program = "gs", "gcs/bin/gcp-storage-emulator"

    def _arguments(self):
        return f"start --host 127.0.0.1 --port {self.port} --default-bucket {BUCKET}".split()

    def _make_bucket(self):
        _DIRECT.open(f"{self.endpoint}/storage/v1/b/{BUCKET}").close()
