"""The mirror of reading: workers fetch and checksum chunks side by side, and write them in turn.

One file takes buffered writes from one thread at a time anyway, so order costs nothing, and it lets
the same code feed a pipe or an upload.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence

from .._catalog import Sources
from .._devices.transfers import Transfers
from .._formats.base import Writer
from .._manifest import Item
from .._meter import Meter
from .._plan.gathering import Chunk, plan_gather
from .._run.execution import Execution, targets_of
from .._tensors.memory import Memory, Span
from .._tuning import Sizes, round_up
from .._workers import in_order, in_worker

# One writes while the others prepare; more would only hold buffers.
_MAX_WORKERS = 4
_MAX_CHUNKS = 1024


async def write_tensors(
    writer: Writer, tensors: Sequence[tuple[Item, Memory]], transfers: Transfers, sizes: Sizes, meter: Meter
) -> None:
    """It sums and writes a copy, so a tensor that changes meanwhile still makes a file that loads."""
    gpus = {memory.gpu for _, memory in tensors if memory.gpu is not None}

    def perform(chunks: list[Chunk], wait_for_turn: Callable[[], None]) -> None:
        with meter.clock() as clock, transfers.staging() as staging:
            buffer = transfers.output_of(staging, min(gpus, default=None))
            output = Span(buffer.address, len(buffer.view))
            sources = Sources(spans=[*(chunk.memory.span for chunk in chunks), output])
            program = plan_gather(chunks, sources.bases, sizes.buffer_size)
            execution = Execution(program, sources, targets_of([output]), transfers, stop=ctypes.c_int64())
            execution.perform(staging, clock)
            clock.bytes_read = 0
            wait_for_turn()
            clock.lap("wait")
            crcs = iter(execution.crcs.tolist())
            for item, _, start, length, place in chunks:
                writer.write(item, start, buffer.view[place : place + length], next(crcs) if length else 0)
            clock.lap("write")
        meter.advance(sum(chunk.length for chunk in chunks))

    if gpus:
        await in_worker(transfers.wait_for_caller, gpus)
    workers = min(_MAX_WORKERS, sizes.workers, sizes.buffers)
    await in_order(_bufferfuls(tensors, writer.chunk_size, sizes.buffer_size), perform, workers)


def _bufferfuls(tensors: Sequence[tuple[Item, Memory]], chunk_size: int, limit: int) -> Iterator[list[Chunk]]:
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
