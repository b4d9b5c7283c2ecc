"""Cuts the wanted pieces of a file, widened to the checks that cover them, into reads of one buffer."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter

from zlib_ng.zlib_ng import crc32_combine

from ..manifest import Check
from .catalog import Shard
from .routes import Piece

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
    reads = pack(shard, _stretches(shard, pieces), buffer_size)
    first = 0
    for piece in pieces:
        offset, length, sink, place = piece
        if not length:
            continue
        while reads[first].end <= offset:
            first += 1
        if offset + length <= reads[first].end:
            reads[first].pieces.append(piece)
            continue
        at, number = offset, first
        while at < offset + length:
            end = min(offset + length, reads[number].end)
            reads[number].pieces.append(Piece(at, end - at, sink, place + at - offset))
            at, number = end, number + 1
    return reads


def _stretches(shard: Shard, pieces: Sequence[Piece]) -> Iterator[Check | range]:
    """Each check that covers a piece, once, and the ranges of pieces that none covers."""
    checks, starts = shard.manifest.checks, shard.check_starts
    at = 0
    for offset, length, _, _ in pieces:
        at, end = max(at, offset), offset + length
        while at < end:
            following = bisect_right(starts, at)
            if following and at < starts[following - 1] + checks[following - 1].length:
                yield (check := checks[following - 1])
                at = check.offset + check.length
            else:
                stop = min(end, starts[following]) if following < len(starts) else end
                yield range(at, stop)
                at = stop


def pack(shard: Shard, stretches: Iterable[Check | range], buffer_size: int) -> list[Read]:
    """Reads for ascending stretches: short ones share a read, long ones span several."""
    gap = _REMOTE_GAP if shard.file.remote else _LOCAL_GAP
    reads: list[Read] = []
    for stretch in stretches:
        check = stretch if isinstance(stretch, Check) else None
        start, end = (stretch[0], stretch[0] + stretch[1]) if check else (stretch[0], stretch[-1] + 1)
        last = reads[-1] if reads else None
        if last and not last.long and start - last.end <= gap and end - last.offset <= buffer_size:
            last.end = end
        elif end - start <= buffer_size:
            reads.append(Read(shard, start, end))
        else:
            long = LongCheck(check) if check else None
            parts = [
                Read(shard, at, min(end, at + buffer_size), long) for at in range(start, end, buffer_size)
            ]
            reads += parts
            if long:
                long.reads = parts
            continue
        if check:
            reads[-1].checks.append(check)
    return reads


def cut_runs(reads: list[Read], run_size: int) -> list[list[Read]]:
    """Share reads out evenly into runs of about `run_size` bytes. There is always at least one run."""
    total = sum(read.end - read.offset for read in reads)
    count = max(1, min(len(reads), round(total / run_size + 0.25)))
    return [reads[len(reads) * run // count : len(reads) * (run + 1) // count] for run in range(count)]


def long_checks(reads: Iterable[Read]) -> list[LongCheck]:
    return [read.long for read in reads if read.long and read is read.long.reads[0]]
