"""The pipeline's sizes and counts, and their defaults for this machine."""

from __future__ import annotations

import math
import os
import sys
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ._devices.caller import Caller
from ._devices.staging import KEPT_PINNED_BYTES
from ._devices.transfers import Transfers
from ._io.base import ALIGNMENT

# Every chunk and buffer is a multiple of the widest element, so that none ends inside one.
GRAIN = 16
# A 4 MiB record with its header. Larger buffers fall out of the cache between read and checksum,
# and smaller ones queue for the GIL.
_BUFFER_SIZE = (4 << 20) + 4096
_RUN_SIZE = 64 << 20
_MIN_WORKERS, _MAX_WORKERS, _REMOTE_WORKERS = 4, 16, 28
_SPARE_BUFFERS = 4


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Overrides for the pipeline. What is left as None suits the machine and the source.

    Attributes:
        workers: threads that read, checksum and start copies.
        buffer_size: the most bytes in one read.
        buffers: how many pinned staging buffers a call may use.
        run_size: how many bytes a worker is given at a time.
        read_ahead: how far `stream` and `convert` may be ahead of their consumer, in bytes.
        streams: CUDA copy streams for each GPU.
        direct_io: bypass the page cache always, never, or (None) for what is not cached, unless
            this is one of several ranks, which should share the cache.
    """

    workers: int | None = None
    buffer_size: int | None = None
    buffers: int | None = None
    run_size: int | None = None
    read_ahead: int = 256 << 20
    streams: int = 2
    direct_io: bool | None = None

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self) if field.name != "direct_io"):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < 1):
                raise ValueError(f"Tuning.{name} must be a positive integer, not {value!r}")


class Sizes(NamedTuple):
    """A `Tuning` with nothing left open."""

    workers: int
    buffer_size: int
    buffers: int
    run_size: int
    read_ahead: int
    streams: int
    direct_io: bool | None

    @classmethod
    def of(
        cls,
        tuning: Tuning | None,
        *,
        nbytes: int = 0,
        remote: bool = False,
        cold: bool = False,
        chunk_size: int = 0,
        streaming: bool = False,
    ) -> Sizes:
        """`nbytes` is the whole job, which is cut so that every worker has some of it until the end."""
        tuning = tuning or Tuning()
        # A disk is fast only while many reads wait on it, however few the cores.
        local_workers = _MAX_WORKERS if cold else max(_MIN_WORKERS, min(_MAX_WORKERS, usable_cores()))
        workers = tuning.workers or (_REMOTE_WORKERS if remote else local_workers)
        buffer_size = round_up(max(tuning.buffer_size or _BUFFER_SIZE, chunk_size))
        affordable = max(1, KEPT_PINNED_BYTES // (buffer_size + 2 * ALIGNMENT))
        under_way = min(nbytes // 4, tuning.read_ahead) if streaming else nbytes // 4
        run_size = buffer_size if remote else max(buffer_size, min(_RUN_SIZE, under_way // workers))
        return cls(
            workers,
            buffer_size,
            tuning.buffers or min(workers + _SPARE_BUFFERS, affordable),
            tuning.run_size or run_size,
            tuning.read_ahead,
            tuning.streams,
            False if tuning.direct_io is None and _ranks_share_the_cache() else tuning.direct_io,
        )

    def transfers(self, caller: Caller) -> Transfers:
        return Transfers(
            caller,
            buffer_size=self.buffer_size + 2 * ALIGNMENT,
            buffers=self.buffers,
            workers=self.workers,
            streams=self.streams,
        )


def _ranks_share_the_cache() -> bool:
    """Reads past the page cache would fetch the same bytes once for each rank on this machine."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        return os.environ["LOCAL_WORLD_SIZE"] != "1"
    # Launchers other than torchrun, such as vLLM's, do not say which ranks are neighbours.
    ranks: Any = sys.modules.get("torch.distributed")
    return hasattr(ranks, "get_world_size") and ranks.is_initialized() and ranks.get_world_size() > 1


def round_up(nbytes: int) -> int:
    return nbytes + -nbytes % GRAIN


def usable_cores() -> int:
    """The cores that this process may use: a container often sees many more than it is allowed."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(visible, _cgroup_quota() or visible)


@cache
def _cgroup_quota() -> int | None:
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):
        return None
