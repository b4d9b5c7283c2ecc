"""Which elements of a stored tile an output wants, and where they go."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._devices.elements import fixed
from .._devices.transfers import Lane
from .._manifest import Tile
from .._plan.outputs import Output
from .._tensors.dtypes import raw_dtype
from .._tensors.part import Selection, positions_in
from .._tensors.strided import Copy, Dim, boxes, offset_of, reach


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


def moves_of(output: Output) -> Iterator[Move]:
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
