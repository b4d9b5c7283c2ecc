"""The `TensorBlob` that loads deliver."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from .._tensors.blob import TensorBlob
from .._tensors.info import TensorInfo
from .._tensors.memory import Memory, framework_of
from .allocate import allocate
from .caller import Caller
from .placement import Place, Placement, require_dtype
from .transfers import Transfers


class LoadedBlob(TensorBlob):
    def __init__(self, info: TensorInfo, memory: Memory, device: str) -> None:
        super().__init__(info, memory.owner, device)
        self._memory = memory

    @property
    def data_ptr(self) -> int:
        return self._memory.address

    def to(self, device: str, *, framework: str | None = None) -> TensorBlob:
        mine = framework_of(self.array)
        placement = Placement(device, framework or ("torch" if mine == "torch" else None))
        place = placement.place_of(self.info)
        if (place.device, place.framework) == (self.device, mine):
            return self
        require_dtype(self.info, place)
        source = self._memory
        if place.device == "cpu" and source.gpu is None:
            return LoadedBlob(self.info, self._copy(place, placement.caller), place.device)
        caller = Caller.capture(None, place.framework)
        # On another thread, so that the caller's current GPU need not be switched and switched back.
        with ThreadPoolExecutor(1, "streamblob") as thread:
            copying = thread.submit(self._copy, place, caller)
        return LoadedBlob(self.info, copying.result(), place.device)

    def _copy(self, place: Place, caller: Caller) -> Memory:
        source, target = self._memory, allocate(self.info, place, caller)
        gpu = source.gpu if target.gpu is None else target.gpu
        if gpu is None:
            np.copyto(np.asarray(target.host_bytes()), np.asarray(source.host_bytes()))
        elif self.nbytes:
            with Transfers(caller, buffer_size=0, buffers=0, workers=0, streams=1) as transfers:
                transfers.wait_for_caller([source.gpu, target.gpu])
                transfers.copy_whole(gpu, target, source, self.nbytes)
        return target
