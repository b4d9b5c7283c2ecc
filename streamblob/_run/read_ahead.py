"""Back-pressure from a stream's consumer."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import trio

from .._tuning import Tuning


class ReadAhead:
    """The bytes that have been admitted and that the consumer has not yet taken."""

    def __init__(self, tuning: Tuning | None) -> None:
        self.limit = (tuning or Tuning()).read_ahead
        self._held = 0
        self._lock = threading.Lock()
        self._waiter: tuple[int, Callable[[], None]] | None = None

    def _has_room(self, nbytes: int) -> bool:
        return not self._held or self._held + nbytes <= self.limit

    async def admit(self, nbytes: int) -> None:
        """Wait for room, one task at a time. With nothing held there is always room, whatever the size."""
        room = trio.Event()
        with self._lock:
            if self._has_room(nbytes):
                self._held += nbytes
                return
            self._waiter = nbytes, partial(trio.lowlevel.current_trio_token().run_sync_soon, room.set)
        await room.wait()

    def release(self, nbytes: int) -> None:
        """From any thread. It wakes the engine only if that lets a batch in, not for every tensor."""
        with self._lock:
            self._held -= nbytes
            if not self._waiter or not self._has_room(self._waiter[0]):
                return
            (wanted, wake), self._waiter = self._waiter, None
            self._held += wanted
        with suppress(trio.RunFinishedError):
            wake()
