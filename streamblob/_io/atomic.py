"""Local writes that a crash cannot leave half done.

A writer holds an `flock` on its temporary file. The kernel drops the lock when the process dies,
which is how the next save tells a dead writer's leavings from a live writer's work.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import secrets
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from .._forks import Owner, withheld_from_children
from ..errors import SourceError
from .durable import durable_writer
from .local_file import os_errors

_LEAVING = re.compile(r"\.streamblob-[0-9a-f]{16,32}\.(tmp|claim)")
_SAVE_ID = re.compile(r"[0-9a-f]{32}")


@contextmanager
def replacing(path: str, name: str, put: Callable[[str, str], None] | None = None) -> Iterator[BinaryIO]:
    """Write a file that takes the place of `path`, durably, only if the block ends well.

    `put` takes the place of the final rename.
    """
    folder, basename = os.path.split(path)
    temporary = os.path.join(folder, f".streamblob-{secrets.token_hex(8)}.tmp")
    with os_errors(name):
        # A shard leaves the sweep to the holder of its claim. One for each would take quadratic time,
        # and where locks are local to a node, a rank would take its peers for dead.
        if not any(os.path.exists(_claim(folder, save_id)) for save_id in _SAVE_ID.findall(basename)):
            _prepare(folder)
        with _locked(temporary) as descriptor:
            _inherit_mode(descriptor, path, name)
            with durable_writer(descriptor) as file:
                yield file
            (put or os.replace)(temporary, path)
        _sync_folder(folder)


def create_new(path: str, name: str, data: bytes) -> bool:
    created = False

    def put(temporary: str, path: str) -> None:
        nonlocal created
        try:
            os.link(temporary, path)
        except OSError as error:
            if os.path.lexists(path):
                return
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise
            # Without hard links, as on a mounted bucket, the look and the rename are two steps.
            os.rename(temporary, path)
        created = True

    with replacing(path, name, put) as file:
        file.write(data)
    return created


def is_leaving(basename: str) -> bool:
    """Whether this is a temporary file or a claim of ours."""
    return bool(_LEAVING.fullmatch(basename))


def _inherit_mode(descriptor: int, path: str, name: str) -> None:
    with suppress(OSError):  # Nothing is there yet, or the file system has no modes.
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode):
            raise SourceError(f"{name} is a folder, pipe or device, which a saved file must not replace")
        os.fchmod(descriptor, stat.S_IMODE(mode))


def remove(path: str, name: str) -> None:
    with suppress(FileNotFoundError), os_errors(name):
        os.unlink(path)
        _sync_folder(os.path.dirname(path))


@contextmanager
def claiming(folder: str, save_id: str, name: str) -> Iterator[None]:
    with os_errors(name):
        _prepare(folder)
        with _locked(_claim(folder, save_id)):
            yield


def is_claimed(folder: str, save_id: str) -> bool:
    return not _remove_if_dead(_claim(folder, save_id))


def _claim(folder: str, save_id: str) -> str:
    return os.path.join(folder, f".streamblob-{save_id}.claim")


def _prepare(folder: str) -> None:
    if not os.path.isdir(folder):
        parent = os.path.dirname(os.path.normpath(folder))
        if not os.path.isdir(parent):
            _prepare(parent)
        try:
            os.makedirs(folder, exist_ok=True)
        except FileExistsError:
            raise SourceError(f"{folder} is a file, so nothing can be saved inside it") from None
        _sync_folder(parent)
    else:
        for leaving in filter(is_leaving, os.listdir(folder)):
            _remove_if_dead(os.path.join(folder, leaving))


@contextmanager
def _locked(path: str) -> Iterator[int]:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        # Another save's sweep can remove the file between its creation and its lock.
        if os.path.exists(path):
            break
        os.close(descriptor)
    owner = Owner()
    try:
        with withheld_from_children(descriptor):
            yield descriptor
    finally:
        if owner.is_here:
            with suppress(OSError):  # The next save clears it.
                os.unlink(path)
        os.close(descriptor)


def _remove_if_dead(path: str) -> bool:
    """Remove a temporary file unless its writer may be alive; return whether it is gone."""
    try:
        # A shared lock needs no right to write, and two sweeps do not take each other for the writer.
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            os.unlink(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
