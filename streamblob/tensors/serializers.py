"""Types of the user's own in a checkpoint: stored by name, as data, without pickle."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from .tree import Placeholder

T = TypeVar("T")

_ENCODERS: dict[type, tuple[str, Callable[[Any], Any]]] = {}
_DECODERS: dict[str, Callable[[Any], Any]] = {}
_PLAIN = (type(None), bool, int, float, complex, str, bytes, list, tuple, dict)


def register_serializer(
    cls: type[T], *, name: str, encode: Callable[[T], Any], decode: Callable[[Any], T]
) -> None:
    """Let `.sblob` files hold instances of exactly `cls`.

    Args:
        name: what files call the type. Keep it for as long as you keep the files.
        encode: returns what can be saved already: plain values, containers, tensors, registered types.
        decode: rebuilds the instance from that, in `tree()`. Where the name is not registered,
            `tree()` gives a `Placeholder` instead.
    """
    if cls in _PLAIN:
        raise ValueError(f"{cls.__name__} is built in and cannot have a serializer")
    for other, (taken, _) in _ENCODERS.items():
        # A class that a notebook or a reload defines again may take its name back.
        if taken == name and (other.__module__, other.__qualname__) != (cls.__module__, cls.__qualname__):
            raise ValueError(f"the name {name!r} is registered for {other.__qualname__} already")
    _ENCODERS[cls] = (name, encode)
    _DECODERS[name] = decode


def encoded(value: Any) -> Placeholder | None:
    """The stand-in for a value of a registered type, or of one of torch's plain types."""
    kind = type(value)
    if kind in _ENCODERS:
        name, encode = _ENCODERS[kind]
        return Placeholder(name, state=encode(value))
    if kind.__module__.partition(".")[0] == "torch":
        if kind.__name__ in ("dtype", "device"):
            return Placeholder(f"torch.{kind.__name__}", state=str(value).removeprefix("torch."))
        if kind.__name__ == "Size":
            return Placeholder("torch.Size", state=list(value))
        if kind.__name__ == "TorchVersion":
            return Placeholder("torch.TorchVersion", state=str(value))
    return None


def rebuilt(node: Any) -> Any:
    """Replace the placeholders whose names are registered, innermost first. Dicts change in place."""
    if isinstance(node, dict):
        node.update({key: new for key, child in node.items() if (new := rebuilt(child)) is not child})
    elif type(node) in (list, tuple):
        return type(node)(map(rebuilt, node))
    elif isinstance(node, Placeholder):
        inert = Placeholder(node.name, rebuilt(node.args), rebuilt(node.state))
        return _DECODERS[node.name](inert.state) if node.name in _DECODERS else _torch_value(inert)
    return node


def _torch_value(inert: Placeholder) -> Any:
    torch = sys.modules.get("torch")
    if torch is None:
        return inert
    builders: Mapping[str, Callable[[Any], Any]] = {
        "torch.dtype": lambda name: {str(v): v for v in vars(torch).values() if type(v) is torch.dtype}[
            f"torch.{name}"
        ],
        "torch.device": torch.device,
        "torch.Size": torch.Size,
        "torch.TorchVersion": torch.torch_version.TorchVersion,
    }
    try:
        return builders[inert.name](inert.state)
    except (KeyError, RuntimeError, TypeError, ValueError):
        return inert
