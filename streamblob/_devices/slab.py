"""Host tensors side by side in huge pages, each of which still frees its own bytes.

Allocated one by one, every tensor begins and ends in small pages, whose faults take as long as all the
rest of a load.
"""

from __future__ import annotations

import mmap
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from .pages import HAS_HUGE_PAGES, HUGE_PAGE, aligned_bytes, releaser, stop_huge_pages

# Whole pages waste at most an eighth of such a tensor.
MIN_SHARE_BYTES = 16 * mmap.PAGESIZE
# Vector loads and other libraries count on this much.
_TENSOR_ALIGNMENT = 64


class Slab:
    """One mapping for the large tensors of a batch."""

    def __init__(self) -> None:
        self._pages: NDArray[np.uint8] | None = None
        self._used = 0

    def share_out(self, tensors: Mapping[int, tuple[int, int]]) -> dict[int, NDArray[np.uint8]]:
        """The bytes of each tensor, given its size and its offset in its file; none if they are few.

        Where it can, a tensor begins at the same place in a page as in its file, so that the disk can
        write straight into it.
        """
        places = {}
        for key, (nbytes, offset) in tensors.items():
            skip = 0 if offset % _TENSOR_ALIGNMENT else offset % mmap.PAGESIZE
            end = self._used + skip + nbytes + -(skip + nbytes) % mmap.PAGESIZE
            places[key], self._used = (self._used, end, skip, nbytes), end
        if self._used < HUGE_PAGE or not HAS_HUGE_PAGES:
            return {}
        self._pages = pages = aligned_bytes(self._used + -self._used % HUGE_PAGE)
        first = pages.ctypes.data
        return {
            key: np.asarray(_Share(pages, first + start, end - start, *within))
            for key, (start, end, *within) in places.items()
        }

    def close(self) -> None:
        """Call once it is filled. Otherwise the kernel, to make huge pages, would refill freed ones."""
        if self._pages is not None:
            stop_huge_pages(self._pages.ctypes.data, len(self._pages))
            releaser(self._pages.ctypes.data + self._used, len(self._pages) - self._used)()
            self._pages = None


class _Share:
    """One tensor's pages, which go back to the system with the last view of them."""

    __slots__ = ("__array_interface__", "_release", "_slab")

    def __init__(self, slab: NDArray[np.uint8], address: int, length: int, skip: int, nbytes: int) -> None:
        self._slab = slab
        self.__array_interface__ = {
            "data": (address + skip, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }
        self._release = releaser(address, length)

    def __del__(self) -> None:
        self._release()
