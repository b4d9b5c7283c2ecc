"""From the `select` and `dtype` options to the tensors that a load must produce."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

from .._catalog import Catalog
from .._devices.allocate import allocate
from .._devices.blob import LoadedBlob
from .._devices.caller import Caller
from .._devices.placement import Place, Placement, require_dtype
from .._devices.slab import Slab
from .._manifest import Entry, Storage
from .._tensors.blob import TensorBlob
from .._tensors.dtypes import CASTABLE, dtype_name
from .._tensors.info import Shape, TensorInfo, dense_strides
from .._tensors.memory import Memory
from .._tensors.part import Part, Selection
from ..errors import MismatchError, some_of

Select = Iterable[str | Part] | Callable[[str], bool] | Mapping[str, str | Part] | None
Choice = Callable[[str], bool] | dict[str, str | Part] | None


class Wanted(NamedTuple):
    """A tensor, or a selection from it, under the key that the result gives it."""

    key: str
    entry: Entry
    selection: Selection | None = None

    @property
    def shape(self) -> Shape:
        return self.selection.shape if self.selection else self.entry.info.shape


class Output:
    """Memory to be filled: the caller's own, or allocated at `place` just before its first read."""

    __slots__ = ("entry", "gpu", "info", "keys", "memory", "place", "selection", "strides", "view")

    def __init__(self, wanted: Wanted, info: TensorInfo, where: Place | Memory) -> None:
        self.keys = [wanted.key]
        self.entry = wanted.entry
        self.selection = wanted.selection
        self.info = info
        self.gpu = where.gpu
        self.view: memoryview | None = None
        self.place = where if isinstance(where, Place) else None
        self.memory = where if isinstance(where, Memory) else None
        self.strides = (
            self.memory.strides
            if self.memory
            else dense_strides(info.shape, info.dim_order, info.element_size)
        )

    @property
    def position(self) -> tuple[int, int, int]:
        """Sorts outputs by where their bytes begin."""
        tile = self.entry.tiles[0]
        return tile.storage.file, tile.storage.start, tile.offset

    def allocate(self, caller: Caller, slab: Slab | None) -> None:
        if self.place:
            self.memory = allocate(self.info, self.place, caller, slab)
        if self.gpu is None:
            self.view = self.allocated.host_bytes()

    @property
    def allocated(self) -> Memory:
        assert self.memory is not None
        return self.memory

    def take(self) -> Memory:
        """Hand the memory over. The pipeline keeps no reference, so a stream's memory stays bounded."""
        memory, self.memory, self.view = self.allocated, None, None
        return memory

    def take_blobs(self) -> list[TensorBlob]:
        assert self.place is not None
        memory = self.take()
        return [LoadedBlob(renamed(self.info, key), memory, self.place.device) for key in self.keys]


def renamed(info: TensorInfo, name: str) -> TensorInfo:
    return info if info.name == name else replace(info, name=name)


def read_select(select: Select) -> Choice:
    """Check the option and copy it, on the caller's thread."""
    if select is None or callable(select):
        return select
    if isinstance(select, str | Part):
        select = [select]
    if isinstance(select, Mapping):
        pairs = list(select.items())
    else:
        pairs = [(item.name if isinstance(item, Part) else item, item) for item in select]
    chosen: dict[str, str | Part] = {}
    for key, item in pairs:
        if not isinstance(item, str | Part):
            raise TypeError(f"select takes names and Parts, not {type(item).__name__}")
        if chosen.setdefault(key, item) != item:
            raise ValueError(f"select has two parts of {key!r}; use a mapping to give each a key")
    return chosen


def read_dtype(dtype: Any) -> str | None:
    name = None if dtype is None else dtype_name(dtype)
    if name is not None and name not in CASTABLE:
        raise ValueError(f"dtype must be one of {', '.join(sorted(CASTABLE))}, not {name}")
    return name


def wanted_from(catalog: Catalog, choice: Choice) -> list[Wanted]:
    entries = catalog.entries
    if not isinstance(choice, dict):
        return [Wanted(name, entry) for name, entry in entries.items() if choice is None or choice(name)]
    names = {key: item.name if isinstance(item, Part) else item for key, item in choice.items()}
    if absent := [name for name in names.values() if name not in entries]:
        close = difflib.get_close_matches(absent[0], list(entries)[:5000], 1)
        guess = f"; did you mean {close[0]!r}?" if close else ""
        raise MismatchError(f"{catalog.name} has no tensor {some_of(absent)}{guess}")
    wanted = []
    for key, item in choice.items():
        entry = entries[names[key]]
        selection = Selection.of(item.name, entry.info.shape, item.index) if isinstance(item, Part) else None
        wanted.append(Wanted(key, entry, selection))
    return wanted


def delivered_info(wanted: Wanted, dtype: str | None) -> TensorInfo:
    info = renamed(wanted.entry.info, wanted.key)
    if wanted.selection:
        info = replace(info, shape=wanted.shape, dim_order=wanted.selection.dim_order(info.dim_order))
    return replace(info, dtype=dtype) if dtype and info.dtype in CASTABLE and info.dtype != dtype else info


def tie_of(wanted: Wanted | Output) -> tuple[Any, ...]:
    """Equal for identical views of one storage."""
    info = wanted.entry.info
    return wanted.entry.tiles, info.dtype, info.shape, info.dim_order, wanted.selection


class _Ties:
    """Finds the latest output for a view. Most storages have one, which needs no key to be built."""

    def __init__(self) -> None:
        self._only: dict[Storage, Output | None] = {}
        self._shared: dict[Any, Output] = {}

    def find(self, wanted: Wanted, place: Place) -> Output | None:
        storage = wanted.entry.tiles[0].storage
        if storage not in self._only:
            return None
        if first := self._only[storage]:
            self._only[storage] = None
            self.add(first)
        return self._shared.get((tie_of(wanted), place))

    def add(self, output: Output) -> None:
        if self._only.setdefault(output.entry.tiles[0].storage, output) is None:
            self._shared[tie_of(output), output.place] = output


def fresh_outputs(
    wanted: Iterable[Wanted], placement: Placement, dtype: str | None, *, keep_order: bool = False
) -> list[Output]:
    """Outputs to allocate, in the order of the files unless told otherwise. Tied tensors get one.

    In a given order only neighbours are tied, or a stream would have to keep the first until the last.
    """
    outputs: list[Output] = []
    ties = _Ties()
    for each in wanted:
        info = delivered_info(each, dtype)
        place = placement.place_of(info)
        twin = ties.find(each, place)
        if twin and (twin is outputs[-1] or not keep_order):
            twin.keys.append(each.key)
        else:
            require_dtype(info, place)
            outputs.append(Output(each, info, place))
            ties.add(outputs[-1])
    return outputs if keep_order else in_file_order(outputs)


def in_file_order(outputs: Iterable[Output]) -> list[Output]:
    return sorted(outputs, key=attrgetter("position"))
