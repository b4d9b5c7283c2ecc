"""Beside a busy Python thread, each system call waits out Python's switch interval to get the GIL back.

Opening a checkpoint makes a hundred such calls, which at 5 ms each take longer than reading gigabytes.
So the interval is shortened for the first second of a call, and then put back.
"""

from __future__ import annotations

import os
import sys
import threading

HURRY_SECONDS = 1
_SHORT_INTERVAL = 1e-4


class _SwitchInterval:
    def __init__(self) -> None:
        # A signal handler or a finalizer may make a call on a thread that holds it.
        self._lock = threading.RLock()
        self._calls: set[object] = set()
        self._usual = self._ours = 0.0

    def shorten(self, call: object) -> None:
        with self._lock:
            self._calls.add(call)
            if len(self._calls) == 1:
                self._usual = sys.getswitchinterval()
                _set(min(self._usual, _SHORT_INTERVAL))
                self._ours = sys.getswitchinterval()

    def release(self, call: object) -> None:
        """More than once does no harm."""
        with self._lock:
            if self._calls == {call}:
                self._restore()
            self._calls.discard(call)

    def _restore(self) -> None:
        # Unless the program has chosen another meanwhile.
        if sys.getswitchinterval() == self._ours:
            _set(self._usual)

    def after_fork(self) -> None:
        if self._calls:
            self._restore()
        self._lock, self._calls = threading.RLock(), set()


def _set(seconds: float) -> None:
    # Python cuts it down to whole microseconds, and would lose one at each round trip.
    sys.setswitchinterval(seconds + 5e-7)


switch_interval = _SwitchInterval()
os.register_at_fork(after_in_child=switch_interval.after_fork)
