"""NumPy's .npy: a magic, a Python literal that describes one array, then its bytes."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._manifest import Entry, Fixes, Manifest, Storage, Tile
from .._tensors.dtypes import ELEMENT_SIZES
from .._tensors.info import Shape, TensorInfo
from .._tensors.tree import Placeholder
from .base import MAX_HEADER_BYTES, Format, Input

MAGIC = b"\x93NUMPY"
# NumPy's own limit, which keeps `literal_eval` safe.
_MAX_LITERAL_BYTES = 10_000
MAX_STRINGS = 1_000_000
_SIMPLE_TYPE = re.compile(r"[<>|=]?[biufcVSU]\d{1,9}")


class Array(NamedTuple):
    """The description of a NumPy array. `descr` is a type string such as `"<f4"`."""

    descr: str
    shape: Shape
    fortran_order: bool

    @property
    def is_text(self) -> bool:
        return self.descr.lstrip("<>|=").startswith(("S", "U"))

    @property
    def nbytes(self) -> int:
        size = np.dtype(self.descr).itemsize if self.is_text else ELEMENT_SIZES[self.dtype]
        return math.prod(self.shape) * size

    @property
    def dtype(self) -> str:
        # Of the ml_dtypes types only this one calls itself a float; the rest are saved as void.
        return "float8_e5m2" if self.descr.endswith("f1") else np.dtype(self.descr).name

    def entry(self, name: str, storage: Storage, offset: int = 0) -> Entry:
        order = range(len(self.shape))
        info = TensorInfo(name, self.dtype, self.shape, dim_order=order[::-1] if self.fortran_order else None)
        fixes = Fixes(byteswap=True) if self.descr.startswith(">") and info.element_size > 1 else None
        return Entry(info, (Tile(storage, offset, None, fixes),))

    @property
    def strings(self) -> int:
        """At least as many as the strings and lists that `text` would make, empty ones included."""
        return math.prod(size or 1 for size in self.shape) * max(1, len(self.shape))

    def text(self, data: bytes, limit: int = MAX_STRINGS) -> Any:
        """A string array as a str or bytes, or nested lists of them. Too many stay in a placeholder."""
        if self.strings > limit:
            return Placeholder("numpy.ndarray", state={**self._asdict(), "data": data})
        dtype = np.dtype(self.descr)
        if dtype.kind == "U" and np.frombuffer(data, f"{dtype.byteorder}u4").max(initial=0) > 0x10FFFF:
            raise ValueError("a string array is not Unicode")
        return np.ndarray(self.shape, dtype, data, order="F" if self.fortran_order else "C").tolist()


def describe(descr: Any, shape: Any, fortran_order: Any) -> Array | None:
    """None for a type that is neither a tensor's nor text."""
    is_shape = type(shape) is tuple and len(shape) <= 64
    if not is_shape or not all(type(size) is int and 0 <= size < 1 << 63 for size in shape):
        raise ValueError("an array's shape is malformed")
    if type(descr) is not str or not _SIMPLE_TYPE.fullmatch(descr):
        return None
    array = Array(descr, shape, bool(fortran_order))
    return array if array.is_text or array.dtype in ELEMENT_SIZES else None


def read_header(first_bytes: Callable[[int], bytes], name: str) -> tuple[Array, int]:
    """The array that a file describes, and where its bytes begin."""
    prefix = first_bytes(12)
    if not prefix.startswith(MAGIC):
        raise ValueError(f"{name!r} does not begin as a .npy file does")
    if prefix[6] not in (1, 2, 3):
        raise ValueError(f"{name!r} has the unknown .npy version {prefix[6]}.{prefix[7]}")
    start = 10 if prefix[6] == 1 else 12
    length = int.from_bytes(prefix[8:start], "little")
    if length > _MAX_LITERAL_BYTES:
        raise ValueError(f"{name!r} has a header of {length} bytes, as only structured arrays need")
    descr, shape, fortran_order = _fields(first_bytes(start + length)[start:].decode("latin1"))
    if array := describe(descr, shape, fortran_order):
        return array, start + length
    if descr == "|O":
        raise ValueError(f"{name!r} is an object array, which is a pickle and not a tensor")
    kind = f"has the type {descr!r}" if isinstance(descr, str) else "is a structured array"
    raise ValueError(f"{name!r} {kind}, which no tensor can hold")


@lru_cache(maxsize=256)
def _fields(literal: str) -> tuple[Any, Any, Any]:
    try:
        # Python 2 wrote sizes as `3L`.
        fields = ast.literal_eval(re.sub(r"(?<=\d)L\b", "", literal))
        return fields["descr"], fields["shape"], fields["fortran_order"]
    except (SyntaxError, MemoryError, RecursionError, LookupError, TypeError, ValueError) as error:
        raise ValueError("an array's header is malformed") from error


def _parse(source: Input) -> Manifest:
    name = source.basename.rpartition(".")[0] or source.basename
    array, start = read_header(lambda count: source.read(0, count), source.basename or "it")
    source.need(start + array.nbytes)
    if not array.is_text:
        return Manifest([array.entry(name, Storage.at(start, array.nbytes))])
    if array.nbytes > MAX_HEADER_BYTES:
        raise ValueError(f"{array.nbytes} bytes of strings are over the limit of {MAX_HEADER_BYTES}")
    return Manifest([], tree={name: array.text(source.read(start, array.nbytes))})


FORMAT = Format("npy", (".npy",), _parse, lambda head, source: head.startswith(MAGIC))
