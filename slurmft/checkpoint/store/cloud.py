"""A store in Google Cloud Storage or Azure Blob Storage, through obstore.

obstore finds the credentials and speaks the protocol. It has the server verify no checksum, so each
piece of a shard is copied, and the copy is checked against the snapshot's CRC32C before it is sent.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, TypeVar

import obstore
from obstore.exceptions import BaseError
from obstore.store import AzureStore, GCSStore

from slurmft.checkpoint.store import container
from slurmft.checkpoint.store.base import Entry
from slurmft.checkpoint.store.blob import Blob, Piece, Source
from slurmft.checkpoint.store.remote import RemoteStore, plan_download, plan_upload
from slurmft.checkpoint.store.retry import MAX_ATTEMPTS, MAX_WINDOW, Failure, Retry, check_cancelled
from slurmft.errors import CorruptError, InputError, StoreError

T = TypeVar("T")

_PIECE_BYTES = 4 << 20
_DELETE_THREADS = 16
_PART_RETRY_SECONDS = 60.0
_OPTIONS = {"allow_http": True, "timeout": "300s"}  # Only an http:// endpoint makes it plain HTTP.
_first_pid = functools.cache(os.getpid)


def _failure(action: str, error: Exception) -> Failure:
    """obstore gives the status and the code only in its text, the rest of which quotes the URL."""
    text = str(error).partition("\n\nDebug source")[0]
    if not (status := re.search(r"(?:status code:|\(code:) (\d{3})", text)):
        cause = re.search(r'message: "(.*)"', str(error))
        return Failure(action, 0, "", cause[1] if cause else text.rpartition(" - ")[2])
    code = re.search(r"<Code>(\w+)</Code>", text)
    return Failure(action, int(status[1]), code[1] if code else "")


class _CloudBlob(Blob):
    def __init__(self, uri: str, size: int, fetch: Callable[[int, memoryview], None]) -> None:
        super().__init__(uri, size)
        self._fetch = fetch

    def _read_into(self, offset: int, out: memoryview) -> None:
        with ThreadPoolExecutor(MAX_WINDOW, "slurmft-read") as pool:
            list(pool.map(lambda range: self._fetch(*range), plan_download(offset, out)))


class CloudStore(RemoteStore):
    """Owns obstore's clients, which are made when first needed and again after a refusal."""

    def __init__(self, scheme: str, location: str, compress: bool) -> None:
        super().__init__(scheme, location, compress)
        self._kind: Any = {"gs": GCSStore, "az": AzureStore}[scheme]
        self._client = functools.cache(self._make_client)

    def _make_client(self, for_upload: bool) -> Any:
        if for_upload:  # Only obstore can repeat one part of an upload.
            options = _OPTIONS
            retries = {"max_retries": 100, "retry_timeout": timedelta(seconds=_PART_RETRY_SECONDS)}
        else:
            options, retries = _OPTIONS | {"read_timeout": "30s"}, {"max_retries": 0}
        try:
            return self._kind(self._bucket_name, client_options=options, retry_config=retries)
        except BaseError as error:
            reason = str(error).partition("\n")[0]
            raise InputError(f"cannot use {self.uri}: {reason}; see docs/storage.md") from None

    def _run(
        self, action: str, call: Callable[[Any], T], upload: threading.Event | None = None
    ) -> T:
        """Calls `call` with a client until it works. `upload` is the event that cancels one."""
        # obstore's threads do not survive a fork, and it would wait for them for ever.
        if os.getpid() != _first_pid():
            raise InputError(
                f"cannot {action}: this process was forked from one that had used gs:// or "
                'az://; start it with multiprocessing\'s "spawn" method'
            )

        def attempt() -> T:
            try:
                return call(self._client(upload is not None))
            except (BaseError, OSError) as error:
                raise _failure(action, error) from None

        attempts = 1 if upload else MAX_ATTEMPTS
        return Retry(attempts, self._client.cache_clear, self._window).run(attempt, upload)

    @contextlib.contextmanager
    def _reading(self, key: str) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            if failure.status != 404:
                raise
            if failure.code != "BlobNotFound":
                self.list(key)  # This raises if it is the bucket that is missing.
            raise CorruptError(f"{self.uri_of(key)} is missing") from None

    def put(self, key: str, data: bytes, exclusive: bool = False) -> bool:
        options: Any = {"mode": "create" if exclusive else "overwrite", "use_multipart": False}
        try:
            self._run(
                f"write {self.uri_of(key)}",
                lambda client: obstore.put(client, self._prefix + key, data, **options),
            )
        except Failure as failure:
            if not exclusive or failure.status not in (409, 412):
                raise
            return self.get(key) == data
        return True

    def get(self, key: str) -> bytes:
        with self._reading(key):
            return self._run(
                f"read {self.uri_of(key)}",
                lambda client: bytes(obstore.get(client, self._prefix + key).bytes()),
            )

    def _open(self, key: str) -> Blob:
        path, action = self._prefix + key, f"read {self.uri_of(key)}"
        with self._reading(key):
            head = self._run(action, lambda client: obstore.head(client, path))

        def fetch(offset: int, out: memoryview) -> None:
            # Ranges of two versions of the object must not be mixed.
            options: Any = {"range": (offset, offset + len(out)), "if_match": head["e_tag"]}
            with self._reading(key):
                data = self._run(action, lambda c: obstore.get(c, path, options=options).bytes())
            if len(data) != len(out):
                raise StoreError(f"cannot {action}: asked for {len(out)} bytes, got {len(data)}")
            out[:] = memoryview(data).cast("B")

        return _CloudBlob(self.uri_of(key), head["size"], fetch)

    def _write(self, key: str, source: Source, compress: bool, cancel: threading.Event) -> int:
        part_bytes, window = plan_upload(len(source.data), copied=True)
        cut = container.compress if compress else Source.pieces
        size = 0

        def copies() -> Iterator[bytes]:
            nonlocal size
            size = 0
            for piece in cut(source, _PIECE_BYTES):
                check_cancelled(cancel, source.action)
                copy = bytes(piece.data)
                Piece(memoryview(copy), piece.crc).verify(source.action)
                size += len(copy)
                yield copy

        def upload(client: Any) -> None:
            in_parts = len(source.data) > part_bytes
            obstore.put(
                client,
                self._prefix + key,
                copies() if in_parts else b"".join(copies()),
                use_multipart=in_parts,
                chunk_size=part_bytes,
                max_concurrency=self._window.limit(window),
            )

        self._run(source.action, upload, cancel)
        for _ in range(0, size, part_bytes):
            self._window.widen()
        return size

    def list(self, prefix: str = "") -> builtins.list[Entry]:
        items = self._run(
            f"list {self.uri_of(prefix)}",
            lambda client: obstore.list(client, self._folder(prefix)).collect(),
        )
        return sorted(
            Entry(
                item["path"][len(self._prefix) :], item["size"], item["last_modified"].timestamp()
            )
            for item in items
        )

    def delete(self, keys: Iterable[str]) -> None:
        def delete(key: str) -> None:  # In a batch, obstore would stop at the first missing key.
            try:
                path = self._prefix + key
                self._run(f"delete {self.uri_of(key)}", lambda c: obstore.delete(c, path))
            except Failure as failure:
                if failure.status != 404:
                    raise

        with ThreadPoolExecutor(_DELETE_THREADS, "slurmft-delete") as pool:
            builtins.list(pool.map(delete, keys))

    def abort_uploads(self, abandoned: Callable[[str], bool]) -> None:
        """obstore cannot list them. Azure frees them after a week, and GCS by a lifecycle rule."""
