"""The bounded channel of staging buffers. It is thread-safe, so no buffer crosses the event loop."""

from __future__ import annotations

import os
import threading
from collections import deque
from typing import Any

from .._cancellation import POLL_SECONDS, check_cancelled
from . import cuda
from .pages import aligned_bytes, withhold_from_children

# Pinning 512 MiB takes as long as loading 8 GB, so this much stays pinned for the next call.
KEPT_PINNED_BYTES = 128 << 20
# What a pool can count on, whatever the other has made. A save's workers need one each to take turns.
_OWN_BUFFERS = 4


class Buffer:
    """A page-aligned buffer, with the events that say when the copies out of it are over."""

    def __init__(self, size: int) -> None:
        self.array = aligned_bytes(size)
        self.view = self.array.data
        self.address = self.array.ctypes.data
        self.pinned_on: int | None = None
        self._events: dict[int, Any] = {}
        self._pending: list[Any] = []

    def pin(self, gpu: int) -> None:
        # Registering huge pages takes half the time of cudaHostAlloc, and a refusal leaves usable memory.
        runtime = cuda.cupy().cuda.runtime
        cuda.use_gpu(gpu)
        withhold_from_children(self.address, len(self.view))
        try:
            runtime.hostRegister(self.address, len(self.view), cuda.PORTABLE)
            self.pinned_on = gpu
        except runtime.CUDARuntimeError as error:
            cuda.warn_pinning_refused(error)

    def unpin(self) -> None:
        if self.pinned_on is not None:
            cuda.use_gpu(self.pinned_on)
            cuda.cupy().cuda.runtime.hostUnregister(self.address)
            self.pinned_on = None

    def busy_until(self, gpu: int, stream: Any) -> None:
        """Mark it in use until all that is now queued on this stream, of the current GPU, is done."""
        if gpu not in self._events:
            self._events[gpu] = cuda.cupy().cuda.Event(block=True, disable_timing=True)
        self._events[gpu].record(stream)
        self._pending.append(self._events[gpu])

    def drop_events(self) -> None:
        """An event that outlived its call would be destroyed in each forked child, where CUDA fails."""
        self._events.clear()
        self._pending.clear()

    @property
    def is_free(self) -> bool:
        while self._pending and self._pending[-1].done:
            self._pending.pop()
        return not self._pending

    def wait(self) -> None:
        # `done` keeps the GIL but hides errors; `synchronize` drops it and raises them.
        while self._pending:
            if not (event := self._pending.pop()).done:
                event.synchronize()


class _Kept:
    """Pinned buffers that no call is using."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.lock = threading.Lock()
        self.buffers: deque[Buffer] = deque()

    def take(self, size: int) -> Buffer | None:
        with self.lock:
            found = next((buffer for buffer in self.buffers if len(buffer.view) == size), None)
            if found:
                self.buffers.remove(found)
            return found

    def keep(self, buffers: list[Buffer]) -> None:
        for buffer in buffers:
            buffer.drop_events()
        surplus = []
        with self.lock:
            self.buffers.extend(buffers)
            total = sum(len(buffer.view) for buffer in self.buffers)
            while total > KEPT_PINNED_BYTES:
                surplus.append(self.buffers.popleft())
                total -= len(surplus[-1].view)
        for buffer in surplus:
            buffer.unpin()


KEPT = _Kept()
os.register_at_fork(after_in_child=KEPT.forget)


class Pool:
    """At most `count` buffers for one call. Each is made when first needed, so pinning overlaps reads."""

    def __init__(self, size: int, count: int, allowance: threading.Semaphore) -> None:
        self.size = size
        self._count = count
        self._made = 0
        self._allowance = allowance
        self._returned: deque[Buffer] = deque()
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._waiting = 0

    def take(self, pin_for: int | None = None) -> Buffer:
        """A buffer that no copy is using. All takers from one pool pin, or none does."""
        with self._lock:
            if self._returned and self._returned[0].is_free:
                return self._returned.popleft()
            buffer = self._oldest_or_room()
        if buffer is None:
            return self._make(pin_for)
        try:
            buffer.wait()
        except BaseException:
            self.give_back(buffer)
            raise
        return buffer

    def _oldest_or_room(self) -> Buffer | None:
        """The buffer that came back first; or None, if it is still busy and another may be made."""
        while True:
            may_grow = self._made < self._count and not (self._returned and self._returned[0].is_free)
            if may_grow and (self._made < _OWN_BUFFERS or self._allowance.acquire(blocking=False)):
                self._made += 1
                return None
            if self._returned:
                return self._returned.popleft()
            self._waiting += 1
            self._changed.wait(POLL_SECONDS)
            self._waiting -= 1
            check_cancelled()

    def _make(self, pin_for: int | None) -> Buffer:
        if pin_for is None:
            return Buffer(self.size)
        if not (buffer := KEPT.take(self.size)):
            buffer = Buffer(self.size)
            buffer.pin(pin_for)
        return buffer

    def give_back(self, buffer: Buffer) -> None:
        with self._lock:
            self._returned.append(buffer)
            if self._waiting:
                self._changed.notify()

    def close(self) -> None:
        """Call when every buffer is back and every copy has ended."""
        KEPT.keep([buffer for buffer in self._returned if buffer.pinned_on is not None])
        self._returned.clear()


def pools(size: int, *counts: int) -> list[Pool]:
    """Each can reach its count alone. Together they stay within 128 MiB, where the counts allow it."""
    within_budget = KEPT_PINNED_BYTES // max(size, 1) - len(counts) * _OWN_BUFFERS
    allowance = threading.Semaphore(max(0, within_budget, max(counts) - _OWN_BUFFERS))
    return [Pool(size, count, allowance) for count in counts]
