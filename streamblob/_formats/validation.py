"""Holds a Manifest against its file's size and our limits, so that the pipeline can trust it."""

from __future__ import annotations

import math
from typing import Any

from .._manifest import Entry, Manifest, Storage, Tile
from .._tensors.tree import DROP, map_leaves
from .base import MAX_EXPANSION, MAX_TENSORS, MAX_VIEW_BYTES, Input


def validate(manifest: Manifest, source: Input) -> None:
    """Raises `TruncatedError` if the file is too short for it, and ValueError for any other fault."""
    if len(manifest.entries) > MAX_TENSORS:
        raise ValueError(f"{len(manifest.entries)} tensors are over the limit of {MAX_TENSORS}")
    names: set[str] = set()
    first_views: dict[Storage, Entry] = {}
    views: set[Any] = set()
    viewed = 0
    for entry in manifest.entries:
        info = entry.info
        if not isinstance(info.name, str) or info.name in names:
            raise ValueError(f"the tensor name {info.name!r} is not text, or is used twice")
        names.add(info.name)
        for tile in entry.tiles:
            nbytes = _checked_nbytes(entry, tile)
            # Ties share memory, so each distinct view counts once.
            if first_views.setdefault(tile.storage, entry) is entry:
                viewed += nbytes
            elif (view := (tile, info.shape)) not in views:
                views.add(view)
                viewed += nbytes

    source.need(max((_checked_end(storage) for storage in first_views), default=0))
    stored = sum(storage.nbytes for storage in first_views)
    if stored > MAX_EXPANSION * source.size:
        raise ValueError(f"{source.size} bytes cannot hold the {stored} that its tensors claim")
    if viewed > 4 * stored + MAX_VIEW_BYTES:
        raise ValueError(f"its views would expand {stored} stored bytes to {viewed}, which is over the limit")

    end = 0
    for check in manifest.checks:
        if check.offset < end or check.length < 0 or not 0 <= check.crc < 1 << 32:
            raise ValueError(f"its checksums overlap or are malformed at byte {check.offset}")
        end = check.offset + check.length
    source.need(end)
    if manifest.tree is not DROP:
        map_leaves(manifest.tree, lambda name, leaf: leaf)


def _checked_nbytes(entry: Entry, tile: Tile) -> int:
    info = entry.info
    shape = info.shape if tile.region is None else tuple(map(len, tile.region))
    if tile.region is not None:
        for held, size in zip(tile.region, info.shape, strict=True):
            if held and (held.step < 1 or held[0] < 0 or held[-1] >= size):
                raise ValueError(f"a part of tensor {info.name!r} lies outside its shape {info.shape}")
    nbytes = reach = info.nbytes if tile.region is None else math.prod(shape) * info.element_size
    if nbytes and tile.strides is not None:
        if min(tile.strides, default=0) < 0:
            raise ValueError(f"tensor {info.name!r} has a negative stride")
        last = sum((size - 1) * stride for size, stride in zip(shape, tile.strides, strict=True))
        reach = (last + 1) * info.element_size
    if nbytes and not 0 <= tile.offset <= tile.storage.nbytes - reach:
        raise ValueError(
            f"tensor {info.name!r}, {info.dtype} of shape {shape}, needs {tile.offset + reach} bytes"
            f" and its storage has {tile.storage.nbytes}"
        )
    return nbytes


def _checked_end(storage: Storage) -> int:
    if storage.is_one_piece and storage.start >= 0 and storage.nbytes >= 0:
        return storage.start + storage.nbytes
    place = len(storage.inline or b"")
    end = 0
    for offset, length, held, encoding in storage.extents:
        size = encoding.size if encoding else length
        if held != place or offset < 0 or length < 0 or size < 0:
            raise ValueError(f"the chunk at byte {offset} leaves a gap in its tensor, or overlaps")
        if size > MAX_EXPANSION * (length + 1):
            raise ValueError(f"{length} bytes at {offset} cannot expand to {size}")
        place += size
        end = max(end, offset + length)
    if place != storage.nbytes:
        raise ValueError(f"a tensor of {storage.nbytes} bytes has chunks for {place}")
    return end
