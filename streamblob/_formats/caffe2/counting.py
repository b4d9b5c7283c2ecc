"""Counts records or fields by their lengths alone, to refuse too many before they are read."""

from __future__ import annotations

import struct
from collections.abc import Callable

from ..base import Input
from .messages import DELIMITED

# So many are read before the rest is counted. Few files have more, and they tell how long one is.
SAMPLE = 1024

_BLOCK_BYTES = 1 << 20
_LENGTHS = struct.Struct("<II")
_WIRE_TYPE, _MORE = 0x87, 0x80

# Goes through a block, and gives the number of items that begin in it and where the next one does.
Walk = Callable[[bytes], tuple[int, int]]


def has_more_than(limit: int, source: Input, at: int, walk: Walk) -> bool:
    """`at` is the end of the sample. False too if so many items like those would be far beyond the file."""
    if at // SAMPLE * limit > 4 * source.size:
        return False
    count = SAMPLE
    while count <= limit and at < source.size:
        items, length = walk(source.read(at, min(_BLOCK_BYTES, source.size - at)))
        if not items:
            break
        count, at = count + items, at + length
    return count > limit


def walk_records(block: bytes) -> tuple[int, int]:
    lengths, last = _LENGTHS.unpack_from, len(block) - _LENGTHS.size
    count = at = 0
    while at <= last:
        key, value = lengths(block, at)
        at += key + value + 8
        count += 1
    return count, at


def walk_fields(block: bytes) -> tuple[int, int]:
    """Up to the first that is not delimited, or has 16 KiB or more."""
    count, at, last = 0, 0, len(block) - 3
    while at <= last and block[at] & _WIRE_TYPE == DELIMITED:
        if (length := block[at + 1]) < _MORE:
            at += 2 + length
        elif block[at + 2] < _MORE:
            at += 3 + length - _MORE + (block[at + 2] << 7)
        else:
            break
        count += 1
    return count, at
