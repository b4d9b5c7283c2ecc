"""Objects and prefixes in S3, Google Cloud Storage and Azure."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Any, BinaryIO

from ..errors import SourceError
from .base import File, Location
from .client import Client
from .faults import RequestError, not_found
from .remote import Remote
from .upload import DEFAULT_PART_BYTES, MIN_PART_BYTES, uploading

SCHEMES = {"s3": "aws", "s3a": "aws", "gs": "google", "az": "azure", "abfs": "azure", "abfss": "azure"}
# One mapping serves both ends of `convert`, so it may hold the options of the web and the hub.
_NOT_CONFIG = re.compile(r"client_options|retry_config|part_size|headers|hf_\w+")
_ENDPOINT_OPTION = re.compile(r"(?i)(aws_|azure_|azure_storage_|google_)?(endpoint(_url(_s3)?)?|base_url)")
_ENDPOINT_VARIABLES = {
    "aws": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "google": ("GOOGLE_BASE_URL",),
    "azure": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
# A store has no lock that dies with its holder, so a save this old is taken for dead.
_CLAIM_LIFETIME = timedelta(days=1)
_CLAIM = re.compile(r"\.streamblob-([0-9a-f]+)\.claim")


def in_store(url: str, options: Mapping[str, Any]) -> Location:
    """The key is taken as it is written, as the stores' own tools take it: `%`, `?` and `#` are plain."""
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    scheme = scheme.lower()
    if not re.fullmatch(r"[\w.-]+(@[\w.-]+)?" if scheme.startswith("abfs") else r"[\w.-]+", bucket):
        raise ValueError(f"expected {scheme}://BUCKET/KEY, with any credentials in storage_options")
    if key and {"", ".", ".."} & set(key.removesuffix("/").split("/")):
        raise ValueError(f'{url}: a key cannot have an empty, "." or ".." part')
    part_size = options.get("part_size", DEFAULT_PART_BYTES)
    if not isinstance(part_size, int) or part_size < MIN_PART_BYTES:
        raise ValueError(f"part_size must be a number of bytes from {MIN_PART_BYTES} up, not {part_size!r}")
    config = {name: value for name, value in options.items() if not _NOT_CONFIG.fullmatch(name)}
    endpoint = _endpoint(SCHEMES[scheme], config)
    if SCHEMES[scheme] == "aws":
        # A bulk delete reports a refusal in its body, and not every S3 server has one.
        config.setdefault("disable_bulk_delete", True)
        # obstore would let this variable overrule the caller's own endpoint.
        if endpoint and os.environ.get("AWS_ENDPOINT_URL_S3"):
            config.setdefault("aws_endpoint_url_s3", endpoint)
    shown = re.sub(r"(?<=//)[^/]*@|\?.*", "", endpoint) or f"the {scheme}:// service"
    root = f"{scheme}://{bucket}"
    return StoredObject(Client(root, shown, options, config), root, key, part_size)


def _endpoint(vendor: str, config: Mapping[str, Any]) -> str:
    given = [value for name, value in config.items() if _ENDPOINT_OPTION.fullmatch(name)]
    endpoint = str(next(filter(None, [*given, *map(os.environ.get, _ENDPOINT_VARIABLES[vendor])]), ""))
    if endpoint and not re.match(r"https?://\S+$", endpoint):
        raise ValueError("the store's endpoint must be a URL that begins with https:// or http://")
    return endpoint


class StoredObject(Remote):
    def __init__(self, client: Client, root: str, key: str, part_size: int) -> None:
        super().__init__(client, key.removesuffix("/"), f"{root}/{key}", key.rpartition("/")[2])
        self._root = root
        self._part_size = part_size

    def _inside(self, prefix: str, basename: str) -> StoredObject:
        key = f"{prefix}/{basename}" if prefix else basename
        return StoredObject(self._client, self._root, key, self._part_size)

    def child(self, basename: str) -> StoredObject:
        return self._inside(self._key, basename)

    def sibling(self, basename: str) -> StoredObject:
        return self._inside(self._key.rpartition("/")[0], basename)

    def open(self) -> File:
        if not self.basename:
            raise not_found(self.name)
        return super().open()

    def listing(self) -> list[str] | None:
        if self.basename and self.exists():
            return None
        try:
            found = self._client.request(
                self.name, lambda store: store.list_with_delimiter(self._key or None)
            )
        except RequestError as error:
            if self.basename and error.denied:
                return None  # It may be a file after all, and opening it will say what is wrong.
            raise
        # A console marks a folder with an empty object of the folder's own name.
        paths = [each["path"] for each in found["objects"] if each["path"] != self._key]
        return (
            sorted(path.rpartition("/")[2] for path in paths) if paths or found["common_prefixes"] else None
        )

    def create(self) -> AbstractContextManager[BinaryIO]:
        return uploading(self._client, self._key, self.name, self._part_size)

    def remove(self) -> None:
        try:
            self._client.request(self.name, lambda store: store.delete(self._key))
        except FileNotFoundError:
            pass
        except RequestError as error:
            # A credential that may only write must be able to save where there is nothing to remove.
            if not error.denied or self.exists():
                raise

    @contextmanager
    def claim(self, save_id: str) -> Iterator[None]:
        for match in filter(None, map(_CLAIM.fullmatch, self.listing() or [])):
            self.is_claimed(match[1])
        marker = self._marker(save_id)
        self._client.request(self.name, lambda store: store.put(marker._key, b""))
        try:
            yield
        finally:
            with suppress(SourceError):
                marker.remove()

    def is_claimed(self, save_id: str) -> bool:
        """Also removes a claim that has expired."""
        marker = self._marker(save_id)
        try:
            made = self._client.request(marker.name, lambda store: store.head(marker._key))["last_modified"]
        except FileNotFoundError:
            return False
        if datetime.now(UTC) - made < _CLAIM_LIFETIME:
            return True
        marker.remove()
        return False

    def _marker(self, save_id: str) -> StoredObject:
        return self.child(f".streamblob-{save_id}.claim")
