"""The `TensorBlob` that loads deliver."""

from __future__ import annotations

import numpy as np

from ..tensors.blob import TensorBlob
from ..tensors.info import TensorInfo
from ..tensors.memory import Memory, framework_of
from . import cuda
from .allocate import allocate
from .caller import Caller
from .placement import Place, Placement, require_dtype
from .transfers import BY_ADDRESS, TO_GPU, TO_HOST, Transfers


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
        # This is the caller's own thread, which must end on the GPU that it began on.
        began_on = cuda.cupy().cuda.runtime.getDevice()
        try:
            return LoadedBlob(self.info, self._copy(place, Caller.capture(None)), place.device)
        finally:
            cuda.use_gpu(began_on)

    def _copy(self, place: Place, caller: Caller) -> Memory:
        source = self._memory
        target = allocate(self.info, place, caller)
        gpu = target.gpu if source.gpu is None else source.gpu
        if gpu is None:
            np.copyto(np.asarray(target.host_bytes()), np.asarray(source.host_bytes()))
        elif self.nbytes:
            transfers = Transfers(caller, buffer_size=0, buffers=0, workers=0, streams=1)
            transfers.wait_for_caller([source.gpu, target.gpu])
            kind = TO_GPU if source.gpu is None else TO_HOST if target.gpu is None else BY_ADDRESS
            with transfers.lane() as lane:
                if target.gpu is not None and target.gpu != gpu:
                    transfers.streams(target.gpu)[0].synchronize()
                lane.start_copy(gpu, target.address, source.address, self.nbytes, kind)
        return target
