"""Keeps a window of native transfers in flight, and repeats those that fail.

The bytes move on the extension's threads. The calling thread only signs each attempt, so a retry
always has current credentials, and it sleeps without the GIL in between.
"""

from __future__ import annotations

import base64
import hashlib
import re
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from slurmft.checkpoint import _transfer
from slurmft.checkpoint.store.blob import Piece
from slurmft.checkpoint.store.retry import BAD_CHECKSUM, REDIRECTS, Failure, Retry, check_cancelled
from slurmft.checkpoint.store.s3_bucket import Bucket

_CANCEL_POLL_SECONDS = 0.25


def checksum_text(crc: int) -> str:
    return base64.b64encode(crc.to_bytes(4, "big")).decode()


def md5_text(data: bytes | memoryview) -> str:
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


@dataclass
class Transfer:
    operation: str  # botocore's name for it
    parameters: dict[str, Any]
    headers: list[str]  # those that the parameters stand for
    data: memoryview
    crc: int | None = None  # of an upload

    @staticmethod
    def upload(action: str, operation: str, piece: Piece, md5: bool, **parameters: Any) -> Transfer:
        if md5:
            parameters["ContentMD5"] = digest = md5_text(piece.data)
            piece.verify(action)  # Only now is it known that the digest is of good bytes.
            return Transfer(operation, parameters, [f"Content-MD5: {digest}"], *piece)
        parameters["ChecksumCRC32C"] = checksum = checksum_text(piece.crc)
        return Transfer(operation, parameters, [f"x-amz-checksum-crc32c: {checksum}"], *piece)

    @staticmethod
    def download(key: str, etag: str, offset: int, out: memoryview) -> Transfer:
        span = f"bytes={offset}-{offset + len(out) - 1}"
        parameters = {"Key": key, "Range": span, "IfMatch": etag}
        return Transfer("get_object", parameters, [f"Range: {span}", f"If-Match: {etag}"], out)


def run_transfers(
    bucket: Bucket,
    action: str,
    transfers: Iterator[Transfer],
    window: int,
    cancel: threading.Event,
) -> list[str]:
    """Returns the ETags in order. A transfer is taken only when there is room in the window."""
    batch = _transfer.Batch()
    etags: list[str] = []
    running: dict[int, _Job] = {}
    waiting: list[_Job] = []
    try:
        while True:
            check_cancelled(cancel, action)
            limit = bucket.window.limit(window)
            room = len(running) + len(waiting) < limit
            if taken := room and next(transfers, None):
                waiting.append(_Job(taken, len(etags), bucket.retry()))
                etags.append("")
            elif not running and not waiting:
                return etags
            for job in [job for job in waiting if job.due <= time.monotonic()]:
                if len(running) < limit:
                    waiting.remove(job)
                    running[job.start(batch, bucket, action, cancel)] = job
            startable = waiting if len(running) < limit else []
            seconds = min([_CANCEL_POLL_SECONDS, *(j.due - time.monotonic() for j in startable)])
            for response in batch.wait(0 if taken else seconds):
                job = running.pop(response.id)
                if failure := job.failure(response, bucket, action):
                    job.due = time.monotonic() + job.retry.delay_seconds(failure)
                    waiting.append(job)
                else:
                    bucket.window.widen()
                    etags[job.index] = response.etag.decode("latin-1")
    finally:
        batch.cancel()


@dataclass(eq=False)
class _Job:
    """Owns one transfer, from its first attempt to its last."""

    transfer: Transfer
    index: int
    retry: Retry
    due: float = 0
    url: str = field(default="", repr=False)

    def start(
        self, batch: _transfer.Batch, bucket: Bucket, action: str, cancel: threading.Event
    ) -> int:
        transfer, upload = self.transfer, self.transfer.crc is not None
        self.url = bucket.presign(action, transfer.operation, transfer.parameters, cancel)
        curl, ask_first = bucket.clients().curl(), upload and self.retry.failures > 0
        return batch.start(curl, self.url, transfer.headers, upload, transfer.data, ask_first)

    def failure(self, response: _transfer.Response, bucket: Bucket, action: str) -> Failure | None:
        # The rest of an error's body can quote the signed URL.
        match = re.search(rb"<Code>(\w+)</Code>", response.body)
        code = match[1].decode() if match else ""
        data, crc = self.transfer.data, self.transfer.crc
        if crc is not None and code in BAD_CHECKSUM:
            Piece(data, crc).verify(action)  # If this passes, the network is to blame.
        # S3 answers a signature for the wrong region with a 400 that names the right one.
        named = re.search(r"<Region>([\w-]+)</Region>", response.body.decode("latin-1"))
        region = named[1] if named and f"%2F{named[1]}%2F" not in self.url else ""
        if response.status in REDIRECTS or (response.status == 400 and region):
            bucket.follow(self.url, response.location.decode("latin-1"), region)
            return Failure(action, 301 if response.status == 400 else response.status, code)
        if response.status >= 300:
            return Failure(action, response.status, code)
        if response.error or code:
            return Failure(action, 0, code, response.error)
        if not response.etag or response.status != (206 if crc is None else 200):
            return Failure(action, 0, "", f"an unexpected reply with HTTP {response.status}")
        return None
