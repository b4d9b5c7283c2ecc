"""How stored bytes get into an output: directly, gathered piece by piece, or assembled first."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from ..devices.elements import fixed
from ..devices.transfers import Lane
from ..errors import FormatError
from ..manifest import Extent, Storage, Tile
from ..tensors.dtypes import raw_dtype
from ..tensors.info import dense_strides
from ..tensors.part import Selection, positions_in
from ..tensors.strided import Copy, Dim, boxes, count_before, is_ascending, offset_of, reach
from .catalog import Shard
from .outputs import Output

# Rows further apart than this are read apart; nearer ones are read through and gathered.
_SKIP_BYTES = 1 << 20


class Move(NamedTuple):
    """The elements of one tile that one output wants. Offsets count from the storage and the output."""

    output: Output
    tile: Tile
    copy: Copy

    @property
    def element_size(self) -> int:
        return self.output.entry.info.element_size

    @property
    def end(self) -> int:
        return self.copy.source + reach(self.copy.shape, self.copy.source_strides, self.element_size)

    @property
    def is_plain(self) -> bool:
        """Whether it is one run of bytes that need no change."""
        size = self.element_size
        return (
            len(self.copy.dims) == 1
            and self.copy.dims[0][1:] == (size, size)
            and self.copy.target >= 0
            and min(self.output.strides, default=0) >= 0
            and self.output.info.dtype == self.output.entry.info.dtype
            and not self.tile.fixes
        )

    def perform(
        self, data: memoryview, place: int, lane: Lane, first: int = 0, stop: int | None = None
    ) -> None:
        """Move its elements `first` to `stop` out of `data`, which begins at `place` in the storage."""
        copy, dtype = self.copy, self.output.entry.info.dtype
        source_strides, target_strides = copy.source_strides, copy.target_strides
        for index, box in boxes(copy.shape, first, math.prod(copy.shape) if stop is None else stop):
            at = copy.source + offset_of(index, source_strides) - place
            values = fixed(
                np.ndarray(box, raw_dtype(dtype), data, at, source_strides), dtype, self.tile.fixes
            )
            offset = copy.target + offset_of(index, target_strides)
            lane.put(self.output.allocated, offset, target_strides, values, dtype)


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


class Piece(NamedTuple):
    """`length` bytes at `offset` in a file, for `place` in a sink: for a `Gather`, in its storage."""

    offset: int
    length: int
    sink: Output | Private | Gather
    place: int


class Assembly:
    """Moves that need their storage's bytes all at once: encoded, inline, broadcast or overlapping."""

    def __init__(self, shard: Shard, storage: Storage, moves: list[Move]) -> None:
        self._shard = shard
        self._storage = storage
        self._moves = moves
        self._start = min(move.copy.source for move in moves)
        end = max(move.end for move in moves)
        extents = _overlapping(storage, self._start, end)
        self._encoded = [(extent, Private(extent.length)) for extent in extents if extent.encoding]
        if self._encoded:
            self._start, end = extents[0].place, extents[-1].place + extents[-1].size
        self._decoded = Private(0 if storage.inline is not None else end - self._start)
        self.buffers = [self._decoded, *(buffer for _, buffer in self._encoded)]
        self.pieces = [Piece(extent.offset, extent.length, buffer, 0) for extent, buffer in self._encoded]
        self.pieces += _pieces([e for e in extents if not e.encoding], self._start, end, self._decoded, 0)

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


class Routes:
    """The pieces that some outputs need from each file, and the work that follows the reads."""

    def __init__(self, outputs: Iterable[Output], shards: Sequence[Shard]) -> None:
        self.pieces: dict[int, list[Piece]] = defaultdict(list)
        self.finishers: list[Gather | Assembly] = []
        self.private: list[Private] = []
        assembled: dict[Storage, list[Move]] = defaultdict(list)
        for output in outputs:
            if extent := _verbatim(output):
                piece = Piece(extent.offset, extent.length, output, 0)
                self.pieces[output.entry.tiles[0].storage.file].append(piece)
                continue
            for move in _moves(output):
                if not self._route_piecewise(move):
                    assembled[move.tile.storage].append(move)
        for storage, moves in assembled.items():
            assembly = Assembly(shards[storage.file], storage, moves)
            self.pieces[storage.file] += assembly.pieces
            self.private += assembly.buffers
            self.finishers.append(assembly)

    def _route_piecewise(self, move: Move) -> bool:
        storage, copy = move.tile.storage, move.copy
        plain = move.is_plain
        end = copy.source + copy.dims[0].size * copy.dims[0].source if plain else move.end
        extents = _overlapping(storage, copy.source, end)
        if storage.inline is not None or any(extent.encoding for extent in extents):
            return False
        if plain:
            self.pieces[storage.file] += _pieces(extents, copy.source, end, move.output, copy.target)
            return True
        if not is_ascending(copy.shape, copy.source_strides, move.element_size):
            return False
        # Transposed piece by piece, a GPU would be sent a few bytes at a time.
        target_order = [abs(stride) for stride in copy.target_strides]
        if move.output.gpu is not None and target_order != sorted(target_order, reverse=True):
            return False
        gather = Gather(move)
        self.finishers.append(gather)
        for start, stop in gather.ranges():
            self.pieces[storage.file] += _pieces(
                _overlapping(storage, start, stop), start, stop, gather, start
            )
        return True


def _verbatim(output: Output) -> Extent | None:
    """The one extent that is the output, byte for byte. Spares 100,000 small tensors the arithmetic."""
    tile = output.entry.tiles[0]
    stored, extents = output.entry.info, tile.storage.extents
    unchanged = output.selection is None and tile.region is None and not tile.fixes
    if not unchanged or len(extents) != 1 or extents[0].encoding or output.info.dtype != stored.dtype:
        return None
    if (tile.strides is not None and tile.strides != stored.strides) or extents[0].length != stored.nbytes:
        return None
    return (
        extents[0]
        if output.strides == dense_strides(stored.shape, stored.dim_order, stored.element_size)
        else None
    )


def _moves(output: Output) -> Iterator[Move]:
    info = output.entry.info
    for tile in output.entry.tiles if output.info.nbytes else ():
        strides = info.strides if tile.strides is None else tile.strides
        if copy := _overlap(output, tile, tuple(stride * info.element_size for stride in strides)):
            yield Move(output, tile, copy)


def _overlap(output: Output, tile: Tile, strides: tuple[int, ...]) -> Copy | None:
    info = output.entry.info
    selection = output.selection or Selection.of(info.name, info.shape, ...)
    source, target = tile.offset, 0
    dims = []
    region = tile.region or map(range, info.shape)
    for wanted, dim, held, stride in zip(selection.region, selection.dims, region, strides, strict=True):
        positions = positions_in(wanted, held)
        if not positions:
            return None
        target_stride = 0 if dim is None else output.strides[dim]
        source += held.index(wanted[positions.start]) * stride
        target += positions.start * target_stride
        step = wanted.step * positions.step // held.step
        dims.append(Dim(len(positions), step * stride, positions.step * target_stride))
    return Copy.simplest(source, target, dims, (info.element_size, output.info.element_size))


_PLACE = attrgetter("place")


def _overlapping(storage: Storage, start: int, end: int) -> list[Extent]:
    extents = storage.extents
    if len(extents) < 2:
        return list(extents)
    return list(
        extents[bisect_right(extents, start, key=_PLACE) - 1 : bisect_right(extents, end - 1, key=_PLACE)]
    )


def _pieces(
    extents: Iterable[Extent], start: int, end: int, sink: Output | Private | Gather, place: int
) -> Iterator[Piece]:
    """The file's bytes for `start` to `end` of a storage, which go to `place` in the sink."""
    for offset, length, held, _ in extents:
        first = max(start, held)
        if (count := min(end, held + length) - first) > 0:
            yield Piece(offset + first - held, count, sink, place + first - start)
