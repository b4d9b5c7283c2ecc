"""Copies between staging buffers and GPUs. They use no kernel, so CuPy needs only the driver."""

from __future__ import annotations

import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._manifest import Fixes
from .._tensors.dtypes import ELEMENT_SIZES, raw_dtype
from .._tensors.info import Shape
from .._tensors.memory import Memory
from .._tensors.strided import Copy, Dim, boxes, offset_of
from . import cuda
from .caller import Caller
from .elements import copy_elements, fixed
from .staging import Buffer, pools

TO_GPU, TO_HOST, WITHIN_GPU = 1, 2, 3
_MAX_PITCH = (1 << 31) - 1


class _Track(NamedTuple):
    """A lane's stream on one GPU, and the event with which it waits for that stream."""

    stream: Any
    event: Any


class Transfers:
    """One call's staging pools and copy streams."""

    def __init__(self, caller: Caller, *, buffer_size: int, buffers: int, workers: int, streams: int) -> None:
        self.caller = caller
        # A worker never waits for scratch while it holds a pinned buffer.
        self.pinned, self.scratch = pools(buffer_size, buffers, workers)
        self._stream_count = streams
        self._streams: dict[int, list[Any]] = {}
        self._idle_tracks: dict[int, list[_Track]] = defaultdict(list)
        self._lock = threading.Lock()
        self._turns: dict[int, Iterator[int]] = defaultdict(itertools.count)

    def streams(self, gpu: int) -> list[Any]:
        with self._lock:
            if gpu not in self._streams:
                cuda.require_gpu(gpu)
                cuda.use_gpu(gpu)
                stream_type = cuda.cupy().cuda.Stream
                self._streams[gpu] = [stream_type(non_blocking=True) for _ in range(self._stream_count)]
            return self._streams[gpu]

    def wait_for_caller(self, gpus: Iterable[int | None]) -> None:
        """Order all later copies after what the caller has queued on these GPUs.

        Needed after each allocation too: a pool may hand out a block that queued kernels still use.
        """
        with cuda.cuda_errors():
            for gpu in {gpu for gpu in gpus if gpu is not None}:
                streams = self.streams(gpu)
                cuda.use_gpu(gpu)
                for theirs in self.caller.streams(gpu):
                    event = cuda.cupy().cuda.Event(disable_timing=True)
                    event.record(theirs)
                    for stream in streams:
                        stream.wait_event(event)

    def lane(self) -> Lane:
        return Lane(self)

    def take_track(self, gpu: int) -> _Track:
        """Tracks pass from lane to lane, because making an event and destroying it each drop the GIL."""
        with self._lock:
            if idle := self._idle_tracks[gpu]:
                return idle.pop()
            turn = next(self._turns[gpu])
        streams = self.streams(gpu)
        cuda.use_gpu(gpu)
        # An event that blocks lets the core sleep; synchronizing the stream would spin on it.
        return _Track(streams[turn % len(streams)], cuda.cupy().cuda.Event(block=True, disable_timing=True))

    def give_back_track(self, gpu: int, track: _Track) -> None:
        with self._lock:
            self._idle_tracks[gpu].append(track)

    def __enter__(self) -> Transfers:
        return self

    def __exit__(self, *error: object) -> None:
        self.scratch.close()
        with cuda.cuda_errors():
            self.pinned.close()


class Lane:
    """One worker's copies. When its block ends, by an error too, all of them have finished."""

    def __init__(self, transfers: Transfers) -> None:
        self.pinned = transfers.pinned
        self.scratch = transfers.scratch
        self._transfers = transfers
        self._tracks: dict[int, _Track] = {}
        self._unmarked: set[int] = set()
        self._undrained: set[int] = set()
        self._runtime: Any = None

    def __enter__(self) -> Lane:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        with cuda.cuda_errors():
            self.drain()
            while self._tracks:
                self._transfers.give_back_track(*self._tracks.popitem())
            if error is not None and cuda.is_cuda_error(error):
                raise error

    def _stream(self, gpu: int) -> Any:
        if gpu not in self._tracks:
            self._tracks[gpu] = self._transfers.take_track(gpu)
            self._runtime = cuda.cupy().cuda.runtime
        # Asked each time: a source on another GPU switches this thread in the midst of a read.
        if self._runtime.getDevice() != gpu:
            self._runtime.setDevice(gpu)
        return self._tracks[gpu].stream

    def _busy_stream(self, gpu: int) -> Any:
        stream = self._stream(gpu)
        self._unmarked.add(gpu)
        self._undrained.add(gpu)
        return stream

    def take_pinned(self, gpu: int) -> Buffer:
        if gpu not in self._tracks:
            self._stream(gpu)
        return self.pinned.take(gpu)

    def release_pinned(self, buffer: Buffer) -> None:
        """Return a buffer at once. It is free again when the copies started since the last release end."""
        try:
            while self._unmarked:
                gpu = self._unmarked.pop()
                buffer.busy_until(gpu, self._stream(gpu))
        finally:
            self.pinned.give_back(buffer)

    def drain(self) -> None:
        """Wait for this lane's copies: on every GPU, even if one of them has failed."""
        if self._undrained:
            self._unmarked.clear()
            try:
                self._wait_for(self._undrained.pop())
            finally:
                self.drain()

    def _wait_for(self, gpu: int) -> None:
        event = self._tracks[gpu].event
        event.record(self._stream(gpu))
        event.synchronize()

    def start_copy(self, gpu: int, target: int, source: int, nbytes: int, kind: int = TO_GPU) -> None:
        stream = self._busy_stream(gpu)
        self._runtime.memcpyAsync(target, source, nbytes, kind, stream.ptr)

    def start_peer_copy(self, target: Memory, source: Memory, nbytes: int) -> None:
        # Without peer access, a plain copy between GPUs works only for memory from cudaMalloc.
        assert target.gpu is not None
        stream = self._busy_stream(target.gpu)
        self._runtime.memcpyPeerAsync(
            target.address, target.gpu, source.address, source.gpu, nbytes, stream.ptr
        )

    def _start_strided_copy(self, gpu: int, copy: Copy, element_size: int, kind: int) -> None:
        """Contiguous elements make the width, the longest dimension that can makes the rows."""
        dims = list(copy.dims)
        run = next((dim for dim in dims if dim.source == dim.target == element_size), None)
        width = element_size * (dims.pop(dims.index(run)).size if run else 1)
        pitched = [dim for dim in dims if width <= min(dim[1:]) and max(dim[1:]) <= _MAX_PITCH]
        rows = dims.pop(dims.index(max(pitched))) if pitched else None
        stream = self._busy_stream(gpu)
        for index in itertools.product(*(range(dim.size) for dim in dims)):
            source = copy.source + offset_of(index, [dim.source for dim in dims])
            target = copy.target + offset_of(index, [dim.target for dim in dims])
            if rows:
                self._runtime.memcpy2DAsync(
                    target, rows.target, source, rows.source, width, rows.size, kind, stream.ptr
                )
            else:
                self._runtime.memcpyAsync(target, source, width, kind, stream.ptr)

    def put(self, target: Memory, offset: int, strides: Shape, values: NDArray[Any], dtype: str) -> None:
        """Write host `values`, raw elements of `dtype`, to a strided view that starts at `offset`."""
        if target.gpu is None:
            copy_elements(target.host_elements(offset, values.shape, strides), target.dtype, values, dtype)
            return
        # Staged in the target's own order, the pieces that the GPU gets are as long as they can be.
        order = sorted(range(values.ndim), key=lambda dim: -abs(strides[dim]))
        backwards = tuple(dim for dim in order if strides[dim] < 0)
        offset += sum((values.shape[dim] - 1) * strides[dim] for dim in backwards)
        values = np.flip(values, backwards).transpose(order)
        strides = tuple(abs(strides[dim]) for dim in order)
        size = target.element_size
        per_buffer = self.pinned.size // size
        for start in range(0, values.size, per_buffer):
            buffer = self.take_pinned(target.gpu)
            try:
                at = 0
                for first, box in boxes(values.shape, start, min(start + per_buffer, values.size)):
                    staged = np.ndarray(box, raw_dtype(target.dtype), buffer.array, at)
                    index = tuple(slice(i, i + n) for i, n in zip(first, box, strict=True))
                    copy_elements(staged, target.dtype, values[index], dtype)
                    address = target.address + offset + offset_of(first, strides)
                    dims = map(Dim, box, staged.strides, strides)
                    copy = Copy.simplest(buffer.address + at, address, dims, (size, size))
                    self._start_strided_copy(target.gpu, copy, size, TO_GPU)
                    at += staged.nbytes
            finally:
                self.release_pinned(buffer)

    def get(self, source: Memory, dim_order: Shape, start: int, into: NDArray[np.uint8]) -> None:
        """Fill `into` with a tensor's bytes from `start` on, as if it were little-endian and dense.

        From a GPU the copy is only started: `drain` before reading `into`.
        """
        size = ELEMENT_SIZES[source.dtype]
        shape = tuple(source.shape[dim] for dim in dim_order) or (1,)
        strides = tuple(source.strides[dim] for dim in dim_order) or (size,)
        at = 0
        for first, box in boxes(shape, start // size, (start + len(into)) // size):
            offset = offset_of(first, strides)
            if source.gpu is None:
                values = fixed(
                    source.host_elements(offset, box, strides), source.dtype, Fixes(source.big_endian)
                )
                np.copyto(np.ndarray(box, values.dtype, into, at), values)
            else:
                values = np.ndarray(box, raw_dtype(source.dtype), into, at)
                self._fetch(source.gpu, source.address + offset, strides, values)
            at += math.prod(box) * size

    def _fetch(self, gpu: int, address: int, strides: Shape, into: NDArray[Any]) -> None:
        """A pitch cannot be negative or zero, so reversing and broadcasting are left to the host."""
        size = into.itemsize
        shape = tuple(n if stride else 1 for n, stride in zip(into.shape, strides, strict=True))
        backwards = tuple(dim for dim, stride in enumerate(strides) if stride < 0 and shape[dim] > 1)
        address += sum((shape[dim] - 1) * strides[dim] for dim in backwards)
        staged = into.reshape(-1)[: math.prod(shape)].reshape(shape)
        dims = map(Dim, shape, map(abs, strides), staged.strides)
        copy = Copy.simplest(address, staged.ctypes.data, dims, (size, size))
        self._start_strided_copy(gpu, copy, size, TO_HOST)
        if backwards or shape != into.shape:
            self.drain()
            np.copyto(into, np.flip(staged, backwards).copy())
