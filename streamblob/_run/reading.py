"""The producers and the ledger: which run is read next, and when its tensors may be handed over."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import trio

from .._catalog import Catalog
from .._devices.caller import Caller
from .._devices.transfers import Transfers
from .._meter import Meter
from .._plan.outputs import Output
from .._tuning import Sizes, Tuning
from .._workers import entered, in_worker
from .batches import Batch, cut_batches, share_slabs, side_by_side
from .plan import Read
from .reader import Reader

# A remote run is one request, so a batch spans several to keep its last request from being short.
_REMOTE_RUNS_PER_BATCH = 16
# Only its end lies in small pages. One kept tensor holds on to its addresses, though not to its memory.
_SLAB_BYTES = 256 << 20

# A batch, some of its reads, and their share of its bytes.
_Run = tuple[Batch, list[Read], int]


class ReadAhead:
    """The bytes that have been admitted and that the consumer has not yet taken."""

    def __init__(self, tuning: Tuning | None) -> None:
        self.limit = (tuning or Tuning()).read_ahead
        self._held = 0
        self._lock = threading.Lock()
        self._waiter: tuple[int, Callable[[], None]] | None = None

    def _has_room(self, nbytes: int) -> bool:
        return not self._held or self._held + nbytes <= self.limit

    async def admit(self, nbytes: int) -> None:
        """Wait for room, one task at a time. With nothing held there is always room, whatever the size."""
        room = trio.Event()
        with self._lock:
            if self._has_room(nbytes):
                self._held += nbytes
                return
            self._waiter = nbytes, partial(trio.lowlevel.current_trio_token().run_sync_soon, room.set)
        await room.wait()

    def release(self, nbytes: int) -> None:
        """From any thread. It wakes the engine only if that lets a batch in, not for every tensor."""
        with self._lock:
            self._held -= nbytes
            if not self._waiter or not self._has_room(self._waiter[0]):
                return
            (wanted, wake), self._waiter = self._waiter, None
            self._held += wanted
        with suppress(trio.RunFinishedError):
            wake()


class Reading:
    """Fills outputs from a catalog.

    With a `read_ahead`, batches are read and delivered in the order given, and no faster than the
    consumer releases them.
    """

    def __init__(
        self,
        catalog: Catalog,
        outputs: Sequence[Output],
        *,
        caller: Caller,
        tuning: Tuning | None,
        meter: Meter,
        read_ahead: ReadAhead | None = None,
    ) -> None:
        self._catalog = catalog
        self._caller = caller
        self._meter = meter
        self._read_ahead = read_ahead
        nbytes = sum(output.info.nbytes for output in outputs)
        self._sizes = Sizes.of(
            tuning, nbytes=nbytes, remote=catalog.remote, cold=catalog.is_cold(), streaming=bool(read_ahead)
        )
        batch_size = self._sizes.run_size * (_REMOTE_RUNS_PER_BATCH if catalog.remote else 1)
        batches = cut_batches(
            outputs, catalog, min(batch_size, read_ahead.limit) if read_ahead else batch_size
        )
        self._waiting = deque(batches if read_ahead else side_by_side(batches))
        share_slabs(self._waiting, (read_ahead.limit // 4) if read_ahead else _SLAB_BYTES)
        self._ledger: deque[Batch] = deque()
        self._admitted: deque[Batch] = deque()
        self._runs: deque[_Run] = deque()
        self._planning = threading.Lock()
        self._admitting = trio.Lock()

        files = {tile.storage.file for output in outputs for tile in output.entry.tiles}
        meter.note_unverified(catalog.unverified(files or None))
        meter.expect(nbytes)

    @property
    def unfinished(self) -> list[Output]:
        """After a failure, the outputs that were being written and did not pass."""
        return [
            out for batch in self._ledger if batch.touched and not batch.complete for out in batch.outputs
        ]

    async def run(self, deliver: Callable[[list[Output]], None] = lambda outputs: None) -> None:
        """`deliver` gets each batch's outputs once every check has passed and every copy has ended."""
        try:
            async with (
                entered(self._sizes.transfers(self._caller)) as transfers,
                trio.open_nursery() as nursery,
            ):
                for _ in range(self._sizes.workers):
                    nursery.start_soon(self._produce, transfers, deliver)
        finally:
            # A cancel's traceback refers to the ledger, and GPU memory must not wait for the collector.
            for batch in self._ledger:
                for output in batch.outputs:
                    output.memory = output.view = None

    async def _produce(self, transfers: Transfers, deliver: Callable[[list[Output]], None]) -> None:
        while await self._admit():
            await in_worker(self._work, transfers)
            while self._ledger and self._ledger[0].complete:
                done = self._ledger.popleft()
                self._meter.bytes_delivered += done.nbytes
                deliver(done.outputs)

    async def _admit(self) -> bool:
        """See that there is work for a worker; False when none is left. A load admits all of it at once."""
        async with self._admitting:
            while self._waiting and not (self._read_ahead and (self._admitted or self._runs)):
                if self._read_ahead:
                    await self._read_ahead.admit(self._waiting[0].nbytes)
                self._ledger.append(self._waiting.popleft())
                self._admitted.append(self._ledger[-1])
        return bool(self._admitted or self._runs or self._waiting)

    def _work(self, transfers: Transfers) -> None:
        """On a worker: do runs until none is admitted, or until a stream has a batch to deliver.

        A return to the loop after each run would double the work that holds the GIL.
        """
        with self._meter.clock() as clock, transfers.lane() as lane:
            reader = Reader(lane, clock, self._sizes.direct_io)
            while taken := self._next_run():
                batch, run, share = taken
                batch.perform(run, reader, transfers)
                self._meter.advance(share)
                if self._read_ahead and batch.complete:
                    return

    def _next_run(self) -> _Run | None:
        with self._planning:
            if self._admitted and not self._runs:
                batch = self._admitted[0]
                runs = batch.plan(self._catalog, self._sizes)
                for number, run in enumerate(runs):
                    share = batch.nbytes * (number + 1) // len(runs) - batch.nbytes * number // len(runs)
                    self._runs.append((batch, run, share))
                # Only now, or a producer could find no work and leave this batch to one worker.
                self._admitted.popleft()
            return self._runs.popleft() if self._runs else None
