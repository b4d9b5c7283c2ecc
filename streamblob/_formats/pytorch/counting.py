"""Counts a pickle's instructions many times faster than it can be read, to refuse a long one at once."""

from __future__ import annotations

import pickletools
import re
from collections import defaultdict
from functools import cache

from ..._cancellation import check_cancelled

_STEPS = (1024, 32, 1)
_LENGTH_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_COUNTED = {
    ord(each.code): _LENGTH_WIDTHS[each.arg.n]
    for each in pickletools.opcodes
    if each.arg and each.arg.n in _LENGTH_WIDTHS
}
# Whatever follows these matches, unless the data ends first.
_FIXED = {ord(each.code) for each in pickletools.opcodes if each.arg} - _COUNTED.keys()


class Incomplete(ValueError):
    """The pickle goes on to at least byte `needed`."""

    def __init__(self, needed: int) -> None:
        super().__init__("its pickle ends early")
        self.needed = needed


class Tally:
    """The instructions of the pickle that begins at `at`, counted as far as its bytes are known."""

    def __init__(self, at: int, limit: int) -> None:
        self._at = at
        self._limit = limit
        self._count = 0

    def require_within(self, data: bytes) -> None:
        """Raises ValueError if it is too long or cut short. Other faults are the reader's to find."""
        while True:
            for step in _STEPS:
                while run := _instructions(step).match(data, self._at):
                    self._advance(run.end(), step)
            at = self._at
            if at >= len(data) or data[at] in _FIXED:
                raise Incomplete(len(data) + 1)
            if data[at] not in _COUNTED:
                return
            start = at + 1 + _COUNTED[data[at]]
            if (end := start + int.from_bytes(data[at + 1 : start], "little")) > len(data):
                raise Incomplete(end)
            self._advance(end, 1)

    def _advance(self, at: int, count: int) -> None:
        self._at = at
        self._count += count
        if self._count > self._limit:
            raise ValueError(f"its pickle is over the limit of {self._limit} instructions")
        check_cancelled()


@cache
def _instructions(count: int) -> re.Pattern[bytes]:
    """Matches so many instructions, of all but STOP and those with 256 bytes of text or more."""
    short_text = b"|".join(rb"\x%02x%%s.{%d}" % (length, length) for length in range(256))
    codes: dict[bytes, bytes] = defaultdict(bytes)
    for each in pickletools.opcodes:
        if ord(each.code) in _COUNTED:
            argument = b"(?:%s)" % short_text.replace(b"%s", rb"\0" * (_COUNTED[ord(each.code)] - 1))
        elif each.arg and each.arg.n < 0:
            argument = rb"[^\n]*+\n" * (2 if each.arg is pickletools.stringnl_noescape_pair else 1)
        else:
            argument = b"." * (each.arg.n if each.arg else 0)
        if each.name != "STOP":
            codes[argument] += rb"\x%02x" % ord(each.code)
    one = b"|".join(b"[%s]%s" % (codes[argument], argument) for argument in sorted(codes, key=len))
    return re.compile(b"(?:%s){%d}+" % (one, count), re.DOTALL)
