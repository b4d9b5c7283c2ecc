"""From the index's descriptions and lists of records to columns and checks."""

from __future__ import annotations

from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from ..._columns import EXTENT, TENSOR, Columns, extents_of
from ..._manifest import Manifest, Storage, Tile
from ..._native import CHECK, Ints, Table, joined_crcs, table
from ..._tensors.info import TensorInfo
from ..._tensors.ties import numbered
from .records import HEAD_BYTES, whole_record_crcs


def stored_info(described: Any) -> TensorInfo:
    return _info(described["names"][0], *_layout(described))


def _layout(described: Any) -> tuple[Any, ...]:
    order = described.get("dim_order")
    return (
        described["dtype"],
        tuple(described["shape"]),
        order and tuple(order),
        described.get("device", "cpu"),
        described.get("quantization"),
    )


def _info(name: str, dtype: Any, shape: Any, order: Any, device: Any, quantization: Any) -> TensorInfo:
    quantization = None if quantization is None else str(quantization)
    return TensorInfo(name, dtype, shape, dim_order=order, device=str(device), quantization=quantization)


def manifest_of(descriptions: list[Any], at: int) -> tuple[Manifest, Ints]:
    """Of the tensors whose records begin at `at`; and where each one's begin, and the last one's end."""
    names, records = (list(map(itemgetter(member), descriptions)) for member in ("names", "records"))
    numbers = list(chain.from_iterable(records))
    name_counts, doubled = (np.fromiter(map(len, each), np.int64, len(each)) for each in (names, records))
    if set(map(type, names)) - {list} or not name_counts.all():
        raise ValueError("the names that it lists are malformed")
    are_words = (
        set(map(type, numbers)) <= {int} and 0 <= min(numbers, default=0) <= max(numbers, default=0) < 1 << 32
    )
    if not are_words or not doubled.all() or (doubled % 2).any():
        raise ValueError("the records that it lists are malformed")
    lengths, crcs = np.array(numbers, np.int64).reshape(-1, 2).T
    starts = at + np.append(0, np.cumsum(HEAD_BYTES + lengths))
    # Each tensor has one record of its own, and then its data's.
    counts = doubled // 2 - 1
    own = np.cumsum(counts + 1) - counts - 1
    is_data = np.ones(len(lengths), bool)
    is_data[own] = False
    first = own - np.arange(len(own))

    places = np.append(0, np.cumsum(lengths[is_data]))
    extents = table(
        EXTENT,
        len(places) - 1,
        start=starts[:-1][is_data] + HEAD_BYTES,
        length=lengths[is_data],
        place=places[:-1] - np.repeat(places[first], counts),
    )
    layout, layouts = numbered(map(_layout, descriptions))
    tensors = table(
        TENSOR,
        len(own),
        layout=layout,
        start=starts[own + 1] + HEAD_BYTES * (counts > 0),
        first_extent=first,
        extent_count=counts,
        tie=np.arange(len(own)),
    )
    columns = Columns([each[0] for each in names], [_info("", *each) for each in layouts], tensors, extents)
    held = places[first + counts] - places[first]
    for row in np.flatnonzero(held != columns.nbytes)[:1]:
        raise ValueError(
            f"tensor {columns.names[row]!r} needs {columns.nbytes[row]} bytes"
            f" and its records hold {held[row]}"
        )

    parts = {
        row: _as_part(columns, row, each) for row, each in enumerate(descriptions) if each.get("part_of")
    }
    if (name_counts > 1).any():
        columns.names, columns.tensors = list(chain.from_iterable(names)), np.repeat(tensors, name_counts)
    if parts:
        columns.tiles = {
            row: parts[tie] for row, tie in enumerate(columns.tensors["tie"].tolist()) if tie in parts
        }
    return Manifest(columns, _checks(starts, lengths, crcs, own[counts > 0], is_data)), np.append(
        starts[own], starts[-1]
    )


def _checks(starts: Ints, lengths: Ints, crcs: Ints, own: Ints, is_data: Any) -> Table:
    """One for each record of data. The first takes in its tensor's own, so that a load reads every byte."""
    checks = table(
        CHECK, len(crcs), start=starts[:-1], length=np.diff(starts), crc=whole_record_crcs(crcs, lengths)
    )
    checks["crc"][own + 1] = joined_crcs(
        checks["crc"][own], checks["crc"][own + 1], checks["length"][own + 1]
    )
    checks["start"][own + 1] = starts[own]
    checks["length"][own + 1] += checks["length"][own]
    return checks.take(np.flatnonzero(is_data))


def _as_part(columns: Columns, row: int, described: Any) -> tuple[Tile, ...]:
    """Make the row that of the whole tensor, and return the tiles that are here."""
    stored, part_of, tensor = columns.layout(row), described["part_of"], columns.tensors[row]
    steps = zip(part_of["start"], part_of["step"], stored.shape, strict=True)
    region = tuple(range(i, i + step * n, step) for i, step, n in steps)
    extents = extents_of(columns.extents[tensor["first_extent"] :][: tensor["extent_count"]])
    tensor["layout"], tensor["extent_count"] = len(columns.layouts), 0
    columns.layouts.append(_info("", *_layout({**described, "shape": part_of["shape"]})))
    return (Tile(Storage(stored.nbytes, extents), strides=stored.strides, region=region),)
