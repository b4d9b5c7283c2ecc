"""`convert`."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from .._catalog import Catalog
from .._formats import owners
from .._io.base import Location
from .._io.locate import locate
from .._meter import Meter
from .._open.resolver import ModelFolder, Preferences, folder_at
from .._plan.wanted import Cast, Select, cast_of, read_cast, read_select, wanted_from
from .._report import Report
from .._save.converting import rewrite
from .._save.destination import Destination
from .._save.hub_layout import HubDestination, tied_by
from .._save.model_copy import ModelCopy
from .._save.name_rules import Chosen, Exclude, NameRules, Rename
from .._save.replaced_files import replaced_by
from .._tensors.dtypes import CASTABLE
from .._tuning import Tuning
from .._workers import entered, in_worker
from ..errors import FormatError, printable, some_of
from . import unreadable
from .bases import destination_for
from .bridge import Progress
from .jobs import Job
from .sources import Source, StorageOptions, Stored, Target, Verify


def convert(
    source: Source,
    target: Target,
    *,
    select: Select = None,
    exclude: Exclude = None,
    prefix: str = "",
    rename: Rename = None,
    dtype: Any = None,
    config: str | os.PathLike[str] | None = None,
    layout: Literal["hub"] | None = None,
    dry_run: bool = False,
    no_clobber: bool = False,
    metadata: Mapping[str, Any] | None = None,
    base: Source | None = None,
    base_name: str | None = None,
    compress: bool = False,
    chunk_size: int | str | None = None,
    max_shard_size: int | str | None = None,
    verify: Verify = "auto",
    rebuild: bool = False,
    tuning: Tuning | None = None,
    progress: Progress | None = None,
    format: str | None = None,
    source_format: str | None = None,
    source_base: Source | None = None,
    storage_options: StorageOptions = None,
) -> Job[Report]:
    """Rewrite a checkpoint in another format, dtype or sharding, in bounded memory.

    The source's checksums are checked first, so damaged bytes never get fresh ones. The report's
    `verified` is about the source, and it lists what was `dropped` and `replaced`. A model's folder that
    goes to another folder, without `select`, takes its configuration, tokenizer and adapter along.

    Args:
        select: as for `load`. With it, only those tensors are written, and no other values.
        exclude: shell patterns, or a function of a name, for tensors and values to leave out. A pattern
            also takes all that lies under what it matches. The rest keeps its nesting.
        prefix: write only what begins so, less that beginning.
        rename: new names by old, each `*` standing for the same text in both; or a function of a name.
            It sees the names less the prefix, and makes the result flat.
        dtype: as for `load`. A function sees the new names.
        config: a model's folder, whose configuration and tokenizer go into the target folder.
        layout: `"hub"` writes what `save_pretrained` would, into an empty folder.
        dry_run: check and report everything but the tensors' bytes, and write nothing.
        no_clobber: raise `FileExistsError` if the target is there, or is a folder with a checkpoint.
        rebuild: as for `load`. A `.sblob` target then gives the real values without being asked.
        metadata: added to the source's.
        base, base_name: as for `save`. Without them, a source that is a delta is written whole.
        source_base: the `base` of `load`, for a source that is a delta.
        format: of the target; `source_format` is the source's.
    """
    if layout not in (None, "hub"):
        raise ValueError(f'layout must be "hub" or None, not {layout!r}')
    if layout and base is not None:
        raise ValueError('a delta is one .sblob file, and cannot have layout="hub"')
    meter = Meter()
    origin = Stored(source, source_format, storage_options, verify, rebuild=rebuild, base=source_base)
    as_asked = partial(destination_for, base=base, base_name=base_name, storage_options=storage_options)
    destination = (HubDestination if layout else as_asked)(
        locate(target, storage_options),
        format_name=format,
        compress=compress,
        chunk_size=chunk_size,
        max_shard_size=max_shard_size,
        tuning=tuning,
    )
    destination.is_conversion = True
    choice, cast = read_select(select), read_cast(dtype)
    name_rules = NameRules(choice, exclude, prefix, rename)
    config_at = config and locate(os.fspath(config).removesuffix(owners.CONFIG) or ".", storage_options)

    async def work() -> Report:
        await in_worker(destination.settle)
        async with entered(ExitStack()) as resources:
            opened = await origin.open(resources, meter)
            catalog = opened.catalog
            unreadable.refuse(catalog, [*filter(name_rules.keeps, unreadable.asked_for(catalog, choice))])
            chosen = await in_worker(name_rules.apply, catalog)
            if unmatched := name_rules.unmatched:
                warnings.warn(
                    printable(f"nothing in {catalog.name} matches {some_of(unmatched)}"), stacklevel=1
                )
            folders: Sequence[ModelFolder] = opened.folders if choice is None or layout else ()
            if config_at:
                folders = [await in_worker(_model_folder, config_at, destination)]
            if layout:
                stated = await in_worker(lambda: folders[0].config if len(folders) == 1 else {})
                chosen = chosen.without(await tied_by(stated, catalog, chosen.choice))
                catalog.metadata = {}
            casts, usual = await in_worker(_casts, catalog, chosen, cast)
            model = await in_worker(ModelCopy, folders, destination, usual if cast or config_at else None)
            # One that lies beside another model's configuration is not part of this model.
            adapter = None if config_at else model.adapter
            model.adapter = adapter
            replaced = await in_worker(lambda: replaced_by(model.destination, model.names, refuse=no_clobber))
            adapter_catalog = adapter and (await origin.open_at(resources, meter, [adapter[0]])).catalog
            written = await rewrite(
                catalog,
                model.destination,
                meter,
                chosen=chosen,
                dtype=casts,
                metadata=metadata,
                dry_run=dry_run,
            )
            if adapter and adapter_catalog:
                written = (
                    await rewrite(adapter_catalog, adapter[1], meter, dtype=cast, dry_run=dry_run) + written
                )
        report = origin.report(meter, written=[] if dry_run else await in_worker(model.finish) + written)
        return replace(
            report,
            verified=report.verified and not dry_run,
            dropped=tuple(chosen.dropped),
            replaced=tuple(replaced),
            unmatched=unmatched,
        )

    return Job(work, meter, progress, destination.location, destination.reads)


def _model_folder(location: Location, destination: Destination) -> ModelFolder:
    if not destination.is_folder:
        raise ValueError(f"config needs a folder as its target, and {destination.location.name} is one file")
    folder = folder_at(location, Preferences())
    if folder is None or not folder.owner:
        raise FormatError(f"{location.name} is not a folder with a model's {owners.CONFIG}")
    return folder


def _casts(catalog: Catalog, chosen: Chosen, cast: Cast) -> tuple[Cast, str | None]:
    """The cast, with a function asked once for each tensor, and the float type that most values get."""
    wanted = wanted_from(catalog, chosen.choice)
    answers: dict[str, str | None] = {}
    counts: Counter[str] = Counter()
    for key, row in zip(wanted.keys, wanted.rows.tolist(), strict=True):
        if (stored := catalog.columns.layout(row)).dtype in CASTABLE:
            answers[key] = cast_of(cast, stored, key)
            counts[answers[key] or stored.dtype] += stored.numel
    usual = max(counts, key=counts.__getitem__, default=None)
    return ((lambda info: answers[info.name]), usual) if callable(cast) else (cast, cast or usual)
