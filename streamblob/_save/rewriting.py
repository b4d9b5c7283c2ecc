"""Streams the tensors of a catalog into a destination, in bounded memory."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import trio

from .._catalog import Catalog
from .._devices.caller import Caller
from .._devices.placement import Placement
from .._manifest import Contents, Item
from .._meter import Meter
from .._plan.outputs import (
    Choice,
    Output,
    delivered_info,
    fresh_outputs,
    tie_of,
    wanted_from,
)
from .._run.reading import ReadAhead, Reading
from .._tensors.tree import DROP
from .._workers import in_worker
from ..errors import FormatError, MismatchError, some_of
from .destination import Destination, Write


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
