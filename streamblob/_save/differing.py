"""Writes a delta: workers gather chunks of the new and the old tensors, compare them, and write in turn."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence

from .._catalog import Sources
from .._devices.transfers import Transfers
from .._formats.sblob.deltas import DeltaWriter
from .._manifest import Item
from .._meter import Meter
from .._native import BLOCK_SIZE, RAW
from .._plan.gathering import Chunk, plan_differences, records
from .._run.execution import Execution, targets_of
from .._tensors.memory import Memory, Span
from .._tuning import Sizes
from .._workers import in_order, in_worker
from .writing import MAX_WORKERS, bufferfuls

_BLOCKS_IN_CHUNK = 4


async def write_differences(
    writer: DeltaWriter,
    tensors: Sequence[tuple[Item, Memory]],
    olds: Mapping[str, Memory],
    transfers: Transfers,
    sizes: Sizes,
    meter: Meter,
) -> None:
    """Both sums and the difference are of the same two copies, whatever happens to the tensors meanwhile."""
    memories = [*(memory for _, memory in tensors), *olds.values()]
    gpus = {memory.gpu for memory in memories if memory.gpu is not None}

    def perform(chunks: list[Chunk], wait_for_turn: Callable[[], None]) -> None:
        with meter.clock() as clock, transfers.staging() as staging:
            buffers = transfers.outputs_of(staging, min(gpus, default=None), 2)
            outputs = [Span(buffer.address, len(buffer.view)) for buffer in buffers]
            before = [olds.get(chunk.item.info.name) for chunk in chunks]
            were = [chunk._replace(memory=old) for chunk, old in zip(chunks, before, strict=True) if old]
            spans = [chunk.source for chunk in (*chunks, *were)]
            sources = Sources(spans=[*spans, outputs[0]])
            program, first = plan_differences(
                chunks, before, sources.bases, sizes.buffer_size, pack=writer.contents.compress
            )
            execution = Execution(program, sources, targets_of(outputs), transfers, stop=ctypes.c_int64())
            execution.perform(staging, clock)
            clock.bytes_read = 0
            wait_for_turn()
            clock.lap("wait")
            outcomes = iter(execution.outcomes[first:].tolist())
            for chunk, old in zip(chunks, before, strict=True):
                _write(writer, chunk, old is None, outcomes, buffers[0].view, buffers[1].view)
            clock.lap("write")
        meter.advance(sum(chunk.length for chunk in chunks))

    if gpus:
        await in_worker(transfers.wait_for_caller, gpus)
    workers = min(MAX_WORKERS, sizes.workers, sizes.buffers)
    chunk_size = min(sizes.buffer_size // BLOCK_SIZE, _BLOCKS_IN_CHUNK) * BLOCK_SIZE
    await in_order(bufferfuls(tensors, chunk_size, sizes.buffer_size), perform, workers)


def _write(
    writer: DeltaWriter,
    chunk: Chunk,
    is_new: bool,
    outcomes: Iterator[tuple[int, int, int]],
    raw: memoryview,
    packed: memoryview,
) -> None:
    if not chunk.start:
        writer.begin(chunk.item, is_new=is_new)
    for place, size in records(chunk, BLOCK_SIZE):
        before, after = 0 if is_new else next(outcomes)[2], next(outcomes)[2]
        encoding, length, crc = next(outcomes)
        # Memory could not tell whether it has had a sparse change that leaves its CRC as it was.
        if encoding == RAW or (length and before == after):
            writer.write_block(raw[place : place + size], after, RAW, size, before, after)
        else:
            writer.write_block(packed[place : place + length], crc, encoding, size, before, after)
