"""Staging buffers, and the pinned ones that are kept between calls."""

from __future__ import annotations

import os
import threading
from collections import deque
from contextlib import suppress

from .._tensors.memory import Span
from . import cuda
from .pages import aligned_bytes, withhold_from_children

# Pinning 512 MiB takes as long as loading 8 GB, so this much stays pinned for the next call.
KEPT_PINNED_BYTES = 128 << 20
# None is unmapped while it is pinned: CUDA would take new memory at its address for the old pages.
_PINNED: set[Buffer] = set()


class Buffer:
    """Page-aligned, and no burden until it is touched."""

    def __init__(self, size: int) -> None:
        self.array = aligned_bytes(size)
        self.view = self.array.data
        self.address = self.array.ctypes.data
        self.span = Span(self.address, size)
        self.pinned_on: int | None = None

    def pin(self, gpu: int) -> None:
        # Registering huge pages takes half the time of cudaHostAlloc, and a refusal leaves usable memory.
        runtime = cuda.cupy().cuda.runtime
        cuda.use_gpu(gpu)
        withhold_from_children(self.address, len(self.view))
        try:
            runtime.hostRegister(self.address, len(self.view), cuda.PORTABLE)
            self.pinned_on = gpu
            _PINNED.add(self)
        except runtime.CUDARuntimeError as error:
            cuda.warn_pinning_refused(error)

    def unpin(self) -> None:
        """A GPU that has failed refuses, which is no fault of a call that uses another."""
        runtime = cuda.cupy().cuda.runtime
        if self.pinned_on is not None:
            with suppress(runtime.CUDARuntimeError):
                cuda.use_gpu(self.pinned_on)
                runtime.hostUnregister(self.address)
                self.pinned_on = None
                _PINNED.discard(self)


class _Kept:
    """Pinned buffers that no call is using."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.lock = threading.Lock()
        self.buffers: deque[Buffer] = deque()

    def take(self, size: int) -> Buffer | None:
        with self.lock:
            found = next((buffer for buffer in self.buffers if size <= len(buffer.view) <= 2 * size), None)
            if found:
                self.buffers.remove(found)
            return found

    def keep(self, buffers: list[Buffer]) -> None:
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


def pinned_buffer(size: int, gpu: int) -> Buffer:
    """One that was kept, or a new one. If the system refuses to pin that, it works all the same."""
    if not (buffer := KEPT.take(size)):
        buffer = Buffer(size)
        buffer.pin(gpu)
    return buffer
