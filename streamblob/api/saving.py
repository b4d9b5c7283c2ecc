"""`save`, `snapshot` and `convert`."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import trio

from ..devices.caller import Caller
from ..devices.placement import Place, Placement
from ..errors import FormatError, MismatchError, some_of
from ..manifest import Contents, Item
from ..pipeline.catalog import Catalog
from ..pipeline.destination import Destination, Fill, Write
from ..pipeline.outputs import (
    Choice,
    Output,
    Select,
    Wanted,
    delivered_info,
    fresh_outputs,
    read_dtype,
    read_select,
    tie_of,
    wanted_from,
)
from ..pipeline.reading import ReadAhead, Reading
from ..pipeline.report import Meter, Report
from ..pipeline.tuning import Tuning
from ..pipeline.values import Values, note_origin
from ..pipeline.workers import in_worker
from ..storage.locate import locate
from ..tensors.memory import framework_of
from ..tensors.serializers import rebuilt
from ..tensors.tree import DROP, Ref, map_leaves
from .bridge import Progress
from .jobs import Job
from .sources import InMemory, Source, StorageOptions, Stored, Target, Verify


def save(
    target: Target,
    values: Any,
    *,
    metadata: Mapping[str, Any] | None = None,
    chunk_size: int | str | None = None,
    max_shard_size: int | str | None = None,
    tuning: Tuning | None = None,
    progress: Progress | None = None,
    format: str | None = None,
    storage_options: StorageOptions = None,
) -> Job[Report]:
    """Write a checkpoint with checksums: all of it, synced to disk, or nothing.

    Args:
        target: a file, whose suffix gives the format; a folder, which gets sharded safetensors and an
            index; a URL; or an open binary stream.
        values: tensors by name or, for `.sblob`, any nesting of tensors and plain values. The tensors
            must not change until the call returns; see `snapshot`.
        chunk_size: the bytes under one checksum, rounded up to a multiple of 16.
        max_shard_size: for a folder, in bytes or as text such as `"5GB"`, the default.

    Raises:
        FormatError: the format cannot hold a value. Nothing has been written.
        SourceError: writing failed. The target is as it was.
    """
    destination = Destination(
        locate(target, storage_options),
        format_name=format,
        chunk_size=chunk_size,
        max_shard_size=max_shard_size,
        tuning=tuning,
    )
    return save_to(destination, values, metadata, progress)


def save_to(
    destination: Destination, values: Any, metadata: Mapping[str, Any] | None, progress: Progress | None
) -> Job[Report]:
    meter = Meter()
    taken = Values(values)
    caller = Caller.capture(taken.gpus)
    metadata = copy.deepcopy(dict(metadata or {}))

    async def work() -> Report:
        try:
            await in_worker(destination.settle)
            files = await in_worker(destination.lay_out, taken.items, taken.tree, metadata)
            return meter.report(written=await destination.save(files, fill_with(taken), caller, meter))
        finally:
            # An error that someone keeps, as a future does, must not keep a whole snapshot.
            taken.memories.clear()

    return Job(work, meter, progress)


def fill_with(values: Values) -> Fill:
    return lambda items, write: write([(item, values.memories[item.info.name]) for item in items])


def snapshot(values: Any, *, tuning: Tuning | None = None) -> Job[Any]:
    """Copy nested values to host memory, to be saved while training goes on.

    Ties, layouts and the devices that `save` records are kept. torch tensors stay torch tensors, and
    all others become NumPy arrays.
    """
    origin = InMemory(values, "off", tuning)

    async def work() -> Any:
        return rebuilt(await host_copy(origin, tuning))

    return Job(work)


async def host_copy(origin: InMemory, tuning: Tuning | None) -> Any:
    """The values with copies for their tensors, and placeholders for the types that have serializers."""
    meter = Meter()
    taken = origin.values
    if shares := [item.info.name for item in taken.items if item.whole]:
        raise FormatError(
            f"{some_of(shares)} is one rank's share; use torch.distributed.checkpoint.async_save"
        )
    copies: dict[str, Any] = {}

    async def use(catalog: Catalog) -> None:
        outputs = []
        for info, aliases, _ in taken.items:
            place = Place("torch" if framework_of(taken.memories[info.name].owner) == "torch" else "numpy")
            outputs.append(Output(Wanted(info.name, catalog.entries[info.name]), info, place))
            outputs[-1].keys += aliases
        await Reading(catalog, outputs, caller=Caller(), tuning=tuning, meter=meter).run()
        for output in outputs:
            array = output.take().owner
            note_origin(array, output.info)
            copies.update(dict.fromkeys(output.keys, array))

    try:
        await origin.use(use, meter)
        return map_leaves(taken.tree, lambda _, leaf: copies[leaf.name] if isinstance(leaf, Ref) else leaf)
    finally:
        # A cycle through these closures must not keep a whole model until the next collection.
        copies.clear()


def convert(
    source: Source,
    target: Target,
    *,
    select: Select = None,
    dtype: Any = None,
    metadata: Mapping[str, Any] | None = None,
    chunk_size: int | str | None = None,
    max_shard_size: int | str | None = None,
    verify: Verify = "auto",
    tuning: Tuning | None = None,
    progress: Progress | None = None,
    format: str | None = None,
    source_format: str | None = None,
    storage_options: StorageOptions = None,
) -> Job[Report]:
    """Rewrite a checkpoint in another format, dtype or sharding, in bounded memory.

    The source's checksums are checked first, so damaged bytes never get fresh ones. The report's
    `verified` is about the source.

    Args:
        select: as for `load`. With it, only those tensors are written, and no other values.
        metadata: added to the source's.
        format: of the target; `source_format` is the source's.
    """
    meter = Meter()
    origin = Stored(source, source_format, storage_options, verify)
    destination = Destination(
        locate(target, storage_options),
        format_name=format,
        chunk_size=chunk_size,
        max_shard_size=max_shard_size,
        tuning=tuning,
    )
    choice, cast = read_select(select), read_dtype(dtype)

    async def work() -> Report:
        await in_worker(destination.settle)
        async with origin.opened(meter) as (_, catalog, _):
            written = await rewrite(catalog, destination, meter, choice=choice, dtype=cast, metadata=metadata)
        return meter.report(written=written)

    return Job(work, meter, progress)


async def rewrite(
    catalog: Catalog,
    destination: Destination,
    meter: Meter,
    *,
    choice: Choice = None,
    dtype: str | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> list[str]:
    """Stream a catalog's tensors into a destination; return the names of the files written."""
    wanted = {each.key: each for each in await in_worker(wanted_from, catalog, choice)}
    if choice is not None and not wanted:
        raise MismatchError(
            f"select matches none of the tensors of {catalog.name}: {some_of(catalog.entries)}"
        )
    placement = Placement("cpu", None)
    tuning = destination.tuning

    async def fill(items: Sequence[Item], write: Write) -> None:
        by_name = {item.info.name: item for item in items}
        outputs = fresh_outputs((wanted[name] for name in by_name), placement, dtype, keep_order=True)
        read_ahead, reading_meter = ReadAhead(tuning), Meter()
        reading = Reading(
            catalog, outputs, caller=Caller(), tuning=tuning, meter=reading_meter, read_ahead=read_ahead
        )
        send, receive = trio.open_memory_channel[list[Output]](math.inf)

        async def read() -> None:
            await reading.run(send.send_nowait)
            send.close()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(read)
            async for batch in receive:
                await write([(by_name[key], output.allocated) for output in batch for key in output.keys])
                for output in batch:
                    output.take()
                    read_ahead.release(output.info.nbytes)
        meter.absorb(reading_meter)

    def lay_out() -> list[Contents]:
        ties: dict[Any, Item] = {}
        for each in wanted.values():
            if twin := ties.get(tie := tie_of(each)):
                ties[tie] = twin._replace(aliases=(*twin.aliases, each.key))
            else:
                ties[tie] = Item(delivered_info(each, dtype))
        kept = {**destination.writer.adapt_metadata(catalog.metadata), **(metadata or {})}
        items = list(ties.values())
        tensors_alone = destination.lay_out(items, DROP, kept)
        if choice is not None or catalog.tree is DROP:
            return tensors_alone
        try:
            return destination.lay_out(items, catalog.tree, kept)
        except FormatError as error:
            raise FormatError(
                f"{error}. Or use select, which writes tensors and leaves the rest out"
            ) from None

    return await destination.save(await in_worker(lay_out), fill, Caller(), meter)
