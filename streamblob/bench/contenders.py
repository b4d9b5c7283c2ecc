"""Every row of the table: the limits, our loads, the baseline and the peers."""

from __future__ import annotations

import asyncio
import json
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import aiofiles
import numpy as np

from .. import sync
from .._api.sources import Verify
from .._devices import cuda
from .._resources import usable_cores
from .._tensors.dtypes import numpy_dtype
from . import limits
from .machine import gpu_index
from .peers import PEERS
from .task import Contender, Load, Task, Tensors

OURS = "streamblob"
_MAX_THREADS = 32


def _threads() -> int:
    return min(_MAX_THREADS, usable_cores())


def _size(task: Task) -> int:
    return sum(map(os.path.getsize, task.files))


def _reading(threads: int | None = None, **how: bool) -> Callable[[Task], Callable[[], Any]]:
    return lambda task: partial(limits.read_files, task.files, threads or _threads(), **how)


def _streamblob(verify: Verify, task: Task) -> Load:
    return partial(
        sync.load,
        task.checkpoint.source,
        format=task.checkpoint.format,
        device=task.device,
        framework=task.framework,
        verify=verify,
    )


def _aiofiles_loop(task: Task) -> Load:
    """What one would write first: await each tensor's bytes in turn."""
    with sync.open(task.checkpoint.source, format=task.checkpoint.format) as checkpoint:
        infos = checkpoint.tensors
    place = cuda.cupy().asarray if task.on_gpu else np.asarray
    tensors: dict[str, Any] = {}

    async def read(path: str) -> None:
        async with aiofiles.open(path, "rb") as file:
            length = int.from_bytes(await file.read(8), "little")
            for name, entry in json.loads(await file.read(length)).items():
                if name in infos:
                    start, end = entry["data_offsets"]
                    await file.seek(8 + length + start)
                    values = np.frombuffer(await file.read(end - start), numpy_dtype(infos[name].dtype))
                    tensors[name] = place(values.reshape(infos[name].shape))

    def load() -> Tensors:
        nonlocal tensors
        for path in task.files:
            asyncio.run(read(path))
        loaded, tensors = tensors, {}
        return loaded

    return load


def _limit(key: str, label: str, prepare: Callable[[Task], Callable[[], Any]], **where: Any) -> Contender:
    return replace(Contender(f"limit-{key}", label, "limit", prepare, cache="warm"), **where)


CONTENDERS = {
    each.key: each
    for each in (
        _limit("direct-4", "storage, 4 direct readers", _reading(4, direct=True), cache="cold"),
        _limit("direct-16", "storage, 16 direct readers", _reading(16, direct=True), cache="cold"),
        _limit("buffered-16", "storage, 16 buffered readers", _reading(16), cache="cold"),
        _limit("read", "read from the page cache", _reading()),
        _limit("crc32", "CRC32", lambda task: limits.checksums(_size(task), _threads())),
        _limit("fresh", "read + CRC32 into new memory", _reading(checksum=True, keep=True), on="cpu"),
        _limit("staged", "read + CRC32", _reading(checksum=True), on="cuda"),
        _limit(
            "h2d",
            "H2D from pinned memory",
            lambda task: limits.copies_to_gpu(_size(task), gpu_index(task.device)),
            on="cuda",
        ),
        Contender(OURS, "streamblob, verified", "streamblob", partial(_streamblob, "require"), verified=True),
        Contender(
            "streamblob-unverified", "streamblob, unverified", "streamblob", partial(_streamblob, "off")
        ),
        Contender("aiofiles", "aiofiles loop", "baseline", _aiofiles_loop, "safetensors", ("aiofiles",)),
        *PEERS,
    )
}
