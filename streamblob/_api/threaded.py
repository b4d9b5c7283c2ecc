"""Awaits a function that makes blocking calls, so that a cancel reaches those calls."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeVar

import trio

from .._cancellation import POLL_SECONDS, check_cancelled
from .._io.stalls import AWAITING_LOOP, CallersLoop
from .._meter import Meter
from .._workers import in_worker
from .bridge import STOP, Progress, Stopped
from .jobs import Job

T = TypeVar("T")


async def run_cancellably(
    function: Callable[[Progress | None], T], progress: Progress | None, lock: threading.Lock | None = None
) -> T:
    """`function` is given what passes its progress to the caller's loop, and runs with `lock` held."""
    meter, stop, loop = Meter(), threading.Event(), CallersLoop()
    results: list[T] = []

    def run() -> None:
        while lock and not lock.acquire(timeout=POLL_SECONDS):
            check_cancelled()
        STOP.set(stop)
        AWAITING_LOOP.set(loop)
        try:
            results.append(function(meter.on_progress))
        except Stopped:
            pass
        finally:
            if lock:
                lock.release()

    async def run_then_end(nursery: trio.Nursery) -> None:
        await in_worker(run)
        nursery.cancel_scope.cancel()

    async def work() -> T:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run_then_end, nursery)
            try:
                await trio.sleep_forever()
            finally:
                stop.set()
        await trio.lowlevel.checkpoint()
        return results.pop()

    return await Job(work, meter, progress).run()
