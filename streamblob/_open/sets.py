"""Opens a list of sources that may be one checkpoint or several, and the files that they pass over."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack

from .._formats import folders, registry, sblob
from .._io.base import Location
from ..errors import FormatError, TruncatedError
from .opener import Opened
from .parsing import Parsed, parse_file

# How the files begin that always have checksums, so that one that does not parse is damaged.
_CHECKSUMMED = (b"PK\x03\x04", sblob.FORMAT.magic)


async def open_each(
    sources: Sequence[Location], open_one: Callable[[Sequence[Location]], Awaitable[Opened]]
) -> list[Opened]:
    """The shards of one save stay together, as do a folder's files that are not whole by themselves."""
    try:
        return [await open_one(sources)]
    except FormatError:
        if len(sources) == 1:
            raise
    opened = []
    sets: dict[tuple[str, str | None], list[Location]] = defaultdict(list)
    for source in sources:
        folder, name = source.name.rpartition("/")[0], source.basename
        if save := folders.save_id_of(name) or folders.set_of(name):
            sets[folder, save].append(source)
            continue
        try:
            opened.append(await open_one([source]))
        except (FormatError, TruncatedError):
            if not registry.by_suffix(name):
                raise
            sets[folder, None].append(source)
    return opened + [await open_one(files) for files in sets.values()]


def parse_passed_over(location: Location, resources: ExitStack, *, tables: bool) -> Parsed | None:
    """None if it is gone, or is no checkpoint whatever its suffix says."""
    try:
        file = location.open()
    except FileNotFoundError:
        return None
    resources.callback(file.close)
    try:
        return parse_file(location, file, None, verify=True, tables=tables)
    except (FormatError, TruncatedError):
        is_sealed = tables and any(map(_exists, location.tables()))
        if is_sealed or _has_own_checksums(file.read(0, min(file.size, 64))):
            raise
        return None


def _has_own_checksums(head: bytes) -> bool:
    return head.startswith(_CHECKSUMMED) or b'"streamblob.crc32"' in head


def _exists(location: Location) -> bool:
    try:
        location.open().close()
    except FileNotFoundError:
        return False
    return True
