"""The mirror of reading: workers fetch and checksum chunks side by side, and write them in turn.

One file takes buffered writes from one thread at a time anyway, so order costs nothing, and it lets
the same code feed a pipe or an upload.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from .._devices.transfers import Lane, Transfers
from .._formats.base import Writer
from .._manifest import Item
from .._meter import Meter
from .._tensors.memory import Memory
from .._tuning import Sizes, round_up
from .._workers import in_order, in_worker

# One writes while the others prepare; more would only hold buffers.
_MAX_WORKERS = 4
_MAX_CHUNKS = 1024


class _Chunk(NamedTuple):
    item: Item
    memory: Memory
    start: int
    length: int

    @property
    def is_ready(self) -> bool:
        """Whether the caller's own memory already has the bytes to be written."""
        memory = self.memory
        in_place = memory.gpu is None and not memory.big_endian and memory.is_dense(self.item.info.dim_order)
        return in_place or not self.length


async def write_tensors(
    writer: Writer, tensors: Sequence[tuple[Item, Memory]], transfers: Transfers, sizes: Sizes, meter: Meter
) -> None:
    def perform(chunks: list[_Chunk], wait_for_turn: Callable[[], None]) -> None:
        with meter.clock() as clock, ExitStack() as buffers:
            with transfers.lane() as lane:
                views = _fetch(chunks, lane, buffers)
            clock.lap("copy")
            crcs = [crc32(view) for view in views]
            clock.lap("checksum")
            wait_for_turn()
            clock.lap("wait")
            for chunk, view, crc in zip(chunks, views, crcs, strict=True):
                writer.write(chunk.item, chunk.start, view, crc)
            clock.lap("write")
        meter.advance(sum(map(len, views)))

    if gpus := {memory.gpu for _, memory in tensors} - {None}:
        await in_worker(transfers.wait_for_caller, gpus)
    # No more workers than buffers, or those further on could starve the one whose turn it is.
    workers = min(_MAX_WORKERS, sizes.workers, sizes.buffers)
    await in_order(_bufferfuls(tensors, writer.chunk_size, sizes.buffer_size), perform, workers)


def _bufferfuls(
    tensors: Sequence[tuple[Item, Memory]], chunk_size: int, limit: int
) -> Iterator[list[_Chunk]]:
    chunks: list[_Chunk] = []
    filled = 0
    for item, memory in tensors:
        nbytes = item.info.nbytes
        for start in range(0, nbytes or 1, chunk_size):
            length = min(chunk_size, nbytes - start)
            if filled + length > limit or len(chunks) == _MAX_CHUNKS:
                yield chunks
                chunks, filled = [], 0
            chunks.append(_Chunk(item, memory, start, length))
            filled += round_up(length)
    if chunks:
        yield chunks


def _fetch(chunks: list[_Chunk], lane: Lane, buffers: ExitStack) -> list[memoryview]:
    buffer = None
    views = []
    at = 0
    for chunk in chunks:
        if chunk.is_ready:
            own = chunk.memory.host_bytes() if chunk.length else memoryview(b"")
            views.append(own[chunk.start : chunk.start + chunk.length])
            continue
        if buffer is None:
            gpu = next((each.memory.gpu for each in chunks if each.memory.gpu is not None), None)
            buffer = lane.scratch.take() if gpu is None else lane.take_pinned(gpu)
            buffers.callback((lane.scratch if gpu is None else lane.pinned).give_back, buffer)
        lane.get(chunk.memory, chunk.item.info.dim_order, chunk.start, buffer.array[at : at + chunk.length])
        views.append(buffer.view[at : at + chunk.length])
        at += round_up(chunk.length)
    return views
