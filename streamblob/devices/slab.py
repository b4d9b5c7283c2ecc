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
# The addresses that one kept tensor can hold on to. Only pages that are touched take memory.
_MAPPING_BYTES = 256 << 20


class Slab:
    """Room for one call's tensors of these sizes, to be taken in any order and on any thread."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self._untaken = sum(_in_whole_pages(nbytes) for nbytes in sizes if nbytes >= _MIN_BYTES)
        self._pays = HAS_HUGE_PAGES and self._untaken >= HUGE_PAGE
        self._rest = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> NDArray[np.uint8] | None:
        """None if this tensor is better left to its framework."""
        if nbytes < _MIN_BYTES or not self._pays:
            return None
        length = _in_whole_pages(nbytes)
        with self._lock:
            if length > len(self._rest):
                try:
                    self._rest = aligned_bytes(max(length, min(self._untaken, _MAPPING_BYTES)))
                except OSError as error:
                    raise MemoryError from error
            pages, self._rest = self._rest[:length], self._rest[length:]
            self._untaken -= length
        return np.asarray(_Share(pages, nbytes))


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
