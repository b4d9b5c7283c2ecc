"""Writes a delta: workers compare chunks of the new and the old tensors side by side, and write in turn."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence

from .._devices.staging import Buffer
from .._devices.transfers import Transfers
from .._formats.sblob.deltas import DeltaWriter
from .._manifest import Item
from .._meter import Meter
from .._native import BLOCK_SIZE, SUMS_SIZE
from .._plan.differing import plan_differences
from .._plan.gathering import Chunk
from .._tensors.memory import Memory
from .._tuning import Sizes
from .writing import Run, bufferfuls, write_in_turn


async def write_differences(
    writer: DeltaWriter,
    tensors: Sequence[tuple[Item, Memory]],
    olds: Mapping[str, Memory],
    transfers: Transfers,
    sizes: Sizes,
    meter: Meter,
) -> None:
    """A tensor that `olds` lacks is new."""

    def prepare(chunks: list[Chunk], buffers: list[Buffer], run: Run) -> Callable[[], None]:
        new, old, records = buffers
        before = [olds.get(chunk.item.info.name) for chunk in chunks]
        spans = [buffer.span for buffer in (records, new, old)]
        program, sources, targets, blocks = plan_differences(
            chunks, before, spans, sizes.buffer_size, pack=writer.contents.compress
        )
        outcomes = run(program, sources, targets).outcomes[blocks].tolist()
        moves = program.moves[blocks][["size", "target_row_step"]].tolist()

        def write() -> None:
            for chunk, memory in zip(chunks, before, strict=True):
                if not chunk.start:
                    writer.begin(chunk.item, is_new=memory is None)
            for (size, at), (encoding, length, crc) in zip(moves, outcomes, strict=True):
                sums = struct.unpack_from("<II", records.view, at)
                writer.write_block(records.view[at + SUMS_SIZE :][:length], crc, encoding, size, *sums)

        return write

    work = bufferfuls(tensors, sizes.buffer_size // BLOCK_SIZE * BLOCK_SIZE, sizes.buffer_size)
    memories = [*(memory for _, memory in tensors), *olds.values()]
    await write_in_turn(work, prepare, 3, memories, (transfers, sizes, meter))
