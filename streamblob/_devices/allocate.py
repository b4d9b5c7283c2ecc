"""Allocates each tensor whole, in the framework and on the device that were asked for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._tensors.dtypes import numpy_dtype, raw_dtype
from .._tensors.info import Shape, TensorInfo, dense_strides
from .._tensors.memory import Memory
from ..errors import DeviceError
from . import cuda
from .caller import Caller
from .pages import out_of_memory
from .placement import Place

# From the bytes that are set aside for a tensor, if any, to its array and address.
_Maker = Callable[[NDArray[np.uint8] | None], tuple[Any, int]]

# A tiny tensor that is kept holds on to its block, so a block is no more than a page.
_TINY_BYTES, _BLOCK_BYTES, _TINY_ALIGNMENT, _MANY = 1024, 4096, 16, 256


def allocate(info: TensorInfo, place: Place, caller: Caller) -> Memory:
    """Uninitialised memory, whose `owner` is the array. On a GPU, queued work may still be using it."""
    (array,), (address,) = allocate_all([info.name], [0], {0: (info, place)}, caller, {})
    strides = dense_strides(info.shape, info.dim_order, info.element_size)
    return Memory(array, address, info.dtype, info.shape, strides, place.gpu)


def allocate_all(
    names: Sequence[str],
    kind: Sequence[int],
    kinds: Mapping[int, tuple[TensorInfo, Place]],
    caller: Caller,
    shares: Mapping[int, NDArray[np.uint8]],
) -> tuple[list[Any], list[int]]:
    """An array and its address for each name. `shares` are the bytes of those that lie in a slab."""
    counts = Counter(kind)
    makers = {number: _maker(info, place, caller, counts[number]) for number, (info, place) in kinds.items()}
    arrays: list[Any] = []
    addresses: list[int] = []
    try:
        for at, number in enumerate(kind):
            array, address = makers[number](shares.get(at))
            arrays.append(array)
            addresses.append(address)
    except (MemoryError, RuntimeError) as error:
        name, (info, place) = names[len(arrays)], kinds[kind[len(arrays)]]
        # On the host, torch says that it is out of memory with a plain RuntimeError.
        if (place.gpu is not None or cuda.is_cuda_error(error)) and not cuda.is_out_of_memory(error):
            raise DeviceError(f"could not allocate {name!r} on {place.device}: {error}") from error
        raise out_of_memory(f"{place.device} is out of memory at {name!r} ({info.nbytes} bytes)") from error
    return arrays, addresses


def _maker(info: TensorInfo, place: Place, caller: Caller, count: int) -> _Maker:
    shape, is_numpy = info.shape, place.framework == "numpy"
    dtype = numpy_dtype(info.dtype) if is_numpy and not place.holds_bits else raw_dtype(info.dtype)
    strides = dense_strides(shape, info.dim_order, info.element_size) if info.nbytes else None

    def numpy_array(ours: NDArray[np.uint8] | None) -> tuple[Any, int]:
        array = np.ndarray(shape, dtype, ours, 0, strides)
        return array, array.ctypes.data

    def any_array(ours: NDArray[np.uint8] | None) -> tuple[Any, int]:
        if place.gpu is not None:
            cuda.use_gpu(place.gpu)
        elif place.pinned:
            ours = _pinned_bytes(info.nbytes, caller)
        if is_numpy:
            return numpy_array(ours)
        if place.framework == "torch":
            tensor = _torch_tensor(info, place, caller, ours)
            return tensor, tensor.data_ptr()
        assert place.gpu is not None
        array = _cupy_array(info, place.gpu, caller)
        return array, array.data.ptr

    if not (is_numpy and place.is_pageable):
        return any_array
    # A block has one dimension more, and NumPy 1 allows 32.
    if strides is not None and info.nbytes <= _TINY_BYTES and count >= _MANY and info.ndim < 32:
        tiny = _tiny_arrays(shape, dtype, strides, info.nbytes)
        return lambda ours: numpy_array(ours) if ours is not None else next(tiny)
    return numpy_array


def _tiny_arrays(shape: Shape, dtype: Any, strides: Shape, nbytes: int) -> Iterator[tuple[Any, int]]:
    """They share blocks, since asking an array for its address takes longer than all else that it needs."""
    room = nbytes + -nbytes % _TINY_ALIGNMENT
    count = _BLOCK_BYTES // room
    indexes = [(at, ...) for at in range(count)]
    while True:
        block = np.ndarray((count, *shape), dtype, np.empty(_BLOCK_BYTES, np.uint8), 0, (room, *strides))
        first = block.ctypes.data
        yield from zip(map(block.__getitem__, indexes), range(first, first + count * room, room), strict=True)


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
