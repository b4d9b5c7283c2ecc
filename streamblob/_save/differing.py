"""Writes a delta: workers compare chunks of the new and the old tensors side by side, and write in turn."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence

from .._devices.transfers import Transfers
from .._formats.sblob.deltas import DeltaWriter
from .._manifest import Item
from .._meter import Meter
from .._native import BLOCK_SIZE, SUMS_SIZE
from .._plan.differing import plan_differences
from .._plan.gathering import Chunk
from .._run.execution import Execution, targets_of
from .._tensors.memory import Memory, Span
from .._tuning import Sizes
from .._workers import in_order, in_worker
from .writing import MAX_WORKERS, bufferfuls


async def write_differences(
    writer: DeltaWriter,
    tensors: Sequence[tuple[Item, Memory]],
    olds: Mapping[str, Memory],
    transfers: Transfers,
    sizes: Sizes,
    meter: Meter,
) -> None:
    """A tensor that `olds` lacks is new."""
    memories = [*(memory for _, memory in tensors), *olds.values()]
    gpus = {memory.gpu for memory in memories if memory.gpu is not None}

    def perform(chunks: list[Chunk], wait_for_turn: Callable[[], None]) -> None:
        with meter.clock() as clock, transfers.staging() as staging:
            new, old, records = transfers.outputs_of(staging, min(gpus, default=None), 3)
            buffers = [Span(buffer.address, len(buffer.view)) for buffer in (records, new, old)]
            before = [olds.get(chunk.item.info.name) for chunk in chunks]
            program, sources, targets, blocks = plan_differences(
                chunks, before, buffers, sizes.buffer_size, pack=writer.contents.compress
            )
            execution = Execution(program, sources, targets_of(targets), transfers, stop=ctypes.c_int64())
            execution.perform(staging, clock)
            clock.bytes_read = 0
            wait_for_turn()
            clock.lap("wait")
            for chunk, memory in zip(chunks, before, strict=True):
                if not chunk.start:
                    writer.begin(chunk.item, is_new=memory is None)
            moves, outcomes = program.moves[blocks][["size", "target_row_step"]], execution.outcomes[blocks]
            for (size, at), (encoding, length, crc) in zip(moves.tolist(), outcomes.tolist(), strict=True):
                sums = struct.unpack_from("<II", records.view, at)
                writer.write_block(records.view[at + SUMS_SIZE :][:length], crc, encoding, size, *sums)
            clock.lap("write")
        meter.advance(sum(chunk.length for chunk in chunks))

    if gpus:
        await in_worker(transfers.wait_for_caller, gpus)
    workers = min(MAX_WORKERS, sizes.workers, sizes.buffers)
    chunk_size = sizes.buffer_size // BLOCK_SIZE * BLOCK_SIZE
    await in_order(bufferfuls(tensors, chunk_size, sizes.buffer_size), perform, workers)
