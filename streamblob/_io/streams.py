"""Open streams, and the paths that name a pipe or a device, as locations."""

from __future__ import annotations

import errno
import io
import os
import re
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from typing import Any, BinaryIO, cast

from .._cancellation import POLL_SECONDS
from . import channels, stream_reading, stream_writing
from .base import File, Location
from .channels import Channel, stream_errors
from .local import LocalPath
from .local_file import os_errors
from .stalls import pause
from .stream_reading import Forward, Pieces

_STANDARD = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}
_NUMBERED = re.compile(r"/(?:dev|proc/self)/fd/(\d{1,9})")


def is_handle(place: Any) -> bool:
    return any(callable(getattr(place, name, None)) for name in ("read", "write", "receive_some", "send_all"))


class Stream(Location):
    """A handle, from its position on. It is closed only if it is `owned`."""

    is_stream = True

    def __init__(self, handle: Any, *, name: str | None = None, owned: bool = False) -> None:
        self._handle = handle = channels.unwrapped(handle)
        if isinstance(handle, io.TextIOBase):
            raise TypeError('this stream is text; open it with "rb" or "wb", or pass its .buffer')
        self._owned = owned
        self._awaited = channels.Awaited(handle) if channels.is_async(handle) else None
        self._forward: Forward | None = None
        self._pieces: Pieces = stream_reading.to_the_end
        # Only a real file's name: another handle's may be a URL with a secret.
        path = handle.name if channels.is_system_file(handle) else None
        self.name = name or (path if isinstance(path, str) else "<stream>")
        self.basename = "" if self.name.startswith("<") else os.path.basename(self.name)

    def identity(self) -> tuple[object, ...]:
        return (id(self._handle),)

    def table(self) -> None:
        return None

    def forward(self) -> BinaryIO | None:
        with stream_errors(self.name):
            if self._forward is None and (self._awaited or not stream_reading.can_seek(self._handle)):
                self._forward = Forward(self._channel(), self.name, self._release)
        return cast("BinaryIO | None", self._forward)

    def delimit(self, pieces: Pieces) -> None:
        self._pieces = pieces

    def open(self) -> File:
        try:
            self.forward()
            if self._forward is not None:
                return self._forward.spooled(self._pieces)
            with stream_errors(self.name):
                return stream_reading.in_place(self._handle, self.name)
        finally:
            self._release()

    def create(self) -> AbstractContextManager[BinaryIO]:
        with stream_errors(self.name):
            if stream_writing.never_stalls(self._handle):
                return stream_writing.appending(self._handle, self.name)
            return stream_writing.sending(self._channel(), self.name)

    def _channel(self) -> Channel:
        if channels.is_system_file(self._handle):
            return channels.Descriptor(self._handle, self.name)
        return self._awaited or channels.Blocking(self._handle)

    def _release(self) -> None:
        if self._owned:
            self._handle.close()


# As in Qwen/Qwen2.5-0.5B: a dot may come before a number, but not before a file's suffix.
_HUB_NAME = re.compile(r"\w[\w-]*/\w(?:[\w-]|\.(?![a-z]+$))*(?:@[\w.-]+)?")


class NamedPath(LocalPath):
    """A path that the user gave, which may turn out to be a FIFO, a device or one of our descriptors."""

    _delimiter: Pieces = staticmethod(stream_reading.to_the_end)

    @cached_property
    def is_stream(self) -> bool:  # type: ignore[override]
        if self._descriptor() is not None:
            return True
        with suppress(OSError):
            mode = os.stat(self.path).st_mode
            return stat.S_ISFIFO(mode) or stat.S_ISCHR(mode)
        return False

    def forward(self) -> BinaryIO | None:
        return self._source.forward() if self.is_stream else None

    def delimit(self, pieces: Pieces) -> None:
        self._delimiter = pieces

    def open(self) -> File:
        if self.is_stream:
            self._source.delimit(self._delimiter)
            return self._source.open()
        try:
            return super().open()
        except FileNotFoundError as error:
            if _HUB_NAME.fullmatch(self.name) and not os.path.exists(os.path.dirname(self.path)):
                error.strerror = f"{error.strerror}; for the model on the hub, write hf://{self.name}"
            raise

    def table(self) -> Location | None:
        return None if self.is_stream else super().table()

    def spool(self) -> BinaryIO:
        return Location.spool(self) if self.is_stream else super().spool()

    def create(self) -> AbstractContextManager[BinaryIO]:
        return self._written_through() if self.is_stream else super().create()

    @cached_property
    def _source(self) -> Stream:
        return Stream(io.FileIO(self._opened(os.O_RDONLY), "r"), name=self.name, owned=True)

    @contextmanager
    def _written_through(self) -> Iterator[BinaryIO]:
        with (
            io.FileIO(self._opened(os.O_WRONLY), "w") as handle,
            Stream(handle, name=self.name).create() as file,
        ):
            yield file

    def _descriptor(self) -> int | None:
        numbered = _NUMBERED.fullmatch(self.path)
        return int(numbered[1]) if numbered else _STANDARD.get(self.path)

    def _opened(self, flags: int) -> int:
        with os_errors(self.name):
            # Opened by name, a socket is refused, and a FIFO whose writer has left never ends.
            if (number := self._descriptor()) is not None:
                return os.dup(number)
            while True:
                try:
                    return os.open(self.path, flags | os.O_NONBLOCK | os.O_NOCTTY)
                except OSError as error:
                    if error.errno != errno.ENXIO or not stat.S_ISFIFO(os.stat(self.path).st_mode):
                        raise
                pause(POLL_SECONDS)  # The FIFO has no reader yet.
