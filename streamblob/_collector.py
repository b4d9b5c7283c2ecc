"""Pauses the garbage collector, which would go over millions of new containers again and again."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

# The threshold to go back to, once for each pause that changed it.
_usual: list[int] = []


@contextmanager
def collector_paused() -> Iterator[None]:
    """Where pauses overlap, the end of the first ends them all."""
    # Not `gc.disable`, which is the program's to call, from any thread.
    if not (threshold := gc.get_threshold()[0]):
        yield
        return
    _usual.append(threshold)
    try:
        gc.set_threshold(0)
        yield
    finally:
        _resume()


def _resume() -> None:
    if _usual:
        # Unless the program has chosen another meanwhile.
        if not gc.get_threshold()[0]:
            gc.set_threshold(_usual[0])
        _usual.pop()


os.register_at_fork(after_in_child=_resume)
