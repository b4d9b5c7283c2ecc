"""Host tensors side by side in huge pages, each of which still frees its own bytes.

Allocated one by one, every tensor begins and ends in small pages, whose faults take as long as all the
rest of a load.
"""

from __future__ import annotations

import mmap
import threading
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from .pages import HAS_HUGE_PAGES, HUGE_PAGE, aligned_bytes, releaser

# Whole pages waste at most a sixteenth of such a tensor.
_MIN_BYTES = 16 * mmap.PAGESIZE


class Slab:
    """One mapping for tensors whose sizes are reserved first, and then taken on any thread."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._rest: NDArray[np.uint8] | None = None
        self._lock = threading.Lock()

    def reserve(self, sizes: Iterable[int]) -> None:
        self.nbytes += sum(_in_whole_pages(nbytes) for nbytes in sizes if nbytes >= _MIN_BYTES)

    def take(self, nbytes: int) -> NDArray[np.uint8] | None:
        """None if this tensor is better left to its framework."""
        if nbytes < _MIN_BYTES or self.nbytes < HUGE_PAGE or not HAS_HUGE_PAGES:
            return None
        length = _in_whole_pages(nbytes)
        with self._lock:
            try:
                rest = aligned_bytes(self.nbytes) if self._rest is None else self._rest
            except OSError as error:
                raise MemoryError from error
            self._rest = rest[length:]
        return np.asarray(_Share(rest[:length], nbytes))


class _Share:
    """One tensor's pages, which go back to the system with the last view of them."""

    __slots__ = ("__array_interface__", "_pages", "_release")

    def __init__(self, pages: NDArray[np.uint8], nbytes: int) -> None:
        self._pages = pages
        self.__array_interface__ = pages[:nbytes].__array_interface__
        self._release = releaser(self.__array_interface__["data"][0], len(pages))

    def __del__(self) -> None:
        self._release()


def _in_whole_pages(nbytes: int) -> int:
    return nbytes + -nbytes % mmap.PAGESIZE
