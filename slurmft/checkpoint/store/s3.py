"""A store in S3. Small objects go through botocore, and shards through the extension.

Every write carries a checksum for the server to verify, and can be repeated after a lost reply.
Servers that speak S3 differ in which checksums they verify, so a process finds that out, with a
few tiny writes, before its first shard.
"""

from __future__ import annotations

import builtins
import contextlib
import itertools
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, get_args

from slurmft.checkpoint import _copy
from slurmft.checkpoint.store import container
from slurmft.checkpoint.store.base import Entry
from slurmft.checkpoint.store.blob import Blob, Piece, Source
from slurmft.checkpoint.store.remote import RemoteStore, plan_download, plan_upload
from slurmft.checkpoint.store.retry import MAX_WINDOW, Failure
from slurmft.checkpoint.store.s3_bucket import Bucket
from slurmft.checkpoint.store.s3_transfers import Transfer, checksum_text, md5_text, run_transfers
from slurmft.errors import CorruptError, Error, InputError, StoreError

# Best first. The CRC32Cs come free with the snapshot, whereas MD5 costs a pass over the shard.
Checksums = Literal["full-object CRC32C", "composite CRC32C", "MD5"]
_KEYS_PER_DELETE = 1000


def _metadata(reply: Any, name: str) -> str | None:
    return reply["ResponseMetadata"]["HTTPHeaders"].get(f"x-amz-meta-{name}")


class _S3Blob(Blob):
    def __init__(self, uri: str, bucket: Bucket, key: str) -> None:
        try:
            head = bucket.call(f"read {uri}", "head_object", Key=key)
        except Failure as failure:
            if failure.status == 404:
                raise CorruptError(f"{uri} is missing") from None
            raise
        super().__init__(uri, head["ContentLength"])
        self._bucket = bucket
        self._key = key
        self._etag = head["ETag"]  # Ranges of two versions of the object must not be mixed.

    def _read_into(self, offset: int, out: memoryview) -> None:
        ranges = plan_download(offset, out)
        transfers = (Transfer.download(self._key, self._etag, *range) for range in ranges)
        run_transfers(self._bucket, f"read {self.uri}", transfers, MAX_WINDOW, threading.Event())


class _Upload:
    """Owns the writing of one object, and the multipart upload that it may leave on the server."""

    def __init__(
        self, bucket: Bucket, action: str, key: str, checksums: Checksums, cancel: threading.Event
    ) -> None:
        self._bucket = bucket
        self._action = action
        self._key = key
        self._md5 = checksums == "MD5"
        self._full_object = checksums == "full-object CRC32C"
        self._cancel = cancel

    def _call(self, operation: str, **parameters: Any) -> Any:
        return self._bucket.call(self._action, operation, self._cancel, Key=self._key, **parameters)

    def _transfer(self, operation: str, piece: Piece, **more: Any) -> Transfer:
        return Transfer.upload(self._action, operation, piece, self._md5, Key=self._key, **more)

    def whole(self, piece: Piece) -> int:
        transfers = iter([self._transfer("put_object", piece)])
        run_transfers(self._bucket, self._action, transfers, 1, self._cancel)
        return len(piece.data)

    def in_parts(self, pieces: Iterator[Piece], window: int) -> int:
        nonce = secrets.token_hex(8)
        algorithm = {} if self._md5 else {"ChecksumAlgorithm": "CRC32C"}
        kind: dict[str, Any] = {"ChecksumType": "FULL_OBJECT"} if self._full_object else {}
        upload_id = self._call(
            "create_multipart_upload", Metadata={"upload": nonce}, **algorithm, **kind
        )["UploadId"]
        parts: builtins.list[dict[str, Any]] = []
        size = crc = 0

        def transfers() -> Iterator[Transfer]:
            nonlocal size, crc
            for number, piece in enumerate(pieces, 1):
                size += len(piece.data)
                crc = _copy.crc32c_combine(crc, piece.crc, len(piece.data))
                checksum = {} if self._md5 else {"ChecksumCRC32C": checksum_text(piece.crc)}
                parts.append({"PartNumber": number, **checksum})
                yield self._transfer("upload_part", piece, UploadId=upload_id, PartNumber=number)

        try:
            etags = run_transfers(self._bucket, self._action, transfers(), window, self._cancel)
            for part, etag in zip(parts, etags, strict=True):
                part["ETag"] = etag
            total = kind and {**kind, "ChecksumCRC32C": checksum_text(crc), "MpuObjectSize": size}
            self._complete(nonce, UploadId=upload_id, MultipartUpload={"Parts": parts}, **total)
        except BaseException:
            # One attempt, since storage may be what failed. abort_uploads gets what this misses.
            no_retry = threading.Event()
            no_retry.set()
            with contextlib.suppress(Error):
                where = {"Key": self._key, "UploadId": upload_id}
                self._bucket.call(self._action, "abort_multipart_upload", no_retry, **where)
            raise
        return size

    def _complete(self, nonce: str, **parameters: Any) -> None:
        try:
            self._call("complete_multipart_upload", **parameters)
        except Failure as failure:
            # Either an attempt worked and its reply was lost, or somebody aborted the upload.
            with contextlib.suppress(Failure):
                gone = failure.code == "NoSuchUpload"
                if gone and _metadata(self._call("head_object"), "upload") == nonce:
                    return
            raise

    def is_verified(self) -> bool:
        """Whether both paths refuse wrong bytes. Raises if the server refuses good ones."""
        good = Piece(memoryview(b"slurmft"), _copy.crc32c(b"slurmft"))
        for write in (lambda piece: self.in_parts(iter([piece]), 1), self.whole):
            write(good)
            with contextlib.suppress(CorruptError):
                write(Piece(good.data, good.crc ^ 1))
                return False
        return True


class S3Store(RemoteStore):
    """Owns a bucket's clients, and the knowledge of which checksums its server verifies."""

    def __init__(self, location: str, compress: bool) -> None:
        super().__init__("s3", location, compress)
        self.checksums: Checksums | None = None
        self._negotiating = threading.Lock()
        self._bucket = Bucket(self._bucket_name, self._window)

    def keep_one_connection(self) -> None:
        self._bucket.keep_one_connection()

    def put(self, key: str, data: bytes, exclusive: bool = False) -> bool:
        try:
            self._bucket.call(
                f"write {self.uri_of(key)}",
                "put_object",
                Key=self._prefix + key,
                Body=data,
                ContentMD5=md5_text(data),  # Every server takes this one.
                Metadata={"crc32c": str(_copy.crc32c(data))},  # `get` verifies this one.
                **({"IfNoneMatch": "*"} if exclusive else {}),
            )
        except Failure as failure:
            if exclusive and failure.status == 501:
                raise InputError(
                    f"{self.uri} has no conditional writes (If-None-Match), so one job could "
                    "replace another's checkpoint: upgrade the server, or use another"
                ) from None
            if failure.status != 412:
                raise
            return self.get(key) == data
        return True

    def get(self, key: str) -> bytes:
        action = f"read {self.uri_of(key)}"

        def attempt(s3: Any) -> bytes:
            reply = s3.get_object(Bucket=self._bucket.name, Key=self._prefix + key)
            data = reply["Body"].read()
            if _metadata(reply, "crc32c") not in (None, str(_copy.crc32c(data))):
                raise Failure(action, 0, "", "its bytes do not match its checksum")
            return data

        return self._bucket.run(action, attempt)

    def _open(self, key: str) -> Blob:
        return _S3Blob(self.uri_of(key), self._bucket, self._prefix + key)

    def _write(self, key: str, source: Source, compress: bool, cancel: threading.Event) -> int:
        with self._negotiating:
            self.checksums = self.checksums or self._negotiate(source.action, key, cancel)
        upload = _Upload(self._bucket, source.action, self._prefix + key, self.checksums, cancel)
        part_bytes, window = plan_upload(len(source.data), compress)
        cut = container.compress if compress else Source.pieces
        if len(source.data) > part_bytes:
            return upload.in_parts(cut(source, part_bytes), window)
        # A container can be a little larger than its bytes. An empty blob has no piece.
        return upload.whole(next(cut(source, 2 * part_bytes), Piece(source.data, 0)))

    def _negotiate(self, action: str, key: str, cancel: threading.Event) -> Checksums:
        # Beside the shard, this spreads over prefixes as shards do, and is swept if we die.
        key = f"{key}.{secrets.token_hex(6)}.tmp"
        for checksums in get_args(Checksums):
            try:
                if _Upload(
                    self._bucket, action, self._prefix + key, checksums, cancel
                ).is_verified():
                    break
            except Failure as failure:
                if not failure.unsupported or checksums == "MD5":
                    raise
        with contextlib.suppress(Failure):
            self._bucket.call(action, "delete_object", cancel, Key=self._prefix + key)
        return checksums

    def list(self, prefix: str = "") -> builtins.list[Entry]:
        query = {"Prefix": self._folder(prefix)}
        entries = []
        while True:
            page = self._bucket.call(f"list {self.uri_of(prefix)}", "list_objects_v2", **query)
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):  # Consoles make such objects to show a folder.
                    key = item["Key"].removeprefix(self._prefix)
                    entries.append(Entry(key, item["Size"], item["LastModified"].timestamp()))
            if not page["IsTruncated"]:
                return sorted(entries)
            query["ContinuationToken"] = page["NextContinuationToken"]

    def delete(self, keys: Iterable[str]) -> None:
        action = f"delete from {self.uri}"
        objects = ({"Key": self._prefix + key} for key in keys)
        while batch := [*itertools.islice(objects, _KEYS_PER_DELETE)]:
            try:
                request = {"Objects": batch, "Quiet": True}
                reply = self._bucket.call(action, "delete_objects", Delete=request)
            except Failure as failure:
                if not failure.unsupported:
                    raise
                for where in batch:  # Some servers lack that request, or the checksum on it.
                    self._bucket.call(action, "delete_object", **where)
                continue
            if errors := reply.get("Errors"):
                raise StoreError(f"cannot {action}: {errors[0]['Code']} for {errors[0]['Key']}")

    def abort_uploads(self, abandoned: Callable[[str], bool]) -> None:
        action = f"abort unfinished uploads in {self.uri}"
        for key, upload_id in [*self._uploads(action, self._prefix)]:
            if key.startswith(self._prefix) and abandoned(key.removeprefix(self._prefix)):
                try:
                    self._bucket.call(action, "abort_multipart_upload", Key=key, UploadId=upload_id)
                except Failure as failure:
                    if failure.code != "NoSuchUpload":
                        raise

    def _uploads(self, action: str, prefix: str) -> Iterator[tuple[str, str]]:
        query = {"Prefix": prefix}
        while True:
            page = self._bucket.call(action, "list_multipart_uploads", **query)
            if prefix and page["ResponseMetadata"]["HTTPHeaders"].get("server") == "MinIO":
                # MinIO matches a prefix only against whole keys, so list the whole bucket instead.
                yield from self._uploads(action, "")
                return
            yield from ((item["Key"], item["UploadId"]) for item in page.get("Uploads", ()))
            if not page["IsTruncated"]:
                return
            query["KeyMarker"] = page["NextKeyMarker"]
            query["UploadIdMarker"] = page["NextUploadIdMarker"]
