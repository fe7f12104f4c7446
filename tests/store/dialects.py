"""Servers that cannot run here, played by the proxy in front of MinIO, from their documentation.

A signature covers the headers, so a dialect that changes them needs a bucket that is open to all.
"""

import re
from urllib.parse import parse_qs, urlsplit

from tests.store.proxy import error, relay


def _relay_without(request, *prefixes):
    for name in list(request.headers):
        if name.lower().startswith(("authorization", *prefixes)):
            del request.headers[name]
    request.path = re.sub(r"&?X-Amz-[\w-]+=[^&]*", "", request.path)
    relay(request)


def r2():
    """CRC32C is only composite, and all parts but the last must have one size."""
    sizes = {}

    def serve(request):
        query = parse_qs(urlsplit(request.path).query)
        parts = sizes.setdefault(query.get("uploadId", [""])[0], {})
        if request.headers["x-amz-checksum-type"] == "FULL_OBJECT":
            return error(501, "NotImplemented")(request)
        if request.operation() == "part":
            parts[int(query["partNumber"][0])] = len(request.body)
        if request.operation() == "complete":
            *others, last = (parts[number] for number in sorted(parts))
            if len(set(others)) > 1 or any(last > size for size in others):
                return error(400, "InvalidPart")(request)
        relay(request)

    return serve


def refuses_checksums(request):
    """An older server, which refuses every request that has one of the newer checksums."""
    if any("checksum" in name.lower() for name in request.headers):
        return error(400, "InvalidArgument")(request)
    relay(request)


def ignores_checksums(request):
    request.body = re.sub(rb"<ChecksumCRC32C>.*?</ChecksumCRC32C>", b"", request.body)
    dropped = () if request.operation() == "delete" else ("x-amz-checksum", "x-amz-mp")
    _relay_without(request, "content-length", "x-amz-content-sha256", *dropped)


def gcs_as_s3(request):
    _relay_without(request, "if-none-match")


def gcs(request):
    """GCS's XML API is S3's, with another header for a write that must be the first."""
    if request.headers["x-goog-if-generation-match"] == "0":
        request.headers["If-None-Match"] = "*"
    _relay_without(request)
