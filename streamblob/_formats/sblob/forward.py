"""Reads a `.sblob` from a pipe, front to back, holding little more than one tensor."""

from __future__ import annotations

import json
from collections.abc import Generator, Iterator
from typing import Any, BinaryIO

from ..._manifest import Manifest
from ...errors import checksum_failure, cut_short
from ..base import Segment
from .reader import add_tensor, add_values, stored_info
from .records import HEAD_BYTES, MAX_PAYLOAD_BYTES, PREAMBLE_BYTES, RAW, Head, Kind, Preamble, checked_payload

_READ_BYTES = 1 << 20


def segments(stream: BinaryIO, name: str, verify: bool) -> Iterator[Segment]:
    """The stream's tensors as they arrive. The last segment has the metadata and the tree."""
    return _ForwardReader(stream, name, verify).read()


class _ForwardReader:
    def __init__(self, stream: Any, name: str, verify: bool) -> None:
        self._stream = stream
        self._name = name
        self._verify = verify
        self._data = bytearray()
        self._start = 0
        self._at = 0
        self._size = 0
        self._ready = Manifest([], checked=verify)
        self._ready_end = 0

    def read(self) -> Iterator[Segment]:
        yield from self._advance(PREAMBLE_BYTES)
        preamble = Preamble.unpack(bytes(self._data[:PREAMBLE_BYTES]), self._name)
        self._size = preamble.size
        seen = []
        while (head := (yield from self._record(Kind.TENSOR, Kind.INDEX))).kind == Kind.TENSOR:
            seen.append((yield from self._tensor(head)))
        index = json.loads(self._payload(head))
        end = self._payload((yield from self._record(Kind.END)))
        if int.from_bytes(end, "little") != head.position or seen != index["tensors"]:
            raise checksum_failure(self._name, 0, self._at, hint="The index does not list these records.")
        add_values(self._ready, index)
        yield Segment(self._start, self._data, self._ready)

    def _tensor(self, head: Head) -> Generator[Segment, None, dict[str, Any]]:
        described = json.loads(self._payload(head))
        info = stored_info(described)
        records = [head.length, head.crc]
        missing = info.nbytes
        while missing > 0:
            chunk = yield from self._record(Kind.DATA, most=missing, tensor=info.name)
            records += [chunk.length, chunk.crc]
            missing -= chunk.length
        self._ready_end = add_tensor(self._ready, described, records, head.position)
        return {**described, "records": records}

    def _record(
        self, *kinds: Kind, most: int = MAX_PAYLOAD_BYTES, tensor: str | None = None
    ) -> Generator[Segment, None, Head]:
        at = self._at
        yield from self._advance(HEAD_BYTES)
        head = Head.unpack(self._data, at - self._start)
        fits = head.length == head.size <= min(most, MAX_PAYLOAD_BYTES)
        if head.kind not in kinds or head.encoding != RAW or head.position != at or not fits:
            raise checksum_failure(self._name, at, self._at, tensors=() if tensor is None else (tensor,))
        yield from self._advance(head.length)
        return head

    def _payload(self, head: Head) -> bytes:
        record = self._data[head.position - self._start : self._at - self._start]
        return checked_payload(record, Kind(head.kind), head.position, self._name)

    def _advance(self, count: int) -> Iterator[Segment]:
        self._at += count
        while (received := self._start + len(self._data)) < self._at:
            if self._ready.entries:
                # Hand over what is whole before a read that may wait.
                segment = Segment(self._start, self._data, self._ready)
                self._data = self._data[self._ready_end - self._start :]
                self._start = self._ready_end
                self._ready = Manifest([], checked=self._verify)
                yield segment
                del segment
            more = self._stream.read1(_READ_BYTES)
            if not more:
                raise cut_short(self._name, received, max(self._at, self._size))
            self._data += more
