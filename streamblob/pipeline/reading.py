"""The producers and the ledger: which run is read next, and when its tensors may be handed over."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

import trio

from ..devices.caller import Caller
from ..devices.transfers import Transfers
from .batches import Batch, cut_batches, share_slabs, side_by_side
from .catalog import Catalog
from .outputs import Output
from .plan import Read
from .report import Meter
from .tuning import Sizes, Tuning
from .workers import entered, in_worker

# A remote run is one request, so a batch spans several to keep its last request from being short.
_REMOTE_RUNS_PER_BATCH = 16
# Only its end lies in small pages. One kept tensor holds on to its addresses, though not to its memory.
_SLAB_BYTES = 256 << 20


class ReadAhead:
    """The bytes that have been admitted and that the consumer has not yet taken."""

    def __init__(self, tuning: Tuning | None) -> None:
        self.limit = (tuning or Tuning()).read_ahead
        self._held = 0
        self._released = trio.Event()

    async def admit(self, nbytes: int) -> None:
        """Wait for room. With nothing held there is always room, whatever the size."""
        while self._held and self._held + nbytes > self.limit:
            self._released = trio.Event()
            await self._released.wait()
        self._held += nbytes

    def release(self, nbytes: int) -> None:
        self._held -= nbytes
        self._released.set()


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
        self._runs: deque[tuple[Batch, list[Read], int]] = deque()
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
        while self._runs or await self._admit():
            batch, run, share = self._runs.popleft()
            await in_worker(batch.perform, run, transfers, self._sizes, self._meter)
            self._meter.advance(share)
            while self._ledger and self._ledger[0].complete:
                done = self._ledger.popleft()
                self._meter.bytes_delivered += done.nbytes
                deliver(done.outputs)

    async def _admit(self) -> bool:
        """Queue the next batch's runs unless another producer just did; False when none is left."""
        if not self._read_ahead:
            return self._plan_next()
        async with self._admitting:
            if not self._runs and self._waiting:
                await self._read_ahead.admit(self._waiting[0].nbytes)
                self._plan_next()
        return bool(self._runs)

    def _plan_next(self) -> bool:
        if not self._waiting:
            return False
        batch = self._waiting.popleft()
        self._ledger.append(batch)
        runs = batch.plan(self._catalog, self._sizes)
        for number, run in enumerate(runs):
            share = batch.nbytes * (number + 1) // len(runs) - batch.nbytes * number // len(runs)
            self._runs.append((batch, run, share))
        return True
