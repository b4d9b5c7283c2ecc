"""Lays a checkpoint out in files, refuses what they cannot hold, and has them written."""

from __future__ import annotations

import re
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any

from .._byte_sizes import parse_size
from .._devices.caller import Caller
from .._formats import folders, index, registry
from .._formats.base import MAX_CHUNK_BYTES, Format, Writer
from .._io.base import Location
from .._io.faults import UploadInterrupted
from .._manifest import Contents, Item
from .._meter import Meter
from .._tensors.info import TensorInfo
from .._tensors.memory import Memory
from .._tensors.tree import DROP
from .._tuning import Sizes, Tuning, round_up
from .._workers import entered, in_worker
from ..errors import FormatError
from .commit import FolderSave, new_file
from .counts import Counts
from .owners_model import warn_of_model_left
from .values import tree_worth_keeping
from .writing import write_tensors

Write = Callable[[Sequence[tuple[Item, Memory]]], Awaitable[None]]
# Gets the items of one file, and passes each with its memory to `Write`, in that order.
Fill = Callable[[Sequence[Item], Write], Awaitable[None]]

_DEFAULT_SHARD_BYTES = 5 * 10**9
_BYTES_AT_ONCE = 16 << 20
_FILE_SUFFIX = re.compile(r".+\.[A-Za-z][A-Za-z0-9]*")


def _in_c_order(info: TensorInfo) -> TensorInfo:
    c_order = tuple(range(info.ndim))
    return info if info.dim_order == c_order else replace(info, dim_order=c_order)


class Destination:
    """A target with its options. `settle` decides on its format, and between a file and a folder."""

    format: Format
    writer: type[Writer]
    is_folder: bool
    stem = folders.DEFAULT_STEM
    is_conversion = False
    # Those that it reads, besides the values' own.
    gpus: Set[int] = frozenset()
    reads: Sequence[Location] = ()

    def __init__(
        self,
        location: Location,
        *,
        format_name: str | None,
        chunk_size: int | str | None,
        max_shard_size: int | str | None,
        tuning: Tuning | None,
        compress: bool = False,
    ) -> None:
        self.compress = compress
        self.location = location
        self.tuning = tuning
        self._named = registry.by_name(format_name) if format_name else None
        self._shard_size = None if max_shard_size is None else parse_size(max_shard_size, "max_shard_size")
        self.chunk_size = None if chunk_size is None else round_up(parse_size(chunk_size, "chunk_size"))
        if (self.chunk_size or 0) > MAX_CHUNK_BYTES:
            raise ValueError(f"a chunk_size of {chunk_size} is over the limit of {MAX_CHUNK_BYTES}")

    def settle(self) -> None:
        location, basename = self.location, self.location.basename
        suffixed = registry.by_suffix(basename)
        if location.is_stream or (suffixed and location.remote):
            self.is_folder = False
        elif not basename or location.listing() is not None:
            self.is_folder = True
        else:
            looks_like_file = self._named or _FILE_SUFFIX.fullmatch(basename)
            self.is_folder = not suffixed and (self._shard_size is not None or not looks_like_file)
        if self._shard_size and not self.is_folder:
            raise ValueError(f"max_shard_size needs a folder as its target, and {location.name} is one file")

        suffixed = [each for each in suffixed if not basename.lower().endswith(each.read_only)]
        # As in `streamblob.torch.save`, a stream that is called `.pt` takes a .sblob.
        has_format = len(suffixed) == 1 and suffixed[0].writer and suffixed[0].name != "torch"
        if self._named or self.is_folder or (location.is_stream and not has_format):
            default = (
                folders.DEFAULT_FORMAT if self.is_folder and not self.compress else registry.STREAM_FORMAT
            )
            suffixed = [self._named or registry.by_name(default)]
        if len(suffixed) != 1 or suffixed[0].writer is None:
            writable = ", ".join(
                f"{each.name} ({each.suffixes[0]})" for each in registry.all_formats() if each.writer
            )
            raise FormatError(
                f"{location.name}: its name or format is not one that can be written. Give a format or a"
                f" suffix from {writable}, or end a folder's name with a slash"
            )
        self.format, self.writer = suffixed[0], suffixed[0].writer
        if self.compress and not self.writer.packs:
            raise FormatError(
                f"{location.name}: {self.format.name} cannot be compressed; a .sblob file or a folder can"
            )

    def held(self, items: Sequence[Item]) -> list[Item]:
        """The items as the format holds them."""
        if not self.writer.keeps_dim_order:
            items = [item._replace(info=_in_c_order(item.info)) for item in items]
        if self.writer.keeps_ties:
            return list(items)
        return [
            Item(replace(item.info, name=name), (), item.whole) if item.aliases else item
            for item in items
            for name in (item.info.name, *item.aliases)
        ]

    def lay_out(self, items: Sequence[Item], tree: Any, metadata: Mapping[str, Any]) -> list[Contents]:
        """The contents of each file, all checked. The first has the values that are not tensors."""
        items = self.held(items)
        groups: list[list[Item]] = [[]]
        filled = 0
        for item in items:
            filled += item.info.nbytes
            if self.is_folder and groups[-1] and filled > (self._shard_size or _DEFAULT_SHARD_BYTES):
                groups.append([])
                filled = item.info.nbytes
            groups[-1].append(item)
        save_id = secrets.token_hex(16) if self.is_folder else ""
        files = [
            Contents(group, dict(metadata), DROP, save_id, self.chunk_size, self.compress) for group in groups
        ]
        files[0].tree = tree_worth_keeping(tree, items)
        for contents in files:
            self.check(contents)
        return files

    def check(self, contents: Contents) -> None:
        """Refuse a file that the format cannot hold, or that `load` would refuse."""
        Counts.of(contents.items, contents.tree).require_loadable()
        self.writer.check(contents)

    async def rehearse(self, meter: Meter) -> None:
        """For a dry run: raise what `save` would before it writes."""

    async def save(self, files: list[Contents], fill: Fill, caller: Caller, meter: Meter) -> list[str]:
        """Write and commit; return the names of the files."""
        total = sum(item.info.nbytes for contents in files for item in contents.items)
        meter.expect(total)
        meter.bytes_delivered += total
        if not self.is_folder:
            await self.write_file(self.location, files[0], fill, caller, meter)
            return [self.location.name]
        if self.stem == folders.DEFAULT_STEM:
            await in_worker(warn_of_model_left, self.location, self.format, self.is_conversion)
        save = FolderSave(self.location, self.format, files[0].save_id, self.stem)
        shards = [save.shard(number, len(files)) for number in range(len(files))]
        weight_map = {
            name: shard.basename
            for shard, contents in zip(shards, files, strict=True)
            for item in contents.items
            for name in (item.info.name, *item.aliases)
        }
        listed = index.Index([shard.basename for shard in shards], weight_map, total, save.save_id)
        async with entered(save.running()):
            for shard, contents in zip(shards, files, strict=True):
                await self.write_file(shard, contents, fill, caller, meter)
            return [*(shard.name for shard in shards), await in_worker(save.commit, listed, shielded=True)]

    async def write_file(
        self, location: Location, contents: Contents, fill: Fill, caller: Caller, meter: Meter
    ) -> None:
        location.expect(sum(item.info.nbytes for item in contents.items))
        done = meter.done
        while True:  # The location bounds how often it asks.
            try:
                return await self._write_once(location, contents, fill, caller, meter)
            except UploadInterrupted:
                meter.done = done

    def _sizes(self, contents: Contents, chunk_size: int, *, at_once: bool) -> Sizes:
        """`at_once` is for a save that waits on the CPU, of which Python takes less with large buffers."""
        on_host = not self.gpus and all(item.info.device == "cpu" for item in contents.items)
        if at_once and on_host and not (self.tuning and self.tuning.buffer_size):
            chunk_size = max(chunk_size, _BYTES_AT_ONCE)
        return Sizes.of(self.tuning, chunk_size=chunk_size)

    async def _write_once(
        self, location: Location, contents: Contents, fill: Fill, caller: Caller, meter: Meter
    ) -> None:
        sizes = self._sizes(
            contents, contents.chunk_size or self.writer.default_chunk_size, at_once=contents.compress
        )
        async with (
            entered(sizes.transfers(caller)) as transfers,
            entered(new_file(location, self.format)) as file,
        ):
            writer = await in_worker(self.writer, file, contents)
            write = partial(write_tensors, writer, transfers=transfers, sizes=sizes, meter=meter)
            await fill(self.writer.arrange(contents.items), write)
            await in_worker(writer.finish)
