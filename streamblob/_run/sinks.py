"""Where bytes go that cannot be read straight into their output."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from operator import attrgetter

import numpy as np
from zlib_ng.zlib_ng import crc32

from .._catalog import Shard
from .._devices.transfers import Lane
from .._manifest import Extent, Storage
from .._plan.outputs import Output
from .._tensors.strided import count_before, reach
from ..errors import FormatError
from .moves import Move

# Rows further apart than this are read apart; nearer ones are read through and gathered.
_SKIP_BYTES = 1 << 20


class Gather:
    """Slices, casts or restrides each piece as it is read, so that nothing is held whole."""

    def __init__(self, move: Move) -> None:
        self.move = move
        self.gpu = move.output.gpu
        self._split_elements: dict[int, bytearray] = {}

    def ranges(self) -> Iterator[tuple[int, int]]:
        shape, strides = self.move.copy.shape, self.move.copy.source_strides
        starts = [self.move.copy.source]
        dim = 0
        while dim < len(shape):
            if (
                strides[dim] - reach(shape[dim + 1 :], strides[dim + 1 :], self.move.element_size)
                < _SKIP_BYTES
            ):
                break
            starts = [start + index * strides[dim] for start in starts for index in range(shape[dim])]
            dim += 1
        length = reach(shape[dim:], strides[dim:], self.move.element_size)
        return ((start, start + length) for start in starts)

    def take(self, data: memoryview, place: int, lane: Lane) -> None:
        copy, size = self.move.copy, self.move.element_size
        head = min((copy.source - place) % size, len(data))
        tail = (len(data) - head) % size
        # An element that two reads share waits until both have been checked.
        for at, length in ((0, head), (len(data) - tail, tail)):
            if length:
                within = (place + at - copy.source) % size
                element = self._split_elements.setdefault(place + at - within, bytearray(size))
                element[within : within + length] = data[at : at + length]
        first, stop = (
            count_before(copy.shape, copy.source_strides, position - copy.source)
            for position in (place + head, place + len(data) - tail)
        )
        self.move.perform(data, place, lane, first, stop)

    def finish(self, lane: Lane) -> None:
        for place, element in self._split_elements.items():
            self.take(memoryview(element), place, lane)


class Private:
    """Host memory of the pipeline's own, read into directly."""

    gpu = None

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.view: memoryview | None = None

    def allocate(self) -> None:
        self.view = np.empty(self.nbytes, np.uint8).data

    def take(self) -> memoryview:
        view, self.view = self.view, None
        assert view is not None
        return view


# An offset and a length in a file, a sink, and the place in it: for a `Gather`, in its storage.
Piece = tuple[int, int, "Output | Private | Gather", int]


class Assembly:
    """Moves that need their storage's bytes all at once: encoded, inline, broadcast or overlapping."""

    def __init__(self, shard: Shard, storage: Storage, moves: list[Move]) -> None:
        self._shard = shard
        self._storage = storage
        self._moves = moves
        self._start = min(move.copy.source for move in moves)
        end = max(move.end for move in moves)
        extents = extents_within(storage, self._start, end)
        self._encoded = [(extent, Private(extent.length)) for extent in extents if extent.encoding]
        if self._encoded:
            self._start, end = extents[0].place, extents[-1].place + extents[-1].size
        self._decoded = Private(0 if storage.inline is not None else end - self._start)
        self.buffers = [self._decoded, *(buffer for _, buffer in self._encoded)]
        self.pieces: list[Piece] = [
            (extent.offset, extent.length, buffer, 0) for extent, buffer in self._encoded
        ]
        self.pieces += pieces_of([e for e in extents if not e.encoding], self._start, end, self._decoded, 0)

    def finish(self, lane: Lane) -> None:
        data, start = self._decoded.take(), self._start
        if self._storage.inline is not None:
            data, start = memoryview(self._storage.inline), 0
        for extent, buffer in self._encoded:
            decode(self._shard, extent, buffer.take(), data[extent.place - start :][: extent.size])
        for move in self._moves:
            move.perform(data, start, lane)


def decode(shard: Shard, extent: Extent, stored: memoryview, decoded: memoryview) -> None:
    assert extent.encoding is not None
    end = extent.offset + extent.length
    try:
        extent.encoding.decode(stored, decoded)
    except ValueError as error:
        if extent.encoding.crc is not None:
            raise shard.damage(extent.offset, end) from error
        raise FormatError(
            f"{shard.file.name}: bytes {extent.offset} to {end} cannot be decoded: {error}"
        ) from error
    if extent.encoding.crc is not None and crc32(decoded) != extent.encoding.crc:
        raise shard.damage(extent.offset, end)


_PLACE = attrgetter("place")


def extents_within(storage: Storage, start: int, end: int) -> list[Extent]:
    extents = storage.extents
    if len(extents) < 2:
        return list(extents)
    return list(
        extents[bisect_right(extents, start, key=_PLACE) - 1 : bisect_right(extents, end - 1, key=_PLACE)]
    )


def pieces_of(
    extents: Iterable[Extent], start: int, end: int, sink: Output | Private | Gather, place: int
) -> Iterator[Piece]:
    """The file's bytes for `start` to `end` of a storage, which go to `place` in the sink."""
    for offset, length, held, _ in extents:
        first = max(start, held)
        if (count := min(end, held + length) - first) > 0:
            yield (offset + first - held, count, sink, place + first - start)
