"""A caller's nested values, taken apart into a tree and tensors; and those tensors as a source."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._catalog import Catalog, Shard
from .._devices.transfers import Transfers
from .._io.base import File
from .._manifest import Entry, Item, Manifest, Storage
from .._plan.outputs import renamed
from .._tensors import serializers
from .._tensors.blob import TensorBlob
from .._tensors.dtypes import PACKED
from .._tensors.handles import handle_of, is_tensor
from .._tensors.info import MAX_RANK, TensorInfo
from .._tensors.memory import Memory, framework_of
from .._tensors.tree import DROP, Ref, UniqueNames, map_leaves
from .._tensors.view import TensorView
from ..errors import FormatError

# What an array cannot say of the tensor that a snapshot copied into it, by the array's id, while it lives.
_ORIGINS: dict[int, TensorInfo] = {}


def note_origin(array: Any, info: TensorInfo) -> None:
    if info.device != "cpu" or info.quantization or info.dtype in PACKED:
        _ORIGINS[id(array)] = info
        weakref.finalize(array, _ORIGINS.pop, id(array), None)


class Values:
    """Made on the caller's thread. Only the tensors' memory is shared with the caller afterwards.

    Attributes:
        items: each distinct tensor in its own `dim_order`, with the other names that it has.
        memories: by every name.
    """

    def __init__(self, values: Any) -> None:
        self.memories: dict[str, Memory] = {}
        self._names = UniqueNames()
        self._ties: dict[Any, Item] = {}
        try:
            self.tree = map_leaves(values, self._leaf, expand=serializers.encoded)
        except ValueError as error:
            raise FormatError(f"these values cannot be saved: {error}") from error
        self.items = list(self._ties.values())

    def _leaf(self, path: str, value: Any) -> Any:
        if not is_tensor(value):
            return copy.copy(value) if isinstance(value, set | bytearray) else value
        name = self._names.claim(path)
        if framework_of(value) == "torch" and (value.is_conj() or value.is_neg()):
            value = value.resolve_conj().resolve_neg()
        try:
            handle = handle_of(value)
            self.memories[name] = memory = handle.memory()
            if len(memory.shape) > MAX_RANK:
                raise ValueError(f"has {len(memory.shape)} dimensions, over the limit of {MAX_RANK}")
        except ValueError as error:
            raise ValueError(f"{name!r} {error}") from None
        origin = _ORIGINS.get(id(handle.local))
        described = value.info if isinstance(value, TensorBlob | TensorView) else origin
        if described:
            self.memories[name] = memory = memory._replace(dtype=described.dtype)
        tie = (memory.identity, handle.whole)
        if twin := self._ties.get(tie):
            self._ties[tie] = twin._replace(aliases=(*twin.aliases, name))
        else:
            info = TensorInfo(
                name,
                memory.dtype,
                memory.shape,
                dim_order=memory.dim_order,
                device=origin.device if origin else memory.device,
                quantization=described.quantization if described else None,
            )
            is_whole = handle.whole is None or handle.whole[0] == memory.shape
            self._ties[tie] = Item(info, whole=None if is_whole else handle.whole)
        return Ref(name)

    @property
    def gpus(self) -> set[int]:
        return {memory.gpu for memory in self.memories.values() if memory.gpu is not None}

    def as_catalog(self, transfers: Transfers, name: str, *, checked: bool) -> Catalog:
        """The tensors as files of one tensor each, so that copying them is one more load."""
        shards = []
        for info, aliases, _ in self.items:
            storage = Storage.at(0, info.nbytes)
            entries = [Entry.dense(renamed(info, each), storage) for each in (info.name, *aliases)]
            file = _TensorFile(self.memories[info.name], info, transfers, name)
            shards.append(Shard(file, Manifest(entries, checked=checked)))
        return Catalog(shards, name)


def tree_worth_keeping(tree: Any, items: Sequence[Item]) -> Any:
    """The tree, or `DROP` where the tensors' names and order say all that it does."""
    if type(tree) is dict and list(tree.items()) == [(item.info.name, Ref(item.info.name)) for item in items]:
        return DROP
    return tree


class _TensorFile(File):
    def __init__(self, memory: Memory, info: TensorInfo, transfers: Transfers, name: str) -> None:
        self.name = name
        self.size = info.nbytes
        self._memory = memory
        self._dim_order = info.dim_order
        self._transfers = transfers

    def read_into(self, offset: int, views: Sequence[memoryview]) -> None:
        with self._transfers.lane() as lane:
            for into in map(np.asarray, views):
                if self._memory.gpu is None:
                    lane.get(self._memory, self._dim_order, offset, into)
                else:
                    buffer = lane.take_pinned(self._memory.gpu)
                    try:
                        lane.get(self._memory, self._dim_order, offset, buffer.array[: len(into)])
                        lane.drain()
                        into[:] = buffer.array[: len(into)]
                    finally:
                        lane.pinned.give_back(buffer)
                offset += len(into)
