"""Passes over whole files that keep nothing: finding all damage, and computing fresh checksums."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from .._catalog import Catalog, Shard
from .._devices.caller import Caller
from .._manifest import Check, Extent
from .._meter import Meter
from .._tuning import Sizes, Tuning
from .._workers import entered, in_order, in_worker, map_in_workers
from ..errors import ChecksumError, some_of
from .plan import LongCheck, Read, cut_runs, long_checks, plan_checks
from .reader import Reader
from .sinks import decode

# Each holds a whole storage, stored and decoded.
_DECODING_WORKERS = 2


async def check_all(shards: Sequence[Shard], catalog: Catalog, tuning: Tuning | None, meter: Meter) -> None:
    """Raises one `ChecksumError` for everything that is damaged."""
    total = sum(check.length for shard in shards for check in shard.manifest.checks)
    sizes = Sizes.of(tuning, nbytes=total, remote=catalog.remote, cold=catalog.is_cold())
    damage: list[ChecksumError] = []

    def plan() -> tuple[list[Read], list[tuple[Shard, Extent]]]:
        reads = [
            read for shard in shards for read in plan_checks(shard, shard.manifest.checks, sizes.buffer_size)
        ]
        return reads, [(shard, extent) for shard in shards for extent in _checked_once_decoded(shard)]

    reads, encoded = await in_worker(plan)
    meter.expect(_length(reads) + sum(extent.length for _, extent in encoded))
    async with entered(sizes.transfers(Caller())) as transfers:

        def perform(work: list[Read] | LongCheck) -> None:
            with meter.clock() as clock, transfers.lane() as lane:
                reader = Reader(lane, clock, sizes.direct_io, damage.append)
                if isinstance(work, LongCheck):
                    reader.settle(work)
                else:
                    reader.perform(work)
                    meter.advance(_length(work))

        await map_in_workers(perform, cut_runs(reads, sizes.run_size), sizes.workers)
        await map_in_workers(perform, long_checks(reads), sizes.workers)
    await map_in_workers(partial(_check_decoded, damage, meter), encoded, _DECODING_WORKERS)
    if damage:
        raise _combined(damage)


def _length(reads: Sequence[Read]) -> int:
    return sum(read.end - read.offset for read in reads)


def _checked_once_decoded(shard: Shard) -> list[Extent]:
    storages = {tile.storage: None for entry in shard.manifest.entries for tile in entry.tiles}
    return [e for storage in storages for e in storage.extents if e.encoding and e.encoding.crc is not None]


def _check_decoded(damage: list[ChecksumError], meter: Meter, encoded: tuple[Shard, Extent]) -> None:
    shard, extent = encoded
    with meter.clock() as clock:
        stored = np.empty(extent.length, np.uint8).data
        shard.file.read_into(extent.offset, [stored])
        clock.bytes_read += extent.length
        clock.lap("read")
        try:
            decode(shard, extent, stored, np.empty(extent.size, np.uint8).data)
        except ChecksumError as error:
            damage.append(error)
        clock.lap("checksum")
    meter.advance(extent.length)


def _combined(damage: list[ChecksumError]) -> ChecksumError:
    damage = sorted(
        {(error.file, error.byte_range): error for error in damage}.values(),
        key=lambda error: (error.file, error.byte_range),
    )
    first = damage[0]
    if len(damage) == 1:
        return first
    tensors = list(dict.fromkeys(name for error in damage for name in error.tensors))
    message = f"{len(damage)} checksums failed, in the tensors {some_of(tensors, 50)}. The first: {first}"
    return ChecksumError(
        message, file=first.file, byte_range=first.byte_range, tensors=tensors, damaged=damage
    )


async def block_crcs(
    shard: Shard, blocks: Sequence[Check], digest: Any, tuning: Tuning | None, meter: Meter
) -> dict[int, int]:
    """The CRC32 of each block by its offset. The blocks tile the file, and feed `digest` in the same pass."""
    sizes = Sizes.of(tuning, remote=shard.file.remote, chunk_size=max((b.length for b in blocks), default=0))
    crcs: dict[int, int] = {}
    async with entered(sizes.transfers(Caller())) as transfers:

        def perform(read: Read, wait_for_turn: Callable[[], None]) -> None:
            buffer = transfers.scratch.take()
            try:
                with meter.clock() as clock:
                    data = buffer.view[: read.end - read.offset]
                    shard.file.read_into(read.offset, [data])
                    clock.bytes_read += len(data)
                    clock.lap("read")
                    for offset, length, _ in read.checks:
                        crcs[offset] = crc32(data[offset - read.offset :][:length])
                    wait_for_turn()
                    if digest is not None:
                        digest.update(data)
                    clock.lap("checksum")
                meter.advance(len(data))
            finally:
                transfers.scratch.give_back(buffer)

        await in_order(await in_worker(plan_checks, shard, blocks, sizes.buffer_size), perform, sizes.workers)
    return crcs
