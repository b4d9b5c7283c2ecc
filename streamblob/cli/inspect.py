"""`streamblob inspect`."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len

import streamblob as sb

from ..errors import printable
from . import options
from .output import counted, exit_on_error, print_json, say, size_text

_MAX_NAME_COLUMN = 100
_MAX_VALUE = 120


def inspect(
    sources: options.Sources,
    select: options.Select = None,
    verify: options.Verify = "auto",
    rebuild: options.Rebuild = False,
    format_name: options.Format = None,
    as_json: options.Json = False,
) -> None:
    """List a checkpoint's tensors and metadata. Reads and checks only its headers."""
    with (
        exit_on_error(as_json),
        sb.sync.open(
            options.source_of(sources), format=format_name, verify=verify, rebuild=rebuild
        ) as opened,
    ):
        matches = options.matcher(select)
        tensors = [info for name, info in opened.tensors.items() if not matches or matches(name)]
        nbytes = sum(info.nbytes for info in tensors)
        if as_json:
            print_json(
                {
                    "ok": True,
                    "format": opened.format,
                    "files": opened.files,
                    "unverified": opened.unverified,
                    "unreadable": opened.unreadable,
                    "nbytes": nbytes,
                    "metadata": opened.metadata,
                    "tensors": {info.name: _described(info) for info in tensors},
                }
            )
            return
        _print_table(tensors)
        say("")
        for name, reason in opened.unreadable.items():
            say(f"UNREADABLE {name}: {reason}")
        for key, value in opened.metadata.items():
            text = value if isinstance(value, str) else reprlib.repr(value)
            say(f"{key} = {text[:_MAX_VALUE]}{'...' * (len(text) > _MAX_VALUE)}")
        files = counted(len(opened.files), "file")
        elements = counted(sum(info.numel for info in tensors), "element")
        say(f"{opened.format}, {files}: {counted(len(tensors), 'tensor')}, {elements}, {size_text(nbytes)}")
        if verify == "off":
            say("Checksums: not looked at")
        elif opened.unverified:
            say(f"Checksums: none in {len(opened.unverified)} of {files}; `streamblob seal` adds them")
        else:
            say("Checksums: present, and the headers pass; `streamblob verify` checks the tensors")


def _described(info: sb.TensorInfo) -> dict[str, Any]:
    fields = ("dtype", "shape", "dim_order", "nbytes", "device", "quantization")
    return {field: getattr(info, field) for field in fields}


def _print_table(tensors: Sequence[sb.TensorInfo]) -> None:
    # Plain lines: they never cut a name, suit grep, and print 100,000 rows at once.
    rows = [("NAME", "DTYPE", "SHAPE", "SIZE", ""), *map(_row, tensors)]
    widths = [min(_MAX_NAME_COLUMN, max(cell_len(row[column]) for row in rows)) for column in range(4)]
    for name, dtype, shape, size, notes in rows:
        padding = " " * (widths[0] - cell_len(name))
        line = f"{name}{padding}  {dtype:{widths[1]}}  {shape:{widths[2]}}  {size:>{widths[3]}}  {notes}"
        say(line.rstrip())


def _row(info: sb.TensorInfo) -> tuple[str, ...]:
    notes = [
        f"dim_order {list(info.dim_order)}" if info.dim_order != tuple(range(info.ndim)) else "",
        f"saved on {info.device}" if info.device != "cpu" else "",
    ]
    dtype = printable(info.quantization or info.dtype)
    return (
        printable(info.name),
        dtype,
        str(list(info.shape)),
        size_text(info.nbytes),
        ", ".join(filter(None, notes)),
    )
