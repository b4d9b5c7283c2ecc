"""The manifests of a checkpoint's files, joined into one set of tensors."""

from __future__ import annotations

import copy
import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from ._io.base import File
from ._manifest import Entry, Manifest
from ._tensors.part import positions_in
from ._tensors.tree import DROP, Ref, map_leaves
from .errors import ChecksumError, FormatError, checksum_failure, some_of

_SAMPLED_FILES = 4


@dataclass(eq=False)
class Shard:
    """An open file and what it holds."""

    file: File
    manifest: Manifest

    @cached_property
    def check_starts(self) -> list[int]:
        return [check.offset for check in self.manifest.checks]

    @cached_property
    def _spans(self) -> list[tuple[int, int, str]]:
        return sorted(
            (extent.offset + extent.length, extent.offset, entry.info.name)
            for entry in self.manifest.entries
            for tile in entry.tiles
            for extent in tile.storage.extents
        )

    def damage(self, start: int, end: int) -> ChecksumError:
        """The error for a checksum that failed over these bytes, naming the tensors in them."""
        names: dict[str, None] = {}
        for at in range(bisect_left(self._spans, (start + 1,)), len(self._spans)):
            _, offset, name = self._spans[at]
            if offset >= end:
                break
            names[name] = None
        return checksum_failure(
            self.file.name, start, end, tensors=list(names), hint=self.manifest.damage_hint
        )


class Catalog:
    """A checkpoint's tensors by name, its metadata, and its other values."""

    def __init__(self, shards: Sequence[Shard], name: str, homes: Mapping[str, Shard] | None = None) -> None:
        """`homes` gives the order of names and, for a name that two files hold, the one that counts."""
        self.name = name
        self.shards = shards
        self.remote = any(shard.file.remote for shard in shards)
        self.entries: dict[str, Entry] = {}
        self.metadata: dict[str, Any] = {}
        self.tree: Any = DROP
        self.unreadable = {name: why for shard in shards for name, why in shard.manifest.unreadable.items()}
        parts: dict[str, list[Entry]] = {}
        for number, shard in enumerate(shards):
            self._add(number, shard, homes or {}, parts)
        self.entries.update({tensor: self._joined(each) for tensor, each in parts.items()})
        if homes:
            self._put_first(homes)

    def _add(
        self, number: int, shard: Shard, homes: Mapping[str, Shard], parts: dict[str, list[Entry]]
    ) -> None:
        for entry in shard.manifest.entries:
            name = entry.info.name
            for tile in entry.tiles:
                tile.storage.file = number
            known = self.entries.setdefault(name, entry)
            if _are_parts_of_one(known, entry):
                parts.setdefault(name, [known]).append(entry)
            elif known is entry:
                continue
            elif name not in homes:
                other = self.shards[known.tiles[0].storage.file].file.name
                raise FormatError(f"the tensor {name!r} is in both {other} and {shard.file.name}")
            elif homes[name] is shard:
                self.entries[name] = entry
        self.metadata = {**self.metadata, **shard.manifest.metadata, **self.metadata}
        self.tree = _merged(self.tree, shard.manifest.tree)

    def _joined(self, parts: list[Entry]) -> Entry:
        info = parts[0].info
        whole = next((part for part in parts if part.tiles[0].region is None), None)
        # Ranks that hold the same region are replicas, and one of them will do.
        tiles = {
            tile.region: tile for part in parts for tile in part.tiles if tile.region and all(tile.region)
        }
        if tiles if whole else not _cover_exactly(info.shape, tuple(tiles)):
            raise FormatError(
                f"{self.name}: the parts of {info.name!r} found here do not make up its shape"
                f" {info.shape}. Load the files of all the ranks that saved it together"
            )
        return whole or Entry(info, tuple(tiles.values()) or parts[0].tiles)

    def _put_first(self, names: Iterable[str]) -> None:
        self.entries = {**{name: self.entries[name] for name in names}, **self.entries}

    def settle_tree(self) -> Catalog:
        """Make the tree and the tensors agree: the same names, in the order in which they were saved."""
        if self.tree is DROP:
            return self
        named = tensor_names(self.tree)
        if absent := [name for name in named if name not in self.entries]:
            raise FormatError(
                f"{self.name}: lacks tensors that it names ({some_of(absent)}). Is it one shard of several?"
            )
        self._put_first(named)
        if isinstance(self.tree, dict):
            self.tree.update({name: Ref(name) for name in self.entries if name not in named})
        return self

    def is_cold(self) -> bool:
        """Whether reads will wait on a disk, going by a few of the files."""
        sample = self.shards[:: len(self.shards) // _SAMPLED_FILES + 1]
        return any(shard.file.is_cold(0, shard.file.size) for shard in sample)

    def without_checks(self) -> Catalog:
        unchecked = copy.copy(self)
        unchecked.shards = [Shard(s.file, replace(s.manifest, checks=[], checked=False)) for s in self.shards]
        return unchecked

    def unverified(self, numbers: Iterable[int] | None = None) -> list[str]:
        shards = self.shards if numbers is None else [self.shards[number] for number in sorted(numbers)]
        return [shard.file.name for shard in shards if not shard.manifest.checked]


def tensor_names(tree: Any) -> dict[str, None]:
    names: dict[str, None] = {}
    map_leaves(tree, lambda _, leaf: names.setdefault(leaf.name) if isinstance(leaf, Ref) else None)
    return names


def _are_parts_of_one(first: Entry, second: Entry) -> bool:
    alike = (first.info.dtype, first.info.shape) == (second.info.dtype, second.info.shape)
    # An empty tensor is whole on every rank.
    both_empty = first is not second and not first.info.nbytes
    return alike and (both_empty or first.tiles[0].region is not None or second.tiles[0].region is not None)


@lru_cache(maxsize=256)
def _cover_exactly(shape: tuple[int, ...], regions: tuple[tuple[range, ...], ...]) -> bool:
    if sum(math.prod(map(len, region)) for region in regions) != math.prod(shape):
        return False
    # Regions can meet only where they do in the dimension that is cut the finest.
    dim = max(range(len(shape)), key=lambda dim: len({region[dim] for region in regions}), default=0)
    reaching: list[tuple[range, ...]] = []
    for region in sorted(regions, key=lambda region: region[dim][0]):
        reaching = [other for other in reaching if other[dim][-1] >= region[dim][0]]
        if any(all(map(positions_in, region, other)) for other in reaching):
            return False
        reaching.append(region)
    return True


def _merged(first: Any, second: Any) -> Any:
    if isinstance(first, dict) and isinstance(second, dict):
        for key, value in second.items():
            first[key] = _merged(first.get(key, DROP), value)
    return second if first is DROP else first
