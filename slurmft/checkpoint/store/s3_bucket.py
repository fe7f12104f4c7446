"""A bucket as botocore sees it: credentials, endpoint, small requests and signatures.

botocore resolves every standard AWS setting, and libcurl is given the same CA bundle and proxy, so
the two always take the same way to the server.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote, urlsplit

import botocore.session
from botocore import exceptions
from botocore.config import Config
from botocore.httpsession import get_cert_path
from botocore.parsers import ResponseParserError
from botocore.utils import get_environ_proxies
from urllib3.exceptions import HTTPError

from slurmft.checkpoint import _transfer
from slurmft.checkpoint.store.retry import MAX_ATTEMPTS, REDIRECTS, Failure, Retry, Window
from slurmft.errors import StoreError

T = TypeVar("T")

_STALL_SECONDS = 30.0
_REDIRECT_SECONDS = 60.0
_URL_LIFETIME_SECONDS = 900
_POOL_CONNECTIONS = 32
_BROKEN_EXCHANGE = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
    HTTPError,
    ResponseParserError,
)

# botocore's debug log holds signatures and session tokens. Whoever wants it must ask by name, and
# not get it from a script that sets the root logger to DEBUG.
if not logging.getLogger("botocore").level:
    logging.getLogger("botocore").setLevel(logging.WARNING)


class Clients(NamedTuple):
    boto: Any
    curl: Callable[[], _transfer.Client]
    max_attempts: int


def _make_clients(region: str | None, pooled: bool) -> Clients:
    session = botocore.session.Session()
    ca_bundle = (
        session.get_config_variable("ca_bundle")
        or os.environ.get("REQUESTS_CA_BUNDLE")
        or get_cert_path(True)
    )
    config = Config(
        signature_version="s3v4",
        connect_timeout=_STALL_SECONDS,
        read_timeout=_STALL_SECONDS,
        retries={"total_max_attempts": 1},
        max_pool_connections=_POOL_CONNECTIONS if pooled else 1,
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    boto = session.create_client("s3", region, verify=ca_bundle, config=config)
    # Left to itself, botocore presigns for the global endpoint, which newer regions do not serve.
    boto.meta.events.register(
        "provide-client-params.s3", lambda context, **_: context.update(use_global_endpoint=False)
    )
    endpoint = boto.meta.endpoint_url
    proxy = get_environ_proxies(endpoint).get(urlsplit(endpoint).scheme, "")
    # A client keeps three descriptors for each transfer that it has had in flight at once.
    curl = partial(_transfer.Client, ca_bundle, proxy, _STALL_SECONDS)
    shared, attempts = curl(), session.get_config_variable("max_attempts") or MAX_ATTEMPTS
    return Clients(boto, (lambda: shared) if pooled else curl, attempts)


def _is_news(line: logging.LogRecord) -> bool:
    return not str(line.msg).startswith("Connection pool is full")


class _Redirected(Exception):
    """Takes a redirect out of botocore's hands, which would not follow its Location."""

    def __init__(self, reply: Any) -> None:
        self.reply = reply


def _raise_redirect(response: Any, **_: Any) -> None:
    if response and response[0].status_code in REDIRECTS:
        raise _Redirected(response[0])


class Bucket:
    """Owns the clients, and what is known of where the bucket is.

    Thread-safe. `action` arguments finish the sentence "cannot ...".
    """

    def __init__(self, name: str, window: Window) -> None:
        self.name = name
        self.window = window
        self._redirected_to = ("", 0.0)  # The host that a redirect named, and until when to use it.
        self._lock = threading.Lock()
        self._clients: Clients | None = None
        self._region: str | None = None
        self._located = False
        self._pooled = True

    def keep_one_connection(self) -> None:
        logging.getLogger("urllib3.connectionpool").addFilter(_is_news)
        self._pooled = False
        self._renew()

    def call(
        self,
        action: str,
        operation: str,
        cancel: threading.Event | None = None,
        /,
        **parameters: Any,
    ) -> Any:
        parameters["Bucket"] = self.name
        return self.run(action, lambda s3: getattr(s3, operation)(**parameters), cancel)

    def run(
        self, action: str, attempt: Callable[[Any], T], cancel: threading.Event | None = None
    ) -> T:
        """Calls `attempt` with botocore's client until it works or retrying is pointless."""

        def once() -> T:
            try:
                if not self._located:
                    self._locate()
                return attempt(self.clients().boto)
            except _Redirected as redirect:
                reply, header = redirect.reply, redirect.reply.headers.get
                self.follow(reply.url, header("location", ""), header("x-amz-bucket-region", ""))
                raise Failure(action, reply.status_code, "") from None
            except exceptions.ClientError as error:
                status = error.response["ResponseMetadata"]["HTTPStatusCode"]
                fields = error.response.get("Error", {})
                code, message = fields.get("Code", ""), fields.get("Message", "")
                raise Failure(action, status, code, message) from None
            except _BROKEN_EXCHANGE as error:
                self._redirected_to = ("", 0.0)
                raise Failure(action, 0, "", str(error)) from None
            except exceptions.BotoCoreError as error:
                self._renew()  # Credentials that are missing now may be there next time.
                raise StoreError(f"cannot {action}: {error}") from None

        return self.retry().run(once, cancel)

    def follow(self, url: str, location: str, region: str) -> None:
        """Has the next requests signed for, and sent to, where a redirect of `url` points.

        The signature covers the host, so the Location cannot be used as it is. Only its host is
        taken, and only for a while, as S3 asks. A redirect never turns encryption off.
        """
        old, new = urlsplit(url), urlsplit(location)
        if new.netloc and (new.scheme, unquote(new.path)) == (old.scheme, unquote(old.path)):
            self._redirected_to = (new.netloc, time.monotonic() + _REDIRECT_SECONDS)
        elif not region:
            self._located = False
        if region:
            self._move(region)

    def _follow_redirect(self, request: Any, **_: Any) -> None:
        host, until = self._redirected_to
        if time.monotonic() < until:
            request.url = urlsplit(request.url)._replace(netloc=host).geturl()

    def presign(
        self, action: str, operation: str, parameters: dict[str, Any], cancel: threading.Event
    ) -> str:
        """A URL that acts with the credentials of this moment. It is a secret."""
        parameters = {"Bucket": self.name, **parameters}
        return self.run(
            action,
            lambda s3: s3.generate_presigned_url(operation, parameters, _URL_LIFETIME_SECONDS),
            cancel,
        )

    def retry(self) -> Retry:
        used = self.clients()
        return Retry(used.max_attempts, lambda: self._renew(used), self.window)

    def clients(self) -> Clients:
        with self._lock:
            if not self._clients:
                try:
                    self._clients = _make_clients(self._region, self._pooled)
                except (exceptions.BotoCoreError, RuntimeError, ValueError) as error:
                    raise StoreError(f"cannot use s3://{self.name}: {error}") from None
                events = self._clients.boto.meta.events
                events.register_first("needs-retry.s3", _raise_redirect)
                events.register("before-sign.s3", self._follow_redirect)
            return self._clients

    def _renew(self, stale: Clients | None = None) -> None:
        """Has the credentials looked up anew: botocore never reads a rotated file a second time."""
        with self._lock:
            if stale is None or stale is self._clients:
                self._clients = None

    def _locate(self) -> None:
        """Finds the bucket's region before any shard is sent to the wrong one."""
        s3 = self.clients().boto
        try:
            response = s3.head_bucket(Bucket=self.name)
        except exceptions.ClientError as error:
            response = error.response
            status = response["ResponseMetadata"]["HTTPStatusCode"]
            if status == 404:
                raise StoreError(
                    f"there is no bucket {self.name} at {s3.meta.endpoint_url}: create it, or "
                    "check AWS_ENDPOINT_URL"
                ) from None
            if status not in (400, 403):  # Access may be limited to a prefix.
                raise
        if region := response["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region"):
            self._move(region)
        self._located = True

    def _move(self, region: str) -> None:
        if region != self.clients().boto.meta.region_name:
            self._region = region
            self._renew()
