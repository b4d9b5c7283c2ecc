"""`stream`: tensors one by one, in bounded memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, ParamSpec, Self, TypeVar

from .._catalog import Catalog
from .._devices.blob import LoadedBlob
from .._devices.placement import DeviceOption
from .._io.cache import CacheOption
from .._plan.wanted import Select
from .._report import Report
from .._run.read_ahead import ReadAhead
from .._run.reading import Filled, Reading
from .._tensors.blob import TensorBlob
from .._tensors.info import renamed
from .._tensors.tree import DROP
from .._tuning import Tuning
from .._workers import in_worker
from .bridge import ENDED, Call, Progress
from .jobs import described_as
from .loading import Request
from .sources import Origin, Source, StorageOptions, Stored, Verify
from .weights import extras_of

P = ParamSpec("P")
S = TypeVar("S")

Order = Literal["name"] | None

_OPEN = object()


class _Delivery(NamedTuple):
    blob: TensorBlob
    room: int
    report: Report | None = None


class Producer:
    """The engine's side of a stream. It never refers to the consumer's, which can so be collected."""

    def __init__(
        self, origin: Origin, request: Request, progress: Progress | None, order: Order = None
    ) -> None:
        if order not in (None, "name"):
            raise ValueError(f'order must be "name" or None, not {order!r}')
        self.metadata: dict[str, Any] = {}
        self.tree: Any = DROP
        self.read_ahead = ReadAhead(request.tuning)
        self._origin = origin
        self._request = request
        self._progress = progress
        self._by_name = order == "name"

    def start(self) -> Call[Report]:
        return Call(self._work, self._request.meter, self._progress)

    async def _work(self, call: Call[Report]) -> Report:
        request, delivered = self._request, 0
        keep_order = self._by_name or not request.is_open_ended
        # It goes with the report, because a loop over `zip` never asks its other streams for their end.
        last: list[_Delivery] = []

        async def deliver(batch: Filled) -> None:
            nonlocal delivered
            # Tied names share one memory, whose room is freed with the first of them.
            blobs = [
                _Delivery(
                    LoadedBlob(renamed(form.info, key), memory, form.place.device),
                    0 if at else form.info.nbytes,
                )
                for keys, form, memory in batch.memories()
                for at, key in enumerate(keys)
            ]
            delivered += len(blobs)
            if blobs and delivered == len(request.keys) and not self._origin.is_piecemeal:
                last.append(blobs.pop())
            call.post(*blobs)

        async def use(catalog: Catalog) -> None:
            self.metadata.update(catalog.metadata)
            self.tree = catalog.tree
            outputs = await in_worker(
                lambda: request.outputs(catalog, keep_order=keep_order, by_name=self._by_name)
            )
            call.post(_OPEN)
            reading = Reading(
                catalog,
                outputs,
                caller=request.placement.caller,
                tuning=request.tuning,
                meter=request.meter,
                read_ahead=self.read_ahead,
            )
            await reading.run(deliver)

        await in_worker(request.placement.prepare)
        await self._origin.use(use, request.meter, piecemeal=not keep_order)
        report = self._origin.report(request.meter)
        if last:
            call.post(last.pop()._replace(report=report))
        return report


def stream(
    source: Source,
    *,
    device: DeviceOption = "cpu",
    framework: str | None = None,
    select: Select = None,
    dtype: Any = None,
    order: Order = None,
    verify: Verify = "auto",
    rebuild: bool = False,
    tuning: Tuning | None = None,
    progress: Progress | None = None,
    format: str | None = None,
    base: Source | None = None,
    storage_options: StorageOptions = None,
    cache: CacheOption = None,
) -> Producer:
    """Yield each tensor as a `TensorBlob` once it is complete and checked. Use it in a `with` block.

    The order is that of `select` if it lists names, and otherwise that of the files. With
    `order="name"` it is sorted, and so the same for two checkpoints however they are sharded.
    The readers stay at most `Tuning.read_ahead` bytes, or one tensor, ahead of the consumer.
    Options and errors are those of `load`; an error comes from asking for the next tensor, never in the
    midst of the loop's body.
    """
    request = Request(device, framework, select, dtype, tuning)
    return Producer(
        Stored(source, format, storage_options, verify, cache=cache, rebuild=rebuild, base=base),
        request,
        progress,
        order,
    )


def _cancel(reference: weakref.ref[Call[Report]]) -> None:
    if call := reference():
        call.cancel()


class _Consumer:
    """The caller's side of a stream.

    Attributes:
        metadata: the checkpoint's own, once the block is entered; from a pipe, at the end.
        report: None until the last tensor has been taken.
    """

    def __init__(self, producer: Producer) -> None:
        self.metadata = producer.metadata
        self.report: Report | None = None
        self._producer = producer
        self._call: Call[Report] | None = None
        self._over = False

    @property
    def extras(self) -> dict[str, Any]:
        """The values that are not tensors, by name; known when `metadata` is."""
        return extras_of(self._producer.tree, {})

    def _start(self) -> Call[Report]:
        if self._call or self._over:
            raise RuntimeError("a stream can be used only once")
        self._call = self._producer.start()
        # Weakly, because the call has the progress function, whose owner may have this stream.
        weakref.finalize(self, _cancel, weakref.ref(self._call))
        return self._call

    def _accept(self, call: Call[Report], item: Any) -> TensorBlob | None:
        if item is ENDED:
            was_over, self._over = self._over, True
            if not was_over and call.has_result:
                self.report = call.result()
            elif self.report is None:
                raise RuntimeError("the stream was closed, or failed for another reader, during this wait")
        elif item is not _OPEN:
            delivery: _Delivery = item
            self._producer.read_ahead.release(delivery.room)
            self.report = delivery.report or self.report
            return delivery.blob
        return None


class Stream(_Consumer):
    """Tensors for `async for`, inside `async with`."""

    async def __aenter__(self) -> Self:
        call = self._start()
        try:
            self._accept(call, await call.next())
        except BaseException as error:
            await self.__aexit__(None, error, None)
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._over = True
        if self._call and isinstance(error, GeneratorExit):
            self._call.stop_blocking()
        elif self._call:
            await self._call.stop()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> TensorBlob:
        if not self._call:
            raise RuntimeError("enter the stream first: `async with streamblob.stream(...) as blobs`")
        while not self._over:
            if blob := self._accept(self._call, await self._call.next()):
                return blob
        raise StopAsyncIteration


class BlockingStream(_Consumer):
    """Tensors for `for`. Without a `with` block, it stops reading when the loop is left."""

    def __enter__(self) -> Self:
        call = self._start()
        try:
            self._accept(call, call.next_blocking())
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._over = True
        if self._call:
            self._call.stop_blocking()

    def __iter__(self) -> Iterator[TensorBlob]:
        return self if self._call else self._for_one_loop()

    def _for_one_loop(self) -> Iterator[TensorBlob]:
        with self:
            yield from self

    def __next__(self) -> TensorBlob:
        call = self._call or (None if self._over else self._start())
        while call and not self._over:
            if blob := self._accept(call, call.next_blocking()):
                return blob
        raise StopIteration


def consumed_by(consumer: Callable[[Producer], S], define: Callable[P, Producer]) -> Callable[P, S]:
    def twin(*args: P.args, **options: P.kwargs) -> S:
        return consumer(define(*args, **options))

    described_as(twin, define, "Stream").__annotations__["return"] = consumer
    return twin
