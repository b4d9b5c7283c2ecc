"""The `base` of a save, and the path by which the delta will find it."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from .._chain import Chain
from .._formats.index import inside_folder
from .._io.base import Location
from .._io.local import LocalPath
from .._manifest import MAX_CHAIN
from .._meter import Meter
from .._open.opener import Opened
from .._save.deltas import Base, DeltaDestination
from .._save.destination import Destination
from .._save.values import Values
from .._workers import in_worker
from ..errors import FormatError
from .sources import Source, StorageOptions, Stored


def destination_for(
    location: Location,
    *,
    base: Source | Mapping[Any, Any] | Values | None = None,
    base_name: str | None = None,
    storage_options: StorageOptions = None,
    **options: Any,
) -> Destination:
    """The other options are those of `Destination`."""
    if base is None:
        if base_name is not None:
            raise ValueError("base_name needs a base")
        return Destination(location, **options)
    if base_name is not None and (not _is_inside(base_name) or base_name == location.basename):
        raise ValueError(f"base_name must be another path inside the delta's folder, not {base_name!r}")
    paths = [] if base_name is None else [base_name]
    if not isinstance(base, Mapping | Values):
        stored = Stored(base, None, storage_options, "auto", cache=None)
        return DeltaDestination(location, partial(_opened, stored, paths, location), **options)
    values = base if isinstance(base, Values) else Values(base)
    destination = DeltaDestination(location, lambda _: nullcontext(Base(paths, values)), **options)
    destination.gpus = values.gpus
    return destination


def _is_inside(path: str) -> bool:
    with suppress(FormatError):
        return bool(inside_folder(path, ""))
    return False


@asynccontextmanager
async def _opened(base: Stored, paths: list[str], target: Location, meter: Meter) -> AsyncIterator[Base]:
    async with base.opened(meter) as opened:
        if isinstance(opened.catalog, Chain) and len(opened.catalog.deltas) >= MAX_CHAIN:
            raise FormatError(
                f"{opened.catalog.name} ends a chain of {MAX_CHAIN} deltas, which is the limit;"
                " save without a base"
            )
        await in_worker(_refuse_to_replace, opened, target)
        yield Base(paths or await in_worker(_paths_of, base.locations, opened, target), opened.catalog)


def _refuse_to_replace(base: Opened, target: Location) -> None:
    places = [parsed.location for parsed in base.files]
    places += [LocalPath(os.path.realpath(each.path)) for each in places if isinstance(each, LocalPath)]
    if not target.is_stream and target.identity() in [place.identity() for place in places]:
        raise FormatError(
            f"{target.name} is part of the base, so a delta that took its place could not be loaded"
        )


def _paths_of(sources: list[Location], base: Opened, target: Location) -> list[str]:
    """Of a base that lies elsewhere, the paths that it would have once it is put beside the delta."""
    if any(source.is_stream for source in sources):
        return []
    for folder in base.folders if len(sources) == 1 and not target.is_stream else ():
        if folder.location.child(target.basename).identity() == target.identity():
            return folder.choose().names
    paths = []
    for source in sources:
        parts = source.name.rstrip("/").split("/")
        tails = ["/".join(parts[at:]) for at in reversed(range(len(parts)))]
        if not (tails := [tail for tail in tails if _is_inside(tail) and tail != target.basename]):
            return []
        beside = (tail for tail in tails if target.sibling(tail).identity() == source.identity())
        paths.append(tails[0] if target.is_stream else next(beside, tails[0]))
    return paths
