"""Blocking calls for PyTorch and its libraries, and in `aio` awaited ones. Importing this imports torch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from . import aio
from .modules import load_module
from .pretrained import from_pretrained
from .serialization import load, save
from .sharing import stream

if TYPE_CHECKING:
    from .distributed import StorageReader, StorageWriter
    from .distributed_series import Series as series

__all__ = [
    "StorageReader",
    "StorageWriter",
    "aio",
    "from_pretrained",
    "load",
    "load_module",
    "save",
    "series",
    "stream",
]


def __getattr__(name: str) -> Any:
    # torch.distributed.checkpoint takes a second to import, and some builds of torch lack it.
    if name in ("StorageReader", "StorageWriter"):
        return getattr(importlib.import_module(".distributed", __name__), name)
    if name == "series":
        return importlib.import_module(".distributed_series", __name__).Series
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
