"""The checksum table: block CRC32s for a file whose format has none. docs/checksum-table.md specifies it."""

from __future__ import annotations

import base64
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from .._manifest import Check, Manifest
from ..errors import FormatError, checksum_failure, cut_short

BLOCK_BYTES = 1 << 20
PREFIX = "streamblob-crc32 "
STALE_HINT = (
    "Either the file is damaged, or another tool rewrote it and left a stale checksum table;"
    " if you trust the file as it is now, run `streamblob seal --replace` on it."
)

_VERSION = 1
_BLOCK = struct.Struct("<II")
_OUTSIDE_TENSORS = 1 << 31
_TEXT = re.compile(rb"(streamblob-crc32 (\d{1,9}) ([A-Za-z0-9+/=]*)) ([0-9a-f]{8})")


class Table(NamedTuple):
    """Ascending checks that tile a file: those over tensors' bytes, and those over all the rest."""

    data: list[Check]
    structure: list[Check]

    @property
    def size(self) -> int:
        return max((checks[-1].offset + checks[-1].length for checks in self if checks), default=0)

    def hold_against(self, name: str, size: int) -> None:
        """Raise unless a file of this size can be the one that the table describes."""
        if size < self.size:
            raise cut_short(name, size, self.size, hint=STALE_HINT)
        if size > self.size:
            hint = f"It had {self.size} bytes and has {size} now. {STALE_HINT}"
            raise checksum_failure(name, self.size, size, hint=hint)


def encode(table: Table) -> str:
    blocks = sorted(
        [(*check, 0) for check in table.data] + [(*check, _OUTSIDE_TENSORS) for check in table.structure]
    )
    packed = b"".join(_BLOCK.pack(length | flag, crc) for _, length, crc, flag in blocks)
    body = f"{PREFIX}{_VERSION} {base64.b64encode(packed).decode()}"
    return f"{body} {crc32(body.encode()):08x}"


def encoded_length(blocks: int) -> int:
    return len(encode(Table([], []))) + 4 * -(-blocks * _BLOCK.size // 3)


def decode(text: bytes, name: str, offset: int = 0) -> Table:
    """Read the table that lies at `offset` in the file `name`."""
    match = _TEXT.fullmatch(text)
    if not match or crc32(match[1]) != int(match[4], 16):
        hint = "The checksum table is damaged; if you trust the data, run `streamblob seal --replace`."
        raise checksum_failure(name, offset, offset + len(text), hint=hint)
    if int(match[2]) != _VERSION:
        raise FormatError(f"{name}: checksum table version {int(match[2])} needs a newer streamblob")
    table = Table([], [])
    start = 0
    try:
        for word, crc in _BLOCK.iter_unpack(base64.b64decode(match[3])):
            length = word & ~_OUTSIDE_TENSORS
            (table.structure if word & _OUTSIDE_TENSORS else table.data).append(Check(start, length, crc))
            start += length
    except (ValueError, struct.error) as error:
        raise FormatError(f"{name}: the checksum table is malformed: {error}") from error
    return table


def cut_blocks(manifest: Manifest, size: int) -> Table:
    """The blocks of a table for this file, their CRCs still zero. None spans two tensors."""
    storages = {tile.storage for entry in manifest.entries for tile in entry.tiles}
    extents = sorted((e.offset, e.offset + e.length) for storage in storages for e in storage.extents)
    table = Table([], [])
    at = 0
    for start, end in extents:
        table.structure.extend(_blocks(at, start))
        table.data.extend(_blocks(max(at, start), end))
        at = max(at, end)
    table.structure.extend(_blocks(at, size))
    return table


def _blocks(start: int, end: int) -> Iterator[Check]:
    return (Check(at, min(BLOCK_BYTES, end - at), 0) for at in range(start, end, BLOCK_BYTES))
