"""Host pages. The first touch of fresh memory costs more than a checksum, and huge pages cut that."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

HUGE_PAGE = 2 << 20
HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")
_MADV_WIPEONFORK = 18


@cache
def _madvise() -> Any:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return madvise


def advise_huge_pages(address: int, nbytes: int) -> None:
    """Ask for huge pages wherever one fits whole in this range. It is only a hint."""
    start = address + -address % HUGE_PAGE
    length = (address + nbytes - start) // HUGE_PAGE * HUGE_PAGE
    if length > 0 and HAS_HUGE_PAGES:
        _madvise()(start, length, mmap.MADV_HUGEPAGE)


def releaser(address: int, nbytes: int) -> Callable[[], object]:
    """A function that frees these pages and leaves their addresses mapped. It works at exit too."""
    return partial(_madvise(), address, nbytes, mmap.MADV_DONTNEED)


def withhold_from_children(address: int, nbytes: int) -> None:
    """Give a forked child zeros in place of these pages.

    Otherwise a fork must copy them if they are pinned or, on older kernels, shares them until this
    process's next write moves it to pages that the GPU does not read.
    """
    if sys.platform == "linux":
        _madvise()(address, nbytes, _MADV_WIPEONFORK)


def aligned_bytes(nbytes: int) -> NDArray[np.uint8]:
    """Untouched memory on a huge page's boundary, which goes back to the system when it is dropped."""
    mapped = np.frombuffer(mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE), np.uint8)
    skip = -mapped.ctypes.data % HUGE_PAGE
    advise_huge_pages(mapped.ctypes.data + skip, nbytes)
    return mapped[skip : skip + nbytes]
