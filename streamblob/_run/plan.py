"""Cuts the wanted pieces of a file, widened to the checks that cover them, into reads of one buffer."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from operator import itemgetter

from zlib_ng.zlib_ng import crc32_combine

from .._catalog import Shard
from .._manifest import Check
from .sinks import Piece

# Unwanted bytes between wanted ones are read too, up to this many, to save a call or a request.
_LOCAL_GAP, _REMOTE_GAP = 4096, 256 << 10


class Read:
    """One read. It holds whole checks, or is one of the reads of a `LongCheck`."""

    __slots__ = ("checks", "crc", "end", "long", "offset", "pieces", "shard")

    def __init__(self, shard: Shard, offset: int, end: int, long: LongCheck | None = None) -> None:
        self.shard = shard
        self.offset = offset
        self.end = end
        self.pieces: list[Piece] = []
        self.checks: list[Check] = []
        self.long = long
        self.crc: int | None = None


class LongCheck:
    """A check longer than a buffer. Its reads run on any workers, and their CRCs are joined."""

    def __init__(self, check: Check) -> None:
        self.check = check
        self.reads: list[Read] = []

    def passed(self) -> bool:
        crc = 0
        for read in self.reads:
            assert read.crc is not None
            crc = crc32_combine(crc, read.crc, read.end - read.offset)
        return crc == self.check.crc


def plan_reads(shard: Shard, pieces: list[Piece], buffer_size: int) -> list[Read]:
    pieces.sort(key=itemgetter(0))
    reads = _pack(shard, _stretches(shard, pieces), buffer_size)
    first = 0
    for piece in pieces:
        offset, length, sink, place = piece
        if not length:
            continue
        while reads[first].end <= offset:
            first += 1
        number, end = first, offset + length
        while (read := reads[number]).end < end:
            read.pieces.append((offset, read.end - offset, sink, place))
            offset, place, number = read.end, place + read.end - offset, number + 1
        read.pieces.append(piece if number == first else (offset, end - offset, sink, place))
    return reads


def _spans(pieces: Iterable[Piece]) -> Iterator[tuple[int, int]]:
    """The bytes of ascending pieces, joined where they touch."""
    start = end = 0
    for offset, length, _, _ in pieces:
        if offset > end:
            if end > start:
                yield start, end
            start = offset
        end = max(end, offset + length)
    if end > start:
        yield start, end


def _stretches(shard: Shard, pieces: Iterable[Piece]) -> Iterator[tuple[int, int, Check | None]]:
    """Each check that covers a piece, once, and the bytes of pieces that none covers."""
    checks, starts = shard.manifest.checks, shard.check_starts
    at = 0
    for start, end in _spans(pieces):
        at = max(at, start)
        for check in checks[max(0, bisect_right(starts, at) - 1) : bisect_left(starts, end)]:
            offset, length, _ = check
            if offset + length > at:
                if offset > at:
                    yield at, offset, None
                at = offset + length
                yield offset, at, check
        if at < end:
            yield at, end, None


def plan_checks(shard: Shard, checks: Iterable[Check], buffer_size: int) -> list[Read]:
    """Reads that cover ascending checks, and deliver nothing."""
    return _pack(shard, ((check.offset, check.offset + check.length, check) for check in checks), buffer_size)


def _pack(shard: Shard, stretches: Iterable[tuple[int, int, Check | None]], buffer_size: int) -> list[Read]:
    """Reads for ascending stretches: short ones share a read, long ones span several."""
    gap = _REMOTE_GAP if shard.file.remote else _LOCAL_GAP
    reads: list[Read] = []
    last = None
    for start, end, check in stretches:
        if last and start - last.end <= gap and end - last.offset <= buffer_size:
            last.end = end
        elif end - start <= buffer_size:
            reads.append(last := Read(shard, start, end))
        else:
            long = LongCheck(check) if check else None
            parts = [
                Read(shard, at, min(end, at + buffer_size), long) for at in range(start, end, buffer_size)
            ]
            reads += parts
            last = None if long else parts[-1]
            if long:
                long.reads = parts
            continue
        if check:
            last.checks.append(check)
    return reads


def cut_runs(reads: list[Read], run_size: int) -> list[list[Read]]:
    """Share reads out evenly into runs of about `run_size` bytes. There is always at least one run."""
    total = sum(read.end - read.offset for read in reads)
    count = max(1, min(len(reads), round(total / run_size + 0.25)))
    return [reads[len(reads) * run // count : len(reads) * (run + 1) // count] for run in range(count)]


def long_checks(reads: Iterable[Read]) -> list[LongCheck]:
    return [read.long for read in reads if read.long and read is read.long.reads[0]]
