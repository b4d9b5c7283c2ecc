"""Blocking calls for PyTorch and transformers. Importing this imports torch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .modules import load_module
from .pretrained import from_pretrained
from .serialization import load, save

if TYPE_CHECKING:
    from .distributed import StorageReader, StorageWriter

__all__ = ["StorageReader", "StorageWriter", "from_pretrained", "load", "load_module", "save"]


def __getattr__(name: str) -> Any:
    # torch.distributed.checkpoint takes a second to import, and some builds of torch lack it.
    if name in ("StorageReader", "StorageWriter"):
        return getattr(importlib.import_module(".distributed", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
