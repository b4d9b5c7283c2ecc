"""What a worker does with each buffer: read, checksum, start the copy. The hot loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from operator import attrgetter

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from ..cancellation import check_cancelled
from ..devices.staging import Buffer
from ..devices.transfers import Lane
from ..errors import ChecksumError
from ..manifest import Check
from .outputs import Output
from .plan import LongCheck, Read
from .report import Clock
from .routes import Gather

# Pieces smaller than this, on average, share one staged read and one CRC call.
_MIN_DIRECT_PIECE = 64 << 10
_MAX_DIRECT_PIECES = 256


def _raise(error: ChecksumError) -> None:
    raise error


class Reader:
    """Performs reads on one worker thread."""

    def __init__(
        self,
        lane: Lane,
        clock: Clock,
        direct_io: bool | None,
        on_damage: Callable[[ChecksumError], None] = _raise,
    ) -> None:
        self._lane = lane
        self._clock = clock
        self._direct_io = direct_io
        self._on_damage = on_damage
        self._scratch: Buffer | None = None

    def perform(self, reads: Iterable[Read]) -> None:
        try:
            for shard, group in groupby(reads, attrgetter("shard")):
                run = list(group)
                cold = self._direct_io
                if cold is None:
                    cold = shard.file.is_cold(run[0].offset, run[-1].end - run[0].offset)
                for read in run:
                    check_cancelled()
                    self._perform(read, cold)
                if not shard.manifest.checked:
                    shard.file.require_unchanged()
        finally:
            if self._scratch:
                self._lane.scratch.give_back(self._scratch)
                self._scratch = None

    def settle(self, long: LongCheck) -> None:
        """Judge a long check once all its reads are done."""
        shard = long.reads[0].shard
        if shard.file.remote and not long.passed():
            self.perform(long.reads)
        if not long.passed():
            self._on_damage(shard.damage(long.check.offset, long.check.offset + long.check.length))

    def _perform(self, read: Read, cold: bool) -> None:
        gpu = None
        gathers = False
        for piece in read.pieces:
            gathers = gathers or type(piece.sink) is Gather
            gpu = gpu if piece.sink.gpu is None else piece.sink.gpu
        if gpu is not None and not gathers:
            buffer = self._lane.take_pinned(gpu)
            self._clock.lap("wait")
            try:
                self._stage(read, buffer, cold, pinned=True)
            finally:
                self._lane.release_pinned(buffer)
        elif not (gathers or cold) and (views := self._destinations(read)):
            self._checked(read, lambda: self._read_into(read, views))
            return
        else:
            # A gather takes pinned buffers for its results, so it must not hold one for its input.
            self._stage(read, self._own_scratch(), cold, pinned=False)
        self._clock.lap("copy")

    def _own_scratch(self) -> Buffer:
        self._scratch = self._scratch or self._lane.scratch.take()
        return self._scratch

    def _destinations(self, read: Read) -> list[memoryview] | None:
        """Views that put the read straight into host memory, with scratch for the bytes in between."""
        count = len(read.pieces)
        if not 0 < count <= min(_MAX_DIRECT_PIECES, (read.end - read.offset) // _MIN_DIRECT_PIECE + 1):
            return None
        views = []
        at = read.offset
        for offset, length, sink, place in read.pieces:
            if offset < at:
                return None
            if offset > at:
                views.append(self._own_scratch().view[at - read.offset : offset - read.offset])
            assert not isinstance(sink, Gather) and sink.view is not None
            views.append(sink.view[place : place + length])
            at = offset + length
        if at < read.end:
            views.append(self._own_scratch().view[at - read.offset : read.end - read.offset])
        return views

    def _read_into(self, read: Read, views: list[memoryview]) -> list[memoryview]:
        read.shard.file.read_into(read.offset, views)
        return views

    def _stage(self, read: Read, buffer: Buffer, cold: bool, *, pinned: bool) -> None:
        length = read.end - read.offset
        skip = 0

        def fetch() -> list[memoryview]:
            nonlocal skip
            if not cold:
                return self._read_into(read, [buffer.view[:length]])
            skip = read.shard.file.read_through(read.offset, length, buffer.view)
            return [buffer.view[skip : skip + length]]

        self._checked(read, fetch)
        base = skip - read.offset
        for offset, count, sink, place in read.pieces:
            at = base + offset
            if isinstance(sink, Gather):
                sink.take(buffer.view[at : at + count], place, self._lane)
            elif sink.view is None:
                assert isinstance(sink, Output) and sink.gpu is not None
                self._send(sink, sink.gpu, place, buffer, at, count, pinned)
            elif count < _MIN_DIRECT_PIECE:
                sink.view[place : place + count] = buffer.view[at : at + count]
            else:
                # Unlike a memoryview, NumPy drops the GIL for the copy.
                np.asarray(sink.view)[place : place + count] = buffer.array[at : at + count]

    def _send(
        self, sink: Output, gpu: int, place: int, buffer: Buffer, at: int, count: int, pinned: bool
    ) -> None:
        memory = sink.allocated
        if pinned:
            self._lane.start_copy(gpu, memory.address + place, buffer.address + at, count)
        else:
            self._lane.put(
                memory._replace(dtype="uint8"), place, (1,), buffer.array[at : at + count], "uint8"
            )

    def _checked(self, read: Read, fetch: Callable[[], list[memoryview]]) -> None:
        for _ in range(2 if read.shard.file.remote else 1):
            views = fetch()
            self._clock.bytes_read += read.end - read.offset
            self._clock.lap("read")
            if read.long:
                read.crc = _crc(views, 0, read.end - read.offset)
            failed = _failed(read, views)
            self._clock.lap("checksum")
            if not failed:
                return
        for check in failed:
            self._on_damage(read.shard.damage(check.offset, check.offset + check.length))


def _failed(read: Read, views: Sequence[memoryview]) -> list[Check]:
    """One CRC call for each unbroken row of checks; they are looked at singly only after a mismatch."""
    rows: list[list[int]] = []
    for offset, length, crc in read.checks:
        if rows and rows[-1][1] == offset:
            rows[-1][1:] = offset + length, crc32_combine(rows[-1][2], crc, length)
        else:
            rows.append([offset, offset + length, crc])
    if all(_crc(views, start - read.offset, end - read.offset) == crc for start, end, crc in rows):
        return []
    return [
        check
        for check in read.checks
        if _crc(views, check.offset - read.offset, check.offset + check.length - read.offset) != check.crc
    ]


def _crc(views: Sequence[memoryview], start: int, end: int) -> int:
    crc = 0
    for view in views:
        if start < len(view) and end > 0:
            crc = crc32(view[max(start, 0) : end], crc)
        start -= len(view)
        end -= len(view)
    return crc
