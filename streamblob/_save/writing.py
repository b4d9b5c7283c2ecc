"""The mirror of reading: workers fetch and checksum chunks side by side, and write them in turn.

One file takes buffered writes from one thread at a time anyway, so order costs nothing, and it lets
the same code feed a pipe or an upload.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import numpy as np
from zlib_ng.zlib_ng import crc32_combine

from .._catalog import Sources
from .._devices.transfers import Transfers
from .._formats.base import Writer
from .._manifest import Item
from .._meter import Meter
from .._native import RAW
from .._plan.gathering import Chunk, plan_gather, records
from .._run.execution import Execution, targets_of
from .._tensors.memory import Memory, Span
from .._tuning import Sizes, round_up
from .._workers import in_order, in_worker

# One writes while the others prepare; more would only hold buffers.
MAX_WORKERS = 4
_MAX_CHUNKS = 1024


async def write_tensors(
    writer: Writer, tensors: Sequence[tuple[Item, Memory]], transfers: Transfers, sizes: Sizes, meter: Meter
) -> None:
    """It sums and writes a copy, so a tensor that changes meanwhile still makes a file that loads."""
    gpus = {memory.gpu for _, memory in tensors if memory.gpu is not None}

    pack = writer.contents.compress

    def perform(chunks: list[Chunk], wait_for_turn: Callable[[], None]) -> None:
        with meter.clock() as clock, transfers.staging() as staging:
            buffers = transfers.outputs_of(staging, min(gpus, default=None), 1 + pack)
            outputs = [Span(buffer.address, len(buffer.view)) for buffer in buffers]
            sources = Sources(spans=[*(chunk.source for chunk in chunks), outputs[0]])
            program = plan_gather(chunks, sources.bases, sizes.buffer_size, pack=pack)
            execution = Execution(program, sources, targets_of(outputs), transfers, stop=ctypes.c_int64())
            execution.perform(staging, clock)
            clock.bytes_read = 0
            wait_for_turn()
            clock.lap("wait")
            if pack:
                outcomes = execution.outcomes[np.flatnonzero(program.moves["encoding"])]
                _write_packed(writer, chunks, iter(outcomes.tolist()), *(buffer.view for buffer in buffers))
            else:
                crcs = iter(execution.crcs.tolist())
                for item, _, start, length, place in chunks:
                    writer.write(
                        item, start, buffers[0].view[place : place + length], next(crcs) if length else 0
                    )
            clock.lap("write")
        meter.advance(sum(chunk.length for chunk in chunks))

    if gpus:
        await in_worker(transfers.wait_for_caller, gpus)
    workers = min(MAX_WORKERS, sizes.workers, sizes.buffers)
    await in_order(bufferfuls(tensors, writer.chunk_size, sizes.buffer_size), perform, workers)


def _write_packed(
    writer: Writer,
    chunks: list[Chunk],
    outcomes: Iterator[tuple[int, int, int]],
    raw: memoryview,
    packed: memoryview,
) -> None:
    """Neighbours that stayed raw are written as one, which spares each its alignment."""
    for chunk in chunks:
        item, shift = chunk.item, chunk.start - chunk.place
        if not chunk.length:
            writer.write(item, 0, raw[:0], 0)
        parts = [(place, size, *next(outcomes)) for place, size in records(chunk)]
        for is_raw, neighbours in groupby(parts, lambda part: part[2] == RAW):
            group, joined = list(neighbours), 0
            for place, size, encoding, length, crc in group:
                if is_raw:
                    joined = crc32_combine(joined, crc, size)
                else:
                    writer.write_packed(
                        item, shift + place, packed[place : place + length], crc, encoding, size
                    )
            if is_raw:
                writer.write(item, shift + group[0][0], raw[group[0][0] : place + size], joined)


def bufferfuls(tensors: Sequence[tuple[Item, Memory]], chunk_size: int, limit: int) -> Iterator[list[Chunk]]:
    chunks: list[Chunk] = []
    filled = 0
    for item, memory in tensors:
        nbytes = item.info.nbytes
        for start in range(0, nbytes or 1, chunk_size):
            length = min(chunk_size, nbytes - start)
            if filled + length > limit or len(chunks) == _MAX_CHUNKS:
                yield chunks
                chunks, filled = [], 0
            chunks.append(Chunk(item, memory, start, length, filled))
            filled += round_up(length)
    if chunks:
        yield chunks
