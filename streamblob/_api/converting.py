"""`convert`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._io.locate import locate
from .._meter import Meter
from .._plan.outputs import (
    Select,
    read_dtype,
    read_select,
)
from .._report import Report
from .._save.destination import Destination
from .._save.rewriting import rewrite
from .._tuning import Tuning
from .._workers import in_worker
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

    return Job(work, meter, progress, destination.location)
