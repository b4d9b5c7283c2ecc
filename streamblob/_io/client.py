"""Requests through obstore: configured, retried, and left behind on a cancel."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from .._cancellation import check_cancelled
from ..errors import SourceError, import_extra
from . import faults
from .faults import RequestError
from .stalls import pause, result_of, start_detached

T = TypeVar("T")

# A read may be slow for as long as bytes keep coming. An upload hears nothing until a part is sent.
_READ_LIMITS = {"read_timeout": timedelta(seconds=20), "timeout": timedelta(days=1)}
_UPLOAD_LIMITS = {"timeout": timedelta(minutes=5)}
# An endpoint that has never answered is more likely wrong than busy.
_FIRST_CONTACT_RETRIES = 2
CLEANUP_SECONDS = 3

_first_user: int | None = None


class Client:
    """The connections to one bucket or one folder on a web server, made at the first request."""

    def __init__(
        self, url: str, endpoint: str, options: Mapping[str, Any], config: Mapping[str, Any] | None = None
    ) -> None:
        """`endpoint` is for messages. `config` is an object store's; without it, `url` is plain HTTP."""
        self._url = url
        self._endpoint = endpoint
        self._config = config
        self._client_options = {
            "allow_http": endpoint.startswith("http://"),
            **options.get("client_options", {}),
        }
        given = options.get("retry_config", {})
        backoff = {**faults.DEFAULT_BACKOFF, **given.get("backoff", {})}
        if backoff["base"] <= 1 or not backoff["init_backoff"]:  # obstore would panic at its first retry.
            raise ValueError("a backoff needs a base above 1 and an init_backoff above 0")
        self._retries = {**faults.DEFAULT_RETRIES, **given, "backoff": backoff}
        self._stores: dict[bool, Any] = {}
        self._lock = threading.Lock()
        self._has_answered = False
        # Set once a save has failed: its cleanup cannot be cancelled, so it must not wait for long.
        self.is_cleaning_up = False

    def request(self, name: str, send: Callable[[Any], T]) -> T:
        """Call `send` with the store until it succeeds, fails for good or has had its retries."""
        if self.is_cleaning_up:
            if not wait([future := self.start(name, send)], CLEANUP_SECONDS).done:
                raise RequestError(f"{name}: the server stalled")
            return future.result()
        deadline = time.monotonic() + self._retries["retry_timeout"].total_seconds()
        delays = faults.delays(self._retries)
        attempts = 0
        while True:
            attempts += 1
            try:
                return result_of(self.start(name, send))
            except RequestError as error:
                if not error.passing:
                    raise
                if error.unreachable and not self._has_answered and attempts == 1:
                    delays = islice(delays, _FIRST_CONTACT_RETRIES)
                if (delay := next(delays, None)) is None or time.monotonic() + delay > deadline:
                    raise SourceError(f"{error} (gave up after attempt {attempts})") from None
            pause(delay)

    def start(self, name: str, send: Callable[[Any], T], *, upload: bool = False) -> Future[T]:
        """Send once, in the background. Only obstore can retry the parts of an `upload`, so it does."""
        check_cancelled()
        store = self._store(name, upload)

        def attempt() -> T:
            try:
                result = send(store)
            except SourceError:
                raise
            except BaseException as error:  # A panic in Rust is no Exception.
                ours = faults.worded(error, name, self._endpoint)
            else:
                self._has_answered = True
                return result
            raise ours  # Out here, so that obstore's error is not even its context.

        return start_detached(attempt)

    def _store(self, name: str, upload: bool) -> Any:
        global _first_user
        _first_user = _first_user or os.getpid()
        if _first_user != os.getpid():
            raise SourceError(
                f"{name}: this process was forked after its parent had used a URL, and obstore's threads"
                ' do not survive a fork. Start it with multiprocessing\'s "spawn" method'
            )
        with self._lock:
            if upload not in self._stores:
                self._stores[upload] = self._connect(name, upload)
            return self._stores[upload]

    def _connect(self, name: str, upload: bool) -> Any:
        stores = import_extra("obstore.store", "remote", name, SourceError)
        client_options = {**(_UPLOAD_LIMITS if upload else _READ_LIMITS), **self._client_options}
        # Ours are retried here, where a cancel ends the retries too.
        retry_config = self._retries if upload else {"max_retries": 0}
        make = stores.HTTPStore if self._config is None else stores.from_url
        config = self._config or {}
        scheme, _, bucket = self._url.partition("://")
        try:
            if not scheme.startswith("s3"):
                return make(self._url, client_options=client_options, retry_config=retry_config, **config)
            if bundle := os.environ.get("AWS_CA_BUNDLE"):
                client_options.setdefault("root_certificate", Path(bundle).read_bytes())
            # Unlike from_url, this accepts aws_endpoint_url_s3.
            return stores.S3Store(bucket, client_options=client_options, retry_config=retry_config, **config)
        except Exception as error:
            reason = str(error).partition("\n")[0]
        for value in (self._url, *config.values()):
            if isinstance(value, str) and len(value) > 4:
                reason = reason.replace(value, "...")
        raise SourceError(f"{name}: the storage options are not usable: {reason}")
