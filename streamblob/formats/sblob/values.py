"""Nested values as JSON, with a one-key object for all that JSON lacks."""

from __future__ import annotations

import base64
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...errors import FormatError
from ...tensors.dtypes import ELEMENT_SIZES, dtype_name, numpy_dtype
from ...tensors.tree import MAX_NESTING, Placeholder, Ref

_COLLECTIONS: dict[type, str] = {tuple: "tuple", set: "set", frozenset: "frozenset"}
_MAPPINGS: dict[type, str] = {OrderedDict: "ordered_dict", Counter: "counter"}
# Beyond this, JSON readers in other languages lose digits.
_MAX_EXACT_INTEGER = 1 << 53


def encode(value: Any, name: str = "", depth: int = 0) -> Any:
    """Raises `FormatError`, with the value's name, for a type that the format lacks."""
    if depth > MAX_NESTING:
        raise FormatError(f"{name[:200]!r} is nested more than {MAX_NESTING} deep, or contains itself")

    def child(item: Any, key: Any = None) -> Any:
        return encode(item, name if key is None else f"{name}.{key}" if depth else str(key), depth + 1)

    kind = type(value)
    if value is None or kind in (bool, str):
        return value
    if kind is Ref:
        return {"tensor": value.name}
    if kind is int:
        return value if abs(value) <= _MAX_EXACT_INTEGER else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is complex:
        return {"complex": [child(value.real), child(value.imag)]}
    if kind in (bytes, bytearray):
        return {kind.__name__: _base64(value)}
    if kind is list:
        return [child(item, at) for at, item in enumerate(value)]
    if kind in _COLLECTIONS:
        return {_COLLECTIONS[kind]: [child(item, at) for at, item in enumerate(value)]}
    if isinstance(value, Mapping):
        pairs = [[child(key), child(item, key)] for key, item in value.items()]
        if kind is OrderedDict and hasattr(value, "_metadata"):
            return {"state_dict": [pairs, child(value._metadata)]}
        return {_MAPPINGS.get(kind, "dict"): pairs}
    if kind is Placeholder:
        return {"object": [value.name, [child(arg) for arg in value.args], child(value.state)]}
    if isinstance(value, np.generic) and value.dtype.name in ELEMENT_SIZES:
        return {"scalar": [value.dtype.name, _base64(value.tobytes())]}
    if isinstance(value, np.str_ | np.bytes_):
        return child(value.item())
    raise FormatError(
        f"{name!r} is a {kind.__module__}.{kind.__qualname__}, which .sblob cannot hold;"
        " convert it, or teach the type with streamblob.register_serializer"
    )


def decode(node: Any) -> Any:
    if isinstance(node, list):
        return [decode(item) for item in node]
    if isinstance(node, dict):
        ((tag, body),) = node.items()
        if tag not in _DECODERS:
            raise ValueError(f"it holds a value of the unknown kind {tag!r}")
        return _DECODERS[tag](body)
    return node


def _base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _pairs(body: Any) -> dict[Any, Any]:
    return {decode(key): decode(item) for key, item in body}


def _state_dict(body: Any) -> Any:
    state: Any = OrderedDict(_pairs(body[0]))
    state._metadata = decode(body[1])
    return state


def _scalar(body: Any) -> Any:
    (value,) = np.frombuffer(base64.b64decode(body[1]), numpy_dtype(dtype_name(body[0])))
    return value


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "tensor": lambda name: Ref(str(name)),
    "int": lambda text: int(text, 16),
    "float": float,
    "complex": lambda parts: complex(*decode(parts)),
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "tuple": lambda items: tuple(decode(items)),
    "set": lambda items: set(decode(items)),
    "frozenset": lambda items: frozenset(decode(items)),
    "dict": _pairs,
    "ordered_dict": lambda pairs: OrderedDict(_pairs(pairs)),
    "counter": lambda pairs: Counter(_pairs(pairs)),
    "state_dict": _state_dict,
    "object": lambda body: Placeholder(str(body[0]), tuple(decode(body[1])), decode(body[2])),
    "scalar": _scalar,
}
