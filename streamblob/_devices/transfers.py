"""A call's copy streams, and the bounded set of pinned buffers that its workers share out."""

from __future__ import annotations

import ctypes
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .. import _native
from .._tensors.memory import Memory
from . import cuda
from .caller import Caller
from .staging import KEPT, Buffer, pinned_buffer

_MAX_JOBS_SIZE = 256 << 10


def jobs_size(buffer_size: int) -> int:
    """The room for a kernel's jobs, which follows the bytes in a pinned buffer."""
    return max(_native.MIN_JOBS_SIZE, min(_MAX_JOBS_SIZE, buffer_size // 256 * 16))


class Staging:
    """What one worker brings to the native loop: scratch, a ring of pinned buffers, and handles on GPUs."""

    def __init__(self, number: int, buffer_size: int, ring_size: int) -> None:
        self.number = number
        self.ring_size = ring_size
        self.scratch: Buffer | None = None
        self.workspace: Buffer | None = None
        self.outputs: list[Buffer] = []
        self.ring: list[Buffer] = []
        self.native = _native.Worker(buffer_size=buffer_size, jobs_size=jobs_size(buffer_size))

    def provide(self, *, scratch: bool, workspace: bool) -> None:
        if scratch and not self.scratch:
            self.scratch = Buffer(self.native.buffer_size)
            self.native.scratch = self.scratch.address
        if workspace and not self.workspace:
            self.workspace = Buffer(_native.WORKSPACE)
            self.native.workspace = self.workspace.address


class Transfers:
    """It alone refers to CuPy's streams and events, so that it can drop each with its own GPU current.

    CuPy destroys them on whatever GPU is current, which would start a context on GPU 0 in every rank.

    Attributes:
        kernels: by GPU, the kernel that is to unpack, cast and scatter there. It is dropped if the GPU has
            no memory for it, and then the CPU does the work.
    """

    def __init__(self, caller: Caller, *, buffer_size: int, buffers: int, workers: int, streams: int) -> None:
        self.caller = caller
        self.kernels: dict[int, int] = {}
        self._buffer_size, self._jobs_size = buffer_size, jobs_size(buffer_size)
        self._gpu_buffers: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._ring_sizes = [
            min(buffers // workers + (n < buffers % workers), _native.MAX_PINNED) for n in range(workers)
        ]
        self._stream_count = streams
        self._streams: dict[int, list[Any]] = {}
        self._events: dict[int, list[Any]] = defaultdict(list)
        self._all: list[Staging] = []
        self._idle: list[Staging] = []
        self._lock = threading.RLock()

    def __enter__(self) -> Transfers:
        return self

    def __exit__(self, *error: object) -> None:
        buffers = [buffer for staging in self._all for buffer in (*staging.ring, *staging.outputs)]
        self._all, self._idle = [], []
        with cuda.cuda_errors():
            for gpu in list(self._streams):
                cuda.use_gpu(gpu)
                for address, stream in self._gpu_buffers.pop(gpu, []):
                    # It fails only on a GPU whose failure is being raised already.
                    with suppress(RuntimeError):
                        cuda.cupy().cuda.runtime.freeAsync(address, stream)
                self._events.pop(gpu, []).clear()
                self._streams.pop(gpu).clear()
            KEPT.keep([buffer for buffer in buffers if buffer.pinned_on is not None])

    def _use(self, gpu: int) -> None:
        with self._lock:
            if gpu not in self._streams:
                cuda.require_gpu(gpu)
            cuda.use_gpu(gpu)
            streams = self._streams.setdefault(gpu, [])
            while len(streams) < self._stream_count:
                streams.append(cuda.cupy().cuda.Stream(non_blocking=True))

    def _new_event(self, gpu: int) -> int:
        # An event that blocks lets the core sleep; synchronizing the stream would spin on it.
        with self._lock:
            self._events[gpu].append(cuda.cupy().cuda.Event(block=True, disable_timing=True))
            return int(self._events[gpu][-1].ptr)

    def wait_for_caller(self, gpus: Iterable[int | None]) -> None:
        """Order all later copies after what the caller has queued on these GPUs.

        Needed after each allocation too: a pool may hand out a block that queued kernels still use.
        """
        for gpu in {gpu for gpu in gpus if gpu is not None}:
            with cuda.cuda_errors(), self._lock:
                self._use(gpu)
                # The first event of each GPU serves this alone. A wait binds to its latest record.
                if not self._events[gpu]:
                    self._new_event(gpu)
                for theirs in self.caller.streams(gpu):
                    self._events[gpu][0].record(theirs)
                    for number in range(self._stream_count):
                        self._streams[gpu][number].wait_event(self._events[gpu][0])

    def is_pinned(self, gpu: int, address: int, nbytes: int) -> bool:
        with cuda.cuda_errors():
            self._use(gpu)
            return cuda.is_pinned(address, nbytes)

    @contextmanager
    def staging(self) -> Iterator[Staging]:
        """No more are out at once than there are workers."""
        with self._lock:
            if not self._idle:
                self._all.append(Staging(len(self._all), self._buffer_size, self._ring_sizes[len(self._all)]))
                self._idle.append(self._all[-1])
            staging = self._idle.pop()
        try:
            yield staging
        finally:
            with self._lock:
                self._idle.append(staging)

    def outputs_of(self, staging: Staging, gpu: int | None, count: int) -> list[Buffer]:
        """The buffers in which a worker gathers what it is to write, and then packs it."""
        size = self._buffer_size + self._jobs_size
        while len(staging.outputs) < count:
            with cuda.cuda_errors():
                staging.outputs.append(
                    Buffer(size) if gpu is None or staging.outputs else pinned_buffer(size, gpu)
                )
        return staging.outputs

    def connect(self, staging: Staging, gpus: Iterable[int], buffers: int) -> None:
        """Ready a worker for GPUs that have waited for the caller, with a use for this many buffers.

        Each worker pins its own, so pinning overlaps the others' reads.
        """
        native = staging.native
        for gpu in gpus:
            with cuda.cuda_errors():
                while len(staging.ring) < min(buffers, staging.ring_size):
                    staging.ring.append(pinned_buffer(self._buffer_size + self._jobs_size, gpu))
                    native.pinned[len(staging.ring) - 1] = staging.ring[-1].address
                    native.pinned_count = len(staging.ring)
                if not native.gpus[gpu]:
                    self._use(gpu)
                    native.driver = ctypes.pointer(cuda.driver())
                    native.gpus[gpu] = ctypes.pointer(self._handles(staging, gpu))

    def _handles(self, staging: Staging, gpu: int) -> _native.Gpu:
        # Making the events first also makes the GPU's context this thread's.
        handles = _native.Gpu(drained=self._new_event(gpu))
        handles.freed[: staging.ring_size] = [self._new_event(gpu) for _ in range(staging.ring_size)]
        handles.context = cuda.cupy().cuda.driver.ctxGetCurrent()
        handles.stream = self._streams[gpu][staging.number % self._stream_count].ptr
        if kernel := self.kernels.get(gpu):
            runtime = cuda.cupy().cuda.runtime
            size = self._buffer_size + self._jobs_size + _native.GPU_WORKSPACE
            try:
                # Not from the framework's pool, which would keep it.
                handles.buffer = runtime.mallocAsync(size, handles.stream)
            except runtime.CUDARuntimeError:
                self.kernels.pop(gpu, None)
            else:
                handles.kernel = kernel
                with self._lock:
                    self._gpu_buffers[gpu].append((handles.buffer, handles.stream))
        return handles

    def copy_whole(self, gpu: int, target: Memory, source: Memory, nbytes: int) -> None:
        """One direct copy on this GPU's stream. It has ended when this returns."""
        runtime = cuda.cupy().cuda.runtime
        with cuda.cuda_errors():
            self._use(gpu)
            stream = self._streams[gpu][0].ptr
            if source.gpu is None or source.gpu == gpu:
                kind = (
                    cuda.TO_GPU
                    if source.gpu is None
                    else cuda.TO_HOST
                    if target.gpu is None
                    else cuda.WITHIN_GPU
                )
                runtime.memcpyAsync(target.address, source.address, nbytes, kind, stream)
            else:
                # Without peer access, a plain copy between GPUs works only for memory from cudaMalloc.
                self._streams[source.gpu][0].synchronize()
                runtime.memcpyPeerAsync(target.address, gpu, source.address, source.gpu, nbytes, stream)
            self._streams[gpu][0].synchronize()
