"""The machine's limits, each by the plainest loop that reaches it: no parsing, no plan, no event loop."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from .._devices import cuda
from .._devices.pages import aligned_bytes

BUFFER = 4 << 20
_CACHED = 512 << 10
_RUN = 64 << 20
_H2D_BUFFER = 64 << 20


def _on_threads(work: Callable[[], None], threads: int) -> None:
    with ThreadPoolExecutor(threads) as pool:
        for future in [pool.submit(work) for _ in range(threads)]:
            future.result()


def read_files(
    paths: Sequence[str], threads: int, *, checksum: bool = False, keep: bool = False, direct: bool = False
) -> list[NDArray[np.uint8]]:
    """`preadv` every byte, 4 MiB at a time, or what stays in the core's cache if it is to be summed.

    With `keep` the bytes go to fresh huge pages, which are returned; otherwise each thread reuses a buffer.
    """
    sizes = [os.path.getsize(path) for path in paths]
    kept = [aligned_bytes(size + -size % BUFFER) for size in sizes] if keep else []
    piece = _CACHED if checksum else BUFFER
    run = max(BUFFER, min(_RUN, sum(sizes) // (4 * threads) // BUFFER * BUFFER))
    runs = iter([(file, start) for file, size in enumerate(sizes) for start in range(0, size, run)])

    def work() -> None:
        scratch = aligned_bytes(BUFFER).data[:piece]
        for file, start in runs:
            for offset in range(start, min(start + run, sizes[file]), piece):
                view = kept[file].data[offset : offset + piece] if keep else scratch
                count = os.preadv(descriptors[file], [view], offset)
                if count < min(piece, sizes[file] - offset):
                    raise OSError(f"{paths[file]}: a read at {offset} came back short")
                if checksum:
                    crc32(view[:count])

    with ExitStack() as opened:
        descriptors = []
        for path in paths:
            descriptors.append(os.open(path, os.O_RDONLY | (os.O_DIRECT if direct else 0)))
            opened.callback(os.close, descriptors[-1])
        _on_threads(work, threads)
    return [array[:size] for array, size in zip(kept, sizes, strict=False)]


def checksums(nbytes: int, threads: int) -> Callable[[], None]:
    """Prepare a function that takes the CRC32 of this much, in buffers as fresh from a read as a load's."""
    buffers = [np.random.default_rng(thread).bytes(BUFFER) for thread in range(threads)]

    def run() -> None:
        lengths, unused = _lengths(nbytes, BUFFER), iter(buffers)

        def work() -> None:
            view = memoryview(next(unused))
            for length in lengths:
                crc32(view[:length])

        _on_threads(work, threads)

    return run


def copies_to_gpu(nbytes: int, gpu: int) -> Callable[[], None]:
    """Prepare a function that copies this much to a GPU, from memory that is pinned already."""
    cuda.require_gpu(gpu)
    cuda.use_gpu(gpu)
    cupy = cuda.cupy()
    source = cupy.cuda.PinnedMemory(_H2D_BUFFER, cuda.PORTABLE)
    target = cupy.empty((_H2D_BUFFER,), np.uint8)
    stream = cupy.cuda.Stream(non_blocking=True)

    def run() -> None:
        for length in _lengths(nbytes, _H2D_BUFFER):
            cupy.cuda.runtime.memcpyAsync(target.data.ptr, source.ptr, length, cuda.TO_GPU, stream.ptr)
        stream.synchronize()

    run()
    return run


def _lengths(nbytes: int, most: int) -> Iterator[int]:
    # Threads may share the iterator of a list, and not a generator.
    return iter([min(most, nbytes - start) for start in range(0, nbytes, most)])
