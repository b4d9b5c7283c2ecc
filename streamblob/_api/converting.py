"""`convert`."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from .._io.locate import locate
from .._meter import Meter
from .._plan.wanted import (
    Select,
    read_dtype,
    read_select,
)
from .._report import Report
from .._save.destination import Destination
from .._save.model_copy import ModelCopy
from .._save.rewriting import rewrite
from .._tuning import Tuning
from .._workers import entered, in_worker
from . import unreadable
from .bridge import Progress
from .jobs import Job
from .sources import Source, StorageOptions, Stored, Target, Verify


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
    rebuild: bool = False,
    tuning: Tuning | None = None,
    progress: Progress | None = None,
    format: str | None = None,
    source_format: str | None = None,
    storage_options: StorageOptions = None,
) -> Job[Report]:
    """Rewrite a checkpoint in another format, dtype or sharding, in bounded memory.

    The source's checksums are checked first, so damaged bytes never get fresh ones. The report's
    `verified` is about the source. A model's folder that goes to another folder, without `select`, takes
    its configuration, tokenizer and adapter along.

    Args:
        select: as for `load`. With it, only those tensors are written, and no other values.
        rebuild: as for `load`. A `.sblob` target then gives the real values without being asked.
        metadata: added to the source's.
        format: of the target; `source_format` is the source's.
    """
    meter = Meter()
    origin = Stored(source, source_format, storage_options, verify, rebuild=rebuild)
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
        async with entered(ExitStack()) as resources:
            opened = await origin.open(resources, meter)
            unreadable.refuse(opened.catalog, unreadable.asked_for(opened.catalog, choice))
            model = await in_worker(ModelCopy, opened.folders if choice is None else (), destination, cast)
            adapter = model.adapter and await origin.open_at(resources, meter, [model.adapter[0]])
            written = await rewrite(
                opened.catalog, model.destination, meter, choice=choice, dtype=cast, metadata=metadata
            )
            if adapter and model.adapter:
                written = await rewrite(adapter.catalog, model.adapter[1], meter, dtype=cast) + written
        return origin.report(meter, written=await in_worker(model.finish) + written)

    return Job(work, meter, progress, destination.location)
