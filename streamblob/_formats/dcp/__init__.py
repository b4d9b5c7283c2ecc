"""The folders of torch.distributed.checkpoint's `FileSystemWriter`, read without running their pickles."""

from __future__ import annotations

from ..._manifest import Manifest
from ..base import Format, Input
from . import items, joining, metadata
from .items import SUFFIX

METADATA = ".metadata"


def _recognises(head: bytes, source: Input) -> bool:
    is_metadata = source.basename.endswith(METADATA) and b".checkpoint.metadata" in head[:128]
    return is_metadata or source.basename.endswith(SUFFIX)


def _parse(source: Input) -> Manifest:
    return items.parse(source) if source.basename.endswith(SUFFIX) else metadata.parse(source)


def has_items(names: list[str]) -> bool:
    return any(name.endswith(SUFFIX) for name in names)


FORMAT = Format("dcp", (), _parse, _recognises, join=joining.join)
