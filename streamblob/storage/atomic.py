"""Local writes that a crash cannot leave half done.

A writer holds an `flock` on its temporary file. The kernel drops the lock when the process dies,
which is how the next save tells a dead writer's leavings from a live writer's work.
"""

from __future__ import annotations

import fcntl
import io
import os
import re
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, BinaryIO

from .local_file import os_errors

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_LEAVING = re.compile(r"\.streamblob-[0-9a-f]{16,32}\.(tmp|claim)")
_WRITEBACK_BYTES = 16 << 20
# Listing a folder of thousands of shards for each of them would take quadratic time.
_claimed_here: list[str] = []


class _EagerFile(io.FileIO):
    """Starts the disk on what has been written, so that the final fsync has little left to do."""

    _started = 0

    def write(self, data: ReadableBuffer) -> int:
        count = super().write(data)
        pending = self.tell() - self._started
        if pending >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            # On dirty pages this advice starts writeback and evicts nothing.
            os.posix_fadvise(self.fileno(), self._started, pending, os.POSIX_FADV_DONTNEED)
            self._started += pending
        return count


@contextmanager
def replacing(path: str, name: str) -> Iterator[BinaryIO]:
    """Write a file that takes the place of `path`, durably, only if the block ends well."""
    folder = os.path.dirname(path)
    with os_errors(name):
        _prepare(folder)
        with _locked(folder, f"{secrets.token_hex(8)}.tmp") as (temporary, descriptor):
            with suppress(FileNotFoundError):
                os.fchmod(descriptor, stat.S_IMODE(os.stat(path).st_mode))
            raw = _EagerFile(descriptor, "w", closefd=False)
            try:
                file = io.BufferedWriter(raw, 1 << 18)
                yield file
                file.flush()
            finally:
                raw.close()
            os.fsync(descriptor)
            os.replace(temporary, path)
        _sync_folder(folder)


def remove(path: str, name: str) -> None:
    with suppress(FileNotFoundError), os_errors(name):
        os.unlink(path)
        _sync_folder(os.path.dirname(path))


@contextmanager
def claiming(folder: str, save_id: str, name: str) -> Iterator[None]:
    with os_errors(name):
        _prepare(folder)
        with _locked(folder, f"{save_id}.claim"):
            _claimed_here.append(os.path.normpath(folder))
            try:
                yield
            finally:
                _claimed_here.remove(os.path.normpath(folder))


def is_claimed(folder: str, save_id: str) -> bool:
    return not _remove_if_dead(os.path.join(folder, f".streamblob-{save_id}.claim"))


def _prepare(folder: str) -> None:
    if not os.path.isdir(folder):
        parent = os.path.dirname(os.path.normpath(folder))
        if not os.path.isdir(parent):
            _prepare(parent)
        os.makedirs(folder, exist_ok=True)
        _sync_folder(parent)
    elif os.path.normpath(folder) not in _claimed_here:
        for leaving in filter(_LEAVING.fullmatch, os.listdir(folder)):
            _remove_if_dead(os.path.join(folder, leaving))


@contextmanager
def _locked(folder: str, ending: str) -> Iterator[tuple[str, int]]:
    path = os.path.join(folder, f".streamblob-{ending}")
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        # Another save's sweep can remove the file between its creation and its lock.
        if os.path.exists(path):
            break
        os.close(descriptor)
    try:
        yield path, descriptor
    finally:
        with suppress(FileNotFoundError):
            os.unlink(path)
        os.close(descriptor)


def _remove_if_dead(path: str) -> bool:
    """Remove a temporary file unless its writer may be alive; return whether it is gone."""
    try:
        with open(path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.unlink(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
