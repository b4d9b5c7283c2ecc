"""What objects in a store and files on a web server have in common."""

from __future__ import annotations

from .base import File, Location
from .client import Client
from .faults import RequestError, not_found
from .remote_file import RemoteFile


class Remote(Location):
    remote = True
    # Without the right to list, or under a signature for another file, what is absent is "forbidden".
    _refusal_means_absent = False

    def __init__(self, client: Client, key: str, name: str, basename: str) -> None:
        self._client = client
        self._key = key
        self.name = name
        self.basename = basename
        self._probed: RemoteFile | None = None

    def open(self) -> File:
        probed, self._probed = self._probed, None
        try:
            return probed or RemoteFile(self._client, self._key, self.name)
        except RequestError as error:
            if self._refusal_means_absent and 400 <= error.status < 500:
                raise not_found(self.name) from None
            raise

    def exists(self) -> bool:
        return self._probe() is not None

    def modified(self) -> float | None:
        file = self._probed or self._probe()
        return file.modified if file else None

    def optional(self) -> Location:
        self._refusal_means_absent = True
        return self

    def _probe(self) -> RemoteFile | None:
        """The file here, if there is one to be had. It is kept for `open`, which saves a request."""
        try:
            self._probed = RemoteFile(self._client, self._key, self.name)
        except FileNotFoundError:
            return None
        except RequestError as error:
            if not error.denied:
                raise
        return self._probed
