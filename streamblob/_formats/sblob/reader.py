"""Reads a `.sblob` by its index."""

from __future__ import annotations

import json
from typing import Any

from zlib_ng.zlib_ng import crc32_combine

from ..._manifest import Check, Entry, Extent, Manifest, Storage, Tile
from ..._tensors.info import TensorInfo
from ...errors import TruncatedError
from ..base import Input
from . import values
from .records import (
    END_BYTES,
    HEAD_BYTES,
    MAX_PAYLOAD_BYTES,
    PREAMBLE_BYTES,
    Head,
    Kind,
    Preamble,
    checked_payload,
    whole_record_crc,
)


def parse(source: Input) -> Manifest:
    preamble = Preamble.unpack(source.read(0, PREAMBLE_BYTES), source.name)
    source.need(preamble.size or PREAMBLE_BYTES + HEAD_BYTES + END_BYTES)
    if preamble.size and preamble.size < source.size:
        raise ValueError(f"it was saved with {preamble.size} bytes and has {source.size}")
    index_at, index = _read_index(source, size_is_known=bool(preamble.size))

    manifest = Manifest([], checked=source.verify, save_id=preamble.save_id or None)
    at = PREAMBLE_BYTES
    for described in index["tensors"]:
        start, at = at, add_tensor(manifest, described, described["records"], at)
        if len(described["records"]) == 2 and source.verify:
            # An empty tensor gives a load no reason to read its record.
            checked_payload(
                source.read(start, at - start), Kind.TENSOR, start, source.name, described["names"]
            )
    if at != index_at:
        raise ValueError(f"its records end at byte {at} and its index starts at {index_at}")
    add_values(manifest, index)
    return manifest


def _read_index(source: Input, *, size_is_known: bool) -> tuple[int, Any]:
    end_at = source.size - END_BYTES
    end = source.read(end_at, END_BYTES)
    head = Head.unpack(end)
    if not size_is_known and head.position != end_at and (head.kind, head.length) != (Kind.END, 8):
        raise TruncatedError(
            f"{source.name}: cut short: its {source.size} bytes lack the end record."
            " Was a download or a copy interrupted?"
        )
    index_at = int.from_bytes(checked_payload(end, Kind.END, end_at, source.name), "little")
    if end_at - index_at > HEAD_BYTES + MAX_PAYLOAD_BYTES:
        raise ValueError(f"an index of {end_at - index_at} bytes is over the limit of {MAX_PAYLOAD_BYTES}")
    record = source.read(index_at, end_at - index_at)
    return index_at, json.loads(checked_payload(record, Kind.INDEX, index_at, source.name))


def add_values(manifest: Manifest, index: Any) -> None:
    manifest.metadata = dict(values.decode(index["metadata"]))
    if "tree" in index:
        manifest.tree = values.decode(index["tree"])


def add_tensor(manifest: Manifest, described: Any, records: list[int], at: int) -> int:
    """Add the tensor whose records, as lengths and CRCs in turn, start at `at`; return their end."""
    if not records or set(map(type, records)) != {int} or min(records) < 0 or max(records) >= 1 << 32:
        raise ValueError(f"the records listed for byte {at} are malformed")
    if type(described["names"]) is not list:
        raise ValueError(f"the names listed for byte {at} are malformed")
    extents: list[Extent] = []
    place = 0
    # The first check takes in the tensor's own record, so that a load reads every byte.
    start, crc = at, whole_record_crc(records[1], records[0])
    at += HEAD_BYTES + records[0]
    for length, stored_crc in zip(records[2::2], records[3::2], strict=True):
        extents.append(Extent(at + HEAD_BYTES, length, place))
        place += length
        at += HEAD_BYTES + length
        crc = crc32_combine(crc, whole_record_crc(stored_crc, length), HEAD_BYTES + length)
        manifest.checks.append(Check(start, at - start, crc))
        start, crc = at, 0

    stored = stored_info(described)
    if stored.nbytes != place:
        raise ValueError(f"tensor {stored.name!r} needs {stored.nbytes} bytes and its records hold {place}")
    shape, region = stored.shape, None
    if part_of := described.get("part_of"):
        steps = zip(part_of["start"], part_of["step"], stored.shape, strict=True)
        shape, region = part_of["shape"], tuple(range(i, i + step * n, step) for i, step, n in steps)
    storage = Storage.at(extents[0].offset, place) if len(extents) == 1 else Storage(place, extents)
    tiles = (Tile(storage, strides=stored.strides if region else None, region=region),)
    for name in described["names"]:
        same = region is None and name == stored.name
        manifest.entries.append(Entry(stored if same else _info(described, name, shape), tiles))
    return at


def stored_info(described: Any) -> TensorInfo:
    return _info(described, described["names"][0], described["shape"])


def _info(described: Any, name: str, shape: Any) -> TensorInfo:
    quantization = described.get("quantization")
    return TensorInfo(
        name,
        described["dtype"],
        shape,
        dim_order=described.get("dim_order"),
        device=str(described.get("device", "cpu")),
        quantization=None if quantization is None else str(quantization),
    )
