"""The trio producers: they admit batches, hand them to workers, and deliver them in order."""

from __future__ import annotations

import ctypes
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from itertools import count
from typing import Generic, NamedTuple, TypeVar

import trio

from .._devices.caller import Caller
from .._meter import Meter
from .._tuning import Sizes
from .._workers import in_worker
from .batches import Batch, Means
from .read_ahead import ReadAhead

B = TypeVar("B", bound=Batch)

_PROGRESS_SECONDS = 0.1


class _Turn(NamedTuple):
    """One worker's turn at a batch. Whoever ends the last one finishes the batch."""

    batch: Batch
    turns_left: count[int]
    finished: trio.Event


class Schedule(Generic[B]):
    """All of its state is the trio thread's, but for the queue of turns, from which workers take.

    Attributes:
        under_way: the batches that are admitted and not delivered; after a failure, those that were.
    """

    def __init__(
        self,
        sizes: Sizes,
        caller: Caller,
        meter: Meter,
        *,
        max_under_way: int,
        kernels: Mapping[int, int] | None = None,
    ) -> None:
        self.under_way: deque[B] = deque()
        self._means = Means(sizes, sizes.transfers(caller), ctypes.c_int64())
        self._means.transfers.kernels.update(kernels or {})
        self._meter = meter
        self._room = trio.Semaphore(max_under_way)
        self._turns: deque[_Turn] = deque()
        self._producers = 0
        self._delivered = self._reported = 0

    async def run(
        self,
        batches: Iterable[B],
        deliver: Callable[[B], Awaitable[None]] | None = None,
        read_ahead: ReadAhead | None = None,
    ) -> None:
        """`deliver` gets each batch once every check has passed and every copy has ended."""
        send, receive = trio.open_memory_channel[trio.Event](math.inf)
        with self._means.transfers:
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._watch)
                    nursery.start_soon(self._admit, batches, read_ahead, nursery, send)
                    async for finished in receive:
                        await finished.wait()
                        if deliver:
                            await deliver(self.under_way[0])
                        self._meter.bytes_delivered += self.under_way[0].bytes_delivered
                        self._delivered += self.under_way[0].nbytes
                        self.under_way.popleft().close()
                        self._room.release()
                        self._report_progress()
                    nursery.cancel_scope.cancel()
            finally:
                for batch in self.under_way:
                    batch.close()

    async def _admit(
        self,
        batches: Iterable[B],
        read_ahead: ReadAhead | None,
        nursery: trio.Nursery,
        send: trio.MemorySendChannel[trio.Event],
    ) -> None:
        for batch in batches:
            await self._room.acquire()
            if read_ahead:
                await read_ahead.admit(batch.nbytes)
            self.under_way.append(batch)
            with self._meter.clock() as clock:
                workers = batch.prepare(self._means)
                clock.lap("allocate")
            turn = _Turn(batch, count(workers - 1, -1), trio.Event())
            self._turns.extend([turn] * workers)
            send.send_nowait(turn.finished)
            for _ in range(min(workers, self._means.sizes.workers - self._producers)):
                self._producers += 1
                nursery.start_soon(self._produce)
            # The workers start before the next batch is planned, not after.
            await trio.sleep(0)
            await trio.sleep(0)
        send.close()

    async def _produce(self) -> None:
        while self._turns and not self._means.stop:
            await in_worker(self._work, trio.lowlevel.current_trio_token())
        self._producers -= 1

    def _work(self, token: trio.lowlevel.TrioToken) -> None:
        """On a worker. It goes from batch to batch, since each return to trio would wait for the GIL."""
        with self._meter.clock() as clock, self._means.transfers.staging() as staging:
            try:
                while not self._means.stop and (turn := self._next_turn()):
                    assert turn.batch.execution is not None
                    if turn.batch.execution.perform(staging, clock) and not next(turn.turns_left):
                        turn.batch.finish(staging, clock)
                        if turn.batch.is_complete:
                            token.run_sync_soon(turn.finished.set)
            except BaseException:
                self._means.stop.value = True
                raise

    def _next_turn(self) -> _Turn | None:
        try:
            return self._turns.popleft()
        except IndexError:
            return None

    async def _watch(self) -> None:
        """Passes a cancel on to the native loop, and progress back."""
        try:
            while True:
                await trio.sleep(_PROGRESS_SECONDS if self._meter.on_progress else math.inf)
                self._report_progress()
        finally:
            self._means.stop.value = True

    def _report_progress(self) -> None:
        done = self._delivered + sum(batch.bytes_done for batch in self.under_way)
        self._meter.advance(done - self._reported)
        self._reported = done
