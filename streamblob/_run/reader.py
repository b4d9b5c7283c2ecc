"""What a worker does with each buffer: read, checksum, start the copy. The hot loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from operator import attrgetter

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from .._cancellation import check_cancelled
from .._devices.staging import Buffer
from .._devices.transfers import Lane
from .._meter import Clock
from .._plan.outputs import Output
from ..errors import ChecksumError
from .plan import LongCheck, Read
from .sinks import Gather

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
        self.lane = lane
        self.clock = clock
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
                self.lane.scratch.give_back(self._scratch)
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
        for _, _, sink, _ in read.pieces:
            if type(sink) is Gather:
                gathers = True
            elif sink.gpu is not None:
                gpu = sink.gpu
        if gpu is not None and not gathers:
            buffer = self.lane.take_pinned(gpu)
            self.clock.lap("wait")
            try:
                self._stage(read, buffer, cold, pinned=True)
            finally:
                self.lane.release_pinned(buffer)
        elif not (gathers or cold) and (views := self._destinations(read)):
            self._fill(read, views)
            return
        else:
            # A gather takes pinned buffers for its results, so it must not hold one for its input.
            self._stage(read, self._own_scratch(), cold, pinned=False)
        self.clock.lap("copy")

    def _own_scratch(self) -> Buffer:
        self._scratch = self._scratch or self.lane.scratch.take()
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

    def _stage(self, read: Read, buffer: Buffer, cold: bool, *, pinned: bool) -> None:
        length = read.end - read.offset
        if cold:
            skip = read.shard.file.read_through(read.offset, length, buffer.view)
            self._check(read, [buffer.view[skip : skip + length]])
        else:
            skip = 0
            self._fill(read, [buffer.view[:length]])
        base = skip - read.offset
        for offset, count, sink, place in read.pieces:
            at = base + offset
            if isinstance(sink, Gather):
                sink.take(buffer.view[at : at + count], place, self.lane)
            elif sink.view is None:
                assert isinstance(sink, Output) and sink.memory and sink.gpu is not None
                if pinned:
                    self.lane.start_copy(sink.gpu, sink.memory.address + place, buffer.address + at, count)
                else:
                    as_bytes = sink.memory._replace(dtype="uint8")
                    self.lane.put(as_bytes, place, (1,), buffer.array[at : at + count], "uint8")
            elif count < _MIN_DIRECT_PIECE:
                sink.view[place : place + count] = buffer.view[at : at + count]
            else:
                # Unlike a memoryview, NumPy drops the GIL for the copy.
                np.asarray(sink.view)[place : place + count] = buffer.array[at : at + count]

    def _fill(self, read: Read, views: list[memoryview], is_retry: bool = False) -> None:
        read.shard.file.read_into(read.offset, views)
        self._check(read, views, is_retry)

    def _check(self, read: Read, views: list[memoryview], is_retry: bool = False) -> None:
        self.clock.bytes_read += read.end - read.offset
        self.clock.lap("read")
        if read.long:
            read.crc = _crc(views, 0, read.end - read.offset)
        elif not read.checks:
            return
        passed = read.long or _passes(read, views)
        self.clock.lap("checksum")
        if passed:
            return
        if read.shard.file.remote and not is_retry:
            return self._fill(read, views, is_retry=True)
        for offset, length, crc in read.checks:
            if _crc(views, offset - read.offset, offset + length - read.offset) != crc:
                self._on_damage(read.shard.damage(offset, offset + length))


def _passes(read: Read, views: Sequence[memoryview]) -> bool:
    """One CRC call for each unbroken row of checks."""
    start = end = read.offset
    joined = 0
    for offset, length, crc in read.checks:
        if offset != end:
            if _crc(views, start - read.offset, end - read.offset) != joined:
                return False
            start, joined = offset, 0
        end, joined = offset + length, crc32_combine(joined, crc, length)
    return _crc(views, start - read.offset, end - read.offset) == joined


def _crc(views: Sequence[memoryview], start: int, end: int) -> int:
    crc = 0
    for view in views:
        if start < len(view) and end > 0:
            crc = crc32(view[max(start, 0) : end], crc)
        start -= len(view)
        end -= len(view)
    return crc
