"""Beside a busy Python thread, each system call waits out Python's switch interval to get the GIL back.

Opening a checkpoint makes a hundred such calls, which at 5 ms each take longer than reading gigabytes.
So the interval is shortened for the first second of a call, and then put back.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

HURRY_SECONDS = 1
_SHORT_INTERVAL = 1e-4


class _Interval:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls = 0
        self._usual = self._ours = 0.0

    @contextmanager
    def shortened(self) -> Iterator[None]:
        with self._lock:
            self._calls += 1
            if self._calls == 1:
                self._usual = sys.getswitchinterval()
                _set(min(self._usual, _SHORT_INTERVAL))
                self._ours = sys.getswitchinterval()
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1
                if not self._calls:
                    self._restore()

    def _restore(self) -> None:
        # Unless the program has chosen another meanwhile.
        if sys.getswitchinterval() == self._ours:
            _set(self._usual)

    def after_fork(self) -> None:
        if self._calls:
            self._restore()
        self._lock, self._calls = threading.Lock(), 0


def _set(seconds: float) -> None:
    # Python cuts it down to whole microseconds, and would lose one at each round trip.
    sys.setswitchinterval(seconds + 5e-7)


_INTERVAL = _Interval()
shortened_switch_interval = _INTERVAL.shortened
os.register_at_fork(after_in_child=_INTERVAL.after_fork)
