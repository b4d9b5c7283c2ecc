"""Positioned reads of a local file, through the page cache or past it."""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO

from ..errors import SourceError, TruncatedError
from .base import ALIGNMENT, File

# Files past this many, in the whole process, are opened anew for each read, so that thousands of
# shards fit any descriptor limit.
_KEPT_OPEN = threading.BoundedSemaphore(64)
# Below this, a read is over before bypassing the cache could pay.
_MIN_COLD_BYTES = 1 << 20
_PROBES = 3


@contextmanager
def os_errors(name: str) -> Iterator[None]:
    """Word the system's errors as ours, all but a missing file."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name) from None
    except OSError as error:
        raise SourceError(f"{name}: {error.strerror or error}") from error


class LocalFile(File):
    _kept: int | None = None

    def __init__(self, path: str, name: str) -> None:
        self.name = name
        self._path = path
        self._may_bypass = hasattr(os, "O_DIRECT") and hasattr(os, "RWF_NOWAIT")
        with os_errors(name):
            descriptor = os.open(path, os.O_RDONLY)
        status = os.fstat(descriptor)
        self.size = status.st_size
        self._identity = _identity(status)
        if _KEPT_OPEN.acquire(blocking=False):
            self._kept = descriptor
        else:
            os.close(descriptor)

    def close(self) -> None:
        descriptor, self._kept = self._kept, None
        if descriptor is not None:
            os.close(descriptor)
            _KEPT_OPEN.release()

    def __del__(self) -> None:
        self.close()

    def read_into(self, offset: int, views: Sequence[memoryview]) -> None:
        with os_errors(self.name):
            if self._kept is not None:
                return self._fill(self._kept, offset, list(views))
            with self._reopened(os.O_RDONLY) as descriptor:
                self._fill(descriptor, offset, list(views))

    def require_unchanged(self) -> None:
        # Without a kept descriptor, each read has looked already.
        if self._kept is not None and _identity(os.fstat(self._kept)) != self._identity:
            raise SourceError(f"{self.name}: changed while it was being read")

    def is_cold(self, offset: int, length: int) -> bool:
        if not self._may_bypass or length < _MIN_COLD_BYTES:
            return False
        # Asks by reading without waiting: mincore misreports under cgroups.
        probe = [bytearray(1)]
        misses = 0
        try:
            with self._reopened(os.O_RDONLY) as descriptor:
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
                for step in range(_PROBES):
                    at = offset + length * (2 * step + 1) // (2 * _PROBES)
                    try:
                        os.preadv(descriptor, probe, at, os.RWF_NOWAIT)
                    except BlockingIOError:
                        misses += 1
                        # The probe started to read that page, which would fool the next one.
                        os.preadv(descriptor, probe, at)
                        os.posix_fadvise(descriptor, at - at % ALIGNMENT, ALIGNMENT, os.POSIX_FADV_DONTNEED)
        except (OSError, SourceError):
            self._may_bypass = False
            return False
        return 2 * misses > _PROBES

    def read_through(self, offset: int, length: int, buffer: memoryview) -> int:
        skip = offset % ALIGNMENT
        window = -(-(skip + length) // ALIGNMENT) * ALIGNMENT
        if self._may_bypass:
            try:
                with self._reopened(os.O_RDONLY | os.O_DIRECT) as descriptor:
                    if os.preadv(descriptor, [buffer[:window]], offset - skip) >= skip + length:
                        return skip
            except (OSError, SourceError):
                # Refused or failed: an ordinary read either works or says why not.
                self._may_bypass = False
        return super().read_through(offset, length, buffer)

    @contextmanager
    def _reopened(self, flags: int) -> Iterator[int]:
        try:
            descriptor = os.open(self._path, flags)
        except FileNotFoundError:
            raise SourceError(f"{self.name}: removed while it was being read") from None
        try:
            status = os.fstat(descriptor)
            if _identity(status) != self._identity:
                if status.st_ino == self._identity[1] and status.st_size < self.size:
                    raise self._shrank(descriptor)
                raise SourceError(f"{self.name}: replaced while it was being read")
            yield descriptor
        finally:
            os.close(descriptor)

    def _fill(self, descriptor: int, offset: int, views: list[memoryview]) -> None:
        missing = sum(map(len, views))
        while missing:
            count = os.preadv(descriptor, views, offset)
            if not count:
                raise self._shrank(descriptor)
            offset += count
            missing -= count
            if missing:
                while count >= len(views[0]):
                    count -= len(views.pop(0))
                views[0] = views[0][count:]

    def _shrank(self, descriptor: int) -> TruncatedError:
        now = os.fstat(descriptor).st_size
        return TruncatedError(f"{self.name}: shrank from {self.size} to {now} bytes while it was being read")


class SpooledFile(LocalFile):
    """Reads back a temporary file, which it then owns."""

    def __init__(self, spool: BinaryIO, name: str) -> None:
        self.name = name
        self._spool = spool
        self._may_bypass = False
        with os_errors(name):
            spool.flush()
        self._kept = spool.fileno()
        status = os.fstat(self._kept)
        self.size, self._identity = status.st_size, _identity(status)

    def close(self) -> None:
        self._kept = None
        self._spool.close()


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
