"""Files and folders on a web server."""

from __future__ import annotations

import base64
import html
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from .base import Location
from .cache import Cache
from .client import Client, Service
from .faults import RequestError
from .remote import Remote

_PLAIN_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_LINK = re.compile(r"""(?i)href=["']([^"'?#\[]+)""")
_MAX_PAGE_BYTES = 16 << 20
# How S3, CloudFront, Google and Azure sign a URL.
_SIGNATURE = re.compile(r"(?i)(^|&)(x-amz-signature|x-goog-signature|signature|sig)=")
_SIGNING_FIELD = re.compile(
    r"(?i)(x-amz-[\w-]+|x-goog-[\w-]+|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid"
    r"|sig|s[eiprstv]|s[ir][pt]|spr|sk(oid|tid|[estv]))="
)


def on_web(url: str, options: Mapping[str, Any], cache: Cache | None = None) -> Location:
    try:
        parts = urlsplit(url)
        valid = bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ValueError("this URL has no valid host and port")
    client_options = dict(options.get("client_options", {}))
    headers = {**client_options.get("default_headers", {}), **options.get("headers", {})}
    if parts.username:  # obstore would drop it.
        login = unquote(f"{parts.username}:{parts.password or ''}")
        headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    options = {**options, "client_options": {**client_options, "default_headers": headers}}
    return WebPath(parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment=""), options, cache)


class WebPath(Remote):
    """The query, which may be a signature, goes with every request and into no name."""

    lists_fully = False

    def __init__(
        self, url: SplitResult, options: Mapping[str, Any], cache: Cache | None, folder: Client | None = None
    ) -> None:
        self._url = url
        self._options = options
        self._shared_cache = cache
        self._folder_path, _, last = url.path.rpartition("/")
        self._folder = folder or self._client_at(self._folder_path)
        # obstore quotes a key in its own way, and a signature holds only for the path as it was written.
        is_plain = _PLAIN_NAME.fullmatch(last) and not self._folder_path.endswith("/")
        client, key = (self._folder, last) if is_plain else (self._client_at(url.path), "")
        super().__init__(client, key, unquote(url._replace(query="").geturl()), unquote(last))

    def _client_at(self, path: str) -> Client:
        endpoint = f"{self._url.scheme}://{self._url.netloc}"
        url = self._url._replace(path=path).geturl()
        service = Service(endpoint, lambda stores, **options: stores.HTTPStore(url, **options))
        return Client(lambda name: service, self._options, self._shared_cache)

    def _place(self) -> tuple[str, ...]:
        """A query may choose the file, as in `?id=5`. A signature does not, and is new each time."""
        is_signed = _SIGNATURE.search(self._url.query)
        fields = [
            each for each in self._url.query.split("&") if not (is_signed and _SIGNING_FIELD.match(each))
        ]
        return self._url._replace(query="").geturl(), *filter(None, fields)

    def child(self, basename: str) -> WebPath:
        if not self.basename:
            return self.sibling(basename)
        return WebPath(
            self._url._replace(path=f"{self._url.path}/{quote(basename)}"), self._options, self._shared_cache
        )

    def sibling(self, basename: str) -> WebPath:
        url = self._url._replace(path=f"{self._folder_path}/{quote(basename)}")
        return WebPath(url, self._options, self._shared_cache, None if "/" in basename else self._folder)

    def listing(self) -> list[str] | None:
        """The files that the folder's page links to; none if it has no page."""
        if (page := self._probe()) is None:
            return []
        if not page.looks_like_markup():
            return None if self.basename else []
        text = page.read(0, min(page.size, _MAX_PAGE_BYTES)).decode(errors="replace")
        folder = self._url._replace(path=self._url.path.removesuffix("/") + "/", query="").geturl()
        links = {urljoin(folder, html.unescape(link)) for link in _LINK.findall(text)}
        names = {unquote(link.removeprefix(folder)) for link in links if link.startswith(folder)}
        return sorted(name for name in names if name.strip(".") and "/" not in name and name.isprintable())

    def exists(self) -> bool:
        async def is_no_page(store: Any) -> bool:
            # The body is dropped unread. Some servers answer every path with their front page.
            return "html" not in (await store.get_async(self._key)).attributes.get("Content-Type", "")

        try:
            return self._client.request(self.name, is_no_page)
        except FileNotFoundError:
            return False
        except RequestError as error:
            if 400 <= error.status < 500:
                return False
            raise
