"""From what a user passes as a source or target to a `Location`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from .base import Location
from .memory import BytesLocation
from .streams import NamedPath, Stream, is_handle


def locate(place: Any, storage_options: Mapping[str, Any] | None = None) -> Location:
    """Runs on the caller's thread, where an async handle's loop can be found, and does no I/O."""
    if isinstance(place, bytes | bytearray | memoryview):
        return BytesLocation(place)
    if place == "":
        raise ValueError('the path is empty; the current folder is "."')
    if isinstance(place, str | os.PathLike):
        return NamedPath(os.fsdecode(place))
    if is_handle(place):
        return Stream(place)
    raise TypeError(f"expected a path, a URL, bytes or a binary stream, not {type(place).__name__}")
