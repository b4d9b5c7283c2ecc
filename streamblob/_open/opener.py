"""From a file, a folder, an index or a list of files to the catalog of one checkpoint."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, TypeVar

from .._catalog import Catalog, Shard
from .._formats import folders, index
from .._io.base import Location
from .._meter import Meter
from .._workers import in_worker, map_in_workers
from ..errors import FormatError, MissingShardError, printable, some_of
from .parsing import Parsed, parse_file, read_small
from .resolver import ModelFolder, Preferences, folder_at, is_json, two_models

T = TypeVar("T")

# Parsing holds the GIL, so more threads pay only where they wait on a disk or a network.
_LOCAL_WORKERS, _REMOTE_WORKERS = 4, 16


class Rival(NamedTuple):
    """Another checkpoint with a claim to a folder, and the error if it is not a copy of the chosen one."""

    locations: list[Location]
    error: FormatError
    is_later: bool


class Opened(NamedTuple):
    """One checkpoint.

    Attributes:
        beside: finds a name in the folder that was opened, or in that of the first file.
        folders: the sources that were folders.
        passed_over: their other files of tensors.
    """

    files: list[Parsed]
    catalog: Catalog
    beside: Callable[[str], Location]
    folders: Sequence[ModelFolder] = ()
    passed_over: Sequence[Location] = ()
    rivals: Sequence[Rival] = ()


class _Resolved(NamedTuple):
    """The files, their index, and whether the caller left it to us to name them."""

    locations: list[Location]
    listed: index.Index | None
    implied: bool
    rivals: list[Rival]


async def _for_each(function: Callable[[Location], T], locations: Sequence[Location]) -> list[T]:
    is_local = not any(location.remote for location in locations)
    workers = _LOCAL_WORKERS if is_local else _REMOTE_WORKERS
    return await map_in_workers(function, locations, workers, only_if_it_waits=is_local)


def _resolve(sources: Sequence[Location], found: Sequence[ModelFolder | None]) -> _Resolved:
    locations: list[Location] = []
    rivals = []
    for source, folder in zip(sources, found, strict=True):
        if folder is None:
            locations.append(source)
            continue
        names, rival, is_later = folder.choose()
        locations += map(source.child, names)
        if rival:
            error = two_models(source.name, names, [*rival], folder.owner)
            rivals.append(Rival([source.child(name) for name in rival], error, is_later))
    for location in locations:
        if is_json(location) and not location.is_stream:
            if len(locations) > 1:
                raise FormatError(f"{location.name}: an index must be loaded by itself, not in a list")
            if listed := index.decode(read_small(location), location.name):
                return _Resolved([location.sibling(shard) for shard in listed.shards], listed, True, rivals)
    return _Resolved(locations, None, any(found) and len(locations) > 1, rivals)


def _passed_over(found: Sequence[ModelFolder], files: Sequence[Parsed]) -> list[Location]:
    used = {parsed.location.name for parsed in files}
    everything = (
        folder.location.child(name) for folder in found for name in folders.checkpoint_files(folder.names)
    )
    return [location for location in everything if location.name not in used]


class Opener:
    """Opens one checkpoint. Every file that it opens is closed by `resources`."""

    def __init__(
        self, resources: ExitStack, wanted: Preferences, *, verify: bool, rebuild: bool = False
    ) -> None:
        self._resources = resources
        self._wanted = wanted
        self._verify = verify
        self._rebuild = rebuild

    async def open(self, sources: Sequence[Location], meter: Meter) -> Opened:
        name = sources[0].name if len(sources) == 1 else f"{sources[0].name} and {len(sources) - 1} more"
        with meter.clock() as clock:
            look = partial(folder_at, wanted=self._wanted)
            found = await _for_each(look, sources)
            locations, listed, implied, rivals = await in_worker(_resolve, sources, found)
            files = await self._parse_all(locations, name, listed, implied)
            if (parts := files[0].shard.manifest.siblings) and len(files) == 1:
                first = files[0]
                others = [first.location.sibling(part) for part in parts if part != first.location.basename]
                files += await self._parse_all(others, name, None, True)
                files.sort(key=lambda parsed: parsed.location.basename)
            catalog = await in_worker(self._join, files, name, listed)
            clock.lap("open")
        beside = sources[0].child if found[0] else sources[0].sibling
        in_folders = [folder for folder in found if folder]
        return Opened(files, catalog, beside, in_folders, _passed_over(in_folders, files), rivals)

    async def _parse_all(
        self, locations: list[Location], name: str, listed: index.Index | None, implied: bool
    ) -> list[Parsed]:
        def parse(location: Location) -> Parsed | None:
            try:
                file = location.open()
            except FileNotFoundError:
                if implied:
                    return None
                raise
            self._resources.callback(file.close)
            return parse_file(
                location, file, self._wanted.format_name, verify=self._verify, rebuild=self._rebuild
            )

        results = await _for_each(parse, locations)
        files = [parsed for parsed in results if parsed]
        if absent := [each.basename for each, parsed in zip(locations, results, strict=True) if not parsed]:
            found = sum(int(parsed.shard.columns.nbytes.sum()) for parsed in files)
            expected = f" of {listed.total_size}" if listed and listed.total_size else ""
            raise MissingShardError(
                f"{name}: the shard {some_of(absent)} is missing. Found {len(files)} of {len(locations)}"
                f" files, with {found}{expected} bytes of tensors. Was a download or a copy interrupted?"
            )
        return files

    def _join(self, files: list[Parsed], name: str, listed: index.Index | None) -> Catalog:
        if join := files[0].format.join:
            try:
                join({parsed.location.basename: parsed.shard.manifest for parsed in files})
            except ValueError as error:
                raise FormatError(f"{name}: {error}") from error
        shards = [parsed.shard for parsed in files]
        if len(shards) > 1 and (deltas := [shard.file.name for shard in shards if shard.manifest.delta]):
            raise FormatError(f"{deltas[0]} is a delta, which is loaded by itself, not among other files")
        return Catalog(shards, name, self._homes(shards, listed) if listed else None).settle_tree()

    def _homes(self, shards: list[Shard], listed: index.Index) -> dict[str, Shard]:
        for shard in shards:
            if self._verify and listed.save_id and shard.manifest.save_id != listed.save_id:
                raise FormatError(
                    f"{shard.file.name}: this shard is from another save than its index"
                    f" ({shard.manifest.save_id or 'no save id'}, not {listed.save_id}), or was rewritten"
                )
        by_name = dict(zip(listed.shards, shards, strict=True))
        held = {name: set(shard.columns.names) for name, shard in by_name.items()}
        misplaced = {
            tensor: home
            for tensor, home in listed.weight_map.items()
            if tensor not in held[home] and tensor not in by_name[home].manifest.unreadable
        }
        if misplaced and listed.save_id:
            tensor, home = next(iter(misplaced.items()))
            raise FormatError(f"{by_name[home].file.name}: lacks {tensor!r}, which the index places there")
        # transformers goes by the shards, and uses an index only for their names.
        if absent := [tensor for tensor in misplaced if not any(tensor in each for each in held.values())]:
            lacking = by_name[misplaced[absent[0]]].file.name
            message = f"{lacking}: the index lists {some_of(absent)}, which no shard holds"
            warnings.warn(printable(message), stacklevel=1)
        homes = {tensor: home for tensor, home in listed.weight_map.items() if tensor in held[home]}
        for name in () if listed.save_id else listed.shards:
            if again := sorted(tensor for tensor in held[name] if homes.get(tensor, name) < name):
                note = (
                    f"{by_name[name].file.name}: holds {some_of(again)} too. Taking the copy that the index"
                    " names, where transformers would take this one"
                )
                logging.getLogger("streamblob").warning("%s", printable(note))
        return {tensor: by_name[home] for tensor, home in homes.items()}
