"""`start_save`: a save that goes on while training does."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

from .._io.locate import locate
from .._report import Report
from .._save.destination import Destination
from .._tuning import Tuning
from .._workers import in_worker
from .bridge import Progress
from .in_memory import InMemory
from .jobs import Job
from .saving import save_to
from .snapshots import host_copy
from .sources import StorageOptions, Target


@cache
def _executor() -> ThreadPoolExecutor:
    # One thread, so that of two saves to one path the later one wins. Python waits for it at exit.
    return ThreadPoolExecutor(1, "streamblob-save")


os.register_at_fork(after_in_child=_executor.cache_clear)


def start_save(
    target: Target,
    values: Any,
    *,
    metadata: Mapping[str, Any] | None = None,
    chunk_size: int | str | None = None,
    max_shard_size: int | str | None = None,
    tuning: Tuning | None = None,
    progress: Progress | None = None,
    format: str | None = None,
    storage_options: StorageOptions = None,
) -> Future[Report]:
    """Take a `snapshot`, then `save` it in the background. The values may change once this returns.

    Saves run one at a time, in the order in which they were started, and the interpreter waits for
    them before it exits. Each holds its snapshot until it ends. `progress` is called on their thread.

    Raises:
        FormatError: the format cannot hold a value. Failures to write come through the future.
    """
    destination = Destination(
        locate(target, storage_options),
        format_name=format,
        chunk_size=chunk_size,
        max_shard_size=max_shard_size,
        tuning=tuning,
    )
    origin = InMemory(values, "off", tuning)

    async def checked_copy() -> Any:
        await in_worker(destination.settle)
        await in_worker(destination.lay_out, origin.values.items, origin.values.tree, metadata or {})
        return await host_copy(origin, tuning)

    job = save_to(destination, Job(checked_copy).run_blocking(), metadata, progress)
    future = _executor().submit(job.run_blocking)
    future.add_done_callback(_log_failure)
    return future


def _log_failure(future: Future[Report]) -> None:
    # A training loop that never asks for the result must still hear that it has no checkpoint.
    if not future.cancelled() and (error := future.exception()):
        logging.getLogger("streamblob").error("a background save failed: %s", str(error))
