"""Batches: the groups of outputs that are admitted, allocated, checked and delivered together."""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, zip_longest

from .._cancellation import check_cancelled
from .._catalog import Catalog
from .._devices.slab import Slab
from .._devices.transfers import Transfers
from .._plan.outputs import Output
from .._tuning import Sizes
from .plan import LongCheck, Read, cut_runs, long_checks, plan_reads
from .reader import Reader
from .routes import Routes

_MAX_OUTPUTS = 2048


class Batch:
    """No check spans two batches that are read in file order, so admitting the oldest cannot deadlock."""

    def __init__(self, outputs: list[Output]) -> None:
        self.outputs = outputs
        self.nbytes = sum(output.info.nbytes for output in outputs)
        self.slab: Slab | None = None
        self.touched = False
        self.complete = False
        self._lock = threading.Lock()
        self._runs_left = 0
        self._routes: Routes | None = None
        self._long_checks: list[LongCheck] = []

    def plan(self, catalog: Catalog, sizes: Sizes) -> list[list[Read]]:
        self._routes = Routes(self.outputs, catalog.shards)
        reads = [
            read
            for number, pieces in self._routes.pieces.items()
            for read in plan_reads(catalog.shards[number], pieces, sizes.buffer_size)
        ]
        self._long_checks = long_checks(reads)
        runs = cut_runs(reads, sizes.run_size)
        self._runs_left = len(runs)
        return runs

    def perform(self, run: list[Read], reader: Reader, transfers: Transfers) -> None:
        """Do one run, on a worker. The first to come allocates and the last to end completes the batch."""
        routes, lane, clock = self._routes, reader.lane, reader.clock
        assert routes is not None
        check_cancelled()
        self._allocate(routes, transfers)
        clock.lap("allocate")
        reader.perform(run)
        lane.drain()
        clock.lap("wait")
        with self._lock:
            self._runs_left -= 1
            if self._runs_left:
                return
        for long in self._long_checks:
            reader.settle(long)
        for finisher in routes.finishers:
            finisher.finish(lane)
        lane.drain()
        clock.lap("copy")
        self._routes, self._long_checks = None, []
        self.complete = True

    def _allocate(self, routes: Routes, transfers: Transfers) -> None:
        with self._lock:
            if not self.touched:
                for output in self.outputs:
                    output.allocate(transfers.caller, self.slab)
                for buffer in routes.private:
                    buffer.allocate()
                transfers.wait_for_caller(output.gpu for output in self.outputs)
                self.touched = True


def cut_batches(outputs: Sequence[Output], catalog: Catalog, size: int) -> Iterator[Batch]:
    batch: list[Output] = []
    nbytes = 0
    for output in outputs:
        full = nbytes + output.info.nbytes > size or len(batch) >= _MAX_OUTPUTS
        if batch and full and not _read_as_one(batch[-1], output, catalog):
            yield Batch(batch)
            batch, nbytes = [], 0
        batch.append(output)
        nbytes += output.info.nbytes
    if batch:
        yield Batch(batch)


def _read_as_one(first: Output, second: Output, catalog: Catalog) -> bool:
    """Whether both view a storage that is checked or decoded whole, which should happen only once."""
    storage = first.entry.tiles[0].storage
    if storage is not second.entry.tiles[0].storage or len(storage.extents) != 1:
        return False
    extent = storage.extents[0]
    shard = catalog.shards[storage.file]
    at = bisect_left(shard.check_starts, extent.offset)
    return bool(extent.encoding) or any(
        check[:2] == extent[:2] for check in shard.manifest.checks[at : at + 1]
    )


def share_slabs(batches: Iterable[Batch], size: int) -> None:
    """Give batches that are read one after the other a slab of about `size` bytes between them."""
    slab = Slab()
    for batch in batches:
        slab.reserve(out.info.nbytes for out in batch.outputs if out.place and out.place.is_pageable)
        batch.slab = slab
        if slab.nbytes >= size:
            slab = Slab()


def side_by_side(batches: Iterator[Batch]) -> list[Batch]:
    """Take a batch from each file in turn, so that shards on different disks or servers all work."""
    by_file = [list(group) for _, group in groupby(batches, lambda batch: batch.outputs[0].position[0])]
    return [batch for batch in chain.from_iterable(zip_longest(*by_file)) if batch]
