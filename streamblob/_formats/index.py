"""The JSON index that lists the shards of a checkpoint, as Hugging Face lays it out."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..errors import FormatError
from .base import SNIFF_BYTES
from .mistakes import name_mistake

SUFFIX = ".index.json"

_SAVE_ID = "streamblob_save_id"
# A shard may hold no tensor, or only parts of tensors, so the weight map cannot list them all.
_SHARDS = "streamblob_shards"


class Index(NamedTuple):
    shards: Sequence[str]
    weight_map: Mapping[str, str]
    total_size: int | None = None
    save_id: str | None = None

    def encode(self) -> bytes:
        metadata = {"total_size": self.total_size, _SAVE_ID: self.save_id, _SHARDS: self.shards}
        return json.dumps({"metadata": metadata, "weight_map": self.weight_map}, indent=2).encode() + b"\n"


def decode(data: bytes, name: str) -> Index | None:
    """The index that `data` is, or None for other JSON."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        mistake = None if b"{" in data[:8] else name_mistake(data[:SNIFF_BYTES], name)
        raise (mistake or FormatError(f"{name}: not valid JSON: {error}")) from error
    if not isinstance(document, dict) or "weight_map" not in document:
        return None
    weight_map = document["weight_map"]
    metadata = document["metadata"] if isinstance(document.get("metadata"), dict) else {}
    listed = metadata.get(_SHARDS, [])
    if not isinstance(weight_map, dict) or not isinstance(listed, list):
        raise FormatError(f"{name}: its weight_map does not map tensor names to files")
    weight_map = {tensor: _inside_folder(shard, name) for tensor, shard in weight_map.items()}
    shards = sorted({*weight_map.values(), *(_inside_folder(shard, name) for shard in listed)})
    if not shards:
        raise FormatError(f"{name}: the index names no file")
    total_size = metadata.get("total_size")
    return Index(shards, weight_map, total_size if type(total_size) is int else None, metadata.get(_SAVE_ID))


def _inside_folder(shard: object, name: str) -> str:
    # Judged by the name alone, because the hub's cache is made of symlinks that lead outside.
    if isinstance(shard, str) and shard.isprintable() and "\\" not in shard:
        relative = shard.removeprefix("./")
        if not {"", ".", ".."} & set(relative.split("/")):
            return relative
    raise FormatError(f"{name}: the index names {shard!r}, which is not a file inside its folder")
