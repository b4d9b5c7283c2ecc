"""Allocates each tensor whole, in the framework and on the device that were asked for."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._tensors.dtypes import numpy_dtype
from .._tensors.info import TensorInfo, dense_strides
from .._tensors.memory import Memory
from ..errors import DeviceError
from . import cuda
from .caller import Caller
from .pages import HUGE_PAGE, advise_huge_pages
from .placement import Place
from .slab import Slab


def allocate(info: TensorInfo, place: Place, caller: Caller, slab: Slab | None = None) -> Memory:
    """Uninitialised memory, whose `owner` is the array. On a GPU, queued work may still be using it."""
    strides = dense_strides(info.shape, info.dim_order, info.element_size)
    try:
        ours = None
        if place.gpu is not None:
            cuda.use_gpu(place.gpu)
        elif place.pinned:
            ours = _pinned_bytes(info.nbytes, caller)
        elif slab:
            ours = slab.take(info.nbytes)
        if place.framework == "torch":
            array = _torch_tensor(info, place, caller, ours)
            address = array.data_ptr()
        elif place.gpu is not None:
            array = _cupy_array(info, place.gpu, caller)
            address = array.data.ptr
        else:
            array = np.ndarray(info.shape, numpy_dtype(info.dtype), ours, 0, strides if info.nbytes else None)
            address = array.__array_interface__["data"][0]
    except (MemoryError, RuntimeError) as error:
        # On the host, torch says that it is out of memory with a plain RuntimeError.
        if (place.gpu is not None or cuda.is_cuda_error(error)) and not cuda.is_out_of_memory(error):
            raise DeviceError(f"could not allocate {info.name!r} on {place.device}: {error}") from error
        raise DeviceError(
            f"{place.device} is out of memory at {info.name!r} ({info.nbytes} bytes). Free some, or load"
            " less: select fewer tensors, use a smaller dtype, stream, or spread them with a device function"
        ) from error
    if info.nbytes >= HUGE_PAGE and place.gpu is None and ours is None:
        advise_huge_pages(address, info.nbytes)
    return Memory(array, address, info.dtype, info.shape, strides, place.gpu)


def _cupy_array(info: TensorInfo, gpu: int, caller: Caller) -> Any:
    # The pool files a block under the stream that is current now, and the tensor is the caller's.
    with caller.cupy_stream(gpu):
        array = cuda.cupy().empty(tuple(info.shape[dim] for dim in info.dim_order), numpy_dtype(info.dtype))
    if info.dim_order == tuple(range(info.ndim)):
        return array
    return array.transpose([info.dim_order.index(dim) for dim in range(info.ndim)])


def _torch_tensor(info: TensorInfo, place: Place, caller: Caller, ours: NDArray[np.uint8] | None) -> Any:
    import torch

    dtype = getattr(torch, info.dtype)
    with torch.inference_mode(caller.inference_mode):
        if place.gpu is not None:
            with torch.cuda.stream(caller.torch_streams.get(place.gpu)):
                return torch.empty_strided(info.shape, info.strides, dtype=dtype, device=place.device)
        if ours is not None:
            return torch.frombuffer(ours, dtype=dtype).as_strided_(info.shape, info.strides)
        return torch.empty_strided(info.shape, info.strides, dtype=dtype, device="cpu")


def _pinned_bytes(nbytes: int, caller: Caller) -> NDArray[np.uint8] | None:
    """Exactly this much: the pools of CuPy and torch would round it up to a power of two."""
    if not nbytes:
        return None
    api = cuda.cupy().cuda
    cuda.use_gpu(caller.current_gpu)
    try:
        pointer = api.PinnedMemoryPointer(api.PinnedMemory(nbytes, cuda.PORTABLE), 0)
    except api.runtime.CUDARuntimeError as error:
        cuda.warn_pinning_refused(error)
        return None
    return np.frombuffer(pointer, np.uint8, nbytes)
