"""`update`."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from typing import Any

from .._devices.caller import Caller
from .._io.cache import CacheOption
from .._meter import Meter
from .._plan.outputs import Outputs
from .._plan.targets import Targets
from .._plan.wanted import Select, read_select, wanted_from
from .._report import Report
from .._run.updating import FetchedDelta as FetchedDelta
from .._run.updating import Updating
from .._tuning import Tuning
from .._workers import entered, in_worker
from ..errors import MismatchError, some_of
from .bridge import Progress
from .jobs import Job
from .loading import Strictness, leniency
from .sources import Source, StorageOptions, Stored


def fetch_delta(
    source: Source,
    *,
    tuning: Tuning | None = None,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
    cache: CacheOption = None,
) -> Job[FetchedDelta]:
    """Read and check a delta, but not its base, for a later `update`."""
    origin, meter = Stored(source, None, storage_options, "auto", cache=cache), Meter()

    async def work() -> FetchedDelta:
        async with entered(ExitStack()) as resources:
            fetched = FetchedDelta((await origin.open_without_base(resources, meter)).catalog)
            await fetched.fetch(tuning, meter)
        return fetched

    return Job(work, meter, progress)


def update(
    delta: Source,
    targets: Mapping[Any, Any],
    *,
    missing: Strictness = "error",
    unexpected: Strictness = "error",
    select: Select = None,
    dry_run: bool = False,
    tuning: Tuning | None = None,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
    cache: CacheOption = None,
) -> Job[Report]:
    """Patch host or GPU memory that holds a delta's base. Only the delta is read, into host memory.

    The delta and the memory are checked before a byte is written, and the result after. Once writing has
    begun, a cancel waits for it. The report's `updated` names the targets that changed, and
    `already_applied` says that the memory held the result.

    Args:
        targets: as for `load_into`, but each whole, dense, and of the dtype and order that were saved.
        missing, unexpected, select: as for `load_into`, without `Part`s.
        dry_run: make the checks and the report, and write nothing.

    Raises:
        WrongBaseError: the memory holds neither the base nor the result.
        StreamBlobError: as for `load_into`. The memory is as it was, unless `untrusted` names targets.
    """
    lenient, choice, memory = leniency(missing, unexpected), read_select(select), Targets(targets)
    caller = Caller.capture(memory.gpus)
    fetching = (
        None
        if isinstance(delta, FetchedDelta)
        else fetch_delta(delta, tuning=tuning, storage_options=storage_options, cache=cache)
    )
    meter = fetching.meter if fetching else Meter()

    async def work() -> Report:
        fetched: Any = await fetching.work() if fetching else delta
        catalog = fetched.catalog
        match = await in_worker(lambda: memory.match(catalog, wanted_from(catalog, choice), **lenient))
        _require_patchable(catalog.name, match.outputs)
        updating = Updating(fetched, match.outputs, caller, tuning)
        outdated = await updating.check()
        if not dry_run:
            try:
                await updating.write()
            finally:
                memory.note_written(outdated)
        meter.bytes_delivered = int(outdated.nbytes.sum())
        return replace(
            meter.report(),
            missing=match.missing,
            unexpected=match.unexpected,
            updated=tuple(outdated.each_key()),
            already_applied=not len(outdated),
        )

    return Job(work, meter, progress)


def _require_patchable(name: str, outputs: Outputs) -> None:
    """A block is patched and summed where it lies, so it must lie as in the delta, and only there."""
    forms = outputs.form_table[outputs.form]
    is_unlike = ((forms["is_as_stored"] == 0) | (forms["operation"] != 0)) & (forms["nbytes"] > 0)
    if unlike := outputs[is_unlike.nonzero()[0]].keys:
        raise MismatchError(
            f"{name} cannot update {some_of(unlike)}: a target must be whole, dense, and of the dtype and"
            " order that were saved. Nothing was written; load_into can cast and slice a delta with its base"
        )
    spans = sorted(
        (outputs.memories[key].span[:2], key) for key in outputs.keys if outputs.memories[key].span[1]
    )
    for ((address, length), key), ((following, _), other) in pairwise(spans):
        if following < address + length:
            raise MismatchError(f"{name} cannot update {key!r} and {other!r}, which overlap in memory")
