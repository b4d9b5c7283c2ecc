"""The list of formats, and the one way in which a file is recognised and parsed."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._manifest import Manifest
from ..errors import FormatError
from . import caffe2, dcp, executorch, gguf, lbann, mila, npy, npz, pytorch, safetensors, sblob
from .base import SNIFF_BYTES, Format, Input, Segment
from .mistakes import name_mistake
from .validation import validate

# Tried in this order, so formats with a magic number come before those known only by their shape.
FORMATS: tuple[Format, ...] = (
    sblob.FORMAT,
    gguf.FORMAT,
    npy.FORMAT,
    executorch.FORMAT,
    dcp.FORMAT,  # Its files are zips of torch's.
    pytorch.FORMAT,
    npz.FORMAT,
    mila.FORMAT,
    safetensors.FORMAT,
    caffe2.FORMAT,
    lbann.FORMAT,
)
# What is written to a stream, which has no suffix to go by.
STREAM_FORMAT = sblob.FORMAT.name

# What libraries and careless arithmetic raise on a malformed file.
_MALFORMED = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    NotImplementedError,
    RecursionError,
    TypeError,
    ValueError,
    struct.error,
    zlib.error,
)


def by_name(name: str) -> Format:
    bare, _, hints = name.partition(":")
    for known in FORMATS:
        if known.name == bare.lower() and known.with_hints:
            return known.with_hints(hints)
        if known.name == name.lower():
            return known
    raise ValueError(f"unknown format {name!r}; choose from {', '.join(known.name for known in FORMATS)}")


def by_suffix(basename: str) -> list[Format]:
    return [known for known in FORMATS if basename.lower().endswith(known.suffixes)]


def parse(source: Input, format_name: str | None = None) -> tuple[Format, Manifest]:
    """Parse a file, and hold all that it says against its size and our limits."""
    named = by_name(format_name) if format_name else None
    with _worded(source.name, "checkpoint"):
        chosen = _recognise(source.read(0, min(SNIFF_BYTES, source.size)), source, named)
    with _worded(source.name, chosen.name):
        source.file.seek(0)
        manifest = chosen.parse(source)
        validate(manifest, source)
    return chosen, manifest


def parse_forward(stream: Any, name: str, verify: bool) -> Iterator[Segment] | None:
    """The segments of a stream as they arrive; None, with nothing read, if its format needs to seek."""
    head = stream.peek(SNIFF_BYTES)
    for known in FORMATS:
        if known.forward and head.startswith(known.magic):
            return _validated(known.forward(stream, name, verify), stream, name, known)
    return None


def _validated(segments: Iterator[Segment], stream: Any, name: str, known: Format) -> Iterator[Segment]:
    with _worded(name, known.name):
        for segment in segments:
            validate(segment.manifest, Input(stream, segment.start + len(segment.data), name))
            yield segment
            del segment


@contextmanager
def _worded(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except _MALFORMED as error:
        reason = str(error) if isinstance(error, ValueError) else repr(error)
        raise FormatError(f"{name}: not a valid {kind} file: {reason[:500]}") from error


def _recognise(head: bytes, source: Input, named: Format | None) -> Format:
    for candidate in [named] if named else FORMATS:
        if candidate.recognises and candidate.recognises(head, source):
            return candidate
    if mistake := name_mistake(head, source.name):
        raise mistake
    if named:
        return named
    if len(suffixed := by_suffix(source.basename)) == 1:
        return suffixed[0]
    names = ", ".join(known.name for known in FORMATS)
    raise FormatError(f"{source.name}: not a checkpoint that can be recognised; name its format: {names}")
