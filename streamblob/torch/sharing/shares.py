"""Which rank reads what. Every rank works out the same answer, from the checkpoint and from what all want."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from ... import Part, TensorInfo, sync

# The indices taken in each dimension of a tensor.
Box = tuple[range, ...]

# A checksum's block that two ranks need is read twice. That may add this much to the bytes read.
_TOLERATED = 1 / 16
# A reader has this many turns under way, so that it reads while the others send.
_TURNS_AHEAD = 4


class Needed(NamedTuple):
    """What several ranks want of a tensor: a box, which may be cut, or else a `Part`, which is not."""

    info: TensorInfo
    what: Box | Part
    nbytes: int


class Piece(NamedTuple):
    """What one rank reads of the `Needed` with this number. It begins at `offset` of those bytes."""

    number: int
    what: Box | Part
    offset: int
    nbytes: int


class Turn(NamedTuple):
    """Pieces that one rank sends at one time."""

    reader: int
    pieces: list[Piece]


def whole(info: TensorInfo) -> Box:
    return tuple(map(range, info.shape))


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def selector(info: TensorInfo, what: Box | Part) -> str | Part:
    if isinstance(what, Part):
        return what
    if what == whole(info):
        return info.name
    return Part(info.name, tuple(slice(each.start, each.stop) for each in what))


def bytes_to_read(checkpoint: sync.Checkpoint, info: TensorInfo, what: Box | Part) -> int:
    return sum(end - start for _, start, end in checkpoint.byte_ranges(selector(info, what)))


def is_tolerable(nbytes: int, least: int) -> bool:
    return nbytes <= least * (1 + _TOLERATED)


def take_turns(
    checkpoint: sync.Checkpoint, needs: Sequence[Needed], ranks: int, read_ahead: int
) -> list[Turn]:
    """All that is needed, in order, dealt out evenly."""
    limit = max(1, read_ahead // _TURNS_AHEAD)
    fair = max(1, min(limit, sum(need.nbytes for need in needs) // (ranks * _TURNS_AHEAD)))
    turns: list[Turn] = []
    loads = [0] * ranks
    reader = in_a_row = in_turn = 0
    previous: Sequence[tuple[int, int, int]] = ()
    for number, need in enumerate(needs):
        for piece in _cut(checkpoint, number, need, fair):
            ranges = checkpoint.byte_ranges(selector(need.info, piece.what))
            is_due = in_a_row + piece.nbytes > fair
            if is_due and is_tolerable(in_a_row + _overlap(previous, ranges), in_a_row):
                reader, in_a_row = loads.index(min(loads)), 0
            if not in_a_row or in_turn + piece.nbytes > limit:
                turns.append(Turn(reader, []))
                in_turn = 0
            turns[-1].pieces.append(piece)
            loads[reader] += piece.nbytes
            in_a_row += piece.nbytes
            in_turn += piece.nbytes
            previous = ranges
    return turns


def _cut(checkpoint: sync.Checkpoint, number: int, need: Needed, size: int) -> list[Piece]:
    """Across its outermost dimension, as finely as the checksums' blocks allow."""
    info, box, nbytes = need
    if not isinstance(box, Part) and nbytes > size and volume(box) > 1:
        dim = next(dim for dim in info.dim_order if len(box[dim]) > 1)
        rows, uncut = box[dim], bytes_to_read(checkpoint, info, box)
        count, row_bytes = min(len(rows), math.ceil(nbytes / size)), nbytes // len(rows)
        while count > 1:
            edges = pairwise(len(rows) * at // count for at in range(count + 1))
            pieces = [
                Piece(number, (*box[:dim], rows[a:b], *box[dim + 1 :]), a * row_bytes, (b - a) * row_bytes)
                for a, b in edges
            ]
            if is_tolerable(sum(bytes_to_read(checkpoint, info, each.what) for each in pieces), uncut):
                return pieces
            count = count * 2 // 3
    return [Piece(number, box, 0, nbytes)]


def _overlap(these: Sequence[tuple[int, int, int]], those: Sequence[tuple[int, int, int]]) -> int:
    return sum(
        max(0, min(end, other_end) - max(start, other_start))
        for file, start, end in these
        for other_file, other_start, other_end in those
        if file == other_file
    )


def numbered(selectors: Sequence[str | Part]) -> dict[str, str | Part]:
    """A `select` that may have a tensor many times. Its keys still name the tensor, for warnings."""
    return {f"{getattr(each, 'name', each)} #{at}": each for at, each in enumerate(selectors)}


def position(checkpoint: sync.Checkpoint, name: str) -> tuple[int, int]:
    """Sorts tensors by where they lie."""
    ranges = checkpoint.byte_ranges(name)
    return ranges[0][:2] if ranges else (0, 0)
