"""A state dict for transformers whose tensors are still being read."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .. import StreamBlobError, TensorBlob, TensorInfo

_NUMBER = re.compile(r"\d+")


def in_asking_order(tensors: Mapping[str, TensorInfo]) -> list[str]:
    """The order in which transformers asks: by the parts of a name, numbers by their value."""

    return sorted(tensors, key=lambda name: _NUMBER.sub(lambda number: number[0].zfill(20), name).split("."))


class Arrivals:
    """Hands each tensor of a stream over and forgets it, so that one that is cast or fused is freed.

    Attributes:
        error: the first failure, which transformers may catch and reword.
    """

    def __init__(self, blobs: Iterator[TensorBlob], read_again: Callable[[str], torch.Tensor]) -> None:
        self.error: StreamBlobError | None = None
        self._blobs = blobs
        self._read_again = read_again
        self._early: dict[str, torch.Tensor] = {}
        self._taken: set[str] = set()
        self._lock = threading.Lock()

    def take(self, name: str) -> torch.Tensor:
        with self._lock:
            if self.error:
                raise self.error
            try:
                if name in self._taken:
                    return self._read_again(name)
                while name not in self._early:
                    blob = next(self._blobs)
                    self._early[blob.name] = blob.array
            except StreamBlobError as error:
                self.error = error
                raise
            self._taken.add(name)
            return self._early.pop(name)


class Arriving:
    """One value of that state dict. transformers fetches it by indexing, as it does a safetensors slice."""

    def __init__(self, info: TensorInfo, arrivals: Arrivals) -> None:
        self.shape = torch.Size(info.shape)
        self.dtype: torch.dtype = getattr(torch, info.dtype)
        self._name = info.name
        self._arrivals = arrivals

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._arrivals.take(self._name)[index]
