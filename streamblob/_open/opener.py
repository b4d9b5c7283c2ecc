"""From a file, a folder, an index or a list of files to the catalog of one checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import NamedTuple

from .._catalog import Catalog, Shard
from .._formats import folders, index, registry
from .._io.base import Location
from .._meter import Meter
from .._workers import in_worker, map_in_workers
from ..errors import FormatError, MissingShardError, some_of
from .parsing import Parsed, parse_file, read_small

# Parsing holds the GIL, so more threads pay only where they wait on a network.
_LOCAL_WORKERS, _REMOTE_WORKERS = 4, 16


class Opened(NamedTuple):
    """`beside` finds a name in the folder that was opened, or in that of the first file."""

    files: list[Parsed]
    catalog: Catalog
    beside: Callable[[str], Location]


def _workers_for(locations: Sequence[Location]) -> int:
    return _REMOTE_WORKERS if any(location.remote for location in locations) else _LOCAL_WORKERS


def _is_json(location: Location) -> bool:
    return location.basename.lower().endswith(".json")


def _names_in(source: Location) -> list[str] | None:
    """The files in a folder; None for a file. A server that lists none is asked for the usual names."""
    if source.lists_fully:
        return source.listing()
    if registry.by_suffix(source.basename) or _is_json(source) or (names := source.listing()) is None:
        return None
    if not any(map(registry.by_suffix, names)):
        names += islice((name for name in folders.STANDARD_NAMES if source.child(name).exists()), 1)
    # Without a final slash it may be a file's own page, or a file that is missing or forbidden.
    if source.basename and not any(registry.by_suffix(name.removesuffix(index.SUFFIX)) for name in names):
        return None
    return names or None


class Opener:
    """Opens one checkpoint. Every file that it opens is closed by `resources`."""

    def __init__(
        self, resources: ExitStack, format_name: str | None, *, verify: bool, rebuild: bool = False
    ) -> None:
        self._rebuild = rebuild
        self._resources = resources
        self._format_name = format_name
        self._verify = verify

    async def open(self, sources: Sequence[Location], meter: Meter) -> Opened:
        name = sources[0].name if len(sources) == 1 else f"{sources[0].name} and {len(sources) - 1} more"
        with meter.clock() as clock:
            listings = await map_in_workers(_names_in, sources, _workers_for(sources))
            locations, listed, implied = await in_worker(self._resolve, sources, listings)
            files = await self._parse_all(locations, name, listed, implied)
            if (parts := files[0].shard.manifest.siblings) and len(files) == 1:
                first = files[0]
                others = [first.location.sibling(part) for part in parts if part != first.location.basename]
                files += await self._parse_all(others, name, None, True)
                files.sort(key=lambda parsed: parsed.location.basename)
            catalog = await in_worker(self._join, files, name, listed)
            clock.lap("open")
        return Opened(files, catalog, sources[0].sibling if listings[0] is None else sources[0].child)

    def _resolve(
        self, sources: Sequence[Location], listings: Sequence[list[str] | None]
    ) -> tuple[list[Location], index.Index | None, bool]:
        """The files, their index, and whether the caller left it to us to name them."""
        locations: list[Location] = []
        implied = False
        for source, names in zip(sources, listings, strict=True):
            if names is None:
                locations.append(source)
            else:
                locations += map(source.child, folders.choose(names, source.name, self._format_name))
                implied = True
        for location in locations:
            if _is_json(location) and not location.is_stream:
                if len(locations) > 1:
                    raise FormatError(f"{location.name}: an index must be loaded by itself, not in a list")
                if listed := index.decode(read_small(location), location.name):
                    return [location.sibling(shard) for shard in listed.shards], listed, True
        return locations, None, implied and len(locations) > 1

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
            return parse_file(location, file, self._format_name, verify=self._verify, rebuild=self._rebuild)

        results = await map_in_workers(parse, locations, _workers_for(locations))
        files = [parsed for parsed in results if parsed]
        if absent := [each.basename for each, parsed in zip(locations, results, strict=True) if not parsed]:
            found = sum(entry.info.nbytes for parsed in files for entry in parsed.shard.manifest.entries)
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
        return Catalog(shards, name, self._homes(shards, listed) if listed else None).settle_tree()

    def _homes(self, shards: list[Shard], listed: index.Index) -> dict[str, Shard]:
        for shard in shards:
            if self._verify and listed.save_id and shard.manifest.save_id != listed.save_id:
                raise FormatError(
                    f"{shard.file.name}: this shard is from another save than its index"
                    f" ({shard.manifest.save_id or 'no save id'}, not {listed.save_id}), or was rewritten"
                )
        by_name = dict(zip(listed.shards, shards, strict=True))
        held = {
            name: {entry.info.name for entry in shard.manifest.entries} for name, shard in by_name.items()
        }
        for tensor, home in listed.weight_map.items():
            if tensor not in held[home] and tensor not in by_name[home].manifest.unreadable:
                raise FormatError(
                    f"{by_name[home].file.name}: lacks {tensor!r}, which the index places there"
                )
        return {tensor: by_name[home] for tensor, home in listed.weight_map.items() if tensor in held[home]}
