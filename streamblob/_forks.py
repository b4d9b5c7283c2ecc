"""What a forked child inherits still belongs to its parent, which may be writing it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

_withheld: set[int] = set()


class Owner:
    """The process that made something."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_here(self) -> bool:
        return self._pid == os.getpid()

    def require(self, what: str) -> None:
        if not self.is_here:
            raise RuntimeError(f"{what} belongs to the process that this one was forked from")


@contextmanager
def withheld_from_children(descriptor: int) -> Iterator[None]:
    """In a child it leads nowhere, so that the child neither flushes a buffer into it nor holds its lock."""
    _withheld.add(descriptor)
    try:
        yield
    finally:
        _withheld.discard(descriptor)


def _disconnect() -> None:
    while _withheld:
        with open(os.devnull, "r+b", buffering=0) as nowhere:
            os.dup2(nowhere.fileno(), _withheld.pop(), inheritable=False)


os.register_at_fork(after_in_child=_disconnect)
