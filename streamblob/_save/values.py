"""A caller's nested values, taken apart into a tree and tensors; and those tensors as a source."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from .._catalog import Catalog
from .._manifest import Entry, Fixes, Item, Storage, Tile
from .._tensors import serializers
from .._tensors.blob import TensorBlob
from .._tensors.dtypes import PACKED
from .._tensors.handles import handle_of, is_tensor
from .._tensors.info import MAX_RANK, TensorInfo, renamed
from .._tensors.memory import Memory, Span, framework_of
from .._tensors.ties import tied
from .._tensors.tree import DROP, Ref, UniqueNames
from .._tensors.view import TensorView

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
        self._found: list[tuple[Item, Hashable]] = []
        self.tree = serializers.map_saved(values, self._leaf)
        self.items = tied_items(self._found)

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
        info = TensorInfo(
            name,
            memory.dtype,
            memory.shape,
            dim_order=memory.dim_order,
            device=origin.device if origin else memory.device,
            quantization=described.quantization if described else None,
        )
        is_whole = handle.whole is None or handle.whole[0] == memory.shape
        self._found.append(
            (Item(info, whole=None if is_whole else handle.whole), (memory.identity, handle.whole))
        )
        return Ref(name)

    @property
    def gpus(self) -> set[int]:
        return {memory.gpu for memory in self.memories.values() if memory.gpu is not None}

    def as_catalog(self, name: str) -> Catalog:
        """So that copying the tensors is one more load."""
        entries = []
        spans: list[Span] = []
        for info, aliases, _ in self.items:
            memory = self.memories[info.name]
            strides = None if memory.is_dense(info.dim_order) else memory.strides
            storage = Storage.at(0, memory.span.length)
            storage.file = len(spans)
            tiles = (Tile(storage, memory.lead, fixes=Fixes(memory.big_endian), byte_strides=strides),)
            entries += [Entry(renamed(info, each), tiles) for each in (info.name, *aliases)]
            spans.append(memory.span)
        return Catalog.of_memory(entries, spans, name)


def tied_items(named: Iterable[tuple[Item, Hashable]]) -> list[Item]:
    """One item for those whose keys are equal, with the names of the others as its aliases."""
    items, keys = list(zip(*named, strict=True)) or ((), ())
    groups = tied(items, keys)
    return [
        first._replace(aliases=tuple(each.info.name for each in others)) if others else first
        for first, *others in groups
    ]


def tree_worth_keeping(tree: Any, items: Sequence[Item]) -> Any:
    """The tree, or `DROP` where the tensors' names and order say all that it does."""
    if type(tree) is dict and list(tree.items()) == [(item.info.name, Ref(item.info.name)) for item in items]:
        return DROP
    return tree
